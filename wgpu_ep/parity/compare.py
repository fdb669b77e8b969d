"""Holds a model on the GPU against onnxruntime: node by node, then end to end."""

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError, LimitError, UnsupportedError
from wgpu_ep.feeds import FeedChecker
from wgpu_ep.graph.load import ModelSource, load_model
from wgpu_ep.options import CPU_PROVIDER, PROVIDER
from wgpu_ep.parity.distance import is_numeric, measure
from wgpu_ep.parity.inputs import make_test_inputs
from wgpu_ep.parity.judge import Judge, Tolerance
from wgpu_ep.parity.noise import probes
from wgpu_ep.parity.reference import Reference
from wgpu_ep.parity.report import NodeCheck, NodeName, OutputCheck, Report, some
from wgpu_ep.parity.stepper import Stepper
from wgpu_ep.session import InferenceSession

_PROBES = 8
# The worst of a few probes is a poor bound on a small output, so a failure has to outlast more.
_MOST_PROBES = 64


def compare(
    model: ModelSource,
    inputs: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    options: Mapping[str, Any] | None = None,
    fallback: bool = True,
    progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Check every node and output of a model against onnxruntime's CPU provider.

    Without `inputs`, seeded ones are made at the sizes in `dims`. `options` are the provider's.
    Without `fallback`, a node that the GPU cannot run is an error.
    """
    tolerance = Tolerance(rtol, atol)
    if inputs is not None and dims:
        raise InputError("give either inputs or dims, not both")
    progress("Loading the model")
    loaded = load_model(model)
    if inputs is None:
        inputs = make_test_inputs(loaded.model, dims or {}, seed)
    feeds = {v.name or "": a for v, a in FeedChecker(loaded.model.graph).check(inputs).items()}

    if others := [name for name, feed in feeds.items() if not isinstance(feed, np.ndarray)]:
        raise InputError(f"input {others[0]!r} is not an array, so the model cannot be compared")

    def open_session(**changes: str) -> InferenceSession:
        ours = PROVIDER, {**(options or {}), **changes}
        return InferenceSession(model, providers=[ours, *[CPU_PROVIDER] * fallback])

    with open_session() as session:
        # First, because its errors name the input or the node that is wrong.
        progress("Running it on the GPU")
        results = session.run(None, feeds)
        progress("Running it on onnxruntime")
        reference = Reference(loaded, feeds)
        nodes = reference.graph.nodes
        progress(f"Checking {len(nodes)} nodes")
        checks = _check_nodes(session, reference, tolerance, range(len(nodes)))
    adapter, kernel = str(session.device.adapter), session.device.kernel
    on_cpu = [b.source.name for part in session.partitions for b in part.nodes if b.refusal]
    fused = session.options.fusion == "on"
    del session  # with its copy of the weights

    fault, only_fused = _first_fault(checks), False
    if fault and len(fault.group) > 1 and fused:
        progress("Narrowing the fault, with fusion off")
        # A model may need its rewrites to run at all. The group then stays the answer.
        with contextlib.suppress(UnsupportedError, LimitError), open_session(fusion="off") as plain:
            plain.run(None, feeds)
            narrowed = _first_fault(_check_nodes(plain, reference, tolerance, fault.group))
            # The passes to look at are those of the plan that really runs.
            fault, only_fused = replace(narrowed or fault, passes=fault.passes), narrowed is None

    progress("Measuring the noise floor")
    outputs, count = _check_outputs(results, reference, tolerance, patient=fault is None)
    notes = reference.notes
    if others := [
        name for name in reference.graph.outputs if not is_numeric(reference.values[name])
    ]:
        notes = [*notes, f"Outputs that are not arrays of numbers were left out: {some(others)}"]
    return Report(
        model=loaded.label,
        adapter=adapter,
        kernel=kernel,
        inputs={name: array.shape for name, array in feeds.items()},
        graph=[NodeName(node.proto.name, node.proto.op_type) for node in nodes],
        nodes=checks,
        outputs=outputs,
        fault=fault,
        only_fused=only_fused,
        on_cpu=on_cpu,
        probes=count,
        notes=notes,
        _save=functools.partial(reference.save, fault.group, fault.value) if fault else None,
    )


def _check_nodes(
    session: InferenceSession, reference: Reference, tolerance: Tolerance, positions: Container[int]
) -> list[NodeCheck]:
    """Judge the nodes at these positions of the graph. The session has run once."""
    checks: dict[str, NodeCheck] = {}
    used = reference.graph.used_values()
    on_gpu = [part for part in session.partitions if part.provider == PROVIDER]
    for part, program in zip(on_gpu, session.programs, strict=True):
        named = {value.name or "": value for value in part.inputs}
        if any(name not in reference.values for name in named):
            raise UnsupportedError(
                "a value that a rewrite made passes through a CPU partition, and onnxruntime "
                "has no counterpart to it; compare with fusion off"
            )
        feeds = {
            value: reference.values[name]
            for name, value in named.items()
            if name in reference.feeds or not value.is_initializer()
        }
        expected = {name: reference.computed[name] for name in used if name not in named}
        judge = Judge(reference, tolerance, given=named)
        with program.device.using():
            replay, tape = program.prepare(feeds, part.outputs)
            for sample in Stepper(replay, tape, part.outputs, expected).samples():
                if reference.graph.producers[sample.name].position in positions:
                    checks[sample.name] = judge.check(sample)
                else:
                    judge.skip(sample)
    return [checks[name] for name in used if name in checks]


def _first_fault(checks: Sequence[NodeCheck]) -> NodeCheck | None:
    return next((check for check in checks if not check.agrees), None)


def _check_outputs(
    results: Sequence[Array], reference: Reference, tolerance: Tolerance, patient: bool
) -> tuple[list[OutputCheck], int]:
    """Also gives the number of probes that the floor was measured with."""
    graph = reference.graph
    ours = {
        n: result for n, result in zip(graph.outputs, results, strict=True) if is_numeric(result)
    }
    theirs = {name: reference.values[name] for name in ours}
    distances = {name: measure(ours[name], theirs[name]) for name in ours}
    operands = list(filter(is_numeric, reference.values.values()))
    limits = {name: tolerance.limit(distances[name], theirs[name], operands) for name in ours}
    floors, count = dict.fromkeys(ours, 0.0), 0
    computed = [name for name in ours if name in graph.producers]
    noise = probes(reference, graph.nodes, computed)
    while computed and count < (_MOST_PROBES if patient else _PROBES):
        count += 1
        for name, moved in zip(computed, next(noise), strict=True):
            limits[name] = limits[name].widened(moved)
            floors[name] = max(floors[name], 0.0 if moved.problem else moved.relative_l2)
        if count >= _PROBES and all(limits[name].admits(distances[name]) for name in ours):
            break
    checks = [
        OutputCheck(
            name,
            theirs[name].shape,
            distance,
            floors[name],
            limits[name],
            limits[name].admits(distance),
            None if distance.problem else _same_top(name, ours[name], theirs[name]),
        )
        for name, distance in distances.items()
    ]
    return checks, count


def _same_top(name: str, actual: Array, expected: Array) -> float | None:
    if "logits" not in name.lower() or expected.ndim == 0 or expected.size == 0:
        return None
    return float((actual.argmax(-1) == expected.argmax(-1)).mean())
