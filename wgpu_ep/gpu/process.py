"""Keeps the runtimes safe from two things that happen to a process: fork and Ctrl-C."""

import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from wgpu_ep.errors import DeviceError

_forked = False


def refuse_after_fork() -> None:
    """Call this before taking any lock: a fork copies locks, but not the threads that hold them."""
    if _forked:
        raise DeviceError(
            "a GPU cannot be used in a process forked after it was opened; "
            "start processes with 'spawn' or 'forkserver'"
        )


def guard_against_fork(runtime: Any) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=functools.partial(_abandon, runtime))


def _abandon(runtime: Any) -> None:
    """The driver's threads are gone in a child, and any clean-up would wait for them for ever."""
    global _forked
    _forked = True
    runtime.GPUObjectBase.__del__ = runtime.GPUAdapter.__del__ = lambda _: None
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # This runs after Python has shut down, and ends the process before the driver's handlers.
        libc.on_exit(libc._exit, None)


class HeldInterrupt:
    """Holds Ctrl-C back until `deliver` or the end of the block.

    Raised inside a runtime, it can be lost in a callback or leave a buffer half mapped.
    """

    def __init__(self) -> None:
        self.depth = 0
        self._handler: Callable[[int, FrameType | None], object] | None = None
        self._pending = False

    def __enter__(self) -> None:
        self.deliver()
        if self.depth == 0 and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                signal.signal(signal.SIGINT, self._hold)
                self._handler = handler
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if self.depth == 0 and (handler := self._handler):
            self._handler = None
            signal.signal(signal.SIGINT, handler)
            self._deliver_to(handler)

    def deliver(self) -> None:
        if self._handler:
            self._deliver_to(self._handler)

    def _deliver_to(self, handler: Callable[[int, FrameType | None], object]) -> None:
        if self._pending:
            self._pending = False
            handler(signal.SIGINT, None)

    def _hold(self, *_: object) -> None:
        self._pending = True
