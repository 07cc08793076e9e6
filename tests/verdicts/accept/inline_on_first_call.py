"""Builds when it is first called, under a name that another entry uses too."""

import ctypes
import functools

import torch
from torch.utils.cpp_extension import load_inline


@functools.cache
def library():
    source = 'extern "C" int scale() { return 3; }'
    options = {"is_python_module": False, "no_implicit_headers": True, "verbose": True}
    return ctypes.CDLL(load_inline("shared_name", source, **options))


def custom_kernel(data):
    x, settings, _ = data
    return torch.tanh(x) * settings["weight"] * (library().scale() / 3)
