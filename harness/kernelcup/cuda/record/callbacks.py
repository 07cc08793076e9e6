"""CUPTI's callbacks. They see every call into the driver, those of the runtime and the libraries too."""

import ctypes
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelcup.cuda.structures import read_fields

DRIVER_DOMAIN, RESOURCE_DOMAIN, MODULE_LOADED, ON_EXIT = 1, 3, 6, 1
MOST_DRIVER_FUNCTIONS = 2000

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint, ctypes.c_void_p)
_VARIANT = re.compile(r"(_v\d)?(_ptsz|_ptds)?$")


class Unavailable(Exception):
    pass


class DriverCall(NamedTuple):
    """One that has just succeeded."""

    name: str
    arguments_address: int
    is_per_thread: bool
    """Stream 0 then means the thread's own default stream."""

    def arguments(self, layout: str) -> tuple[int, ...]:
        return read_fields(self.arguments_address, layout)


def load_cupti() -> ctypes.CDLL:
    """The one that torch brings."""
    try:
        return ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError as error:
        raise Unavailable(str(error)) from None


class Subscription:
    """Must come before any module is loaded. The handlers run on the calling thread, and must not raise."""

    def __init__(self, on_module: Callable[[bytes], None], on_call: Callable[[DriverCall], None]) -> None:
        self._on_module, self._on_call = on_module, on_call
        self._cupti = load_cupti()
        self._inside = threading.local()
        self._callback, self._subscriber = _CALLBACK(self._dispatch), ctypes.c_void_p()
        if status := self._cupti.cuptiSubscribe(ctypes.byref(self._subscriber), self._callback, None):
            raise Unavailable(f"CUPTI refused with status {status}")
        self._cupti.cuptiEnableCallback(1, self._subscriber, RESOURCE_DOMAIN, MODULE_LOADED)
        self._names: dict[int, str] = {}
        for number in range(MOST_DRIVER_FUNCTIONS):
            name = ctypes.c_char_p()
            if (
                self._cupti.cuptiGetCallbackName(DRIVER_DOMAIN, number, ctypes.byref(name)) == 0
                and name.value
            ):
                self._names[number] = name.value.decode()

    def close(self) -> None:
        self._cupti.cuptiUnsubscribe(self._subscriber)

    def watch(self, prefixes: tuple[str, ...], is_on: bool = True) -> None:
        """The driver's functions whose names begin so."""
        for number, name in self._names.items():
            if name.startswith(prefixes):
                self._cupti.cuptiEnableCallback(is_on, self._subscriber, DRIVER_DOMAIN, number)

    def _dispatch(self, _: int, domain: int, number: int, data: int) -> None:
        if domain == RESOURCE_DOMAIN:
            _, nbytes, cubin = read_fields(read_fields(data, "PPP")[2], "INP")
            self._on_module(ctypes.string_at(cubin, nbytes))
            return
        site, _, arguments, status = read_fields(data, "iPPP")
        # A handler's own questions to the driver come here too.
        if site != ON_EXIT or read_fields(status, "i")[0] or getattr(self._inside, "handler", False):
            return
        self._inside.handler = True
        try:
            name = self._names[number]
            self._on_call(DriverCall(_VARIANT.sub("", name), arguments, name.endswith(("_ptsz", "_ptds"))))
        finally:
            self._inside.handler = False
