"""The passes that fold rows: to one value each, or to running totals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from wgpu_ep.dtypes import DType, Kind, word_dtype
from wgpu_ep.expression import Expr, lift
from wgpu_ep.lowering import Lowering
from wgpu_ep.passes import CellFunction, IndexFunction, Producer, Size
from wgpu_ep.tensor import Tensor
from wgpu_ep.tracing import ceil_div, peek

Fold: TypeAlias = Literal["sum", "product", "max", "min"]

# No invocation folds more than this, which bounds both its time and its rounding error.
_SPAN = 2048


@dataclass(frozen=True, eq=False, kw_only=True)
class _Spans(Producer):
    """Works on `input`, [rows, columns], with each row cut into `parts` spans."""

    input: CellFunction
    size: Size  # rows * parts
    columns: Size
    parts: Size
    kind: Kind
    combine: str  # WGSL, of `a` and `b`
    span: int = _SPAN


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(_Spans):
    template = "reduce"

    neutral: str
    lanes: int

    def workgroups(self) -> int:
        return ceil_div(self.size, 64 // self.lanes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(_Spans):
    template = "scan"

    before: IndexFunction  # [rows, parts]
    exclusive: bool

    def workgroups(self) -> int:
        return ceil_div(self.size, 64)


def neutral(fold: Fold, dtype: DType) -> float:
    """What a fold gives for no elements."""
    if fold in ("sum", "product"):
        return int(fold == "product")
    if dtype.kind == "f":
        return math.inf if fold == "min" else -math.inf
    if dtype.kind == "b":
        return fold == "min"
    limits = np.iinfo(dtype.name)
    return limits.max if fold == "min" else limits.min


def _combine(fold: Fold, kind: Kind) -> str:
    suffix = "_or_nan" if kind == "f32" else ""
    return {"sum": "a + b", "product": "a * b"}.get(fold, f"{fold}{suffix}(a, b)")


def _parts(columns: int) -> int:
    return 1 if columns <= _SPAN else ceil_div(columns, _SPAN)


def _fold_spans(graph: Lowering, fold: Fold, term: Expr, rows: int, columns: int) -> Tensor:
    dtype, parts = word_dtype(term.kind), _parts(columns)
    out = graph.new(dtype, (rows, parts))
    step = Reduce(
        out=out,
        input=term,
        size=out.size,
        columns=columns,
        parts=parts,
        kind=term.kind,
        combine=_combine(fold, term.kind),
        neutral=lift(neutral(fold, dtype), term.kind).code,
        lanes=1 if graph.target.software or peek(columns) < 32 else 32,
    )
    graph.emit(step)
    return out


def fold_rows(
    graph: Lowering, fold: Fold, term: Expr, shape: Sequence[int], columns: int
) -> Tensor:
    """A tensor of `shape`, each element the fold of one row of `term`, in the type of `term`.

    `term` is a function of INDEX, or of ROW and COLUMN.
    """
    totals = _fold_spans(graph, fold, term, math.prod(shape), columns)
    if columns > _SPAN:
        return fold_rows(graph, fold, totals.at(), shape, totals.shape[1])
    return Tensor.over(totals.storage, shape)


def scan_rows(
    graph: Lowering, fold: Fold, term: Expr, shape: Sequence[int], exclusive: bool
) -> Tensor:
    """The running fold of `term` along the last axis of `shape`."""
    dtype, rows, columns = word_dtype(term.kind), math.prod(shape[:-1]), shape[-1]
    before = lift(neutral(fold, dtype), term.kind)
    if columns > _SPAN:
        totals = _fold_spans(graph, fold, term, rows, columns)
        before = scan_rows(graph, fold, totals.at(), totals.shape, exclusive=True).at()
    out, parts = graph.new(dtype, shape), _parts(columns)
    step = Scan(
        out=out,
        input=term,
        before=before,
        size=rows * parts,
        columns=columns,
        parts=parts,
        kind=term.kind,
        combine=_combine(fold, term.kind),
        exclusive=exclusive,
    )
    graph.emit(step)
    return out
