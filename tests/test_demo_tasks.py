"""The demo's tasks on real checkpoints, run by onnxruntime on the CPU, and chat prompts."""

import json

import huggingface_hub
import pytest
import tokenizers

from wgpu_ep.cpu import open_on_cpu
from wgpu_ep.errors import InputError, ModelError
from wgpu_ep.models.catalogue import open_checkpoint
from wgpu_ep.models.chat import Chat
from wgpu_ep.models.demo import Answer, Choice, load_task


def answer(task, given=()):
    texts = task.texts(given)
    session = open_on_cpu(task.model_file())
    return task.answers(texts, [session.run(None, feed)[0] for feed in task.feeds(texts)])


@pytest.mark.hub
def test_sentiment_of_the_default_texts():
    best = [each.best for each in answer(load_task())]
    assert [choice.label for choice in best] == 2 * ["POSITIVE", "NEGATIVE"]
    assert all(0.9 < choice.score <= 1 for choice in best)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("given", "word"),
    [
        ([], "Profile"),
        (["baking bread"], "dough"),
        (["a small dog", "The invoice is overdue.", "A puppy chased the ball."], "puppy"),
    ],
)
def test_search_ranks_the_closest_text_first(given, word):
    (ranking,) = answer(load_task("search"), given)
    assert word in ranking.best.label
    assert ranking.best.score > ranking.choices[1].score + 0.1


@pytest.mark.hub
def test_tokenizer_from_a_vocabulary_matches_a_full_one_and_neither_pads():
    text = "Naïve CAFÉ-goers don't [MASK] 東京, unquestionably!"
    from_vocabulary, full = (load_task(name).tokenizer for name in ("sentiment", "search"))
    assert from_vocabulary.encode(text) == full.encode(text)
    assert len(full.encode("word")) == 3


@pytest.mark.hub
@pytest.mark.parametrize(
    ("text", "message"),
    [("word " * 511, "513 tokens.*at most 512"), (" ", "empty"), ("caf\udce9", "Unicode")],
    ids=["too long", "blank", "undecodable"],
)
def test_unusable_text_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        load_task("search").feeds([text])


@pytest.mark.hub
def test_task_must_suit_the_model():
    with pytest.raises(InputError, match="for search, not for fill-mask"):
        load_task("fill-mask", "minilm")


def test_unknown_task_lists_the_choices():
    with pytest.raises(InputError, match="sentiment, fill-mask, search"):
        load_task("translate")


def test_answers_agree_by_their_best_label():
    yes = Answer("?", (Choice("yes", 0.9), Choice("no", 0.1)))
    assert yes.agrees_with(Answer("?", (Choice("yes", 0.8), Choice("maybe", 0.2))))
    assert not yes.agrees_with(Answer("?", yes.choices[::-1]))


def test_damaged_download_is_fetched_again(tmp_path, monkeypatch):
    path = tmp_path / "config.json"
    path.write_text('{"model_ty')

    def download(repository, filename, force_download):
        assert force_download
        path.write_text('{"model_type": "bert"}')
        return str(path)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert open_checkpoint("minilm").config.values == {"model_type": "bert"}


def test_failed_download_names_the_file(monkeypatch):
    def download(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ModelError, match=r"config\.json of distilbert/.*no network"):
        load_task()


def test_chat_prompt_follows_the_checkpoints_template(tmp_path):
    words = ["[UNK]", "user", "assistant", "hello", "end"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{{ messages[0].role }} {{ messages[0].content }} {{ eos_token }} assistant"
    files = {
        "config.json": {"vocab_size": 5, "max_position_embeddings": 8, "eos_token_id": 4},
        "tokenizer_config.json": {"chat_template": template, "eos_token": "end"},
    }
    for filename, values in files.items():
        (tmp_path / filename).write_text(json.dumps(values))
    chat = Chat(tmp_path)
    assert chat.prompt("hello") == [1, 3, 4, 2]
    assert chat.stop_tokens == {4}
