"""Turns a pass into the declarations of its shader, its bindings and its uniform values.

Every name in the result is generated here or is a field of a pass class. None comes from a model.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from wgpu_ep import expression as tree
from wgpu_ep.dtypes import INT8, Kind, is_byte, to_device_bytes, word_kind
from wgpu_ep.expression import COLUMN, INDEX, ROW, Expr
from wgpu_ep.passes import Pass, Role, Takes
from wgpu_ep.target import Target
from wgpu_ep.tensor import Counters, Storage
from wgpu_ep.tracing import ceil_div, same

Access = Literal["read", "write", "atomic", "counters", "scalar"]


class Binding(NamedTuple):
    name: str
    access: Access
    element: str
    parts: int  # buffers that the tensor is split over


@dataclass(frozen=True)
class Shader:
    """Everything that decides a shader's text, and so the key of the pipeline cache."""

    template: str
    constants: tuple[tuple[str, Any], ...]
    present: tuple[tuple[str, bool], ...]
    bindings: tuple[Binding, ...]
    uniforms: tuple[tuple[str, Kind], ...]
    functions: tuple[str, ...]


@dataclass(frozen=True)
class Call:
    shader: Shader
    storages: list[Storage]  # one for each binding
    words: list[int]  # one for each uniform; the first is the number of workgroups


def count_parts(storage: Storage, target: Target) -> int:
    if storage.nbytes <= target.binding_bytes:
        return 1
    return int(ceil_div(storage.nbytes, target.binding_bytes))


def _is_scalar(storage: Storage) -> bool:
    """A single element is bound as a uniform, since storage bindings are scarce."""
    return same(storage.size, 1) and not isinstance(storage, Counters)


def fits(step: Pass, target: Target) -> bool:
    """Whether the device can bind everything that the pass touches."""
    loaded = {load.storage for load in step.loads}
    scalars = {storage for storage in loaded if _is_scalar(storage)}
    buffers = [*step.bound(Role.IN), *(loaded - scalars), *step.writes]
    parts = sum(count_parts(storage, target) for storage in buffers)
    return parts <= target.storage_buffers and len(scalars) < target.uniform_buffers


def build_call(step: Pass, target: Target) -> Call:
    return _Builder(step, target).call()


class _Builder:
    def __init__(self, step: Pass, target: Target) -> None:
        self._step, self._target = step, target
        self._bindings: list[Binding] = []
        self._storages: list[Storage] = []
        self._operands: dict[Storage, str] = {}
        self._uniforms: list[tuple[str, Kind]] = [("workgroups", "u32")]
        self._words = [step.workgroups()]

    def call(self) -> Call:
        constants, present, functions = [], [], []
        views = self._step.views()
        for name, role, value in self._step.entries():
            present.append((name, value is not None))
            if role is Role.CONSTANT:
                constants.append((name, value))
            elif value is None:
                continue
            elif isinstance(role, Takes):
                functions.append(self._function(name, role, value))
            elif role in (Role.SIZE, Role.REAL):
                self._uniform(name, "u32" if role is Role.SIZE else "f32", value)
            elif role is Role.RANGE:
                self._bind(name, "atomic", value.storage, "atomic<u32>")
            else:
                access: Access = "read" if role is Role.IN else "write"
                self._bind(name, access, value.storage, views.get(name))
        shader = Shader(
            self._step.template,
            tuple(constants),
            tuple(present),
            tuple(self._bindings),
            tuple(self._uniforms),
            tuple(functions),
        )
        return Call(shader, self._storages, self._words)

    def _bind(self, name: str, access: Access, storage: Storage, element: str | None) -> None:
        if access == "read" and isinstance(storage, Counters):
            # All counters share a buffer, which one dispatch cannot bind both ways.
            access = "counters"
        element = element or ("u32" if is_byte(storage.dtype) else word_kind(storage.dtype))
        self._bindings.append(Binding(name, access, element, count_parts(storage, self._target)))
        self._storages.append(storage)

    def _operand(self, storage: Storage, access: Access, element: str | None = None) -> str:
        if storage not in self._operands:
            self._operands[storage] = f"operand{len(self._operands)}"
            self._bind(self._operands[storage], access, storage, element)
        return self._operands[storage]

    def _uniform(self, name: str, kind: Kind, value: Any) -> str:
        if kind == "f32":
            value = np.array(value, np.float32)
        if isinstance(value, np.ndarray):
            widened = value.astype(np.int32) if is_byte(value.dtype) else value
            value = int(to_device_bytes(widened).view(np.uint32)[0])
        self._uniforms.append((name, kind))
        self._words.append(value)
        return f"u.{name}"

    def _function(self, name: str, takes: Takes, root: Expr) -> str:
        if COLUMN in takes.arguments:
            root = tree.substitute(root, self._row_or_column)
        names: dict[Expr, str] = {}
        lines: dict[str, str] = {}  # by right-hand side, so that equal subtrees are computed once
        statements = []
        for node in tree.walk(root):
            operands = [names[operand] for operand in node.operands]
            if isinstance(node, tree.Checked):
                faults = self._operand(node.storage, "atomic", "atomic<u32>")
                statements.append(
                    f"if !{operands[1]} {{ atomicMax(&{faults}[0], {operands[2]}); }}"
                )
                names[node] = operands[0]
                continue
            code = self._code(node, operands)
            if code not in lines:
                lines[code] = f"v{len(lines)}"
                statements.append(f"let {lines[code]} = {code};")
            names[node] = lines[code]
        signature = ", ".join(f"{argument.code}: {argument.kind}" for argument in takes.arguments)
        body = "".join(f"  {line}\n" for line in (*statements, f"return {names[root]};"))
        return f"fn {name}({signature}) -> {root.kind} {{\n{body}}}"

    def _code(self, node: Expr, operands: list[str]) -> str:
        if isinstance(node, tree.Parameter):
            return self._uniform(f"parameter{len(self._uniforms)}", node.kind, node.value)
        if not isinstance(node, tree.Load):
            return node.code.format(*operands)
        storage, address = node.storage, operands[0]
        name = self._operand(storage, "scalar" if _is_scalar(storage) else "read")
        if not is_byte(storage.dtype):
            return f"{name}({address})"
        unpack = "signed_byte" if storage.dtype == INT8 else "unsigned_byte"
        return f"{unpack}({name}({address} / 4u), {address})"

    def _row_or_column(self, node: Expr) -> Expr | None:
        """Integer division is slow, and the template knows the row and the column anyway."""
        if len(node.operands) != 2 or node.operands[0] is not INDEX:
            return None
        if not same(getattr(node.operands[1], "value", None), vars(self._step)["columns"]):
            return None
        return {"{0} / {1}": ROW, "{0} % {1}": COLUMN}.get(node.code)
