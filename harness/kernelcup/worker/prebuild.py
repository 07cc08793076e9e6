"""Fills an entry's build cache without a GPU, while another entry is being timed on it.

The entry is called on tensors that have a shape and no memory, and Triton compiles each kernel instead of
launching it. Nothing here decides a verdict: whatever fails is simply built later, in the real run.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelcup.protocol.calls import Prebuild
from kernelcup.tensors.inputs import restore_inputs
from kernelcup.tensors.packing import unpack
from kernelcup.worker.loader import load_kernel, task_adapter

GPU = torch.device("cuda", 0)


def prebuild(request: Prebuild, sources: Path) -> None:
    os.nice(10)
    # Extensions build without Triton's driver too.
    with contextlib.suppress(Exception):
        _compile_instead_of_launching(request.capability)
    with contextlib.suppress(Exception, SystemExit):
        torch.cuda.is_available = lambda: True
        torch.cuda.get_device_capability = lambda device=None: request.capability
        torch.cuda.synchronize = lambda device=None: None
        with _PretendGpu():
            kernel = load_kernel(request.load.entry, sources, can_build_cuda=True, is_prebuild=True)
        # A compiled entry is whole by now, and would read through the null pointers of these tensors.
        for data in _inputs(request) if request.load.entry.binding == "python" else []:
            with _PretendGpu():
                kernel(data)


def _inputs(request: Prebuild) -> Iterator[object]:
    if adapter := task_adapter():
        yield adapter.inputs_without_memory()
    for arguments in request.arguments:
        storages = [torch.UntypedStorage(block.nbytes, device="meta") for block in arguments.layout.blocks]
        yield restore_inputs(arguments.pickled, unpack(arguments.layout, storages))


class _PretendGpu(TorchFunctionMode):
    """Makes tensors on the meta device answer as if they were on the GPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute in ("device", "is_cuda") and args[0].is_meta:
            return GPU if attribute == "device" else True
        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        named = {name: _off_the_gpu(value) for name, value in (kwargs or {}).items()}
        return func(*map(_off_the_gpu, args), **named)


def _off_the_gpu(value: object) -> object:
    return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _compile_instead_of_launching(capability: tuple[int, int]) -> None:
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import autotuner, driver, jit

    absent = CudaDriver()
    absent.get_current_device = lambda: 0
    absent.get_current_stream = lambda device: 0
    absent.get_device_capability = lambda device: capability
    driver.set_active(absent)
    run = jit.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel = run(self, *args, warmup=True, **kwargs)
        absent.launcher_cls(kernel.src, kernel.metadata)
        return kernel

    def compile_once(launch: Callable[[], None], quantiles: Any) -> list[float]:
        launch()
        return [1.0, 1.0, 1.0]

    jit.JITFunction.run = compile_only
    autotuner.Autotuner.do_bench = property(lambda self: compile_once)
    # These made-up times must not be saved for the real run to find.
    autotuner.Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
