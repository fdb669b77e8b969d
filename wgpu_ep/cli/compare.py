"""`wgpu-ep compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wgpu_ep.cli import model_options as shared
from wgpu_ep.cli.common import AdapterOption, KernelOption, app, messages, progress, results, table

if TYPE_CHECKING:
    from wgpu_ep.parity.report import Report

_MOST_ROWS = 5


@app.command()
def compare(
    model: shared.ModelArgument,
    dim: shared.DimOption = None,
    seed: shared.SeedOption = 0,
    inputs: shared.InputsOption = None,
    text: shared.TextOption = None,
    tokenizer: shared.TokenizerOption = None,
    rtol: Annotated[
        float | None,
        typer.Option(help="The relative L2 error that a node may have.", show_default="1e-5"),
    ] = None,
    atol: Annotated[float, typer.Option(help="An absolute error allowed on top of that.")] = 0.0,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    fusion: shared.FusionOption = True,
    fallback: shared.FallbackOption = True,
    as_json: shared.JsonOption = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a page that plots the errors.", dir_okay=False)
    ] = None,
    save_failure: Annotated[
        Path | None,
        typer.Option(help="Write the node at fault as a model with its inputs.", file_okay=False),
    ] = None,
) -> None:
    """Check every node against onnxruntime, and name the first at fault.

    Exits with 0 for agreement, 1 for a mismatch and 2 for an error.
    """
    from wgpu_ep.graph.load import load_model
    from wgpu_ep.parity.compare import compare as compare_model

    choice = shared.InputChoice(dim, seed, inputs, text, tokenizer)
    shared.refuse_overwrite(model, html, save_failure and save_failure / "model.onnx")
    shared.silence_fallback()
    with progress() as step:
        report = compare_model(
            model,
            choice.inputs(load_model(model).model, model),
            rtol=rtol,
            atol=atol,
            options=shared.provider_options(adapter, kernel, fusion),
            fallback=fallback,
            progress=step,
        )
    if as_json:
        print(report.to_json())
    else:
        _print_report(report)
    if html:
        html.write_text(report.to_html(), encoding="utf-8", errors="backslashreplace")
        messages().print(f"Wrote {html}", soft_wrap=True)
    if save_failure and report.fault:
        report.save_failure(save_failure)
        messages().print(f"Wrote the node at fault to {save_failure}", soft_wrap=True)
    raise typer.Exit(0 if report.passed else 1)


def _print_report(report: Report) -> None:
    from wgpu_ep.parity.report import OUTPUT_COLUMNS, figure

    console = results()
    console.print(report.verdict, style="bold green" if report.passed else "bold red")
    if report.fault:
        console.print(shared.labelled(report.fault_details()))
    console.print()
    console.print(shared.labelled(report.setting()))

    faults = [check for check in report.nodes if not check.agrees]
    inexact = [check for check in report.nodes if check.distance.differing]
    inexact.sort(key=lambda check: -check.distance.relative_l2)
    if checks := (faults or inexact)[:_MOST_ROWS]:
        numeric = "max-abs", "rel. L2", "limit"
        grid = table("at fault" if faults else "least exact", "operator", *numeric, numeric=numeric)
        for check in checks:
            figures = check.distance.max_abs, check.distance.relative_l2, check.limit.relative_l2
            grid.add_row(check.node, check.operator, *map(figure, figures))
        console.print()
        console.print(grid)

    grid = table(*OUTPUT_COLUMNS, numeric=OUTPUT_COLUMNS[1:-1])
    for output, row in zip(report.outputs, report.output_rows(), strict=True):
        grid.add_row(*row, style=None if output.agrees else "red")
    console.print()
    console.print(grid)
    console.print(report.floor_note(), style="dim")
