"""The default sizes of each benchmark, for a hardware GPU and for a far slower software one."""

from dataclasses import dataclass

from wgpu_ep.ops.matmul_tiles import TUNED_ROWS

Sizes = tuple[int, ...]

# The (columns, depth) of a BERT-base layer's four products.
_BERT_PRODUCTS = ((2304, 768), (768, 768), (3072, 768), (768, 3072))


@dataclass(frozen=True)
class Defaults:
    rounds: int
    shapes: tuple[Sizes, ...]  # batch, length
    products: tuple[Sizes, ...]  # rows, columns, depth
    batches: Sizes
    cache_lengths: Sizes
    encode_lengths: Sizes
    head_sizes: Sizes
    prompt: int
    steps: int
    tuned_rows: Sizes
    tuned_width: int


def _products(*row_counts: int) -> tuple[Sizes, ...]:
    return tuple((rows, *product) for rows in row_counts for product in _BERT_PRODUCTS)


HARDWARE = Defaults(
    rounds=10,
    shapes=((1, 16), (1, 128), (3, 77), (8, 128), (32, 128), (8, 512)),
    products=(*_products(1, 16, 128, 231, 1024, 4096), (4096, 4096, 4096)),
    batches=(1, 3, 8),
    cache_lengths=(128, 1024, 4096, 32768),
    encode_lengths=(128, 512),
    head_sizes=(64, 128, 256, 576),
    prompt=128,
    steps=64,
    tuned_rows=TUNED_ROWS,
    tuned_width=768,
)
SOFTWARE = Defaults(
    rounds=3,
    shapes=((1, 16), (1, 128)),
    products=_products(1, 16, 128),
    batches=(1,),
    cache_lengths=(128,),
    encode_lengths=(128,),
    head_sizes=(64, 128, 256, 576),
    prompt=16,
    steps=8,
    tuned_rows=tuple(rows for rows in TUNED_ROWS if rows <= 128),
    tuned_width=256,
)
