"""The attend family, which lies under every attention operator."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, TypeAlias

from wgpu_ep.dtypes import FLOAT32
from wgpu_ep.expression import FLOAT_VALUE, Argument, Expr, Parameter, lift
from wgpu_ep.lowering import Lowering, require
from wgpu_ep.passes import In, Out, Producer, Real, Size, Takes
from wgpu_ep.target import Target
from wgpu_ep.tensor import Tensor
from wgpu_ep.tracing import ceil_div, derive, round_up, same

BATCH, HEAD, QUERY, KEY = (Argument("u32", name) for name in ("batch", "head", "token", "position"))

ScoreFunction: TypeAlias = Annotated[Expr, Takes(FLOAT_VALUE, BATCH, HEAD, QUERY, KEY)]
BoundFunction: TypeAlias = Annotated[Expr, Takes(BATCH, QUERY)]

_FEW_QUERIES = 8  # decoding, or verifying a draft
_BUSY_WORKGROUPS = 256  # about two for each core of a large GPU
_MOST_SPLITS = 64
_MOST_SUMS = 36  # vectors that one invocation accumulates in registers


@dataclass(frozen=True)
class AttendTile:
    lanes: int  # invocations that share a row
    down: int  # invocations down the rows
    own_rows: int
    staged: bool  # queries, keys and values go through workgroup memory
    chunk: int = 0  # vectors of a head that are handled at a time
    own_vectors: int = 0

    @property
    def rows(self) -> int:
        return self.down * self.own_rows

    @property
    def name(self) -> str:
        return f"{'staged' if self.staged else 'direct'} {self.rows}x{4 * self.lanes}"

    def fitted(self, head_size: int, value_size: int) -> "AttendTile":
        vectors = ceil_div(head_size, 4)
        staged_chunk = 8 if vectors % 16 else 16
        chunk = staged_chunk if self.staged else vectors if vectors <= 32 else 16
        own = min(ceil_div(value_size, 4 * self.lanes), _MOST_SUMS // self.own_rows)
        return replace(self, chunk=chunk, own_vectors=own)

    @property
    def workgroup_bytes(self) -> int:
        slabs = (self.rows + 4 * self.lanes) * (self.chunk + 1) if self.staged else 0
        return 16 * (slabs + self.rows * (self.lanes + 1)) + 4 * self.rows * self.lanes


@dataclass(frozen=True, eq=False, kw_only=True)
class Attend(Producer):
    template = "attend"
    rereads = True

    query: In  # f32 [batch, heads, queries, head_size]
    key: In  # f32 [batch, kv_heads, keys, head_size]
    value: In  # f32 [batch, kv_heads, keys, value_size]
    totals: Out | None = None  # f32 [splits, batch, queries, heads, 2]
    score: ScoreFunction
    # A query sees the keys in [first_key, end_key). Neither may fall as the query rises.
    first_key: BoundFunction
    end_key: BoundFunction
    unattended: Real  # the result for a query that gives no key any weight
    zeroes_nan: bool  # and for one whose weights are NaN

    batches: Size
    kv_heads: Size
    rows: Size  # queries * group_size
    splits: Size = 1
    # In vectors if aligned, else in floats.
    query_offset: Size
    query_batch: Size
    query_head: Size
    query_token: Size
    key_offset: Size
    key_batch: Size
    key_head: Size
    key_token: Size
    value_offset: Size
    value_batch: Size
    value_head: Size
    value_token: Size

    head_size: int
    value_size: int
    group_size: int
    slices: int
    aligned: bool
    tile: AttendTile

    @property
    def kernel(self) -> str:
        return f"attend {self.tile.name}{' split' if self.totals else ''}"

    def views(self) -> dict[str, str]:
        vectors = ("query", "key", "value", "out") if self.aligned else ()
        return {"totals": "vec2f", **dict.fromkeys(vectors, "vec4f")}

    def workgroups(self) -> int:
        tiles = ceil_div(self.rows, self.tile.rows) * self.slices
        return tiles * self.splits * self.kv_heads * self.batches


@dataclass(frozen=True, eq=False, kw_only=True)
class MergeSplits(Producer):
    template = "attend_merge"

    partial: In  # f32 [splits, lines, value_size]
    totals: In  # f32 [splits, lines, 2]
    lines: Size
    splits: Size
    unattended: Real
    zeroes_nan: bool
    value_size: int

    def views(self) -> dict[str, str]:
        return {"totals": "vec2f"}

    def workgroups(self) -> int:
        return ceil_div(self.lines * self.value_size, 64)


def scaled_score(scale: float, head_size: int) -> Expr:
    """Q.K times `scale`, where 0 asks for the usual one."""
    return FLOAT_VALUE * Parameter("f32", value=scale or 1 / math.sqrt(head_size))


def split_heads(graph: Lowering, tokens: Tensor, heads: int) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    batch, length, width = tokens.shape
    require(heads > 0 and width % heads == 0, f"width {width} does not divide into {heads} heads")
    return graph.reshape(tokens, (batch, length, heads, width // heads)).transposed(0, 2, 1, 3)


def attend(
    graph: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: Expr,
    *,
    first_key: Expr | None = None,
    end_key: Expr | None = None,
    unattended: float = math.nan,
    zeroes_nan: bool = False,
) -> Tensor:
    """softmax(score(Q.K)) V for [batch, heads, length, size] views of any strides.

    The result is dense, and [batch, queries, heads, value_size].
    """
    batch, heads, queries, _ = query.shape
    kv_heads, head_size, value_size = key.shape[1], int(key.shape[3]), int(value.shape[3])
    require(heads % kv_heads == 0, f"{heads} query heads cannot share {kv_heads} key heads")
    group_size = 1 if heads == kv_heads else int(heads // kv_heads)
    operands = {
        name: tensor if same(tensor.strides[3], 1) else graph.dense(tensor)
        for name, tensor in (("query", query), ("key", key), ("value", value))
    }
    layout = {
        f"{name}_{part}": size
        for name, tensor in operands.items()
        for part, size in zip(
            ("offset", "batch", "head", "token"), (tensor.offset, *tensor.strides), strict=False
        )
    }
    aligned = all(size % 4 == 0 for size in (head_size, value_size, *layout.values()))
    rows = queries * group_size
    # Without a cache few queries mean few keys, which is too little work to merit another plan.
    few = not same(queries, key.shape[2]) and queries <= _FEW_QUERIES
    tile = _choose_tile(graph.target, batch * kv_heads, few, rows, head_size, value_size)
    out = graph.new(query.dtype, (batch, queries, heads, value_size))
    step = Attend(
        out=out,
        score=score,
        first_key=lift(0, "u32") if first_key is None else first_key,
        end_key=Parameter("u32", value=key.shape[2]) if end_key is None else end_key,
        unattended=unattended,
        zeroes_nan=zeroes_nan,
        batches=batch,
        kv_heads=kv_heads,
        rows=rows,
        head_size=head_size,
        value_size=value_size,
        group_size=group_size,
        slices=ceil_div(value_size, 4 * tile.lanes * tile.own_vectors),
        aligned=aligned,
        tile=tile,
        **operands,  # type: ignore[arg-type]
        **{name: size // 4 if aligned else size for name, size in layout.items()},  # type: ignore[arg-type]
    )
    if graph.target.software or not few or step.workgroups() >= _BUSY_WORKGROUPS:
        graph.emit(step, "attend")
        return out

    # The count ignores the number of keys, so that a growing cache keeps its plan and buffers.
    splits = derive(_count_splits, step.workgroups())
    partial = graph.new(FLOAT32, (splits, *out.shape))
    totals = graph.new(FLOAT32, (splits, batch, queries, heads, 2))
    graph.emit(step.changed(out=partial, totals=totals, splits=splits), "attend")
    merge = MergeSplits(
        out=out,
        partial=partial,
        totals=totals,
        lines=batch * queries * heads,
        splits=splits,
        unattended=unattended,
        zeroes_nan=zeroes_nan,
        value_size=value_size,
    )
    graph.emit(merge, "attend")
    return out


def _count_splits(workgroups: int) -> int:
    return min(ceil_div(2 * _BUSY_WORKGROUPS, max(workgroups, 1)), _MOST_SPLITS)


def _choose_tile(
    target: Target, lines: int, few_queries: bool, rows: int, head_size: int, value_size: int
) -> AttendTile:
    if few_queries:
        lanes = 8 if target.software else min(round_up(ceil_div(value_size, 4), 16), 32)
        tile = AttendTile(lanes, 1 if rows == 1 or target.software else 2, 1 + (rows > 1), False)
        return tile.fitted(head_size, value_size)
    if target.software:
        return AttendTile(1, 8, 2, False).fitted(head_size, value_size)
    # The most rows that fit, hold the whole value in registers and leave the GPU enough workgroups.
    for own_rows in (4, 2, 1):
        tile = AttendTile(8, 16, own_rows, True).fitted(head_size, value_size)
        whole = 32 * tile.own_vectors >= value_size and tile.own_vectors * own_rows <= 16
        if own_rows == 1 or not whole or tile.workgroup_bytes > target.workgroup_bytes:
            continue
        if lines * ceil_div(rows, tile.rows) >= _BUSY_WORKGROUPS and rows > tile.rows // 2:
            break
    return tile
