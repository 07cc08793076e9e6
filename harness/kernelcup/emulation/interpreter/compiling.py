"""Compiles a kernel for real GPUs that are not here. The interpreter alone would run any Python."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import triton.compiler
import triton.language as tl
from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.interpreter import _LangPatchScope
from triton.runtime.jit import JITFunction

# Ampere, Hopper and both kinds of Blackwell. An error is certain once all of them refuse the kernel.
ARCHITECTURES = (90, 100, 120, 80)


class _AbsentGpu:
    """All that Triton asks of a driver when it only compiles. Each architecture counts as a device."""

    def __init__(self, architecture: int) -> None:
        self._architecture = architecture

    def get_current_device(self) -> int:
        return self._architecture

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._architecture, 32)


def compile_for_a_gpu(kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises Hopper's error if no GPU takes the kernel with these arguments."""
    errors = []
    for architecture in ARCHITECTURES:
        try:
            with _compiler_for(architecture):
                JITFunction.run(kernel, *args, grid=None, warmup=True, **kwargs)
            return
        except Exception as error:
            errors.append(error)
    raise errors[0]


def check_source(source: Any, target: GPUTarget, options: dict[str, Any]) -> object:
    """Takes the place of `triton.compile`, and stops after the front end: the rest takes seconds."""
    backend = triton.compiler.make_backend(target)
    parsed, context = backend.parse_options(options), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(parsed)
    source.make_ir(target, parsed, generators, backend.get_module_map(), context)
    return True


@contextlib.contextmanager
def _compiler_for(architecture: int) -> Iterator[None]:
    scope = _LangPatchScope()
    scope.set_attr(driver, "_active", _AbsentGpu(architecture))
    scope.set_attr(knobs.runtime, "interpret", False)
    # Under the interpreter, methods such as `x.sum()` are wrappers that the compiler cannot see through.
    for name in vars(tl.tensor).keys() & vars(tl.standard).keys():
        if isinstance(function := getattr(tl.standard, name), JITFunction):
            scope.set_attr(tl.tensor, name, function)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        scope.restore()
