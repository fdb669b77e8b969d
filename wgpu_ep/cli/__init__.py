"""The `wgpu-ep` command. Each subcommand is a module here, which adds itself to `common.app`."""

import importlib
import pkgutil
import sys

from wgpu_ep.cli.common import app, messages
from wgpu_ep.errors import WgpuEpError


def main() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    try:
        app()
    except (WgpuEpError, OSError) as error:
        messages().print(f"error: {error}", soft_wrap=True)
        sys.exit(2)
