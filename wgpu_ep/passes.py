"""A pass is one GPU dispatch, described by a frozen record.

The annotation of each field says what it becomes in WGSL, so the two sides cannot drift:

| annotation      | in the template                                                    |
| --------------- | ------------------------------------------------------------------ |
| `In`            | `name(i)` reads element i of the tensor's storage                  |
| `Out`           | `set_name(i, value)` writes it                                     |
| `Range`         | `name[i]`, two atomic words (see range.wgsl.jinja)                 |
| `Size`, `Real`  | `u.name`, a uniform that is free to change on every run            |
| `...Function`   | `name(arguments)`, a function printed from an expression tree      |
| anything else   | the Jinja variable `name`; another value compiles another shader   |

A field that is None is absent, and `has.name` is false in the template.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Self, TypeAlias, cast, get_args, get_type_hints

from wgpu_ep.dtypes import is_byte
from wgpu_ep.expression import (
    COLUMN,
    FLOAT_VALUE,
    INDEX,
    ROW,
    Argument,
    Checked,
    Expr,
    Load,
    walk,
)
from wgpu_ep.tensor import Storage, Tensor
from wgpu_ep.tracing import ceil_div


class Role(enum.Enum):
    IN = enum.auto()
    OUT = enum.auto()
    RANGE = enum.auto()
    SIZE = enum.auto()
    REAL = enum.auto()
    CONSTANT = enum.auto()


class Takes:
    """The arguments of a function field."""

    def __init__(self, *arguments: Argument) -> None:
        self.arguments = arguments


In: TypeAlias = Annotated[Tensor, Role.IN]
Out: TypeAlias = Annotated[Tensor, Role.OUT]
Range: TypeAlias = Annotated[Tensor, Role.RANGE]
Size: TypeAlias = Annotated[int, Role.SIZE]
Real: TypeAlias = Annotated[float, Role.REAL]
IndexFunction: TypeAlias = Annotated[Expr, Takes(INDEX)]
# Written in terms of INDEX; `row` and `column` then replace its division by the pass's `columns`.
CellFunction: TypeAlias = Annotated[Expr, Takes(INDEX, ROW, COLUMN)]
EpilogueFunction: TypeAlias = Annotated[Expr, Takes(FLOAT_VALUE, INDEX, ROW, COLUMN)]


@functools.cache
def _roles(kind: Any) -> dict[str, Role | Takes]:
    hints = get_type_hints(kind, include_extras=True)

    def role(hint: Any) -> Role | Takes:
        marked = (member for member in (hint, *get_args(hint)) if hasattr(member, "__metadata__"))
        return next((member.__metadata__[0] for member in marked), Role.CONSTANT)

    return {field.name: role(hints[field.name]) for field in fields(kind)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Pass:
    template: ClassVar[str]  # shaders/<template>.wgsl.jinja
    # The template calls its functions more than once for an element, as a tiled matmul does.
    rereads: ClassVar[bool] = False

    @property
    def kernel(self) -> str:
        """The name that reports show and tests assert."""
        return self.template

    def workgroups(self) -> int:
        raise NotImplementedError

    def views(self) -> dict[str, str]:
        """WGSL element types for the tensors that are not accessed a word at a time."""
        return {}

    def entries(self) -> Iterator[tuple[str, Role | Takes, Any]]:
        for name, role in _roles(cast(Any, type(self))).items():
            yield name, role, getattr(self, name)

    def functions(self) -> dict[str, Expr]:
        return {name: value for name, _, value in self.entries() if isinstance(value, Expr)}

    def bound(self, *roles: Role) -> list[Storage]:
        entries = self.entries()
        return [value.storage for _, role, value in entries if role in roles and value is not None]

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @functools.cached_property
    def reads(self) -> list[Storage]:
        return list(dict.fromkeys([*self.bound(Role.IN), *(load.storage for load in self.loads)]))

    @functools.cached_property
    def writes(self) -> list[Storage]:
        faults = (node.storage for node in self.nodes if isinstance(node, Checked))
        return list(dict.fromkeys([*self.bound(Role.OUT, Role.RANGE), *faults]))

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return [node for function in self.functions().values() for node in walk(function)]

    def changed(self, **changes: Any) -> Self:
        return replace(self, **changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Producer(Pass):
    """Writes all of `out`, and can publish the range of those values for a quantizer."""

    out: Out
    range: Range | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class RowProducer(Producer):
    """Sends each result through `epilogue`, into which elementwise consumers are fused."""

    columns: Size
    epilogue: EpilogueFunction = FLOAT_VALUE


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Producer):
    """`out[i] = value(i)`: every elementwise and indexing operator."""

    template = "map"

    size: Size
    value: IndexFunction
    packed: bool

    @staticmethod
    def into(out: Tensor, value: Expr) -> Map:
        return Map(out=out, size=out.size, value=value, packed=is_byte(out.dtype))

    def workgroups(self) -> int:
        return ceil_div(self.size, 1024)


@dataclass(frozen=True, eq=False, kw_only=True)
class FindRange(Pass):
    """The range of a tensor whose producer cannot publish it."""

    template = "find_range"

    input: In  # f32, whole
    range: Range
    size: Size

    def workgroups(self) -> int:
        return ceil_div(self.size, 4096)
