"""Packages that kernels are written with, and that a machine may well lack."""

import sys
import traceback
from pathlib import Path

_NAMED_AS_IMPORTED = """apex bitsandbytes cupy deep_gemm fbgemm_gpu flash_attn flash_attn_interface helion jax
liger_kernel numba nvmath pycuda sgl_kernel tilelang torchao transformer_engine vllm xformers"""
GPU_PACKAGES = {name: name for name in _NAMED_AS_IMPORTED.split()} | {
    "cuda.cccl": "cuda-cccl",
    "cuda.compute": "cuda-cccl",
    "cuda.core": "cuda-core",
    "cuda.tile": "cuda-tile",
    "cudnn": "nvidia-cudnn-frontend",
    "cupyx": "cupy",
    "cutlass": "nvidia-cutlass-dsl",
    "flashinfer": "flashinfer-python",
    "quack": "quack-kernels",
    "tvm_ffi": "apache-tvm-ffi",
    "warp": "warp-lang",
}
"""From the name that is imported to the one that is installed."""


def absent_gpu_package(module: str) -> str | None:
    """The package to install, if the module belongs to one of these and importing that has not succeeded."""
    names = (name for name in GPU_PACKAGES if f"{module}.".startswith(f"{name}.") and name not in sys.modules)
    return next((GPU_PACKAGES[name] for name in names), None)


def unfit_gpu_package(error: BaseException, folder: Path) -> str | None:
    """The one of these packages that raised the error while it was imported. `folder` holds the entry."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        is_installed = not code.co_filename.startswith(f"{folder}/")
        if code.co_name == "<module>" and module in GPU_PACKAGES and is_installed:
            return GPU_PACKAGES[module]
    return None
