"""What a comparison found."""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from wgpu_ep.errors import InputError
from wgpu_ep.parity.distance import Distance, Limit
from wgpu_ep.tensor import describe

OUTPUT_COLUMNS = "output", "max-abs", "rel. L2", "floor", "cosine", "top-1", "verdict"


def figure(number: float) -> str:
    return f"{number:.1e}" if 0 < number < math.inf else "-" if number else "0"


class NodeName(NamedTuple):
    name: str
    operator: str


@dataclass(frozen=True)
class NodeCheck:
    """One value, computed on the GPU from onnxruntime's inputs."""

    node: str  # its producer
    operator: str
    value: str
    position: int  # of the producer in `Report.graph`
    group: tuple[int, ...]  # the positions of all nodes that ran as one to give it
    passes: tuple[str, ...]  # none for a view, or for work on the host
    distance: Distance
    limit: Limit
    agrees: bool
    ties: int = 0  # elements that a quantizer rounded the other way at a tie
    sensitive: bool = False  # the limit was widened to onnxruntime's own noise in this group


@dataclass(frozen=True)
class OutputCheck:
    """A graph output of an ordinary run, in which rounding builds up from node to node."""

    name: str
    shape: tuple[int, ...]
    distance: Distance
    floor: float  # the greatest relative L2 by which a probe moved onnxruntime's own result
    limit: Limit
    agrees: bool
    same_top: float | None = None  # for logits, the share of rows with the same greatest element


@dataclass(frozen=True)
class Report:
    model: str
    adapter: str
    kernel: str
    inputs: dict[str, tuple[int, ...]]
    graph: list[NodeName]  # every node, in order
    nodes: list[NodeCheck]  # in the order of the graph
    outputs: list[OutputCheck]
    fault: NodeCheck | None  # the first node at fault
    only_fused: bool  # the nodes of the fault's group agree when they run one by one
    on_cpu: list[str]  # the nodes that the GPU refused, which are not checked
    probes: int
    notes: list[str]
    _save: Callable[[Path], None] | None = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return self.fault is None and all(output.agrees for output in self.outputs)

    @property
    def covered(self) -> int:
        """How many nodes stand behind a value that was checked."""
        return len({position for check in self.nodes for position in check.group})

    @property
    def verdict(self) -> str:
        if self.fault:
            return f"MISMATCH at node {self.fault.node!r} ({self.fault.operator})"
        if wrong := [output.name for output in self.outputs if not output.agrees]:
            return f"MISMATCH in output {wrong[0]!r}, although every node agrees"
        if self.on_cpu:
            return f"AGREES with onnxruntime, but {len(self.on_cpu)} of the nodes ran on the CPU"
        return "AGREES with onnxruntime, at every node and every output"

    def fault_details(self) -> list[tuple[str, str]]:
        """Labelled lines on the first node at fault."""
        if (fault := self.fault) is None:
            return []
        distance, limit = fault.distance, fault.limit
        lines = [("value", fault.value), ("passes", ", ".join(fault.passes) or "none")]
        if len(fault.group) > 1:
            lines.append(("fused from", some([self.graph[at].name for at in fault.group], 8)))
        if self.only_fused:
            lines.append(("unfused", "it agrees, so suspect fusion, a rewrite or buffer reuse"))
        if distance.problem:
            lines.append(("problem", distance.problem))
        if math.isfinite(distance.max_abs):
            lines += [
                (
                    "relative L2",
                    f"{figure(distance.relative_l2)}, limit {figure(limit.relative_l2)}",
                ),
                ("max-abs", f"{figure(distance.max_abs)}, limit {figure(limit.max_abs)}"),
            ]
        if worst := distance.worst:
            where = f"{describe(worst.index)} is {worst.actual:.9g}"
            lines.append(("worst element", f"{where}, but should be {worst.expected:.9g}"))
        return lines

    def summary(self) -> str:
        """What was checked, and what was let through."""
        text = f"{len(self.nodes)} values checked, from {self.covered} of {len(self.graph)} nodes"
        counts = {
            "at fault": sum(not check.agrees for check in self.nodes),
            "within onnxruntime's own noise only": sum(check.sensitive for check in self.nodes),
            "elements rounded the other way at a tie": sum(check.ties for check in self.nodes),
        }
        return "; ".join([text, *(f"{count} {what}" for what, count in counts.items() if count)])

    def setting(self) -> list[tuple[str, str]]:
        """Labelled lines on what was compared."""
        shapes = [f"{name} {describe(shape)}" for name, shape in self.inputs.items()]
        lines = [
            ("model", self.model),
            ("device", f"{self.adapter}, kernel {self.kernel}"),
            ("inputs", some(shapes)),
            ("nodes", self.summary()),
        ]
        lines += [("on the CPU", some(self.on_cpu))] * bool(self.on_cpu)
        return lines + [("note", note) for note in self.notes]

    def floor_note(self) -> str:
        return (
            f"The floor is how far rounding moved onnxruntime's own output in {self.probes} probes."
            " An output fails above twice that, which catches wiring errors only."
        )

    def output_rows(self) -> list[tuple[str, ...]]:
        """The cells under OUTPUT_COLUMNS."""
        return [
            (
                output.name,
                *(figure(each) for each in (output.distance.max_abs, output.distance.relative_l2)),
                figure(output.floor),
                "-" if output.distance.problem else f"{output.distance.cosine:.6f}",
                "-" if output.same_top is None else f"{output.same_top:.0%}",
                "ok" if output.agrees else f"FAIL {output.distance.problem or ''}".strip(),
            )
            for output in self.outputs
        ]

    def __str__(self) -> str:
        details = (f"  {label}: {text}" for label, text in self.fault_details())
        return "\n".join([self.verdict, *details, self.summary()])

    def to_json(self) -> str:
        """Strict JSON: a NaN or an infinity is written as a string."""
        head = {"passed": self.passed, "verdict": self.verdict, "covered": self.covered}
        body = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        loose = json.dumps(head | body, default=asdict)
        strict: Any = json.loads(loose, parse_constant=str)
        return json.dumps(strict, indent=2)

    def to_html(self) -> str:
        """One self-contained page, which plots the error along the graph."""
        from wgpu_ep.parity.page import render_page

        return render_page(self)

    def save_failure(self, folder: str | os.PathLike[str]) -> None:
        """Write the node at fault as model.onnx, with its inputs in test_data_set_0."""
        if self._save is None:
            raise InputError("no node is at fault, so there is nothing to save")
        self._save(Path(folder))


def some(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return ", ".join(names[:most]) + more or "none"
