"""What an architecture is built from: its settings, and a source of named tensors."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wgpu_ep.errors import ModelError, UnsupportedError
from wgpu_ep.models.graph import Array


@dataclass(frozen=True)
class Config:
    """The contents of a config.json. Errors name `source`."""

    values: Mapping[str, Any]
    source: str

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if not isinstance(value, int) or value <= 0:
            raise ModelError(f"{self.source}: {key} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self._get(key, default)
        if not isinstance(value, int | float):
            raise ModelError(f"{self.source}: {key} must be a number, not {value!r}")
        return float(value)

    def head_size(self, width_key: str, heads_key: str) -> int:
        head_size, remainder = divmod(self.size(width_key), self.size(heads_key))
        if remainder:
            raise ModelError(f"{self.source}: {width_key} is not a multiple of {heads_key}")
        return head_size

    def section(self, key: str) -> "Config":
        values = self._get(key, {})
        if not isinstance(values, Mapping):
            raise ModelError(f"{self.source}: {key} must be an object, not {values!r}")
        return Config(values, self.source)

    def require(self, **supported: object) -> None:
        """Refuse settings that would change the model's arithmetic. Absent ones pass."""
        for key, expected in supported.items():
            if (value := self._get(key, expected)) != expected:
                raise UnsupportedError(
                    f"{self.source}: {key} is {value!r}, and only {expected!r} is supported"
                )

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        return default if value is None else value


class Affine(NamedTuple):
    """A linear layer's [inputs, outputs] matrix or a norm's gain, with its bias."""

    weight: Array
    bias: Array


class Weights(ABC):
    """float32 tensors under their Hugging Face names, less the architecture's prefix.

    The caller states each shape, so one description of an architecture serves both to check a
    checkpoint and to invent one.
    """

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Array: ...

    def gain(self, layer: str, width: int) -> Array:
        return self.tensor(f"{layer}.weight", width)

    def norm(self, layer: str, width: int) -> Affine:
        return Affine(self.gain(layer, width), self.tensor(f"{layer}.bias", width))

    def matrix(self, layer: str, inputs: int, outputs: int) -> Array:
        """torch stores a linear layer as [outputs, inputs]; MatMul wants the transpose."""
        return self.tensor(f"{layer}.weight", outputs, inputs).T

    def linear(self, layer: str, inputs: int, outputs: int) -> Affine:
        return Affine(self.matrix(layer, inputs, outputs), self.tensor(f"{layer}.bias", outputs))

    def vocabulary_matrix(self, layer: str, table: Array, *, tied: bool) -> Array:
        """A language model's last matrix. A checkpoint omits it when it is the token table."""
        return table.T if tied else self.matrix(layer, *table.T.shape)


class SeededWeights(Weights):
    """Random tensors that depend on their name and shape alone, so every form gets the same."""

    _DEVIATION = 0.03

    def tensor(self, name: str, *shape: int) -> Array:
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        values *= self._DEVIATION
        # The only weights of rank 1 are the gains of norms, which belong near one.
        if len(shape) == 1 and name.endswith(".weight"):
            values += 1
        return values
