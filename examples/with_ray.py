"""Bulk embedding with Ray Data: python with_ray.py TEXTS.txt OUTPUT_FOLDER --adapters 0 1

Each adapter gets a worker and a share of the lines. With RAY_ADDRESS set the workers run on that
cluster, and the two paths must be on storage that its machines share.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import wgpu_ep

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embed:
    def __init__(self, session: wgpu_ep.InferenceSession, tokenizer: Tokenizer) -> None:
        # The session arrives as its model and options, and opens its adapter in this process.
        self.session, self.tokenizer = session, tokenizer

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = self.tokenizer.encode_batch(batch["text"].tolist())
        ids = np.array([row.ids for row in rows])
        mask = np.array([row.attention_mask for row in rows])
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        sums = np.einsum("btw,bt->bw", self.session.run(None, feeds)[0], mask.astype(np.float32))
        return batch | {
            "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True),
            "worker": np.full(len(rows), os.getpid()),
        }


def download() -> tuple[bytes, Tokenizer]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    # A session on bytes carries its model to other machines; one on a path carries the path.
    return Path(hf_hub_download(MODEL, "onnx/model_quantized.onnx")).read_bytes(), tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--adapters", nargs="+", default=["auto"], help="see `wgpu-ep devices`")
    arguments = parser.parse_args()

    model, tokenizer = download()
    ray.init(include_dashboard=False)
    lines = ray.data.read_text(str(arguments.texts.absolute()), encoding="utf-8-sig")
    count = len(arguments.adapters)
    shares = lines.repartition(count).split(count)
    first, *others = (
        share.map_batches(
            Embed,
            fn_constructor_args=(
                wgpu_ep.InferenceSession(model, provider_options={"adapter": adapter}),
                tokenizer,
            ),
            batch_size=32,
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=0.5,
        )
        for share, adapter in zip(shares, arguments.adapters, strict=True)
    )
    first.union(*others).write_parquet(str(arguments.output.absolute()))


if __name__ == "__main__":
    main()
