"""GPT-2 with past and present state."""

from onnx import TensorProto

from wgpu_ep.models.forms import TOKENS, FloatForm
from wgpu_ep.models.weights import Affine, Config, Weights


def write_gpt2(form: FloatForm, config: Config, weights: Weights) -> None:
    """Inputs: `input_ids`, `position_ids`, `attention_mask`, `past_N`.

    Outputs: `logits`, `present_N`. A state is [2, batch, heads, length, head size], keys first.
    """
    config.require(
        activation_function="gelu_new",
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
    )
    graph = form.graph
    width, heads = config.size("n_embd"), config.size("n_head")
    head_size = config.head_size("n_embd", "n_head")
    inner_width = config.size("n_inner", 4 * width)
    epsilon = config.number("layer_norm_epsilon", 1e-5)

    def normalize(name: str, x: str, layer: str) -> str:
        gain, bias = weights.norm(layer, width)
        return form.node("LayerNormalization", name, x, gain, bias, epsilon=epsilon)

    def linear(layer: str, inputs: int, outputs: int) -> Affine:
        # Unlike a torch linear layer, GPT-2 stores [inputs, outputs].
        matrix = weights.tensor(f"{layer}.weight", inputs, outputs)
        return Affine(matrix, weights.tensor(f"{layer}.bias", outputs))

    def add_to_residual(name: str, residual: str, x: str, layer: Affine) -> str:
        return form.node("Add", f"{name}.residual", residual, form.linear(name, x, layer))

    ids, position_ids = (graph.int32(graph.input(x, TOKENS)) for x in ("input_ids", "position_ids"))
    mask = graph.int32(graph.input("attention_mask", ("batch", "total_sequence")))
    words = weights.tensor("wte.weight", config.size("vocab_size"), width)
    positions = weights.tensor("wpe.weight", config.size("n_positions"), width)
    x = form.node(
        "Add",
        "embeddings",
        form.lookup("embeddings.word", words, ids),
        form.lookup("embeddings.position", positions, position_ids),
    )

    past_shape = (2, "batch", heads, "past_sequence", head_size)
    presents = []
    for index in range(config.size("n_layer")):
        name, stored = f"layer{index}", f"h.{index}"
        past = graph.input(f"past_{index}", past_shape, TensorProto.FLOAT)
        y = normalize(f"{name}.attention_norm", x, f"{stored}.ln_1")
        qkv = linear(f"{stored}.attn.c_attn", width, 3 * width)
        y, present = form.causal_attention(f"{name}.attention", y, qkv, heads, mask, past)
        presents.append(present)
        attention_output = linear(f"{stored}.attn.c_proj", width, width)
        x = add_to_residual(f"{name}.attention_output", x, y, attention_output)

        y = normalize(f"{name}.feed_forward_norm", x, f"{stored}.ln_2")
        expand = linear(f"{stored}.mlp.c_fc", width, inner_width)
        y = form.activated("FastGelu", f"{name}.expand", y, expand)
        contract = linear(f"{stored}.mlp.c_proj", inner_width, width)
        x = add_to_residual(f"{name}.contract", x, y, contract)

    tied = config.values.get("tie_word_embeddings", True)
    vocabulary = weights.vocabulary_matrix("lm_head", words, tied=tied)
    logits = form.matmul("vocabulary", normalize("final_norm", x, "ln_f"), vocabulary)
    form.output(logits, "logits", (*TOKENS, len(words)))
    for index, present in enumerate(presents):
        graph.output(present, f"present_{index}", (2, "batch", heads, "total_sequence", head_size))
