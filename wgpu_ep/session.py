"""`InferenceSession`, with onnxruntime's interface."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import onnx_ir as ir

from wgpu_ep.devices import open_device
from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError, ModelError, UnsupportedError, WgpuEpError
from wgpu_ep.executor import Executor
from wgpu_ep.feeds import FeedChecker, NodeArg
from wgpu_ep.gpu.device import Device
from wgpu_ep.gpu.process import refuse_after_fork
from wgpu_ep.graph.load import LoadedModel, ModelSource, load_model, name_nodes
from wgpu_ep.graph.rewrites import rewrite
from wgpu_ep.options import CPU_PROVIDER, PROVIDER
from wgpu_ep.partition import Partition
from wgpu_ep.plan.nodes import bind_nodes, require_supported
from wgpu_ep.profiling import Profile, profile_run, write_trace
from wgpu_ep.program import Program
from wgpu_ep.settings import ProviderOptions, Providers, Settings, read_settings

if TYPE_CHECKING:
    from wgpu_ep.binding import IOBinding, OrtValue


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model loaded for the GPU. Calls from several threads take turns on the device."""

    loaded: LoadedModel
    _source: ModelSource  # what a pickle holds of the model
    _executor: Executor
    _profiles: list[Profile] | None  # None while profiling is off

    def __init__(
        self,
        model: ModelSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
    ) -> None:
        self._start(model, read_settings(sess_options, providers, provider_options))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """The named outputs, or all of them for None. The arrays belong to the caller."""
        return self._run(output_names, lambda _: input_feed, self._profiles)

    def run_resident(
        self, inputs: Mapping[str, OrtValue], output_names: Sequence[str], on_gpu: Sequence[bool]
    ) -> list[Any]:
        """What an IOBinding runs. Values stay on the GPU only if the whole model runs there."""

        def feeds(whole: Program | None) -> dict[str, Any]:
            device = whole.device if whole else None
            return {name: value.feed(device) for name, value in inputs.items()}

        return self._run(output_names, feeds, self._profiles, on_gpu)

    def io_binding(self) -> IOBinding:
        from wgpu_ep.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.run()

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self.feeds.required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        inputs = self.loaded.model.graph.inputs
        return [NodeArg.of(value) for value in inputs if value.is_initializer()]

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._declared_outputs)

    def get_providers(self) -> list[str]:
        """The providers that run some of the model, the GPU's first."""
        used = {part.provider for part in self.partitions}
        return [name for name in (PROVIDER, CPU_PROVIDER) if name in used]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        ours = asdict(self.options)
        return {name: ours if name == PROVIDER else {} for name in self.get_providers()}

    def get_modelmeta(self) -> ModelMetadata:
        model = self.loaded.model
        return ModelMetadata(
            model.producer_name or "",
            model.graph.name or "",
            model.domain or "",
            model.doc_string or "",
            model.graph.doc_string or "",
            model.model_version or 0,
            dict(model.metadata_props),
        )

    @contextlib.contextmanager
    def profiled(self) -> Iterator[list[Profile]]:
        """A list that gains the profile of each run made during the block, by any thread."""
        before, self._profiles = self._profiles, []
        try:
            yield self._profiles
        finally:
            self._profiles = before

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Profile one call. Run once before, or `plan` includes compiling the shaders."""
        profiles: list[Profile] = []
        self._run(None, lambda _: input_feed, profiles)
        return profiles[0]

    def end_profiling(self) -> str:
        """Stop profiling, write the runs so far as a Chrome trace, and give the file's name."""
        if self._profiles is None:
            return ""
        prefix = Path(f"{self._settings.profile_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_")
        try:
            # The random ending keeps apart sessions that stop in the same second.
            handle, path = tempfile.mkstemp(".json", prefix.name, prefix.parent)
            os.close(handle)
            write_trace(self._profiles, path)
        except OSError as error:
            raise WgpuEpError(f"cannot write the profile in {prefix.parent}: {error}") from error
        self._profiles = None
        return path

    def select_outputs(self, names: Sequence[str] | None) -> Sequence[ir.Value]:
        return self._select(self._executor, names)

    @property
    def partitions(self) -> list[Partition]:
        """Where each node runs, in order. A run can still move nodes to the CPU."""
        return self._executor.partitions

    @property
    def programs(self) -> list[Program]:
        """One for each partition on the GPU."""
        return self._executor.programs

    @property
    def program(self) -> Program:
        """The whole model on the GPU. It is an error if any node is on the CPU."""
        executor = self._executor if self._closed else self._current()
        if executor.whole is None:
            require_supported(executor.nodes, self.loaded.label)
        return executor.programs[0]

    @property
    def device(self) -> Device:
        return open_device(self.options)

    def close(self) -> None:
        """Free the weights and buffers now, rather than when the session is collected."""
        self._closed = True
        self._executor.close()
        if not self.loaded.files:
            self._source = b""
        for graph in self.loaded.model.graphs():
            for weight in graph.initializers.values():
                weight.const_value = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[ModelSource, Settings]:
        self._current()
        return self._source, self._settings

    def __setstate__(self, state: tuple[ModelSource, Settings]) -> None:
        self._start(*state)

    def _start(self, source: ModelSource, settings: Settings) -> None:
        self._settings, self.options = settings, settings.options
        self._profiles = None if settings.profile_prefix is None else []
        self._closed = False
        self._lock = threading.Lock()
        self.loaded = load_model(source)
        self._source = self.loaded.files[0] if self.loaded.files else copy.deepcopy(source)
        graph, label = self.loaded.model.graph, self.loaded.label
        on_gpu = PROVIDER in settings.providers
        try:
            self._declared_outputs = [NodeArg.of(value) for value in graph.outputs]
            self.feeds = FeedChecker(graph)
            if on_gpu and self.options.fusion == "on":
                rewrite(self.loaded.model)
                name_nodes(graph)
            nodes = bind_nodes(graph, graph.opset_imports)
        except ModelError as error:
            raise ModelError(f"{label}: {error}") from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{label} is malformed: {error}") from error
        if not on_gpu:
            nodes = [replace(each, refusal=each.refusal or each.source.op_type) for each in nodes]
        elif CPU_PROVIDER not in settings.providers:
            require_supported(nodes, label)
        self._executor = Executor(nodes, self.loaded, settings)
        self._executor.warn(stacklevel=3)

    def _run(
        self,
        names: Sequence[str] | None,
        given: Callable[[Program | None], Mapping[str, Any]],
        profiles: list[Profile] | None,
        on_gpu: Sequence[bool] = (),
    ) -> list[Any]:
        while True:
            executor = self._current()
            whole = executor.whole
            feeds, outputs = self.feeds.check(given(whole)), self._select(executor, names)
            resident = list(itertools.compress(outputs, on_gpu))
            try:
                if profiles is None:
                    results = executor.run(feeds, outputs, resident)
                else:
                    results, profile = profile_run(executor, feeds, outputs, resident)
                    profiles.append(profile)
            except UnsupportedError as error:
                if CPU_PROVIDER not in self._settings.providers:
                    raise
                self._replace(executor, error)
                continue
            executor.warn(stacklevel=3)
            return results

    def _select(self, executor: Executor, names: Sequence[str] | None) -> Sequence[ir.Value]:
        named = executor.named_outputs
        if names is None or len(names) == 0:
            return executor.outputs
        if isinstance(names, str) or any(name not in named for name in names):
            known = ", ".join(map(repr, named))
            raise InputError(f"the outputs asked for are {names!r}; give a list from {known}")
        return [named[name] for name in names]

    def _replace(self, executor: Executor, error: UnsupportedError | None = None) -> None:
        refuse_after_fork()
        with self._lock:
            if self._executor is executor:
                nodes = executor.after_refusal(error) if error else executor.nodes
                self._executor = Executor(nodes, self.loaded, self._settings)
                self._executor.warned |= executor.warned and error is None

    def _current(self) -> Executor:
        if self._closed:
            raise InputError(f"the session on {self.loaded.label} is closed")
        if (executor := self._executor).lost:
            self._replace(executor)
        return self._executor
