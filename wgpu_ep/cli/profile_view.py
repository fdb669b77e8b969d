"""`--profile`, which `run`, `bench` and `demo` share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from wgpu_ep.cli.common import table

if TYPE_CHECKING:
    from wgpu_ep.profiling import Profile, Total

DEFAULT_TRACE = Path("wgpu-ep-trace.json")
_MOST_NODES = 12

ProfileOption = Annotated[
    bool, typer.Option("--profile", help="Break a call down by stage and node, and write a trace.")
]
TraceOption = Annotated[
    Path, typer.Option(help="Where --profile writes its Chrome trace.", dir_okay=False)
]


def report_profile(console: Console, profile: Profile, trace: Path = DEFAULT_TRACE) -> None:
    print_profile(console, profile)
    save_trace(console, [profile], trace)


def save_trace(console: Console, profiles: Sequence[Profile], trace: Path) -> None:
    from wgpu_ep.profiling import write_trace

    write_trace(profiles, trace)
    console.print(f"Wrote {trace}; open it in Perfetto or chrome://tracing.")


def print_profile(console: Console, profile: Profile, title: str = "Profile") -> None:
    host = ", ".join(f"{name} {s * 1e3:.2f}" for name, s in profile.host_seconds().items())
    console.print(f"\n{title} on {profile.adapter}\nHost, ms: {host}")
    if not profile.dispatches:
        console.print("GPU: no times, since the device has no timestamps or nothing ran on it.")
        return
    console.print(
        f"GPU, ms: {profile.gpu_seconds * 1e3:.3f} in {len(profile.dispatches)} dispatches"
    )
    nodes = profile.by_node()
    title = "node" if len(nodes) <= _MOST_NODES else f"node (slowest {_MOST_NODES} of {len(nodes)})"
    for heading, totals in (("stage", profile.by_stage()), (title, nodes[:_MOST_NODES])):
        console.print()
        console.print(_totals_table(heading, totals, profile.gpu_seconds))


def _totals_table(heading: str, totals: Sequence[Total], whole: float) -> Table:
    numeric = ("ms", "share", "dispatches")
    grid = table(heading, *numeric, "kernels", numeric=numeric)
    for total in totals:
        share = f"{total.seconds / whole:.1%}" if whole else "-"
        figures = f"{total.seconds * 1e3:.3f}", share, str(total.dispatches)
        grid.add_row(total.name, *figures, ", ".join(total.kernels))
    return grid
