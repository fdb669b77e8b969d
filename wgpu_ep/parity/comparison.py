"""Holds a model on the GPU against onnxruntime: node by node, then end to end."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import LimitError, UnsupportedError
from wgpu_ep.feeds import FeedChecker
from wgpu_ep.graph.load import ModelSource, load_model
from wgpu_ep.options import PROVIDER
from wgpu_ep.parity.distance import measure
from wgpu_ep.parity.inputs import make_test_inputs
from wgpu_ep.parity.judge import Judge, Tolerance
from wgpu_ep.parity.noise import probes
from wgpu_ep.parity.reference import Reference
from wgpu_ep.parity.report import NodeCheck, NodeName, OutputCheck, Report
from wgpu_ep.parity.stepper import Sample, Stepper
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
    progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Check every node and output of a model against onnxruntime's CPU provider.

    Without `inputs`, seeded ones are made at the sizes in `dims`. `options` are the provider's.
    """
    tolerance = Tolerance(rtol, atol)
    progress("Loading the model")
    loaded = load_model(model)
    if inputs is None:
        inputs = make_test_inputs(loaded.model, dims or {}, seed)
    feeds = {v.name or "": a for v, a in FeedChecker(loaded.model.graph).check(inputs).items()}

    with InferenceSession(model, providers=[(PROVIDER, options or {})]) as session:
        # First, because it refuses some inputs on which onnxruntime would end the process.
        progress("Running it on the GPU")
        results = session.run(None, feeds)
        progress("Running it on onnxruntime")
        reference = Reference(loaded, feeds)
        progress(f"Checking {len(reference.graph.nodes)} nodes")
        judge = Judge(reference, tolerance)
        with _samples(session, feeds, reference) as samples:
            checks = sorted(map(judge.check, samples), key=lambda check: check.position)

    first = next((check for check in checks if not check.agrees), None)
    fault, only_fused = first, False
    if first and len(first.group) > 1 and session.options.fusion == "on":
        progress("Narrowing the fault, with fusion off")
        unfused = [(PROVIDER, {**(options or {}), "fusion": "off"})]
        # A model may need its rewrites to run at all. The group then stays the answer.
        with (
            contextlib.suppress(UnsupportedError, LimitError),
            InferenceSession(model, providers=unfused) as plain,
            _samples(plain, feeds, reference) as samples,
        ):
            narrowed = _narrow(first, samples, reference, tolerance)
            fault, only_fused = narrowed or first, narrowed is None

    progress("Measuring the noise floor")
    outputs, count = _check_outputs(results, reference, tolerance, patient=fault is None)
    nodes = reference.graph.nodes
    return Report(
        model=loaded.label,
        adapter=str(session.device.adapter),
        kernel=session.device.kernel,
        inputs={name: array.shape for name, array in feeds.items()},
        graph=[NodeName(node.proto.name, node.proto.op_type) for node in nodes],
        nodes=checks,
        outputs=outputs,
        fault=fault,
        only_fused=only_fused,
        probes=count,
        notes=reference.notes,
        _save=fault and functools.partial(reference.save, fault.group, fault.value),
    )


@contextlib.contextmanager
def _samples(
    session: InferenceSession, feeds: Mapping[str, Array], reference: Reference
) -> Iterator[Iterator[Sample]]:
    graph = session.loaded.model.graph
    expected = {name: reference.computed[name] for name in reference.graph.used_values()}
    with session.device.using():
        replay, tape = session.program.prepare(FeedChecker(graph).check(feeds), graph.outputs)
        yield Stepper(replay, tape, graph.outputs, expected).samples()


def _narrow(
    fused: NodeCheck, samples: Iterator[Sample], reference: Reference, tolerance: Tolerance
) -> NodeCheck | None:
    """The first node of a group that is wrong when it runs by itself."""
    judge = Judge(reference, tolerance)
    for sample in samples:
        if reference.graph.producers[sample.name].position not in fused.group:
            judge.skip(sample)
        elif not (check := judge.check(sample)).agrees:
            return check
        elif sample.name == fused.value:
            break
    return None


def _check_outputs(
    results: Sequence[Array], reference: Reference, tolerance: Tolerance, patient: bool
) -> tuple[list[OutputCheck], int]:
    """Also gives the number of probes that the floor was measured with."""
    graph = reference.graph
    ours = dict(zip(graph.outputs, results, strict=True))
    theirs = {name: reference.values[name] for name in ours}
    distances = {name: measure(ours[name], theirs[name]) for name in ours}
    operands = list(reference.values.values())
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
