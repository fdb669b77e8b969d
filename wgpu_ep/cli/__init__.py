"""The `wgpu-ep` command. Each subcommand is a module of this package."""

import sys

import typer

from wgpu_ep.cli.common import messages
from wgpu_ep.cli.devices import devices
from wgpu_ep.errors import WgpuEpError

app = typer.Typer(
    help="Run ONNX models on any GPU through WebGPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)
app.command()(devices)


def main() -> None:
    try:
        app()
    except (WgpuEpError, OSError) as error:
        messages().print(f"error: {error}", soft_wrap=True)
        sys.exit(2)
