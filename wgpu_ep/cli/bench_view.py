"""The tables of `wgpu-ep bench`."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.console import Console

from wgpu_ep.cli.common import table

if TYPE_CHECKING:
    from wgpu_ep.bench.check import Check
    from wgpu_ep.bench.generate import GenerateReport
    from wgpu_ep.bench.kernels import KernelRow
    from wgpu_ep.bench.report import Entry, Machine
    from wgpu_ep.bench.timing import Timing
    from wgpu_ep.bench.whole_model import ModelReport

_MIB = 1 << 20
_LEGEND = "ratio: its time over ours. error: relative L2 from onnxruntime (ORT) on the CPU."


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, default=asdict))


def print_machine(console: Console, machine: Machine) -> None:
    tiles = "tuned" if machine.tuned else "default"
    opened = f"opened in {machine.open_ms:,.0f} ms"
    console.print(f"Adapter: {machine.adapter}")
    console.print(f"Kernel {machine.kernel}, {tiles} tiles, {opened}; {machine.cpus} logical CPUs")


def print_model_report(console: Console, report: ModelReport) -> None:
    _print_heading(console, report.model, report.machine, report.contenders)
    figures = "median ms", "spread", "ratio", "first call ms", "error"
    grid = table("shape", "contender", *figures, numeric=figures)
    failures = []
    for result in report.shapes:
        for position, row in enumerate(result.rows):
            cells = *_timing(row.timing), _ratio(row.ratio), _number(row.first_call_ms, ",.1f")
            grid.add_row("" if position else result.shape, row.contender, *cells, _error(row.check))
            if row.failure:
                failures.append(f"{row.contender} failed at {result.shape}: {row.failure}")
    console.print()
    console.print(grid)
    console.print(_LEGEND)
    for failure in failures:
        console.print(failure)
    _print_overheads(console, report)


def print_generate_report(console: Console, report: GenerateReport) -> None:
    _print_heading(console, report.model, report.machine, report.contenders)
    console.print(f"\nBatch {report.batch}, a prompt of {report.prompt}, {report.steps} steps")
    figures = "median ms", "spread", "ratio", "tokens/s", "error"
    grid = table("phase", "contender", *figures, numeric=figures)
    phases = {
        "prefill": [(row.prefill, row.prefill_ratio, report.prompt) for row in report.rows],
        "step": [(row.decode, row.decode_ratio, 1) for row in report.rows],
    }
    for phase, results in phases.items():
        for position, (timing, ratio, tokens) in enumerate(results):
            row = report.rows[position]
            speed = f"{1e3 * report.batch * tokens / timing.median_ms:,.1f}" if timing else "-"
            cells = *_timing(timing), _ratio(ratio), speed, _error(row.check)
            grid.add_row("" if position else phase, row.contender, *cells)
    console.print(grid)
    console.print(_LEGEND)
    for row in report.rows:
        if row.failure:
            console.print(f"{row.contender} failed: {row.failure}")
    costs = report.step_costs
    console.print(f"\nOur host time a step: {costs.host_ms:.3f} ms; new plans: {costs.plans_made}")
    for way, counts in (("to", costs.uploaded), ("from", costs.downloaded)):
        extremes = f"first {counts[0]:,}, last {counts[-1]:,}, most {max(counts):,}"
        console.print(f"Bytes {way} the GPU a step: {extremes}")


def print_kernel_rows(console: Console, machine: Machine, rows: Sequence[KernelRow]) -> None:
    print_machine(console, machine)
    first = rows[0].settings
    names = [name for name in first if any(row.settings[name] != first[name] for row in rows)]
    if shared := ", ".join(f"{name} {first[name]}" for name in first if name not in names):
        console.print(f"In every row: {shared}")
    sizes = [name for name in names if isinstance(first[name], int)]
    figures = "median us", "spread", "TOPS", "GB/s"
    grid = table(*names, "kernel", *figures, "digest", numeric=(*sizes, *figures))
    for row in rows:
        speeds = (
            _number(row.tops, ",.4f" if machine.software else ",.2f"),
            _number(row.gigabytes_a_second, ",.2f"),
        )
        digest = f"{row.digest} WRONG" if row.is_wrong else row.digest or "-"
        kernels = f"skipped: {row.skipped}" if row.skipped else ", ".join(row.kernels)
        cells = kernels, *_timing(row.timing, 1e3, ",.1f"), *speeds, digest
        grid.add_row(*(str(row.settings[name]) for name in names), *cells)
    console.print()
    console.print(grid)


def _print_heading(
    console: Console, model: str, machine: Machine, entries: Sequence[Entry]
) -> None:
    console.print(f"Model: {model}")
    print_machine(console, machine)
    grid = table("contender", "load ms", "placement", numeric=("load ms",))
    for entry in entries:
        note = f"failed: {entry.failure}" if entry.failure else entry.placement or ""
        grid.add_row(entry.name, _number(entry.load_ms, ",.0f"), note)
    console.print()
    console.print(grid)


def _print_overheads(console: Console, report: ModelReport) -> None:
    figures = "peak", "weights", "pool", "staging", "live activations", "peak/(weights+live)"
    grid = table("our GPU MiB", *figures, numeric=figures)
    for result in report.shapes:
        if use := result.memory:
            sizes = (f"{size / _MIB:,.1f}" for size in asdict(use).values())
            grid.add_row(result.shape, *sizes, f"{use.ratio:.2f}")
    if grid.rows:
        console.print()
        console.print(grid)
        console.print()
    if new := report.new_lengths:
        console.print(
            f"Host time at a repeated length: {new.repeated_ms:.2f} ms\n"
            f"At {len(new.lengths)} lengths never seen: {statistics.median(new.extra_ms):+.2f} ms "
            f"(median), {max(new.extra_ms):+.2f} ms (worst)\n"
            f"Plans made for them: {new.plans_made}; shaders compiled: {new.shaders_compiled}"
        )
    if report.run_model_extra_ms is not None:
        console.print(f"run_model over session.run: {report.run_model_extra_ms:+.2f} ms")


def _timing(timing: Timing | None, scale: float = 1, form: str = ",.2f") -> tuple[str, str]:
    if timing is None:
        return "-", "-"
    spread = f"{timing.spread:.0%}" if timing.calls > 1 else "-"
    return format(timing.median_ms * scale, form), spread


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _error(check: Check | None) -> str:
    if check is None:
        return "failed"
    distance = _number(check.distance, ".0e")
    if not check.passed:
        return f"WRONG {distance}"
    return f"inexact {distance}" if check.inexact else distance
