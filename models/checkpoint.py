"""Pretrained checkpoints in the Hugging Face layout, from a folder or from the hub."""

import importlib
import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import numpy as np

from wgpu_ep.errors import ModelError, UnsupportedError, WgpuEpError
from wgpu_ep.models.graph import Array
from wgpu_ep.models.store import Progress, checksum
from wgpu_ep.models.weights import Config, Weights

Content = TypeVar("Content")

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def import_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WgpuEpError(
            f"pretrained models need {module}: install wgpu-ep with its extra 'demo'"
        ) from error


def read_config(path: Path) -> Config:
    values = json.loads(path.read_bytes())
    if not isinstance(values, dict):
        raise ValueError("it does not hold a JSON object")
    return Config(values, str(path))


class Checkpoint(ABC):
    name: str  # for people
    cache_name: str  # for the built files: no two checkpoints share one

    @abstractmethod
    def find(self, *filenames: str) -> Path:
        """One of these files, preferring the earlier. Raises ModelError if there is none."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Text that changes whenever the config or the weights do."""

    def read(self, filename: str, parse: Callable[[Path], Content]) -> Content:
        """`parse` reports a damaged file by raising OSError or ValueError."""
        path = self.find(filename)
        try:
            return parse(path)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error

    @cached_property
    def config(self) -> Config:
        return self.read(CONFIG_FILE, read_config)

    def weights(self) -> Weights:
        return self.read(WEIGHTS_FILE, _StoredWeights)


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.name = str(folder)
        self.cache_name = f"local-{uuid.uuid5(uuid.NAMESPACE_URL, self._folder.as_uri()).hex[:12]}"

    def find(self, *filenames: str) -> Path:
        for filename in filenames:
            if (path := self._folder / filename).is_file():
                return path
        raise ModelError(f"{self._folder} has no {' or '.join(filenames)}")

    def fingerprint(self) -> str:
        return " ".join(self.read(filename, checksum) for filename in (CONFIG_FILE, WEIGHTS_FILE))


class HubCheckpoint(Checkpoint):
    """Once a file is downloaded, the network is not asked about it again."""

    def __init__(self, repository: str, progress: Progress) -> None:
        self.name = repository
        self.cache_name = repository.replace("/", "--")
        self._progress = progress
        self._hub = import_extra("huggingface_hub")

    def find(self, *filenames: str) -> Path:
        for filename in filenames:
            if isinstance(path := self._hub.try_to_load_from_cache(self.name, filename), str):
                return Path(path)
        for filename in filenames[:-1]:
            with suppress(ModelError):
                return self._download(filename)
        return self._download(filenames[-1])

    def fingerprint(self) -> str:
        # The hub's cache keeps a file in a folder named after the repository's commit.
        return self.find(CONFIG_FILE).parent.name

    def read(self, filename: str, parse: Callable[[Path], Content]) -> Content:
        path = self.find(filename)
        try:
            return parse(path)
        except (OSError, ValueError):
            self._download(filename, again=True)
            return super().read(filename, parse)

    def _download(self, filename: str, *, again: bool = False) -> Path:
        self._progress(f"Downloading {filename} of {self.name}")
        try:
            return Path(self._hub.hf_hub_download(self.name, filename, force_download=again))
        except Exception as error:  # The hub lets its HTTP library's own errors through.
            raise ModelError(f"cannot download {filename} of {self.name}: {error}") from error


class _StoredWeights(Weights):
    def __init__(self, path: Path) -> None:
        safetensors = import_extra("safetensors")
        self._path = path
        try:
            self._file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error
        stored_names = self._file.keys()
        self._stored_names = {_plain_name(name): name for name in stored_names}

    def tensor(self, name: str, *shape: int) -> Array:
        if (stored_name := self._stored_names.get(_plain_name(name))) is None:
            raise ModelError(f"{self._path} has no tensor {name}")
        subject = f"{self._path}: {stored_name}"
        # NumPy knows bfloat16 because importing onnx registers it.
        stored_type = self._file.get_slice(stored_name).get_dtype()
        if stored_type not in ("F64", "F32", "F16", "BF16"):
            raise UnsupportedError(f"{subject} holds {stored_type}, not unquantized floats")
        values: Array = self._file.get_tensor(stored_name).astype(np.float32, copy=False)
        if values.shape != shape:
            raise ModelError(f"{subject} has shape {values.shape}; {CONFIG_FILE} implies {shape}")
        if not np.isfinite(values).all():
            raise ModelError(f"{subject} holds NaN or infinity")
        return values


def _plain_name(name: str) -> str:
    """Drop the prefix that a model with a head adds, and update the oldest BERTs' norm names."""
    name = re.sub(r"^((distil)?bert\.)?(transformer\.|model\.)?", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
