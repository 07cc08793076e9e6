"""What `triton.jit` gives an entry here: a kernel that is compiled for a GPU, and then interpreted."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import autotuner, interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelcup.diagnosis.tracebacks import headline_of
from kernelcup.emulation.interpreter import arithmetic, libdevice
from kernelcup.emulation.interpreter.compiling import check_source, compile_for_a_gpu
from kernelcup.model.failure import Cause, Rejection
from kernelcup.tensors.untraced import untraced

MAX_GRID = (2**31 - 1, 65535, 65535)


def install(
    on_program: Callable[[], None] = lambda: None,
    on_tuning: Callable[[], None] = lambda: None,
    debugging: bool = False,
) -> None:
    """Must come before the entry is imported. `debugging` compiles nothing, to allow `breakpoint()`."""

    def compile_trial(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        on_tuning()
        try:
            tuner.fn.run(*args, **(kwargs | config.all_kwargs() | {"warmup": True}))
        except CompileTimeAssertionFailure:
            return [float("inf")] * 3
        return [1.0] * 3

    Kernel.is_debugged = debugging
    interpreter.InterpretedFunction = Kernel
    autotuner.Autotuner._bench = compile_trial
    arithmetic.install(on_program)
    libdevice.install()


class Kernel(InterpretedFunction, JITFunction):  # type: ignore[misc]
    is_debugged = False
    # One parent has this as a property, and the other assigns to it.
    __name__ = ""

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        JITFunction.__init__(self, fn, **options)
        InterpretedFunction.__init__(self, fn, **options)

    def create_binder(self) -> Any:
        binder = super().create_binder()
        self.compile = check_source
        return binder

    @untraced
    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> object:
        _adopt_library_functions()
        if not self.is_debugged:
            compile_for_a_gpu(self, args, kwargs)
        if not warmup:
            defaults = {param.name: param.default for param in self.params if param.has_default}
            named = defaults | dict(zip(self.arg_names, args, strict=False)) | kwargs
            sizes = _checked_grid(grid(named) if callable(grid) else grid)
            try:
                with _patches_undone():
                    super().run(*args, grid=sizes, warmup=False, **kwargs)
            except Exception as error:
                if self.is_debugged:
                    raise
                # Down to machine code this time, which also tries its inline assembly.
                compile_for_a_gpu(JITFunction(self.fn, **self.kwargs), args, kwargs)
                raise _gap(f"cannot run `{self.__name__}`, which compiles ({headline_of(error)})") from error
        return _NoBinary()


@contextlib.contextmanager
def _patches_undone() -> Iterator[None]:
    """Triton leaves the language patched after a nested function, and the compiler needs the real one."""
    patch_language, patched_for = interpreter._patch_lang, set[str]()

    def patch_until_the_end(fn: Any) -> Any:
        # What it patches depends on the function's module alone, and it takes milliseconds.
        if fn.__module__ not in patched_for:
            patched_for.add(fn.__module__)
            stack.callback((scope := patch_language(fn)).restore)
            # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
            scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        return interpreter._LangPatchScope()

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, interpreter, "_patch_lang", patch_language)
        interpreter._patch_lang = patch_until_the_end
        yield


class _NoBinary:
    """What a launch returns, where a GPU's would return the compiled kernel."""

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
    """`tl.sum` and its kin were made before this module came, and are known by their identity."""
    for module in [module for name, module in sys.modules.items() if name.startswith("triton.language")]:
        for function in vars(module).values():
            if type(function) is InterpretedFunction:
                function.__class__ = Kernel
                function.__init__(function.fn, **function.kwargs)
