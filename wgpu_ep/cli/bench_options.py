"""The options that the benchmark commands share, and the lists that they take."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from wgpu_ep.errors import InputError
from wgpu_ep.options import Kernel, Options

if TYPE_CHECKING:
    from wgpu_ep.bench.contenders import Lineup
    from wgpu_ep.bench.sweeps import Defaults

Word = TypeVar("Word", bound=str)

ModelArgument = Annotated[
    str, typer.Argument(help="An ONNX file, or a seeded model such as minilm or distilgpt2.")
]
FormOption = Annotated[str | None, typer.Option(help="The form of a seeded model, such as q4.")]
AlsoOption = Annotated[
    list[Path] | None,
    typer.Option(help="A further file to time. Repeatable.", exists=True, dir_okay=False),
]
PeersOption = Annotated[
    str | None,
    typer.Option(
        help="A list from cpu, webgpu, webgpu-float32, webgpu-float16 and torch, or none.",
        show_default="all that are available",
    ),
]
RoundsOption = Annotated[
    int | None, typer.Option(min=1, help="Turns for each thing timed.", show_default="by adapter")
]
RuntimeOption = Annotated[str, typer.Option(help="wgpu or dawn.")]
PlotOption = Annotated[Path | None, typer.Option(help="Draw the times to a .png, .svg or .pdf.")]


def choose_device(adapter: str, kernel: Kernel, runtime: str) -> tuple[Options, Defaults]:
    from wgpu_ep.bench import sweeps
    from wgpu_ep.devices import choose_adapter

    options = Options.parse({"adapter": adapter, "kernel": kernel, "runtime": runtime})
    return options, sweeps.SOFTWARE if choose_adapter(adapter).is_software else sweeps.HARDWARE


def line_up(
    model: str, form: str | None, also: list[Path] | None, peers: str | None, options: Options
) -> Lineup:
    from wgpu_ep.bench.contenders import PEERS, Lineup

    chosen = None if peers is None else [] if peers == "none" else words("--peers", peers, PEERS)
    return Lineup(model, form, also or (), chosen, options)


def words(option: str, text: str, choices: Sequence[Word]) -> list[Word]:
    known: dict[str, Word] = {choice: choice for choice in choices}
    given = [word.strip() for word in text.split(",")]
    if any(word not in known for word in given):
        raise InputError(f"{option} is {text!r}; give a list from {', '.join(choices)}")
    return [known[word] for word in dict.fromkeys(given)]


def shape_list(option: str, text: str, example: str) -> list[tuple[int, ...]]:
    """A list such as 1x16,8x128, whose items have as many sizes as those of `example`."""
    rank = example.partition(",")[0].count("x") + 1
    try:
        shapes = [tuple(map(int, item.split("x"))) for item in text.split(",")]
    except ValueError:
        shapes = [()]
    if any(len(shape) != rank or min(shape) < 1 for shape in shapes):
        raise InputError(f"{option} is {text!r}; give positive sizes, such as {example}")
    return list(dict.fromkeys(shapes))


def size_list(option: str, text: str | None, default: Sequence[int]) -> list[int]:
    return list(default) if text is None else [n for (n,) in shape_list(option, text, "1,8")]
