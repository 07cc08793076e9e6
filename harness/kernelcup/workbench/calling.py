"""Loads an entry and calls it. A wrapper gets this as a process of its own, with none of the task's work."""

import bdb
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kernelcup.diagnosis.exceptions import explain
from kernelcup.diagnosis.tracebacks import causes
from kernelcup.emulation import fp4
from kernelcup.emulation.interpreter import kernels
from kernelcup.judge.seeds import model_seed
from kernelcup.model.entry import lay_out
from kernelcup.model.failure import Rejection
from kernelcup.tensors.outputs import flatten_output, restore_output
from kernelcup.workbench.foreground import ending_quietly
from kernelcup.workbench.orders import INPUTS_FILE, OUTPUT_FILE, Finding, Order, leave, take
from kernelcup.worker.loader import load_kernel

OnError = Callable[[BaseException], None]


class LoadedEntry:
    """Raises `Rejection` for whatever the entry raises, once `on_error` has seen that."""

    def __init__(self, order: Order, on_error: OnError = lambda error: None) -> None:
        self._sources, self._on_gpu, self._on_error = Path(order.home, "sources"), order.on_gpu, on_error
        lay_out(order.entry.files, self._sources)
        if not order.on_gpu:
            kernels.install(debugging=True)
        if not order.on_gpu or torch.cuda.get_device_capability() < fp4.FIRST_NATIVE_CAPABILITY:
            fp4.emulate_scaled_mm(lambda: None)
        with self._explaining(loading=True):
            self._kernel = load_kernel(
                order.entry, self._sources, can_build_cuda=order.on_gpu, model_seed=model_seed(order.seed)
            )

    def call(self, data: object, is_profiled: bool = False) -> Any:
        with self._explaining(loading=False):
            with torch.cuda.profiler.profile() if is_profiled else contextlib.nullcontext():
                output = self._kernel(data)
                if self._on_gpu:
                    torch.cuda.synchronize()
            return restore_output(*flatten_output(output))

    @contextlib.contextmanager
    def _explaining(self, loading: bool) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            # Triton's interpreter wraps what a kernel raises.
            *_, root = causes(error)
            if isinstance(root, bdb.BdbQuit):
                raise KeyboardInterrupt from None
            failed = explain(error, self._sources, self._on_gpu, loading)
            if failed.location and not isinstance(error, SyntaxError):
                self._on_error(root if root.__traceback__ else error)
            raise Rejection(failed.cause, failed.message) from None


def main(name: str) -> None:
    folder = Path(name)
    order = take(Order, folder)
    assert order and order.wrapper
    sys.path.insert(0, str(folder / "task"))

    def inputs() -> object:
        return torch.load(folder / INPUTS_FILE, weights_only=False)

    try:
        with ending_quietly():
            entry = LoadedEntry(order)
            if order.wrapper.warms_up:
                entry.call(inputs())
            torch.save(entry.call(inputs(), order.on_gpu and order.wrapper.warms_up), folder / OUTPUT_FILE)
    except Rejection as rejection:
        leave(Finding(failure=rejection.failure), folder)
