"""`run_model`: one call from a file to named outputs."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wgpu_ep.dtypes import Array
from wgpu_ep.gpu.process import refuse_after_fork
from wgpu_ep.graph.load import ModelSource
from wgpu_ep.session import InferenceSession

_MOST_SESSIONS = 4


class _Loaded(NamedTuple):
    session: InferenceSession
    names: list[str]
    stamps: list[object]


_loaded: OrderedDict[object, _Loaded] = OrderedDict()
_lock = threading.Lock()


def run_model(model: ModelSource, inputs: Mapping[str, Any], **options: Any) -> dict[str, Array]:
    """Run a model and give its outputs by name. `options` are the provider's.

    The last few files stay loaded, and a file that has changed is loaded again.
    """
    if isinstance(model, str | os.PathLike):
        session, names, _ = _load_file(model, options)
    else:
        session = InferenceSession(model, provider_options=options)
        names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def _load_file(model: str | os.PathLike[str], options: Mapping[str, Any]) -> _Loaded:
    path = Path(model).absolute()
    key = path, repr(options)
    refuse_after_fork()
    with _lock:
        entry = _loaded.pop(key, None)
        if entry is None or entry.stamps != _stamps(entry.session.loaded.files):
            # Taken before the file is read, so that a change during the read is not missed.
            before = _stamps([path])
            session = InferenceSession(model, provider_options=options)
            names = [output.name for output in session.get_outputs()]
            entry = _Loaded(session, names, before + _stamps(session.loaded.files[1:]))
        _loaded[key] = entry
        if len(_loaded) > _MOST_SESSIONS:
            _loaded.popitem(last=False)
    return entry


def _stamps(paths: Iterable[Path]) -> list[object]:
    try:
        states = [path.stat() for path in paths]
    except OSError:
        return []
    return [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
