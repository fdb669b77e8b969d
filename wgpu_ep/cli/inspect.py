"""`wgpu-ep inspect`."""

import json
from collections import Counter
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from wgpu_ep.cli import model_options as shared
from wgpu_ep.cli.common import AdapterOption, KernelOption, app, progress, results, table
from wgpu_ep.graph.load import load_model
from wgpu_ep.inspection import OperatorUse, PlanSummary, count_operators, summarize_plan
from wgpu_ep.parity.report import some
from wgpu_ep.tensor import describe


@app.command()
def inspect(
    model: shared.ModelArgument,
    dim: shared.DimOption = None,
    seed: shared.SeedOption = 0,
    inputs: shared.InputsOption = None,
    text: shared.TextOption = None,
    tokenizer: shared.TokenizerOption = None,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    fusion: shared.FusionOption = True,
    as_json: shared.JsonOption = False,
) -> None:
    """Run a model once, and show its operators, fusions, passes and memory."""
    choice = shared.InputChoice(dim, seed, inputs, text, tokenizer)
    shared.silence_fallback()
    console = results()
    operators = count_operators(load_model(model).model.graph)
    if not as_json:  # at once, since it is what explains a model that cannot run
        console.print(_operator_table(operators))
    options = shared.provider_options(adapter, kernel, fusion)
    with progress() as step, shared.open_session(model, options, fallback=True) as session:
        step("Running the model once")
        feeds = choice.inputs(session.loaded.model, model)
        session.run(None, feeds)
        shapes = {value.name: array.shape for value, array in session.feeds.check(feeds).items()}
        plan = summarize_plan(session)
    device = session.device
    if as_json:
        head = {"adapter": str(device.adapter), "kernel": device.kernel, "inputs": shapes}
        print(json.dumps(head | {"operators": operators} | vars(plan), default=asdict, indent=2))
        return
    _print_plan(console, plan)
    memory = plan.memory
    lines = [
        ("device", f"{device.adapter}, kernel {device.kernel}"),
        ("inputs", some([f"{name} {describe(shape)}" for name, shape in shapes.items()])),
        ("placement", ", then ".join(f"{p.nodes} on the {p.provider}" for p in plan.placement)),
        ("passes", str(len(plan.passes))),
        ("weights", _size(memory.weights)),
        ("scratch", f"{_size(memory.scratch)}, of which at most {_size(memory.live)} is in use"),
        ("peak", f"{_size(memory.peak)}, with {_size(memory.staging)} for reading results back"),
    ]
    console.print(shared.labelled(lines))


def _operator_table(operators: list[OperatorUse]) -> Table:
    grid = table("operator", "nodes", "on the GPU", numeric=("nodes",))
    for use in operators:
        reason = "no" if use.refusal == use.operator else f"no: {use.refusal}"
        cells = use.operator, str(use.nodes), reason if use.refusal else "yes"
        grid.add_row(*cells, style="red" if use.refusal else None)
    return grid


def _print_plan(console: Console, plan: PlanSummary) -> None:
    on_cpu = table("on the CPU because of", "nodes", "first", numeric=("nodes",))
    refused = {node: why for part in plan.placement for node, why in part.refused.items()}
    first = {reason: node for node, reason in reversed(refused.items())}
    for reason, count in Counter(refused.values()).most_common():
        on_cpu.add_row(reason, str(count), first[reason])

    fusions = table("fused", "into", "times", numeric=("times",))
    for fusion in plan.fusions:
        fusions.add_row(" + ".join(fusion.operators), fusion.into, str(fusion.count))

    passes = table("#", "kernel", "stage", "grid", "nodes", numeric=("#", "grid"))
    for number, each in enumerate(plan.passes):
        workgroups = "x".join(map(str, each.grid))
        passes.add_row(str(number), each.kernel, each.stage, workgroups, some(each.nodes, 2))

    for grid in (on_cpu, fusions, passes):
        if grid.row_count:
            console.print()
            console.print(grid)
    console.print()


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
