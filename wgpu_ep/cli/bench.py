"""`wgpu-ep bench`: whole models, generation, and the matmul and attention kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from typer.core import TyperGroup

from wgpu_ep.cli import bench_view
from wgpu_ep.cli.bench_options import (
    AlsoOption,
    FormOption,
    ModelArgument,
    PeersOption,
    PlotOption,
    RoundsOption,
    RuntimeOption,
    choose_device,
    line_up,
    shape_list,
    size_list,
    words,
)
from wgpu_ep.cli.common import AdapterOption, KernelOption, app, messages, progress, results
from wgpu_ep.cli.model_options import JsonOption, refuse_overwrite
from wgpu_ep.cli.profile_view import (
    DEFAULT_TRACE,
    ProfileOption,
    TraceOption,
    print_profile,
    save_trace,
)
from wgpu_ep.errors import InputError
from wgpu_ep.options import Options

if TYPE_CHECKING:
    from wgpu_ep.bench.cases import Case
    from wgpu_ep.bench.contenders import Lineup
    from wgpu_ep.profiling import Profile


class _ModelByDefault(TyperGroup):
    """`bench FILE` is short for `bench model FILE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = not args or args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if named else ["model", *args])


bench = typer.Typer(cls=_ModelByDefault, no_args_is_help=True)
app.add_typer(bench, name="bench", help="Time a model (`bench MODEL`), generation or a kernel.")


@bench.command("model")
def whole_model(
    model: ModelArgument,
    shapes: Annotated[str | None, typer.Option(help="Batch x length, as in 1x16,8x128.")] = None,
    batch: Annotated[str | None, typer.Option(help="Batches, each with every length.")] = None,
    length: Annotated[str | None, typer.Option(help="Lengths, as in 16,128.")] = None,
    form: FormOption = None,
    also: AlsoOption = None,
    peers: PeersOption = None,
    rounds: RoundsOption = None,
    overheads: Annotated[
        bool, typer.Option(help="Measure memory, new lengths and run_model too.")
    ] = True,
    profile: ProfileOption = False,
    trace: TraceOption = DEFAULT_TRACE,
    plot: PlotOption = None,
    as_json: JsonOption = False,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    runtime: RuntimeOption = "auto",
) -> None:
    """Time whole calls beside onnxruntime. The word `model` may be left out."""
    from wgpu_ep.bench.plot import draw
    from wgpu_ep.bench.whole_model import bench_model

    options, defaults = choose_device(adapter, kernel, runtime)
    lineup = line_up(model, form, also, peers, options)
    wanted = [] if shapes is None else shape_list("--shapes", shapes, "1x16,8x128")
    if batch is not None or length is not None:
        lists = size_list("--batch", batch, [1]), size_list("--length", length, [128])
        wanted += itertools.product(*lists)
    _require_writable(lineup, plot, trace)
    profiles: dict[str, Profile] = {}
    with progress() as step:
        report = bench_model(
            lineup,
            [(shape[0], shape[1]) for shape in wanted or defaults.shapes],
            rounds or defaults.rounds,
            overheads=overheads,
            profiles=profiles if profile else None,
            progress=step,
        )
    if as_json:
        bench_view.print_json(report)
    else:
        bench_view.print_model_report(results(), report)
    _report_profiles(profiles, trace, as_json)
    if plot:
        panels = {r.shape: {row.contender: row.timing for row in r.rows} for r in report.shapes}
        draw(plot, f"{model}\n{report.machine.adapter}", panels)
    raise typer.Exit(0 if report.is_right else 1)


@bench.command()
def generate(
    model: ModelArgument = "distilgpt2",
    prompt: Annotated[int | None, typer.Option(min=1, help="Tokens to prefill.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Tokens to decode.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences at a time.")] = 1,
    form: FormOption = None,
    also: AlsoOption = None,
    peers: PeersOption = None,
    rounds: RoundsOption = None,
    profile: ProfileOption = False,
    trace: TraceOption = DEFAULT_TRACE,
    plot: PlotOption = None,
    as_json: JsonOption = False,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    runtime: RuntimeOption = "auto",
) -> None:
    """Time a decoder's prefill and steps beside onnxruntime, all with IO binding."""
    from wgpu_ep.bench.generate import bench_generate
    from wgpu_ep.bench.plot import draw

    options, defaults = choose_device(adapter, kernel, runtime)
    lineup = line_up(model, form, also, peers, options)
    _require_writable(lineup, plot, trace)
    profiles: dict[str, Profile] = {}
    counts = prompt or defaults.prompt, steps or defaults.steps, rounds or defaults.rounds
    with progress() as step:
        report = bench_generate(
            lineup, batch, *counts, profiles=profiles if profile else None, progress=step
        )
    if as_json:
        bench_view.print_json(report)
    else:
        bench_view.print_generate_report(results(), report)
    _report_profiles(profiles, trace, as_json)
    if plot:
        panels = {
            f"prefill {batch}x{report.prompt}": {r.contender: r.prefill for r in report.rows},
            "one decode step": {r.contender: r.decode for r in report.rows},
        }
        draw(plot, f"{model}\n{report.machine.adapter}", panels)
    raise typer.Exit(0 if report.is_right else 1)


@bench.command()
def matmul(
    shapes: Annotated[
        str | None, typer.Option(help="Rows x columns x depth, as in 128x3072x768.")
    ] = None,
    weights: Annotated[str, typer.Option(help="A list from int8, q8, q4 and float32.")] = "int8",
    rounds: RoundsOption = None,
    as_json: JsonOption = False,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    runtime: RuntimeOption = "auto",
) -> None:
    """Sweep the matmul kernel that this adapter gets at each shape."""
    from wgpu_ep.bench.cases import WeightType, matmul_case

    options, defaults = choose_device(adapter, kernel, runtime)
    types = words("--weights", weights, get_args(WeightType))
    sizes = defaults.products if shapes is None else shape_list("--shapes", shapes, "128x3072x768")
    cases = (matmul_case(m, n, k, each) for each in types for m, n, k in sizes)
    _sweep(cases, options, rounds or defaults.rounds, as_json)


@bench.command()
def attention(
    phase: Annotated[str, typer.Option(help="A list of phases.")] = "encode,prefill,verify,decode",
    batch: Annotated[str | None, typer.Option(help="Batches, as in 1,3,8.")] = None,
    length: Annotated[str | None, typer.Option(help="Numbers of keys, as in 128,4096.")] = None,
    head_size: Annotated[str | None, typer.Option(help="Head sizes, as in 64,576.")] = None,
    heads: Annotated[int, typer.Option(min=1, help="Query heads.")] = 12,
    kv_heads: Annotated[
        int | None, typer.Option(min=1, help="Key heads.", show_default="all to encode, else 1")
    ] = None,
    rounds: RoundsOption = None,
    as_json: JsonOption = False,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    runtime: RuntimeOption = "auto",
) -> None:
    """Sweep the attention kernel that this adapter gets in each phase."""
    from wgpu_ep.bench.cases import Phase, attention_case

    options, defaults = choose_device(adapter, kernel, runtime)
    if heads % (kv_heads or 1):
        raise InputError(f"{heads} query heads cannot share {kv_heads} key heads")
    batches = size_list("--batch", batch, defaults.batches)
    head_sizes = size_list("--head-size", head_size, defaults.head_sizes)
    settings = []
    for each in words("--phase", phase, get_args(Phase)):
        encodes = each == "encode"
        usual = defaults.encode_lengths if encodes else defaults.cache_lengths
        sizes = itertools.product(batches, size_list("--length", length, usual), head_sizes)
        settings += [(each, *size, heads, kv_heads or (heads if encodes else 1)) for size in sizes]
    _sweep(itertools.starmap(attention_case, settings), options, rounds or defaults.rounds, as_json)


def _require_writable(lineup: Lineup, plot: Path | None, trace: Path) -> None:
    """Before the timing, which can take minutes."""
    from wgpu_ep.bench.plot import require_drawable

    if plot:
        require_drawable(plot)
    for file in (Path(lineup.model), *lineup.also):
        refuse_overwrite(file, trace)


def _report_profiles(profiles: dict[str, Profile], trace: Path, as_json: bool) -> None:
    console = messages() if as_json else results()
    for subject, profile in profiles.items():
        print_profile(console, profile, f"Profile of {subject}")
    if profiles:
        save_trace(console, list(profiles.values()), trace)


def _sweep(cases: Iterable[Case], options: Options, rounds: int, as_json: bool) -> None:
    """`cases` is lazy, since one long cache can take gigabytes."""
    from wgpu_ep.bench.kernels import time_case
    from wgpu_ep.bench.report import Machine

    machine, rows = Machine.open(options), []
    with progress() as step:
        for case in cases:
            step("Timing " + " ".join(map(str, case.settings.values())))
            rows.append(time_case(case, options, rounds))
    if as_json:
        bench_view.print_json({"machine": machine, "rows": rows})
    else:
        bench_view.print_kernel_rows(results(), machine, rows)
    raise typer.Exit(1 if any(row.is_wrong for row in rows) else 0)
