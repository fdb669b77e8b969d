"""`wgpu-ep run`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from wgpu_ep.cli import model_options as shared
from wgpu_ep.cli.common import AdapterOption, KernelOption, app, messages, progress, results, table
from wgpu_ep.cli.profile_view import DEFAULT_TRACE, ProfileOption, TraceOption, report_profile
from wgpu_ep.errors import InputError
from wgpu_ep.parity.distance import is_numeric
from wgpu_ep.plan.nodes import describe_refusals
from wgpu_ep.tensor import describe

_PREVIEW = 4


@app.command()
def run(
    model: shared.ModelArgument,
    dim: shared.DimOption = None,
    seed: shared.SeedOption = 0,
    inputs: shared.InputsOption = None,
    text: shared.TextOption = None,
    tokenizer: shared.TokenizerOption = None,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    fusion: shared.FusionOption = True,
    fallback: shared.FallbackOption = True,
    save: Annotated[
        Path | None, typer.Option(help="Write the outputs to this .npz file.", dir_okay=False)
    ] = None,
    profile: ProfileOption = False,
    trace: TraceOption = DEFAULT_TRACE,
) -> None:
    """Run a model on the GPU, and show its outputs. Without inputs, seeded ones are made."""
    choice = shared.InputChoice(dim, seed, inputs, text, tokenizer)
    shared.refuse_overwrite(model, save, trace)
    shared.silence_fallback()
    options = shared.provider_options(adapter, kernel, fusion)
    with progress() as step, shared.open_session(model, options, fallback) as session:
        step("Running the model" + ("" if inputs or text else " on seeded inputs"))
        feeds = choice.inputs(session.loaded.model, model)
        arrays = session.run(None, feeds)
        timings = session.profile(feeds) if profile else None
    if refusals := describe_refusals(b for part in session.partitions for b in part.nodes):
        messages().print(f"These ran on the CPU:{refusals}", soft_wrap=True)

    outputs = dict(zip((output.name for output in session.get_outputs()), arrays, strict=True))
    grid = table("output", "type", "shape", "values")
    for name, value in outputs.items():
        grid.add_row(name, *_describe(value))
    console = results()
    console.print(grid)
    if save:
        _save(outputs, save)
        messages().print(f"Wrote {save}", soft_wrap=True)
    if timings:
        report_profile(console, timings, trace)


def _describe(value: Any) -> tuple[str, str, str]:
    if not isinstance(value, np.ndarray):  # a sequence or a map, from a node on the CPU
        return type(value).__name__, "-", "-"
    spec = ".5g" if value.dtype.kind == "f" else ""
    shown = [format(each, spec) for each in value.flat[:_PREVIEW].tolist()]
    more = " ..." if value.size > _PREVIEW else ""
    return str(value.dtype), describe(value.shape), " ".join(shown) + more


def _save(outputs: Mapping[str, Any], path: Path) -> None:
    """Not np.savez, which takes names as keywords and so cannot save an output called "file"."""
    for name, value in outputs.items():
        if not is_numeric(value):
            raise InputError(f"output {name!r} is not an array of numbers, so .npz cannot hold it")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
