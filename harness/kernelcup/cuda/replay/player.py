"""One tape, loaded: its memory, its graph, and the box through which inputs and outputs pass."""

import itertools
from functools import partial
from typing import Any

from kernelcup.cuda.driver import call, cuda
from kernelcup.cuda.record.callbacks import Unavailable
from kernelcup.cuda.replay.addresses import TapeMemory
from kernelcup.cuda.replay.context import Context
from kernelcup.cuda.replay.counters import count
from kernelcup.cuda.replay.graph import Launch, Node
from kernelcup.cuda.replay.launches import Launches
from kernelcup.cuda.replay.usage import kernel_uses
from kernelcup.cuda.tape import BadTape, Download, Kernel, Tape
from kernelcup.protocol import replays

# Some pages answer sooner than others, by a tenth of a 2 µs kernel's time. So a small tape moves on, and a
# score is not one placement's luck.
REPLAYS_PER_PLACE = 4
MOST_MOVED_BYTES = 64 << 20
MOST_COUNTED_LAUNCHES = 500


class Player:
    def __init__(self, context: Context, tape: Tape, load: replays.Load, box_descriptor: int) -> None:
        self._context, self.tape, self._load = context, tape, load
        sizes = tape.inputs.nbytes, [span.nbytes for span in tape.outputs]
        saved_bytes = sum(span.nbytes for span in tape.saved)
        if sizes != (load.input_bytes, load.output_bytes) or saved_bytes > load.box_bytes:
            raise BadTape("its sizes are not those of the recorded call")
        context.modules.load(tape)
        self._memory = TapeMemory(tape.allocations, context.ranges, box_descriptor, load.box_bytes)
        starts = itertools.accumulate((span.nbytes for span in tape.saved), initial=self._memory.box.address)
        for span, start in zip(tape.saved, starts, strict=False):
            context.copy(context.modules.address_of(span.address), start, span.nbytes)
        call(cuda.cuCtxSynchronize)
        self._launches = Launches(tape.steps, context.modules)
        self._replays = 0

    def play(self, without_own_kernels: bool) -> replays.Reading:
        context, box = self._context, self._memory.box.address
        context.copy(self.tape.inputs.address, box, self.tape.inputs.nbytes)
        nodes = self._launches.nodes
        if without_own_kernels:
            is_own = self._is_own()
            nodes = [Node(_skip, node.after) if is_own.get(n) else node for n, node in enumerate(nodes)]
        reading = context.time(nodes)
        for span, start in zip(self.tape.outputs, self._load.output_starts, strict=True):
            context.copy(box + start, context.modules.address_of(span.address), span.nbytes)
        self._memory.copy_to_next_place(context.copy)
        call(cuda.cuCtxSynchronize)
        return reading

    def get_ready(self) -> None:
        """This runs nothing on the card, since each change of the card's context costs the judge 0.15 ms."""
        self._memory.move()
        self._replays += 1
        if (self._replays + 1) % REPLAYS_PER_PLACE == 0 and self._memory.nbytes <= MOST_MOVED_BYTES:
            self._memory.find_next_place()
        self._context.expect(self._launches.nodes)

    def shares(self) -> replays.Shares:
        is_own = self._is_own()
        has_other_work = sum(is_own.values()) < len(self.tape.steps)
        times_ms = self._time_each([node.launch for node in self._launches.nodes])
        kernels = kernel_uses(self.tape, self._context.modules, times_ms, {})
        if len(set(is_own.values())) < 2:
            return replays.Shares(float(any(is_own.values())), has_other_work, kernels)
        own_ms, all_ms = sum(times_ms[n] for n in is_own if is_own[n]), sum(times_ms[n] for n in is_own)
        return replays.Shares(own_ms / (all_ms or 1.0), has_other_work, kernels)

    def counted(self) -> replays.Counted:
        launches, kernel_steps = [node.launch for node in self._launches.nodes], list(self._is_own())
        if not 0 < len(kernel_steps) <= MOST_COUNTED_LAUNCHES:
            return replays.Counted([], f"they are read for 1 to {MOST_COUNTED_LAUNCHES} launches in a call")
        times_ms = self._time_each(launches)

        def launch_all() -> None:
            for launch in launches:
                launch(0)

        try:
            counters = dict(zip(kernel_steps, count(launch_all, len(kernel_steps)), strict=True))
        except Unavailable as reason:
            return replays.Counted([], str(reason))
        return replays.Counted(kernel_uses(self.tape, self._context.modules, times_ms, counters))

    def _is_own(self) -> dict[int, bool]:
        """For each step that launches a kernel, whether the entry brought that kernel."""
        operations = enumerate(step.operation for step in self.tape.steps)
        return {n: self.tape.binaries[op.binary].is_own for n, op in operations if isinstance(op, Kernel)}

    def release(self) -> None:
        self._launches.release()
        self._memory.release()

    def _time_each(self, launches: list[Launch]) -> list[float]:
        """One after another, with events between them. The first pair of events shows what a pair costs."""
        events = [call(cuda.cuEventCreate, 0) for _ in range(len(launches) + 2)]
        marks: list[Launch] = [partial(_record_event, event) for event in events]
        in_line = [*marks[:2], *(one for pair in zip(launches, marks[2:], strict=True) for one in pair)]
        nodes = [Node(launch, [number - 1] if number else []) for number, launch in enumerate(in_line)]
        self._context.time(nodes)
        cost_ms, *times_ms = (call(cuda.cuEventElapsedTime, *pair) for pair in itertools.pairwise(events))
        for event in events:
            call(cuda.cuEventDestroy, event)
        return [max(time_ms - cost_ms, 0.0) for time_ms in times_ms]


def likeliest_fault(tape: Tape) -> str:
    """What to tell the author of a tape that gives wrong answers."""
    if tape.left_out:
        return f"A recording cannot hold {' or '.join(tape.left_out)}. Do without that."
    if any(isinstance(step.operation, Download) for step in tape.steps):
        return (
            "The call reads values back to the host. Keep whatever depends on the inputs' values on the GPU."
        )
    return "Launch the same kernels with the same arguments in every call of a case, and keep no host state."


def _skip(stream: Any) -> None:
    pass


def _record_event(event: Any, stream: Any) -> None:
    """Records the event as a node of the graph. A plain record would become an edge, which has no time."""
    call(cuda.cuEventRecordWithFlags, event, stream, cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
