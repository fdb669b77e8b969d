"""`wgpu-ep tune`."""

from typing import Annotated

import typer

from wgpu_ep.cli import bench_view
from wgpu_ep.cli.bench_options import RoundsOption, RuntimeOption, choose_device
from wgpu_ep.cli.common import AdapterOption, KernelOption, app, progress, results, table


@app.command()
def tune(
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the default tiles.")] = False,
    save: Annotated[bool, typer.Option(help="Keep the winners for later sessions.")] = True,
    rounds: RoundsOption = None,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    runtime: RuntimeOption = "auto",
) -> None:
    """Time the tiles of the integer matmul on this adapter, and remember the fastest."""
    from wgpu_ep.bench.report import Machine
    from wgpu_ep.bench.tuner import run_contest
    from wgpu_ep.devices import open_device
    from wgpu_ep.ops.matmul_tiles import size_class
    from wgpu_ep.tuning import save_tuning, tuning_file

    options, defaults = choose_device(adapter, kernel, runtime)
    machine, device, console = Machine.open(options), open_device(options), results()
    if reset:
        tuning_file(device.adapter, device.kernel).unlink(missing_ok=True)
        console.print(f"{device.adapter} uses the default tiles for kernel {device.kernel}.")
        return

    contests = []
    with progress() as step:
        for rows in defaults.tuned_rows:
            step(f"Timing each tile at {rows} rows")
            contest = run_contest(rows, defaults.tuned_width, options, rounds or defaults.rounds)
            contests.append(contest)

    figures = "rows", "us", "over default"
    grid = table("rows", "tile", "us", "over default", "", numeric=figures)
    for contest in contests:
        usual = contest.milliseconds[contest.default]
        for place, (tile, time) in enumerate(contest.milliseconds.items()):
            marks = ["default"] * (tile == contest.default) + ["chosen"] * (tile == contest.winner)
            cells = tile, f"{time * 1e3:,.1f}", f"{time / usual:.2f}x", ", ".join(marks)
            grid.add_row("" if place else str(contest.rows), *cells)
    bench_view.print_machine(console, machine)
    console.print()
    console.print(grid)
    if save:
        winners = {size_class(c.rows): c.winner for c in contests if c.winner != c.default}
        path = save_tuning(device.adapter, device.kernel, winners)
        console.print(f"\nChanges from the defaults: {len(winners)}. Saved in {path}")
