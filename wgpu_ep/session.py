"""`InferenceSession`, with onnxruntime's interface."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import onnx_ir as ir

from wgpu_ep.devices import open_device
from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError, ModelError
from wgpu_ep.feeds import FeedChecker, NodeArg
from wgpu_ep.graph.load import ModelSource, load_model
from wgpu_ep.graph.rewrites import rewrite
from wgpu_ep.options import CPU_PROVIDER, PROVIDER, Options
from wgpu_ep.plan.nodes import bind_nodes, require_supported
from wgpu_ep.program import Program

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


class InferenceSession:
    """A model loaded for the GPU. Calls from several threads take turns on the device."""

    def __init__(
        self,
        model: ModelSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    ) -> None:
        self.options = Options.parse(_own_options(providers, provider_options))
        self.loaded = load_model(model)
        if self.options.fusion == "on":
            rewrite(self.loaded.model)
        graph = self.loaded.model.graph
        try:
            nodes = bind_nodes(graph, graph.opset_imports)
        except ModelError as error:
            raise ModelError(f"{self.loaded.label}: {error}") from None
        require_supported(nodes, self.loaded.label)
        self._feeds = FeedChecker(graph)
        self._outputs = {value.name: value for value in graph.outputs}
        self.device = open_device(self.options)
        self.program = Program(nodes, self.device, self.options.fusion == "on")
        self._closed = False

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The named outputs, or all of them for None. The arrays belong to the caller."""
        if self._closed:
            raise InputError(f"the session on {self.loaded.label} is closed")
        return self.program.run(self._feeds.check(input_feed), self._select(output_names))

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._feeds.required]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self.loaded.model.graph.outputs]

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def close(self) -> None:
        """Free the GPU memory now, rather than when the session is collected."""
        self._closed = True
        self.program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _select(self, names: Sequence[str] | None) -> Sequence[ir.Value]:
        if not names:
            return self.loaded.model.graph.outputs
        if isinstance(names, str) or any(name not in self._outputs for name in names):
            known = ", ".join(map(repr, self._outputs))
            raise InputError(f"the outputs asked for are {names!r}; give a list from {known}")
        return [self._outputs[name] for name in names]


def _own_options(
    providers: Providers | None,
    provider_options: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None,
) -> Mapping[str, Any]:
    """Our entry, from either of onnxruntime's two ways to give options, or from a bare dict."""
    entries = [(each, {}) if isinstance(each, str) else each for each in providers or [PROVIDER]]
    names = [name for name, _ in entries]
    if PROVIDER not in names or set(names) - {PROVIDER, CPU_PROVIDER}:
        raise InputError(f"providers are {names}; give {PROVIDER!r}, with or without the CPU's")
    position = names.index(PROVIDER)
    if not provider_options:
        return entries[position][1]
    if isinstance(provider_options, Mapping):
        return provider_options
    if len(provider_options) != len(names):
        raise InputError("provider_options must have one dict for each provider")
    return provider_options[position]
