"""Moves a call's tensors to a worker and back, through two boxes: memory that both map."""

import os
from collections.abc import Callable

import torch

from kernelcup.judge import input_zones
from kernelcup.model.failure import Cause, Rejection
from kernelcup.protocol import calls
from kernelcup.protocol.layout import Layout
from kernelcup.protocol.worker_client import WorkerClient
from kernelcup.tensors import packing
from kernelcup.tensors.inputs import flatten_inputs, restore_inputs
from kernelcup.tensors.memory import Memory, total_bytes, whole_pages
from kernelcup.tensors.outputs import restore_output

SPIN_S = 0.1
# A case's first inputs lie apart from the later ones, so that a kernel that keeps their addresses fails.
FIRST_OFFSET_BYTES = 4096
WORTH_SHRINKING_BYTES = 1 << 30


class Transfer:
    """One call is `stage`, `deliver`, `fetch` and `unpack`. The worker can read the inputs only once
    `deliver` has begun, and can change the output only until `fetch` has ended.
    """

    def __init__(self, worker: WorkerClient, memory: Memory, flush_cache: Callable[[], None]) -> None:
        self._worker, self._memory, self._flush_cache = worker, memory, flush_cache
        self._spin_s = SPIN_S if memory.device.type == "cuda" else 0.0
        self.max_output_bytes = total_bytes(memory.device) // 4
        self._boxes: dict[calls.Box, torch.Tensor] = {}
        self._zone_byte = 0
        self._private = torch.empty(0, dtype=torch.uint8, device=memory.device)

    def stage(
        self, data: object, style: calls.Style, starts_case: bool, zone_byte: int | None
    ) -> calls.Prepare:
        """Only a test has guard zones, and so a byte to fill them with."""
        is_test, self._zone_byte = zone_byte is not None, zone_byte or 0
        pickled, tensors = flatten_inputs(data)
        inputs = packing.pack(tensors, self._memory.device)
        inputs = input_zones.with_zones(inputs) if is_test else inputs
        input_bytes = packing.packed_bytes(inputs.layout)
        self.reserve("inbox", input_bytes + FIRST_OFFSET_BYTES)
        offset = FIRST_OFFSET_BYTES if starts_case else 0
        self.reserve("outbox", 0)
        prepared = calls.Prepare(calls.Arguments(pickled, inputs.layout), offset, style, starts_case, is_test)
        self._worker.say(prepared)
        if zone_byte == 0:
            # What the earlier zones held must not stay behind, in the gaps between later inputs.
            self._private.zero_()
            self._boxes["inbox"].zero_()
        inputs.copy_into(self._private_bytes(input_bytes).data_ptr(), self._memory)
        input_zones.fill_zones(inputs.layout, self._private, self._zone_byte)
        self._memory.synchronize()
        self._worker.expect(calls.Armed, spin_s=self._spin_s)
        return prepared

    def deliver(self, prepared: calls.Prepare) -> None:
        nbytes = packing.packed_bytes(prepared.arguments.layout)
        _copy(self._boxes["inbox"][prepared.inbox_offset :][:nbytes], self._private[:nbytes])
        self._flush_cache()
        self._memory.synchronize()
        self._worker.say(calls.Go())

    def fetch(self) -> calls.Returned:
        reply = self._worker.expect(calls.Returned, calls.Overflow, spin_s=self._spin_s)
        if isinstance(reply, calls.Overflow):
            if reply.nbytes > self.max_output_bytes:
                raise Rejection(Cause.WRONG_SHAPE, f"An output of {reply.nbytes:,} bytes is too large.")
            self.reserve("outbox", reply.nbytes)
            reply = self._worker.expect(calls.Returned)
        assert isinstance(reply, calls.Returned)
        if (nbytes := packing.packed_bytes(reply.layout)) > self._boxes["outbox"].numel():
            raise Rejection(Cause.FORGED_MESSAGE, "The worker described an output larger than its outbox.")
        _copy(self._private_bytes(nbytes), self._boxes["outbox"][:nbytes])
        self._memory.synchronize()
        return reply

    def check_input_zones(self, prepared: calls.Prepare) -> None:
        input_zones.check_zones(
            prepared.arguments.layout, self._boxes["inbox"][prepared.inbox_offset :], self._zone_byte
        )

    def inputs_now(self, prepared: calls.Prepare) -> object:
        """The inputs as the entry has left them. They are valid until the next call."""
        layout = prepared.arguments.layout
        storages = packing.split(layout, self._boxes["inbox"], prepared.inbox_offset)
        return restore_inputs(prepared.arguments.pickled, packing.unpack(layout, storages))

    def unpack(self, returned: calls.Returned, buffer: torch.Tensor | None = None) -> object:
        """The fetched output, which is valid until the next call, or a like one from another buffer."""
        layout, buffer = returned.layout, self._private if buffer is None else buffer
        try:
            packing.validate(layout, buffer.numel(), self.max_output_bytes)
            storages = [
                storage.cpu() if block.on_host else storage
                for block, storage in zip(layout.blocks, packing.split(layout, buffer), strict=True)
            ]
            return restore_output(returned.tree, packing.unpack(layout, storages))
        except packing.TooLarge as error:
            raise Rejection(Cause.WRONG_SHAPE, str(error)) from None
        except packing.BadLayout as error:
            message = f"The worker described an impossible output: {error}."
            raise Rejection(Cause.FORGED_MESSAGE, message) from None

    def reserve(self, box: calls.Box, nbytes: int) -> torch.Tensor:
        if box not in self._boxes or self._boxes[box].numel() < nbytes:
            self._boxes.pop(box, None)
            self._memory.release_cached()
            self._boxes[box], descriptor = new_box(self._memory, nbytes)
            try:
                self._worker.say(calls.Map(box, self._boxes[box].numel()), [descriptor])
            finally:
                os.close(descriptor)
        return self._boxes[box]

    def shrink(self) -> None:
        """Gives large boxes back, on both sides."""
        if sum(box.numel() for box in self._boxes.values()) > WORTH_SHRINKING_BYTES:
            self.release()
            self.reserve("inbox", 0)
            self.reserve("outbox", 0)

    def release(self) -> None:
        self._boxes.clear()
        self._private = self._private.new_empty(0)

    def _private_bytes(self, nbytes: int) -> torch.Tensor:
        if self._private.numel() < nbytes:
            # Dropped first, so that the old and the new need not fit together.
            self._private = self._private.new_empty(0)
            self._private = self._private.new_empty(nbytes)
        return self._private[:nbytes]


def new_box(memory: Memory, nbytes: int) -> tuple[torch.Tensor, int]:
    """Also returns a descriptor for the other process, which the caller closes."""
    descriptor = memory.create(whole_pages(nbytes))
    try:
        # The pages may be ones that the judge has used.
        box = memory.map(descriptor, whole_pages(nbytes)).zero_()
        memory.synchronize()
    except BaseException:
        os.close(descriptor)
        raise
    return box, descriptor


def copied_bytes(inputs: Layout, output: Layout) -> tuple[int, int]:
    """Padding around an output does not count, or it would earn a larger deduction."""
    return packing.packed_bytes(inputs), min(packing.packed_bytes(output), packing.element_bytes(output))


def _copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    # This is a kernel, since processes take turns on the SMs. A memcpy's engine would run beside the
    # worker's kernels, and let it hide work in time that the judge subtracts.
    torch.bitwise_or(source.view(torch.int64), 0, out=destination.view(torch.int64))
