"""Records one call in the worker, and times its replays in a process that the entry never enters."""

import contextlib
import math
import os
from collections.abc import Iterator

import torch

from kernelcup.cuda.tape import MAX_TAPE_BYTES
from kernelcup.judge.candidate import Candidate
from kernelcup.judge.meters.meter import Meter, Unmeasurable
from kernelcup.judge.problem import JudgeOutOfMemory
from kernelcup.judge.replayer_client import ReplayerClient
from kernelcup.judge.transfer import new_box
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import Case
from kernelcup.protocol import calls, replays
from kernelcup.tensors import packing
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.memory import Memory

LEAST_PATIENCE_S = 2.0
PATIENCE_IN_CALLS = 10


class ReplayMeter(Meter):
    """The tape need not be honest. Whatever it holds turned unseen inputs into right answers in that time."""

    proof = "replay"

    def __init__(
        self, candidate: Candidate, case: Case, replayer: ReplayerClient, memory: Memory, apportion: bool
    ) -> None:
        super().__init__()
        self._candidate, self._case, self._replayer = candidate, case, replayer
        self._memory, self._apportion = memory, apportion
        self._recorded = candidate.call(case, "recorded")
        self._box: torch.Tensor | None = None
        self._doubt = ""

    def sample(self) -> None:
        with _leaving_room():
            box = self._load() if self._box is None else self._box
            inputs = self._candidate.draw(self._case, "replay")
            pickled, tensors = flatten_inputs(inputs.data)
            packed, recorded = packing.pack(tensors, self._memory.device), self._recorded.prepared.arguments
            if packed.layout != recorded.layout:
                raise Unmeasurable("The task's inputs change their shapes from call to call.")
            packed.copy_into(box.data_ptr(), self._memory)
            self._memory.synchronize()
            time_us = self._replayer.play()
            match = self._candidate.check(
                self._case, inputs, self._candidate.transfer.unpack(self._recorded.returned, box)
            )
        if not match.passed:
            if pickled != recorded.pickled or any(block.on_host for block in packed.layout.blocks):
                raise Unmeasurable(
                    "Its replay was wrong: some of the task's inputs lie on the host, and change."
                )
            raise Unmeasurable(f"Its replay was wrong. {self._doubt}")
        self._candidate.count(match)
        self.samples_us.append(time_us)

    def close(self) -> float | None:
        self._box = None
        return self._replayer.unload(self._apportion and bool(self.samples_us))

    def _load(self) -> torch.Tensor:
        layout, transfer = self._recorded.returned.layout, self._candidate.transfer
        if any(block.on_host for block in layout.blocks):
            raise Unmeasurable("Its output lies on the host. Return tensors on the GPU.")
        tape, saved_bytes = self._fetch_tape()
        outbox = transfer.reserve("outbox", saved_bytes)
        self._candidate.worker.say(calls.Save())
        self._candidate.worker.expect(calls.Saved)
        nbytes = max(saved_bytes, self._recorded.input_bytes, packing.packed_bytes(layout))
        self._box, descriptor = new_box(self._memory, nbytes)
        try:
            self._memory.copy(self._box.data_ptr(), outbox.data_ptr(), saved_bytes)
            self._memory.synchronize()
            del outbox
            transfer.shrink()
            load = replays.Load(
                tape=tape,
                box_bytes=self._box.numel(),
                input_bytes=self._recorded.input_bytes,
                output_bytes=[block.nbytes for block in layout.blocks],
                output_starts=packing.starts(layout)[:-1],
                patience_s=max(
                    LEAST_PATIENCE_S, math.ceil(PATIENCE_IN_CALLS * self._recorded.clock_ns / 1e9)
                ),
            )
            self._doubt = self._replayer.load(load, descriptor)
        finally:
            os.close(descriptor)
        return self._box

    def _fetch_tape(self) -> tuple[bytes, int]:
        """The judge passes it on unread."""
        worker, tape = self._candidate.worker, bytearray()
        self._candidate.take_turn()
        worker.say(calls.SendTape(self._replayer.binaries))
        while isinstance(
            reply := worker.expect(calls.TapePiece, calls.TapeSent, calls.NoTape), calls.TapePiece
        ):
            tape += reply.content
            if len(tape) > MAX_TAPE_BYTES:
                raise Rejection(Cause.FORGED_MESSAGE, "The worker sent a tape without end.")
        if isinstance(reply, calls.NoTape):
            raise Unmeasurable(f"It could not be recorded: {reply.reason}.")
        assert isinstance(reply, calls.TapeSent)
        if reply.saved_bytes > self._candidate.transfer.max_output_bytes:
            raise Unmeasurable("It keeps over a quarter of the GPU's memory between calls. Keep less.")
        return bytes(tape), reply.saved_bytes


@contextlib.contextmanager
def _leaving_room() -> Iterator[None]:
    try:
        yield
    except (JudgeOutOfMemory, torch.OutOfMemoryError):
        raise Unmeasurable("The GPU has no room for a second copy of its memory.") from None
