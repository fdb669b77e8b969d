"""Every error that this package raises."""


class WgpuEpError(Exception):
    """The base of all errors. The message names the file, node, input or limit at fault."""


class ModelError(WgpuEpError):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(WgpuEpError):
    """The model is valid, but uses an operator, attribute or type that cannot run on the GPU."""


class InputError(WgpuEpError):
    """The values or options given to a call do not suit the model."""


class LimitError(WgpuEpError):
    """The work is past a limit of the device."""


class DeviceError(WgpuEpError):
    """There is no usable adapter or kernel, or the device failed."""


class FallbackWarning(UserWarning):
    """Part of the work runs somewhere other than where it was asked for."""
