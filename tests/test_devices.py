"""The choice of adapter and kernel. Hardware is played by the adapter at hand, relabelled."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import wgpu_ep
from wgpu_ep import devices, probe
from wgpu_ep.gpu import adapters, software
from wgpu_ep.options import Options


def offer(monkeypatch, *described):
    """Make the runtime report adapters, each given as (name, type, backend, driver)."""
    keys = "device", "adapter_type", "backend_type", "description"
    infos = [dict(zip(keys, each, strict=True), vendor_id=0, device_id=0) for each in described]
    handles = [SimpleNamespace(info=info, features=set()) for info in infos]
    gpu = SimpleNamespace(enumerate_adapters_sync=lambda: handles)
    monkeypatch.setattr(adapters, "_import", lambda _: SimpleNamespace(gpu=gpu))


SOFTWARE = "llvmpipe", "CPU", "Vulkan", "Mesa 26.1"
OUTDATED = "llvmpipe", "CPU", "Vulkan", "Mesa 22.3"
INTEGRATED = "Iris", "IntegratedGPU", "Vulkan", "Mesa 22.3"
DISCRETE = "Radeon", "DiscreteGPU", "Vulkan", ""
THROUGH_OPENGL = "Radeon GL", "DiscreteGPU", "OpenGL", ""


@pytest.mark.parametrize(
    ("found", "chosen"),
    [
        ([SOFTWARE, INTEGRATED], INTEGRATED),
        ([SOFTWARE, INTEGRATED, THROUGH_OPENGL, DISCRETE], DISCRETE),
        ([SOFTWARE, THROUGH_OPENGL], THROUGH_OPENGL),
        ([OUTDATED, SOFTWARE], SOFTWARE),
    ],
)
def test_the_best_adapter_wins(monkeypatch, found, chosen):
    offer(monkeypatch, *found)
    adapter = devices.choose_adapter("auto")
    assert (adapter.name, adapter.driver) == (chosen[0], chosen[3])


def test_an_adapter_is_picked_by_number_or_name(monkeypatch):
    offer(monkeypatch, SOFTWARE, DISCRETE, DISCRETE)
    assert (
        devices.choose_adapter("1").twin == devices.on_dawn(devices.choose_adapter("1")).twin == 1
    )
    assert devices.choose_adapter("LLVM").is_software
    for wanted in ("3", "Arc"):
        with pytest.raises(wgpu_ep.DeviceError, match=rf"(?s)'{wanted}'.*0: Radeon"):
            devices.choose_adapter(wanted)


@pytest.mark.parametrize("found", [[], [OUTDATED]])
def test_no_usable_adapter_says_what_to_install(monkeypatch, found):
    offer(monkeypatch, *found)
    with pytest.raises(wgpu_ep.DeviceError, match=r"driver.*--install-software"):
        devices.choose_adapter("auto")


@pytest.fixture
def play(monkeypatch):
    """Gives a function that changes what the adapter says of itself. No device is open yet."""
    if not adapters.is_installed("dawn"):
        pytest.skip("needs the extra 'matrix'")
    if not devices.on_dawn(devices.choose_adapter("auto")).matrix_shapes:
        pytest.skip("the adapter has no matrix tiles")
    monkeypatch.setattr(devices, "_open_devices", {})

    def relabel(**changes):
        def listed(runtime="wgpu"):
            return [replace(each, **changes) for each in adapters.list_adapters(runtime)]

        monkeypatch.setattr(devices, "list_adapters", listed)

    return relabel


def test_software_keeps_to_dp4a(play):
    play(kind="software")
    device = devices.open_device(Options())
    assert (device.kernel, device.adapter.runtime) == ("dp4a", "wgpu")
    assert devices.open_device(Options(fusion="off")) is device


def test_hardware_gets_the_matrix_kernel_once_the_probe_has_run_it(play):
    play(kind="discrete")
    device = devices.open_device(Options())
    assert device.kernel.startswith("matrix")
    assert any(shader.template == "matmul_matrix" for shader in device._pipelines)


def test_a_wrong_probe_result_means_dp4a_or_an_error_if_forced(play, monkeypatch):
    play(kind="discrete")
    run = probe.Program.run

    def off_by_one(*arguments):
        (product,) = run(*arguments)
        product[-1, -1] += 1
        return [product]

    monkeypatch.setattr(probe.Program, "run", off_by_one)
    device = devices.open_device(Options())
    assert (device.kernel, device.adapter.runtime) == ("dp4a", "wgpu")
    with pytest.raises(wgpu_ep.DeviceError, match="wrong results"):
        devices.open_device(Options(kernel="matrix"))


def test_an_adapter_without_tiles_means_dp4a_or_an_error_if_forced(play):
    play(kind="discrete", matrix_shapes=())
    assert devices.open_device(Options()).kernel == "dp4a"
    with pytest.raises(wgpu_ep.DeviceError, match="matrix is unavailable"):
        devices.open_device(Options(kernel="matrix"))


def test_forcing_matrix_needs_dawn(monkeypatch):
    with pytest.raises(wgpu_ep.DeviceError, match="needs the dawn runtime"):
        devices.open_device(Options(kernel="matrix", runtime="wgpu"))
    monkeypatch.setattr(devices, "_open_devices", {})
    monkeypatch.setattr(adapters, "is_installed", lambda runtime: runtime == "wgpu")
    real = adapters._import
    monkeypatch.setattr(
        adapters, "_import", lambda r: (real if r == "wgpu" else real.__wrapped__)(r)
    )
    with pytest.raises(wgpu_ep.DeviceError, match="extra 'matrix'"):
        devices.open_device(Options(kernel="matrix"))


def test_an_interrupted_driver_download_is_not_used_and_starts_afresh(monkeypatch, tmp_path):
    rattler = pytest.importorskip("rattler")
    monkeypatch.setenv("WGPU_EP_CACHE", str(tmp_path))
    attempts = []

    async def solve(*_, **__):
        return []

    async def install(records, prefix, **_):
        attempts.append(prefix.exists())
        for name in ("lib/libvulkan.so.1", "share/vulkan/icd.d/lvp_icd.json"):
            (prefix / name).parent.mkdir(parents=True)
            (prefix / name).write_text("not a library")
        if len(attempts) == 1:
            raise ConnectionResetError("connection reset")

    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", install)
    with pytest.raises(wgpu_ep.DeviceError, match="connection reset"):
        software.install()
    assert not software.is_installed()
    software.install()
    assert software.is_installed() and attempts == [False, False]
    with pytest.raises(wgpu_ep.DeviceError, match=r"damaged; delete .*software-gpu"):
        software.activate.__wrapped__()
