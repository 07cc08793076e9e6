"""Listens to the driver for as long as the worker lives, and more closely during one call."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any

from kernelcup.cuda.driver import attempt, call, cuda, read_fields
from kernelcup.cuda.record.callbacks import DriverCall, Subscription, Unavailable
from kernelcup.cuda.record.kernels import Binaries, Kernels, LeftOut
from kernelcup.cuda.record.reachable_memory import Allocation, ReachableMemory, allocation_at
from kernelcup.cuda.record.transcript import WATCHED, Transcript
from kernelcup.cuda.tape import Binary, Kernel, Span, Tape, merged

MOST_NAMED = 5
# Before CUDA 12.4, the driver does not tell a kernel's parameters.
OLDEST_CUDA, OLDEST_DRIVER = 12040, 550


class Recorder:
    def __init__(self) -> None:
        if call(cuda.cuDriverGetVersion) < OLDEST_CUDA:
            raise Unavailable(f"NVIDIA's driver is too old for that. Install {OLDEST_DRIVER} or newer")
        self._binaries = Binaries()
        self._graphs: dict[int, Any] = {}
        self._transcript = Transcript(Kernels(self._binaries, self._note), self._graphs)
        self._left_out: dict[str, None] = {}
        self._lock = threading.Lock()
        self._subscription = Subscription(self._binaries.add, self._on_call)
        self._subscription.watch(("cuModuleLoad", "cuLibraryLoad", "cuGraphInstantiate"))

    def close(self) -> None:
        self._subscription.close()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._transcript, self._left_out = Transcript(Kernels(self._binaries, self._note), self._graphs), {}
        self._subscription.watch(WATCHED)
        try:
            yield
        finally:
            self._subscription.watch(WATCHED, is_on=False)

    def tape(
        self, inputs: Span, outputs: list[Span], boxes: list[Span], sent_binaries: Collection[int]
    ) -> Tape:
        """The tape of the last recorded call, whose output must still be alive."""
        steps = self._transcript.ordering.steps
        variables = list(self._transcript.kernels.variables())
        freed = [span for span in self._transcript.allocations if allocation_at(span.address) is None]
        of_variables = {variable.span: Allocation(variable.span, [variable.span]) for variable in variables}
        without_state = [[Allocation(span, []) for span in spans] for spans in ([inputs], merged(freed))]
        memory = ReachableMemory([list(of_variables.values()), *without_state], boxes)
        memory.follow(steps, [span.address for span in [inputs, *outputs, *of_variables] if span.nbytes])
        used = {step.operation.binary for step in steps if isinstance(step.operation, Kernel)}
        cubins = {number: self._binaries.cubins[number] for number in used}
        return Tape(
            steps=steps,
            binaries={
                n: Binary(None if n in sent_binaries else c.content, c.loader.is_own)
                for n, c in cubins.items()
            },
            variables=variables,
            allocations=[span for span in memory.found if span not in of_variables],
            saved=[span for live in memory.found.values() for span in live],
            inputs=inputs,
            outputs=outputs,
            left_out=list(self._left_out)[:MOST_NAMED],
        )

    def _on_call(self, made: DriverCall) -> None:
        try:
            with self._lock:
                if made.name.startswith("cuModuleLoad"):
                    self._binaries.claim_latest(read_fields(made.arguments("P")[0], "P")[0])
                elif made.name.startswith("cuLibraryLoad"):
                    self._binaries.claim_library(read_fields(made.arguments("P")[0], "P")[0])
                elif made.name.startswith("cuGraphInstantiate"):
                    result, graph = made.arguments("PP")
                    self._clone_graph(read_fields(result, "P")[0], graph)
                else:
                    self._transcript.add(made)
        except LeftOut as what:
            self._note(str(what))
        except Exception as error:
            # An exception cannot pass through the driver's C code, so it is kept as a note on the tape.
            self._note(f"{made.name} ({error})")

    def _note(self, left_out: str) -> None:
        self._left_out[left_out[:100]] = None

    def _clone_graph(self, executable: int, graph: int) -> None:
        """A graph that is ready to launch cannot be read, and its source is often destroyed before a call."""
        if (earlier := self._graphs.pop(executable, None)) is not None:
            call(cuda.cuGraphDestroy, earlier)
        self._graphs[executable] = attempt(cuda.cuGraphClone, graph)
