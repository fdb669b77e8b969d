"""`wgpu-ep devices`."""

import contextlib
from typing import Annotated

import typer

from wgpu_ep.cli.common import app, progress, results, table
from wgpu_ep.devices import SLOW_NOTICE, on_dawn, open_device
from wgpu_ep.errors import DeviceError
from wgpu_ep.gpu import software
from wgpu_ep.gpu.adapters import Adapter, is_installed, list_adapters
from wgpu_ep.options import Options


@app.command()
def devices(
    install_software: Annotated[
        bool, typer.Option("--install-software", help="First install a software GPU (Linux).")
    ] = False,
) -> None:
    """List the adapters, and the one that is used by default."""
    if install_software:
        with progress() as report:
            report("Installing the software GPU (Mesa lavapipe, 320 MB)")
            software.install()
    default = open_device(Options())
    grid = table("#", "adapter", "kind", "backend", "kernels")
    for number, adapter in enumerate(list_adapters()):
        kernels = f"none: {adapter.problem}" if adapter.problem else ", ".join(_kernels(adapter))
        grid.add_row(str(number), adapter.name, adapter.kind, adapter.backend, kernels)
    console = results()
    console.print(grid)
    console.print(f"\nDefault: {default.adapter}, kernel {default.kernel}")
    if default.adapter.is_software:
        console.print(SLOW_NOTICE)
    elif not is_installed("dawn"):
        console.print("The extra 'matrix' adds the subgroup-matrix kernel, where a GPU has one.")


def _kernels(adapter: Adapter) -> list[str]:
    elements: set[str] = set()
    with contextlib.suppress(DeviceError):
        elements = {shape.element for shape in on_dawn(adapter).matrix_shapes}
    return ["dp4a"] + ["matrix"] * bool(elements) + ["matrix-float"] * bool(elements - {"i8"})
