"""What `compare`, `inspect` and `run` share: a model, its inputs, and a session on it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from wgpu_ep.errors import FallbackWarning, InputError
from wgpu_ep.options import CPU_PROVIDER, PROVIDER
from wgpu_ep.session import InferenceSession

if TYPE_CHECKING:
    import onnx_ir as ir


def _input_option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Inputs")


ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
DimOption = Annotated[
    list[str] | None,
    _input_option(
        "--dim",
        "NAME=SIZE",
        "The size of an axis of the seeded inputs: batch, sequence, past, or a name in the model.",
    ),
]
SeedOption = Annotated[int, _input_option("--seed", "N", "The seed of the inputs that are made.")]
InputsOption = Annotated[
    list[str] | None,
    _input_option(
        "--inputs", "FILE", "FILE.npz, FILE.json, NAME=FILE.npy or a test_data_set folder."
    ),
]
TextOption = Annotated[
    list[str] | None, _input_option("--text", "TEXT", "A text to tokenize; repeat it for a batch.")
]
TokenizerOption = Annotated[
    str | None,
    _input_option(
        "--tokenizer",
        "FOLDER",
        "A folder with tokenizer.json and config.json, or a name such as minilm. "
        "By default the model's folder, or the one above it.",
    ),
]
FallbackOption = Annotated[bool, typer.Option(help="Run on the CPU what the GPU cannot.")]
FusionOption = Annotated[bool, typer.Option(help="Fuse nodes, as a session does by default.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]


@dataclass(frozen=True)
class InputChoice:
    dims: list[str] | None
    seed: int
    files: list[str] | None
    texts: list[str] | None
    tokenizer: str | None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.dims, self.files, self.texts))) > 1:
            raise InputError("give only one of --dim, --inputs and --text")
        if self.tokenizer and not self.texts:
            raise InputError("--tokenizer needs --text")
        self._sizes()

    def inputs(self, model: ir.Model, path: Path) -> dict[str, Any]:
        from wgpu_ep.parity.input_files import read_inputs, text_inputs
        from wgpu_ep.parity.inputs import make_test_inputs

        if self.files:
            return read_inputs(self.files, model)
        if self.texts:
            return text_inputs(self.texts, self.tokenizer or _folder_of(path), model, self.seed)
        return make_test_inputs(model, self._sizes(), self.seed)

    def _sizes(self) -> dict[str, int]:
        sizes = {}
        for dim in self.dims or ():
            name, _, size = dim.rpartition("=")
            if not name or not size.isdecimal():
                raise InputError(f"--dim is {dim!r}; give a name and a size, such as batch=4")
            sizes[name] = int(size)
        return sizes


def provider_options(adapter: str, kernel: str, fusion: bool) -> dict[str, str]:
    return {"adapter": adapter, "kernel": kernel, "fusion": "on" if fusion else "off"}


def open_session(model: Path, options: dict[str, str], fallback: bool) -> InferenceSession:
    return InferenceSession(model, providers=[(PROVIDER, options), *[CPU_PROVIDER] * fallback])


def refuse_overwrite(model: Path, *written: Path | None) -> None:
    for path in written:
        if path and path.resolve() == model.resolve():
            raise InputError(f"writing {path} would overwrite the model")


def silence_fallback() -> None:
    """For the commands that say themselves which nodes ran on the CPU."""
    warnings.simplefilter("ignore", FallbackWarning)


def labelled(lines: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row(*line)
    return grid


def _folder_of(model: Path) -> Path:
    """Exported repositories keep their ONNX files in a folder below the tokenizer."""
    for folder in model.absolute().parents[:2]:
        if (folder / "config.json").is_file():
            return folder
    raise InputError(f"there is no config.json beside {model}; name a folder with --tokenizer")
