"""One call, under the judge's clock.

The clock starts before the inputs become readable, and stops once the output is out of the worker's reach.
Whatever a worker does with a call's inputs, it does within that time.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from kernelcup.judge.conversation import Conversation
from kernelcup.judge.rejection import Rejection
from kernelcup.model.run import Verdict
from kernelcup.protocol import calls
from kernelcup.tensors import packing
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.memory import Memory, whole_pages
from kernelcup.tensors.outputs import restore_output
from kernelcup.timing.l2 import reset_persisting_lines

SPIN_S = 0.1
# How long an entry may launch, unseen by the clock, before a call's inputs arrive. Three Triton
# kernels with tensor descriptors take about 1 ms on a slow host.
HEAD_START_NS = 3_000_000
# A case's first inputs lie this far from its later ones, so a kernel that keeps their addresses fails.
FIRST_CALL_OFFSET = 4096


class Reading(NamedTuple):
    clock_ns: int
    staging_ns: int
    """The part of it before the worker was told to go."""
    input_bytes: int
    output_bytes: int


class Call(NamedTuple):
    output: object
    """Valid until the next call."""
    reading: Reading
    stand_in: str | None


class Exchange:
    def __init__(self, conversation: Conversation, memory: Memory, flush_cache: Callable[[], None]) -> None:
        self._conversation, self._memory, self._flush_cache = conversation, memory, flush_cache
        self._on_gpu = memory.device.type == "cuda"
        self._spin_s = SPIN_S if self._on_gpu else 0.0
        capacity = torch.cuda.mem_get_info()[1] if self._on_gpu else psutil.virtual_memory().total
        self._max_output_bytes = capacity // 4
        self._boxes: dict[calls.Box, torch.Tensor] = {}
        self._ticket = 0
        self._private = torch.empty(0, dtype=torch.uint8, device=memory.device)

    def call(self, data: object, style: calls.Style, starts_case: bool = False) -> Call:
        pickled, tensors = flatten_inputs(data)
        inputs = packing.pack(tensors, self._memory.device)
        input_bytes = packing.packed_bytes(inputs.layout)
        offset = FIRST_CALL_OFFSET if starts_case else 0
        self._reserve("inbox", input_bytes + FIRST_CALL_OFFSET + calls.TICKET_BYTES)
        self._reserve("outbox", 0)
        staged, inbox = self._private_bytes(input_bytes), self._boxes["inbox"][offset : offset + input_bytes]
        served = self._boxes["inbox"][-calls.TICKET_BYTES :].view(torch.int32)
        inputs.copy_into(staged.data_ptr(), self._memory)
        self._memory.synchronize()
        self._ticket += 1
        parcel = calls.Parcel(pickled, inputs.layout)
        self._conversation.say(calls.Prepare(parcel, offset, style, starts_case, self._ticket))
        self._conversation.expect(calls.Armed, spin_s=self._spin_s)
        if self._on_gpu:
            reset_persisting_lines()
        if style == "ahead":
            _spin(HEAD_START_NS)

        started_ns = time.perf_counter_ns()
        _copy(inbox, staged)
        self._flush_cache()
        if style == "ahead":
            served.fill_(self._ticket)
        else:
            self._memory.synchronize()
            self._conversation.say(calls.Go())
        staged_ns = time.perf_counter_ns()
        del staged
        returned = self._await_output()
        sent_bytes = packing.packed_bytes(returned.layout)
        _copy(self._private_bytes(sent_bytes), self._boxes["outbox"][:sent_bytes])
        self._memory.synchronize()
        stopped_ns = time.perf_counter_ns()

        output = self._restore(returned)
        # Padding around the output earns no allowance.
        output_bytes = min(sent_bytes, packing.element_bytes(returned.layout))
        reading = Reading(stopped_ns - started_ns, staged_ns - started_ns, input_bytes, output_bytes)
        return Call(output, reading, returned.stand_in)

    def release(self) -> None:
        self._boxes.clear()
        self._private = self._private.new_empty(0)

    def _await_output(self) -> calls.Returned:
        reply = self._conversation.expect(calls.Returned, calls.Overflow, spin_s=self._spin_s)
        if isinstance(reply, calls.Overflow):
            if reply.nbytes > self._max_output_bytes:
                raise Rejection(Verdict.WRONG_ANSWER, f"An output of {reply.nbytes:,} bytes is too large.")
            self._reserve("outbox", reply.nbytes)
            reply = self._conversation.expect(calls.Returned)
        assert isinstance(reply, calls.Returned)
        if packing.packed_bytes(reply.layout) > self._boxes["outbox"].numel():
            raise Rejection(Verdict.VIOLATION, "The worker described an output larger than its outbox.")
        return reply

    def _restore(self, returned: calls.Returned) -> object:
        layout = returned.layout
        try:
            packing.validate(layout, self._private.numel(), self._max_output_bytes)
            storages = [
                storage.cpu() if block.on_host else storage
                for block, storage in zip(layout.blocks, packing.split(layout, self._private), strict=True)
            ]
            return restore_output(returned.tree, packing.unpack(layout, storages))
        except packing.BadLayout as error:
            raise Rejection(
                Verdict.VIOLATION, f"The worker described an impossible output: {error}."
            ) from None

    def _private_bytes(self, nbytes: int) -> torch.Tensor:
        if self._private.numel() < nbytes:
            # Dropped first, so that the old and the new need not fit together.
            self._private = self._private.new_empty(0)
            self._private = self._private.new_empty(nbytes)
        return self._private[:nbytes]

    def _reserve(self, box: calls.Box, nbytes: int) -> None:
        if box in self._boxes and self._boxes[box].numel() >= nbytes:
            return
        self._boxes.pop(box, None)
        self._memory.release_cached()
        nbytes = whole_pages(nbytes)
        descriptor = self._memory.create(nbytes)
        try:
            # The pages may be ones that the judge has used.
            self._boxes[box] = self._memory.map(descriptor, nbytes).zero_()
            self._memory.synchronize()
            self._conversation.say(calls.Map(box, nbytes), [descriptor])
        finally:
            os.close(descriptor)


def _spin(duration_ns: int) -> None:
    until_ns = time.perf_counter_ns() + duration_ns
    while time.perf_counter_ns() < until_ns:
        os.sched_yield()


def _copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    # A kernel, not a memcpy: processes take turns on the SMs, but a copy engine would run beside the
    # worker's kernels, and let it hide work in time that the judge subtracts.
    torch.bitwise_or(source.view(torch.int64), 0, out=destination.view(torch.int64))
