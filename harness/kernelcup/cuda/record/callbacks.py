"""CUPTI's callbacks. They see every call into the driver, those of the runtime and the libraries too."""

import ctypes
import itertools
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelcup.cuda.driver import read_fields

DRIVER_DOMAIN, RESOURCE_DOMAIN, MODULE_LOADED, ON_EXIT = 1, 3, 6, 1
MOST_DRIVER_FUNCTIONS = 2000
MOST_FRAMES = 96

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint, ctypes.c_void_p)
_VARIANT = re.compile(r"(_v\d)?(_ptsz|_ptds)?$")
_DRIVER = re.compile(rb"libcuda\.so|libcudart|libcupti")
_LIBRARY = re.compile(rb"/lib(torch|c10|cublas|cudnn|cufft|cusolver|cusparse|curand|cutensor|magma)[^/]*$")
_libc = ctypes.CDLL(None)


class Unavailable(Exception):
    pass


class DriverCall(NamedTuple):
    """A call into the driver that has just succeeded."""

    name: str
    arguments_address: int
    is_per_thread: bool
    """Whether stream 0 means the thread's own default stream, rather than the legacy one."""

    def arguments(self, layout: str) -> tuple[int, ...]:
        return read_fields(self.arguments_address, layout)


def load_cupti() -> ctypes.CDLL:
    """Loads the CUPTI that came with torch."""
    try:
        return ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError as error:
        raise Unavailable(f"CUPTI, which should come with torch, is missing ({error})") from None


class Subscription:
    """It must begin before any module is loaded. Handlers run on the calling thread and must not raise."""

    def __init__(self, on_module: Callable[[bytes], None], on_call: Callable[[DriverCall], None]) -> None:
        self._on_module, self._on_call = on_module, on_call
        self._cupti = load_cupti()
        self._inside = threading.local()
        self._callback, self._subscriber = _CALLBACK(self._dispatch), ctypes.c_void_p()
        if status := self._cupti.cuptiSubscribe(ctypes.byref(self._subscriber), self._callback, None):
            raise Unavailable(f"CUPTI refused with status {status}: a profiler or a debugger may be using it")
        self._cupti.cuptiEnableCallback(1, self._subscriber, RESOURCE_DOMAIN, MODULE_LOADED)
        self._names: dict[int, str] = {}
        for number in range(MOST_DRIVER_FUNCTIONS):
            name = ctypes.c_char_p()
            if not self._cupti.cuptiGetCallbackName(DRIVER_DOMAIN, number, ctypes.byref(name)) and name.value:
                self._names[number] = name.value.decode()

    def close(self) -> None:
        self._cupti.cuptiUnsubscribe(self._subscriber)

    def watch(self, prefixes: tuple[str, ...], is_on: bool = True) -> None:
        """Starts or stops reporting the driver's functions whose names begin with one of the prefixes."""
        for number, name in self._names.items():
            if name.startswith(prefixes):
                self._cupti.cuptiEnableCallback(is_on, self._subscriber, DRIVER_DOMAIN, number)

    def _dispatch(self, _: int, domain: int, number: int, data: int) -> None:
        if domain == RESOURCE_DOMAIN:
            _, nbytes, cubin = read_fields(read_fields(data, "PPP")[2], "INP")
            self._on_module(ctypes.string_at(cubin, nbytes))
            return
        site, _, arguments, status = read_fields(data, "iPPP")
        # A handler's own calls into the driver are reported too, and must not be taken for the entry's.
        if site != ON_EXIT or read_fields(status, "i")[0] or getattr(self._inside, "handler", False):
            return
        self._inside.handler = True
        try:
            name = self._names[number]
            self._on_call(DriverCall(_VARIANT.sub("", name), arguments, name.endswith(("_ptsz", "_ptds"))))
        finally:
            self._inside.handler = False


class NativeCaller(NamedTuple):
    """The native code that has called the driver."""

    file: bytes

    @property
    def is_own(self) -> bool:
        """Whether it is the entry's code, rather than torch or a vendor's library."""
        return not _LIBRARY.search(self.file)


def find_caller() -> NativeCaller:
    """Only a handler may ask. The native stack then holds the handler, the driver, and its caller."""
    frames = (ctypes.c_void_p * MOST_FRAMES)()
    files = map(_file_of, frames[: _libc.backtrace(frames, MOST_FRAMES)])
    from_driver = itertools.dropwhile(lambda file: not _DRIVER.search(file), files)
    return NativeCaller(next(itertools.dropwhile(_DRIVER.search, from_driver), b""))


def _file_of(address: int | None) -> bytes:
    found = (ctypes.c_char_p * 4)()
    return (found[0] if _libc.dladdr(ctypes.c_void_p(address), found) else None) or b""
