"""Who is calling the driver: the entry's own code, or a library?"""

import ctypes
import itertools
import re

MOST_FRAMES = 96

_DRIVER = re.compile(rb"libcuda\.so|libcudart|libcupti")
_LIBRARY = re.compile(rb"/lib(torch|c10|cublas|cudnn|cufft|cusolver|cusparse|curand|cutensor|magma)[^/]*$")
_libc = ctypes.CDLL(None)


def caller_is_library() -> bool:
    """For a callback to ask. The native stack then holds the callback, the driver, and its caller."""
    frames = (ctypes.c_void_p * MOST_FRAMES)()
    files = map(_file_of, frames[: _libc.backtrace(frames, MOST_FRAMES)])
    from_driver = itertools.dropwhile(lambda file: not _DRIVER.search(file), files)
    return bool(_LIBRARY.search(next(itertools.dropwhile(_DRIVER.search, from_driver), b"")))


def _file_of(address: int | None) -> bytes:
    found = (ctypes.c_char_p * 4)()
    return (found[0] if _libc.dladdr(ctypes.c_void_p(address), found) else None) or b""
