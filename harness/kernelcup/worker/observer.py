"""What a worker notices about an entry's calls, besides their outputs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from msgspec.structs import replace
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from kernelcup.cuda.launch_errors import LaunchErrors
from kernelcup.diagnosis.exceptions import explain_launch, is_built_for_newer_gpus
from kernelcup.diagnosis.tracebacks import headline_of
from kernelcup.emulation import fp4
from kernelcup.emulation.interpreter import kernels
from kernelcup.protocol import calls
from kernelcup.tensors.memory import Memory
from kernelcup.tensors.untraced import untraced
from kernelcup.worker.allocation_zones import AllocationZones
from kernelcup.worker.usage import Usage
from kernelcup.worker.weighing import weighing

SIGN_OF_LIFE_S = 0.1


class Observer:
    def __init__(self, memory: Memory, sources: Path, send: Callable[[calls.Reply], None]) -> None:
        self.remarks = calls.Remarks()
        self._on_gpu, self._sources, self._send = memory.device.type == "cuda", sources, send
        self._launch_errors = LaunchErrors(self._on_gpu)
        self._zones = AllocationZones(memory, sources, self._launch_errors)
        self.usage = Usage(send, sources.parent)
        self._next_sign_s = 0.0
        self._is_hollow = False

    def install_stand_ins(self, debugging: bool) -> None:
        self.usage.watch_imports()
        if not self._on_gpu:
            kernels.install(self._on_program, lambda: self._remark(skipped_tuning=True), debugging)
            kernels.CheckedKernel.run = self._watched(kernels.CheckedKernel.run)  # type: ignore[method-assign]
        if not self._on_gpu or torch.cuda.get_device_capability() < fp4.FIRST_NATIVE_CAPABILITY:
            fp4.emulate_scaled_mm(lambda: self._remark(stand_in="emulation"))

    @contextlib.contextmanager
    def around(self, call: calls.Prepare) -> Iterator[None]:
        """Watching slows a call down, so this is only for calls that are not timed."""
        self._is_hollow = call.style == "hollow"
        with (
            self._zones.around_call() if call.is_test else contextlib.nullcontext(),
            self.usage.watching_triton(),
        ):
            yield
        self._launch_errors.collect()
        error = self._launch_errors.take()
        if not error and self._on_gpu and is_built_for_newer_gpus(self._sources):
            error = "no kernel image is available for execution on the device"
        self._remark(failed_launch=error and explain_launch(error, self._sources))

    def weighing(self, call: calls.Prepare) -> contextlib.AbstractContextManager[None]:
        if call.style not in ("weighed", "recorded"):
            return contextlib.nullcontext()
        return weighing(self._on_gpu, lambda nbytes: self._remark(peak_memory_bytes=nbytes))

    def on_built(self, error: Exception | None) -> None:
        # The autotuner itself catches these errors, to pass over a configuration that does not fit.
        if error and not isinstance(error, CompileTimeAssertionFailure | OutOfResources | PTXASError):
            headline = headline_of(error).encode(errors="replace").decode()[: calls.MAX_HEADLINE_CHARACTERS]
            self._remark(failed_build=self.remarks.failed_build or headline)
        self._remark(has_built=self.remarks.has_built or error is None)

    def _watched(self, interpret: Callable[..., object]) -> Callable[..., object]:
        @untraced
        def run(*args: object, **kwargs: object) -> object:
            if self._is_hollow:
                self._remark(skipped_kernels=True)
                return None
            self.usage.launched([args[0].fn.__name__])  # type: ignore[attr-defined]
            try:
                return interpret(*args, **kwargs)
            except Exception as error:
                self.on_built(error)
                raise

        return run

    def _on_program(self) -> None:
        if time.monotonic() > self._next_sign_s:
            self._remark(stand_in="interpreter")
            self._send(calls.Interpreting())
            self._next_sign_s = time.monotonic() + SIGN_OF_LIFE_S

    def _remark(self, **changes: object) -> None:
        self.remarks = replace(self.remarks, **changes)
