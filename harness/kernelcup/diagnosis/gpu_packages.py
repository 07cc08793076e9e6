"""Packages that kernels are written with, and that a machine may well lack."""

import sys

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
