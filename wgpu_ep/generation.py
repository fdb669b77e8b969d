"""Runs a decoder token by token, with its key/value cache left on the device.

It uses onnxruntime's IO-binding interface alone, so that it can drive onnxruntime too.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from wgpu_ep.dtypes import Array
from wgpu_ep.errors import ModelError

_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int32)": "int32"}


class Decoder:
    """For a model that takes input_ids, optionally attention_mask and position_ids, and inputs
    named past..., and gives logits first and then outputs named present... in the same order."""

    def __init__(self, session: Any, device_type: str = "webgpu") -> None:
        self._session, self._device_type = session, device_type
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self._types = {each.name: _TYPES.get(each.type, "int64") for each in inputs}
        self._pasts = [each for each in inputs if each.name.startswith("past")]
        self._presents = [each.name for each in outputs if each.name.startswith("present")]
        self._logits = outputs[0].name
        if "input_ids" not in self._types or not 0 < len(self._pasts) == len(self._presents):
            raise ModelError("a decoder needs input_ids, and a present output for each past input")
        self.reset()

    def reset(self) -> None:
        self.length = 0
        self.cache: list[Any] = []

    def feeds(self, token_ids: npt.ArrayLike) -> dict[str, Array]:
        """What the next step takes from the host: the past too, while that is empty."""
        ids = np.atleast_2d(token_ids)
        batch, total = len(ids), self.length + ids.shape[1]
        known = {
            "input_ids": ids,
            "attention_mask": np.ones((batch, total), np.int64),
            "position_ids": np.arange(self.length, total)[None].repeat(batch, axis=0),
        }
        for past in () if self.cache else self._pasts:
            shape = [size if isinstance(size, int) else batch for size in past.shape]
            known[past.name] = np.zeros((*shape[:-2], 0, shape[-1]))
        taken = known.keys() & self._types
        return {name: np.ascontiguousarray(known[name], self._types[name]) for name in taken}

    def step(self, token_ids: npt.ArrayLike) -> Array:
        """Append [batch, tokens] to the sequences, and give those tokens' logits."""
        feeds = self.feeds(token_ids)
        binding = self._session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for past, value in zip(self._pasts, self.cache, strict=False):
            binding.bind_ortvalue_input(past.name, value)
        binding.bind_output(self._logits, "cpu")
        for name in self._presents:
            binding.bind_output(name, self._device_type)
        self._session.run_with_iobinding(binding)
        logits, *self.cache = binding.get_outputs()
        self.length += feeds["input_ids"].shape[1]
        return np.asarray(logits.numpy())

    def greedy(self, prompt: npt.ArrayLike, most: int, stop: Collection[int] = ()) -> Iterator[int]:
        """The likeliest continuation of one sequence."""
        for _ in range(most):
            token = int(self.step(prompt)[0, -1].argmax())
            if token in stop:
                return
            yield token
            prompt = [token]
