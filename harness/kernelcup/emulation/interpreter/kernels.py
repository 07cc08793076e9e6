"""Makes `triton.jit` give a kernel that is first compiled for a GPU, and then interpreted.

The interpreter alone would run any Python, and so accept kernels that no GPU does.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import triton.compiler
import triton.language as tl
from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import autotuner, driver, interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelcup.diagnosis.tracebacks import headline_of
from kernelcup.emulation.interpreter import arithmetic, libdevice
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.python import ignoring_warnings
from kernelcup.tensors.untraced import untraced

MAX_GRID = (2**31 - 1, 65535, 65535)
# These are Hopper, both kinds of Blackwell, and Ampere. A kernel is refused only if all of them refuse it.
ARCHITECTURES = (90, 100, 120, 80)


def install(on_program: Callable[[], None], on_tuning: Callable[[], None], debugging: bool) -> None:
    """It must run before the entry is imported. `debugging` compiles nothing, to allow `breakpoint()`."""

    def compile_trial(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        on_tuning()
        try:
            tuner.fn.run(*args, **(kwargs | config.all_kwargs() | {"warmup": True}))
        except CompileTimeAssertionFailure:
            return [float("inf")] * 3
        return [1.0] * 3

    CheckedKernel.is_debugged = debugging
    interpreter.InterpretedFunction = CheckedKernel
    autotuner.Autotuner._bench = compile_trial
    arithmetic.install(on_program)
    libdevice.install()


class CheckedKernel(InterpretedFunction, JITFunction):  # type: ignore[misc]
    is_debugged = False
    # One parent has this as a property, and the other assigns to it.
    __name__ = ""
    # Triton 3.5's interpreter has a `__getitem__` of its own, which would not go through `run`.
    __getitem__ = JITFunction.__getitem__

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        JITFunction.__init__(self, fn, **options)
        InterpretedFunction.__init__(self, fn, **options)
        # Triton 3.5 keeps its `run` on the object, where it would hide ours.
        self._interpret = self.__dict__.pop("run", None) or super().run

    def create_binder(self) -> Any:
        binder = super().create_binder()
        self.compile = _check_source
        return binder

    @untraced
    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> object:
        _adopt_library_functions()
        if not self.is_debugged:
            _compile_for_a_gpu(self, args, kwargs)
        if not warmup:
            defaults = {param.name: param.default for param in self.params if param.has_default}
            named = defaults | dict(zip(self.arg_names, args, strict=False)) | kwargs
            sizes = _checked_grid(grid(named) if callable(grid) else grid)
            try:
                with _patches_undone():
                    self._interpret(*args, grid=sizes, warmup=False, **kwargs)
            except Exception as error:
                if self.is_debugged:
                    raise
                # This time it is compiled to machine code, which finds errors in its inline assembly too.
                _compile_for_a_gpu(JITFunction(self.fn, **self.kwargs), args, kwargs)
                raise _gap(f"cannot run `{self.__name__}`, which compiles ({headline_of(error)})") from error
        return _NoBinary()


def _compile_for_a_gpu(kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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


def _check_source(source: Any, target: GPUTarget, options: dict[str, Any]) -> object:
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
    with _restoring(driver, tl.tensor), knobs.runtime.scope(), ignoring_warnings():
        # Triton asks no more of a driver when it only compiles. Each architecture counts as a device.
        driver._active = SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        knobs.runtime.interpret = False
        # Under the interpreter, methods such as `x.sum()` are wrappers that the compiler cannot see through.
        for name in vars(tl.tensor).keys() & vars(tl.standard).keys():
            if isinstance(function := getattr(tl.standard, name), JITFunction):
                setattr(tl.tensor, name, function)
        yield


@contextlib.contextmanager
def _patches_undone() -> Iterator[None]:
    """The interpreter leaves the language patched, and the compiler needs the real one."""
    patch_language, patched_for = interpreter._patch_lang, set[str]()

    def patch_until_the_end(fn: Any) -> SimpleNamespace:
        # What it patches depends on the function's module alone, and it takes milliseconds.
        if fn.__module__ not in patched_for:
            patched_for.add(fn.__module__)
            # Before Triton 3.6, this returns nothing to undo the patches with.
            if patches := patch_language(fn):
                stack.callback(patches.restore)
            # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    language = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
    with _restoring(interpreter, *language), contextlib.ExitStack() as stack:
        interpreter._patch_lang = patch_until_the_end
        yield


@contextlib.contextmanager
def _restoring(*owners: object) -> Iterator[None]:
    """Gives these modules, classes and objects back the attributes that they have now."""
    saved = [dict(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, before in zip(owners, saved, strict=True):
            for name, value in list(vars(owner).items()):
                if name in before and value is not before[name]:
                    setattr(owner, name, before[name])
                elif name not in before and isinstance(owner, type):
                    delattr(owner, name)


class _NoBinary:
    """An interpreted launch returns this, where a launch on a GPU would return the compiled kernel."""

    def __getattr__(self, name: object) -> NoReturn:
        raise _gap("has no compiled kernel to hand out")

    __getitem__ = __getattr__


def _gap(shortfall: str) -> Rejection:
    return Rejection(Cause.INTERPRETER_GAP, f"The entry needs a GPU: Triton's interpreter {shortfall}.")


def _checked_grid(grid: Any) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, grid))[: len(MAX_GRID)]
    if not sizes or any(size > limit for size, limit in zip(sizes, MAX_GRID, strict=False)):
        raise ValueError(f"no GPU can launch a grid of {sizes}: the limits are {MAX_GRID}")
    return sizes


def _adopt_library_functions() -> None:
    """`tl.sum` and its kin exist already and are known by their identity, so they are changed in place."""
    for module in [module for name, module in sys.modules.items() if name.startswith("triton.language")]:
        for function in vars(module).values():
            if type(function) is InterpretedFunction:
                function.__class__ = CheckedKernel
                function.__init__(function.fn, **function.kwargs)
