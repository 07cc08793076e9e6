"""Finds the error of a launch that the entry did not check. Its kernel never ran, and nothing was raised."""

import contextlib
import ctypes
import os
from collections.abc import Sequence

RUNTIME_VERSIONS = (11, 12, 13, 14)


class LaunchErrors:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._first: str | None = None

    def collect(self, versions: Sequence[object] = RUNTIME_VERSIONS) -> None:
        # Each runtime keeps its own last error, and an extension may link another one than torch does.
        for version in versions if self._on_gpu else ():
            with contextlib.suppress(OSError):
                runtime = ctypes.CDLL(f"libcudart.so.{version}", os.RTLD_NOLOAD)
                if code := runtime.cudaGetLastError():
                    runtime.cudaGetErrorString.restype = ctypes.c_char_p
                    self._first = self._first or runtime.cudaGetErrorString(code).decode()

    def take(self) -> str | None:
        first, self._first = self._first, None
        return first
