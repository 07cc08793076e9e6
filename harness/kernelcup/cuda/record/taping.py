"""The worker's part in a replay: it records one call, and hands the tape and its saved contents over."""

import mmap
import os
from collections.abc import Callable
from typing import Any

import msgspec

from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.record.recorder import Recorder
from kernelcup.cuda.tape import MAX_TAPE_BYTES, SKIPPED_ADDRESS_BYTES, Kernel, Span
from kernelcup.protocol import calls


def skip_addresses() -> mmap.mmap:
    """Call this before the driver starts. The addresses are skipped for as long as the result lives."""
    return mmap.mmap(-1, SKIPPED_ADDRESS_BYTES, flags=mmap.MAP_PRIVATE, prot=0)


class Taping:
    def __init__(self) -> None:
        self._recorder = Recorder()
        self._inputs = Span(0, 0)
        # The recorded call's output is kept alive until the tape's contents have been saved.
        self._output: Any = None
        self._saved: list[Span] = []
        self.kernel_names: set[str] = set()

    def close(self) -> None:
        """CUPTI serves one subscriber at a time, so this must come before a profiler starts."""
        self._recorder.close()

    def record(self, work: Callable[[], tuple[Any, Any]], inputs: Span) -> tuple[Any, Any]:
        """`work` returns the output's tree and its packing."""
        with self._recorder.recording():
            tree, self._output = work()
        self._inputs = inputs
        return tree, self._output

    def write(self, request: calls.SendTape, boxes: list[Span], descriptor: int) -> calls.Reply:
        blocks = zip(self._output.addresses, self._output.layout.blocks, strict=True)
        outputs = [Span(address, block.nbytes) for address, block in blocks]
        try:
            tape = self._recorder.tape(self._inputs, outputs, boxes, request.known_binaries)
            encoded = msgspec.msgpack.encode(tape)
        except Exception as error:
            return calls.NoTape(repr(error)[: calls.MAX_HEADLINE_CHARACTERS])
        if len(encoded) > MAX_TAPE_BYTES:
            return calls.NoTape(f"its binaries and uploads come to over {MAX_TAPE_BYTES >> 20} MiB")
        self._saved = tape.saved
        self.kernel_names = {step.operation.name for step in tape.steps if isinstance(step.operation, Kernel)}
        return calls.TapeSent(os.pwrite(descriptor, encoded, 0), sum(span.nbytes for span in tape.saved))

    def save(self, address: int) -> None:
        for span in self._saved:
            if span.nbytes:
                call(cuda.cuMemcpyAsync, address, span.address, span.nbytes, 0)
            address += span.nbytes
        call(cuda.cuCtxSynchronize)
        self._output = None
