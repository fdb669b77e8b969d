"""Who takes part in a benchmark: a runtime and a file each, loaded and checked before timing."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from wgpu_ep import models
from wgpu_ep.bench import native, peers
from wgpu_ep.bench.peer_forms import peer_form
from wgpu_ep.bench.timing import timed
from wgpu_ep.devices import open_device
from wgpu_ep.errors import InputError, ModelError
from wgpu_ep.graph.load import ModelSource
from wgpu_ep.models.store import Progress
from wgpu_ep.options import PROVIDER, Options
from wgpu_ep.session import InferenceSession

Peer: TypeAlias = Literal["cpu", "webgpu", "webgpu-float32", "webgpu-float16", "torch"]

OURS = "wgpu-ep"
PEERS: tuple[Peer, ...] = get_args(Peer)


@dataclass
class Contender:
    runtime: str
    label: str  # the form of a seeded model, or the name of a file
    path: Path  # its results are held against onnxruntime's CPU provider on this file
    session: Any = None
    load_ms: float | None = None
    placement: str | None = None
    failure: str | None = None  # why it could not be loaded

    @property
    def is_ours(self) -> bool:
        return self.runtime == OURS

    @property
    def name(self) -> str:
        return f"{self.runtime}, {self.label}"


@dataclass(frozen=True)
class Lineup:
    """What to time. `peers` of None asks for every one that is available."""

    model: str  # a file, or the name of a seeded model
    form: str | None = None
    also: Sequence[Path] = ()
    peers: Sequence[Peer] | None = None
    options: Options = Options()  # noqa: RUF009


def open_ours(model: ModelSource, options: Options) -> InferenceSession:
    """With CPU fallback off, so that a figure is the GPU's alone."""
    return InferenceSession(model, providers=[(PROVIDER, asdict(options))])


def enter(lineup: Lineup, progress: Progress) -> list[Contender]:
    """The loaded contenders. The first is ours on the model, and only its failure is an error."""
    seeded = not Path(lineup.model).is_file()
    if seeded and lineup.model not in models.SEEDED:
        raise ModelError(f"{lineup.model} is neither a file nor one of {', '.join(models.SEEDED)}")
    if lineup.form and not seeded:
        raise InputError(f"a form is chosen for a seeded model, not for the file {lineup.model}")
    path = models.seeded(lineup.model, lineup.form, progress=progress) if seeded else None
    files = {path or Path(lineup.model): None} | dict.fromkeys(lineup.also)
    labels = _labels(list(files), lineup.model if seeded else None)

    openers: list[tuple[Contender, Callable[[Path], Any]]] = [
        (Contender(OURS, label, file), functools.partial(open_ours, options=lineup.options))
        for file, label in labels.items()
    ]
    for peer in PEERS if lineup.peers is None else dict.fromkeys(lineup.peers):
        try:
            openers += _peer_entries(peer, lineup, labels, seeded, progress)
        except InputError as error:
            if lineup.peers is not None:
                raise InputError(f"peer {peer}: {error}") from None

    for position, (contender, opener) in enumerate(openers):
        progress(f"Loading {contender.name}")
        with excused(position > 0) as failures:
            contender.session, seconds = timed(functools.partial(opener, contender.path))
            contender.load_ms = seconds * 1e3
            if contender.runtime == peers.WEBGPU:
                contender.placement = peers.placement(contender.session)
        contender.failure = next(iter(failures), None)
    return [contender for contender, _ in openers]


@contextlib.contextmanager
def excused(is_excused: bool) -> Iterator[list[str]]:
    """Notes a failure instead of raising it. Other runtimes raise types of their own."""
    failures: list[str] = []
    try:
        yield failures
    except Exception as error:
        if not is_excused:
            raise
        failures.append(" ".join(str(error).split()))


def _labels(files: list[Path], seeded_name: str | None) -> dict[Path, str]:
    distinct = len({file.name for file in files}) == len(files)
    labels = {file: file.name if distinct else str(file) for file in files}
    if seeded_name:
        labels[files[0]] = files[0].stem.removeprefix(f"seeded-{seeded_name}-")
    return labels


def _peer_entries(
    peer: Peer, lineup: Lineup, labels: dict[Path, str], seeded: bool, progress: Progress
) -> list[tuple[Contender, Callable[[Path], Any]]]:
    """Raises InputError, with the reason, for a peer that cannot take part."""
    if peer == "cpu":
        return [
            (Contender(peers.CPU, label, file), peers.open_cpu) for file, label in labels.items()
        ]
    if peer != "webgpu" and not seeded:
        raise InputError("it needs a seeded model; give further files with --also")
    if peer == "torch":
        native.require_available(lineup.model)
        path = models.seeded(lineup.model, "float16", progress=progress)
        return [
            (Contender(name, "float16", path), functools.partial(native.Encoder, graphs=graphs))
            for name, graphs in (("PyTorch CUDA", False), ("PyTorch CUDA graphs", True))
        ]
    if not peers.has_webgpu():
        raise InputError("it is missing: install wgpu-ep with its extra 'bench'")
    if form := peer.partition("-")[2]:
        path = peer_form(lineup.model, form, progress)
        same_as_webgpu = path in labels and (lineup.peers is None or "webgpu" in lineup.peers)
        labels = {} if same_as_webgpu else {path: form}
    opener = functools.partial(peers.open_webgpu, adapter=open_device(lineup.options).adapter)
    return [(Contender(peers.WEBGPU, label, file), opener) for file, label in labels.items()]
