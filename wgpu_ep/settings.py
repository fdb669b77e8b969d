"""Reads the arguments that a session shares with onnxruntime's: providers and SessionOptions."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from wgpu_ep.errors import FallbackWarning, InputError
from wgpu_ep.options import CPU_PROVIDER, PROVIDER, Options

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]] | Mapping[str, Any]

_CPU_SETTINGS = ("intra_op_num_threads", "inter_op_num_threads", "enable_cpu_mem_arena")


@dataclass(frozen=True)
class Settings:
    """Plain values, so that a session can be pickled and later changes to the arguments miss it."""

    providers: tuple[str, ...]
    options: Options
    cpu: Mapping[str, Any]  # attributes for the SessionOptions of partitions on the CPU
    profile_prefix: str | None  # None while profiling is off


def get_available_providers() -> list[str]:
    return [PROVIDER, CPU_PROVIDER]


def get_device() -> str:
    """What the package was built for, as in onnxruntime. `wgpu-ep devices` lists the adapters."""
    return "GPU"


def read_settings(
    sess_options: Any, providers: Providers | None, provider_options: ProviderOptions | None
) -> Settings:
    entries = _entries(providers, provider_options)
    available = get_available_providers()
    # A script written for another accelerator gets this one in its place.
    names = dict.fromkeys(name if name in available else PROVIDER for name in entries)
    if foreign := [name for name in entries if name not in available]:
        message = f"providers {foreign} are not available; using {list(names)}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    if next(iter(names)) == CPU_PROVIDER:
        names = {CPU_PROVIDER: None}
    options = Options.parse(entries.get(PROVIDER))
    if sess_options is None:
        return Settings(tuple(names), options, {}, None)
    if not hasattr(sess_options, "graph_optimization_level"):
        raise InputError(f"sess_options must be SessionOptions, not {type(sess_options).__name__}")
    if int(sess_options.graph_optimization_level) == 0:
        options = replace(options, fusion="off")
    cpu = {name: getattr(sess_options, name) for name in _CPU_SETTINGS}
    prefix = sess_options.profile_file_prefix if sess_options.enable_profiling else None
    return Settings(tuple(names), options, cpu, prefix)


def _entries(
    providers: Providers | None, provider_options: ProviderOptions | None
) -> dict[str, Mapping[str, Any]]:
    """Options by provider, from either of onnxruntime's two ways to give them or a bare dict."""
    try:
        given = providers or get_available_providers()
        entries = dict((each, {}) if isinstance(each, str) else each for each in given)
        if isinstance(provider_options, Mapping):
            if provider_options:
                entries[PROVIDER] = provider_options
        elif provider_options:
            names = list(entries) if providers else [PROVIDER]
            entries |= zip(names, provider_options, strict=True)
        entries = {name: dict(options) for name, options in entries.items()}
    except (TypeError, ValueError):
        entries = {}
    if not entries or isinstance(providers, str):
        raise InputError(
            "providers must be a list of names or of (name, options) pairs, "
            "and provider_options must have one dict for each provider"
        )
    return entries
