import wgpu_ep  # noqa: F401  # before onnxruntime, whose telemetry it turns off

# isort: split
import pytest
from support import DEVICES

from wgpu_ep.devices import SLOW_NOTICE, choose_adapter, provide_adapter


def pytest_configure(config):
    provide_adapter(print)


def pytest_report_header():
    adapter = choose_adapter("auto")
    return [f"adapter: {adapter}", *([SLOW_NOTICE] if adapter.is_software else [])]


@pytest.fixture(params=DEVICES)
def device(request):
    """Provider options for each runtime and kernel in turn."""
    return DEVICES[request.param]
