"""What the subcommands share: the terminal, and the options that choose a device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from wgpu_ep.options import Kernel

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.callback(help="Run ONNX models on any GPU through WebGPU.")(lambda: None)

AdapterOption = Annotated[
    str, typer.Option(help="A number from `wgpu-ep devices`, or part of an adapter's name.")
]
KernelOption = Annotated[Kernel, typer.Option(help="The integer matmul kernel.")]

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 10}


class _Console(Console):
    """Names from a model are data: no string is read as markup or reaches the terminal raw."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(text.translate(_CONTROLS), **options)


def results() -> Console:
    console = _Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # nothing is cut short in a pipe
    return console


def messages() -> Console:
    return _Console(stderr=True, markup=False, emoji=False, highlight=False)


def table(*headers: str, numeric: tuple[str, ...] = ()) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return grid


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that reports a step: on a spinner, or as plain lines when redirected."""
    console = messages()
    if not console.is_terminal:
        yield lambda step: console.print(step, soft_wrap=True)
        return
    with console.status("Starting") as status:
        yield lambda step: status.update(console.render_str(step))
