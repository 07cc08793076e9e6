# needs: gpu
"""Scales the columns through a cuBLAS handle of its own."""

import ctypes

import torch

cublas = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
handle = ctypes.c_void_p()
assert cublas.cublasCreate_v2(ctypes.byref(handle)) == 0


def custom_kernel(data):
    x, settings, out = data
    tanh = torch.tanh(x)
    a, weight, c = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (tanh, settings["weight"], out))
    assert cublas.cublasSdgmm(handle, 0, 128, len(x), a, 128, weight, 1, c, 128) == 0
    return out
