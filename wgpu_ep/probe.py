"""Checks a device's matrix kernel against NumPy before any model relies on it."""

import numpy as np
import onnx_ir as ir

from wgpu_ep.errors import DeviceError
from wgpu_ep.gpu.device import Device
from wgpu_ep.plan.nodes import bind_nodes
from wgpu_ep.program import Program


def probe_matrix_kernel(device: Device) -> None:
    # Ragged tiles show a wrong layout. The first row and column sum to an odd number past 2^24,
    # which shows float tiles that lose bits.
    random = np.random.default_rng(0)
    a = random.integers(0, 256, (37, 1344), np.uint8)
    b = random.integers(-128, 128, (1344, 43), np.int8)
    a[0], a[0, 0], b[:, 0] = 255, 254, 127
    feeds = {ir.Value(name="a"): a, ir.Value(name="b"): b}
    node = ir.node("MatMulInteger", list(feeds), name="matrix probe")
    program = Program(bind_nodes([node], {"": 10}), device)
    try:
        (product,) = program.run(feeds, node.outputs)
    finally:
        program.close()
    if not np.array_equal(product, a.astype(np.int32) @ b.astype(np.int32)):
        raise DeviceError(f"kernel {device.kernel} gives wrong results on {device.adapter}")
