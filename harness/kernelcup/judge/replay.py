"""Records one call in the worker, and times its replays in a process that the entry never enters."""

import contextlib
import math
import os
import socket
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from msgspec.structs import astuple
from typing_extensions import Self

from kernelcup.correctness.exact import Question
from kernelcup.cuda.tape import MAX_TAPE_BYTES
from kernelcup.diagnosis.endings import blaming_the_recorder
from kernelcup.judge.candidate import Candidate
from kernelcup.judge.problem import JudgeOutOfMemory
from kernelcup.judge.transfer import new_box
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.profile import KernelUse
from kernelcup.model.task import Case
from kernelcup.protocol import calls, replays
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.tensors import packing
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.memory import Memory, shared_file

Expected = TypeVar("Expected")

SPIN_S = 0.1
CALIBRATION_READINGS = 15
# A reading holds the way from one stamp into the work, and from the work to the other. An empty kernel shows
# how long those are, once its own length is known: this is what CUPTI and Nsight report on an H100.
EMPTY_KERNEL_NS = 864
# The host notices the end of the work about this much later at some times than at others.
HOST_JITTER_NS = 2000
HOST_JITTER_SHARE = 0.005
LEAST_PATIENCE_S = 2.0
PATIENCE_IN_CALLS = 10


class NotReplayable(Exception):
    """The case cannot be timed by replay, which is no wrong answer. The message says why."""


class Calibration(NamedTuple):
    enclosure_ns: float
    host_lag_ns: float

    @classmethod
    def of(cls, empty: Sequence[replays.Reading]) -> Self:
        return cls(
            enclosure_ns=statistics.median(reading.device_ns for reading in empty) - EMPTY_KERNEL_NS,
            host_lag_ns=statistics.median(reading.host_ns - reading.device_ns for reading in empty),
        )

    def time_us(self, reading: replays.Reading) -> float:
        """The GPU's timer decides, unless the replayer's own clock shows that it cannot be right."""
        least_ns = (1 - HOST_JITTER_SHARE) * (reading.host_ns - self.host_lag_ns) - HOST_JITTER_NS
        return (max(reading.device_ns, least_ns) - self.enclosure_ns) / 1000


class ReplayerClient:
    """The judge's side of the talk with a replayer, which keeps its own deadlines."""

    def __init__(self, connection: socket.socket, heartbeat: Callable[[], None]) -> None:
        self.binaries: list[int] = []
        self._channel: Channel[replays.Reply] = Channel(connection, replays.Reply, calls.REPLY_LIMIT_BYTES)
        self._heartbeat = heartbeat
        self._calibration = Calibration(0.0, 0.0)
        self._is_loaded = self._is_getting_ready = False

    def close(self) -> None:
        self._channel.close()

    def calibrate(self) -> None:
        """No entry may be loaded yet, since it could disturb the calibration to have more subtracted."""
        try:
            self._calibration = Calibration.of([self._measure_empty() for _ in range(CALIBRATION_READINGS)])
        except NotReplayable as error:
            raise Rejection(Cause.MACHINE_FAILED, f"An empty kernel was tried. {error}") from None

    def load(self, load: replays.Load, descriptors: Sequence[int]) -> str:
        """Returns the likeliest reason, should a replay be wrong."""
        loaded = self.ask(load, replays.Loaded, descriptors)
        self.binaries, self._is_loaded = loaded.binaries, True
        return loaded.doubt

    def begin_replay(self, without_own_kernels: bool) -> None:
        """Until `end_replay`, the judge must leave the card alone."""
        self.await_readiness()
        self._say(replays.Play(without_own_kernels))

    def end_replay(self) -> float:
        """The replayer then gets ready for the next replay, while the judge checks this one."""
        reading = self._expect(replays.Reading)
        self._say(replays.GetReady())
        self._is_getting_ready = True
        return self._calibration.time_us(reading)

    def unload(self) -> None:
        if self._is_loaded:
            self._is_loaded = False
            with contextlib.suppress(NotReplayable):
                self.ask(replays.Unload(), replays.Done)

    def await_readiness(self) -> None:
        if self._is_getting_ready:
            self._is_getting_ready = False
            self._expect(replays.Done)

    def ask(
        self, request: replays.Request, kind: type[Expected], descriptors: Sequence[int] = ()
    ) -> Expected:
        self.await_readiness()
        self._say(request, descriptors)
        return self._expect(kind)

    def _measure_empty(self) -> replays.Reading:
        # A reading is 0.7 µs shorter just after another context has had the GPU, as before every real replay.
        torch.zeros(1, device="cuda")
        torch.cuda.synchronize()
        return self.ask(replays.Play(), replays.Reading)

    def _say(self, request: replays.Request, descriptors: Sequence[int] = ()) -> None:
        # If the process has ended, the wait for its reply reports that.
        with contextlib.suppress(ChannelClosed):
            self._channel.send(request, descriptors)

    def _expect(self, kind: type[Expected]) -> Expected:
        reply = replays.await_reply(self._channel, self._heartbeat, SPIN_S)
        if isinstance(reply, kind):
            return reply
        self.binaries, self._is_loaded = [], False
        raise NotReplayable(
            f"Its replay failed: {getattr(reply, 'reason', 'the replayer answered out of turn')}."
        )


class Replay:
    """One entry's tape for one case.

    The tape need not be honest. Whatever it holds turned unseen inputs into right answers in that time.
    """

    def __init__(self, candidate: Candidate, case: Case, replayer: ReplayerClient, memory: Memory) -> None:
        self._candidate, self._case, self._replayer, self._memory = candidate, case, replayer, memory
        with blaming_the_recorder():
            self._recorded = candidate.call(case, "recorded")
        self._box: torch.Tensor | None = None
        self._doubt = ""
        self.kernels: list[KernelUse] = []
        """These are known once `own_share` has been asked."""

    @property
    def traffic_bytes(self) -> int:
        return self._recorded.input_bytes + sum(
            block.nbytes for block in self._recorded.returned.layout.blocks
        )

    def time_us(self) -> float:
        """Replays once, on new inputs, and checks the output."""
        with _leaving_room():
            if self._box is None:
                self._load()
                self._try_other_inputs()
            time_us = self._checked_us()
            # In a comparison, the other entry's replay comes next, and the driver must be idle by then.
            self._replayer.await_readiness()
            return time_us

    def own_share(self) -> float | None:
        """The share of the time in the entry's own kernels. It is 0 if the answer is right without them."""
        share = None
        with contextlib.suppress(NotReplayable), _leaving_room():
            share, has_other_work, self.kernels = astuple(
                self._replayer.ask(replays.Apportion(), replays.Shares)
            )
            if share and has_other_work and all(map(self._is_right_without_own, self._kinds_of_input())):
                self._candidate.result.notes.append(
                    f"In {self._case} the answer is right without the entry's own kernels: their share is 0."
                )
                return 0.0
        return share

    def read_counters(self) -> None:
        """Adds them to `kernels`, or notes why not. This must come after all timing."""
        try:
            counted = self._replayer.ask(replays.Count(), replays.Counted)
        except NotReplayable as error:
            counted = replays.Counted([], str(error).rstrip("."))
        self.kernels = counted.kernels or self.kernels
        if counted.obstacle:
            self._candidate.result.notes.append(f"No hardware counters were read: {counted.obstacle}.")

    def close(self) -> None:
        self._box = None
        self._replayer.unload()

    def _kinds_of_input(self) -> list[str | None]:
        return self._candidate.kinds_of_input(self._case)

    def _try_other_inputs(self) -> None:
        """Otherwise an entry could look at its inputs on the host, and record a way that suits only those."""
        for probe in [probe for probe in self._kinds_of_input() if probe != self._candidate.probe]:
            with self._candidate.probing(probe):
                self._checked_us()

    def _is_right_without_own(self, probe: str | None) -> bool:
        with self._candidate.probing(probe):
            question, output, _ = self._play("hollow replay", without_own_kernels=True)
        return self._candidate.accepts(question, output)

    def _checked_us(self) -> float:
        question, output, time_us = self._play("replay")
        if not (match := self._candidate.check(question, output)).passed:
            where = f" on the probe `{question.draw.probe}`" if question.draw.probe else ""
            raise NotReplayable(f"Its replay was wrong{where}. {self._doubt}")
        self._candidate.count(question, match)
        return time_us

    def _play(self, use: str, without_own_kernels: bool = False) -> tuple[Question, object, float]:
        assert self._box is not None
        question = self._candidate.ask(self._case, use)
        pickled, tensors = flatten_inputs(question.data)
        packed, recorded = packing.pack(tensors, self._memory.device), self._recorded.prepared.arguments
        if packed.layout != recorded.layout:
            raise NotReplayable("The task's inputs change their shapes from call to call.")
        if pickled != recorded.pickled or any(block.on_host for block in packed.layout.blocks):
            self._doubt = "Some of the task's inputs lie on the host, and change."
        packed.copy_into(self._box.data_ptr(), self._memory)
        self._memory.synchronize()
        self._replayer.begin_replay(without_own_kernels)
        # This only makes views of the box, so it can be done before the output is there.
        output = self._candidate.transfer.unpack(self._recorded.returned, self._box)
        return question, output, self._replayer.end_replay()

    @blaming_the_recorder()
    def _load(self) -> None:
        layout, transfer = self._recorded.returned.layout, self._candidate.transfer
        if any(block.on_host for block in layout.blocks):
            raise NotReplayable("Its output lies on the host. Return tensors on the GPU.")
        with contextlib.ExitStack() as closing:
            # The judge passes the tape on unread.
            closing.callback(os.close, tape_descriptor := shared_file(MAX_TAPE_BYTES))
            tape_bytes, saved_bytes = astuple(self._have_tape_written(tape_descriptor))
            outbox = transfer.reserve("outbox", saved_bytes)
            self._candidate.worker.say(calls.Save())
            self._candidate.worker.expect(calls.Saved)
            nbytes = max(saved_bytes, self._recorded.input_bytes, packing.packed_bytes(layout))
            self._box, box_descriptor = new_box(self._memory, nbytes)
            closing.callback(os.close, box_descriptor)
            self._memory.copy(self._box.data_ptr(), outbox.data_ptr(), saved_bytes)
            self._memory.synchronize()
            del outbox
            transfer.shrink()
            load = replays.Load(
                tape_bytes=tape_bytes,
                box_bytes=self._box.numel(),
                input_bytes=self._recorded.input_bytes,
                output_bytes=[block.nbytes for block in layout.blocks],
                output_starts=packing.starts(layout)[:-1],
                patience_s=max(
                    LEAST_PATIENCE_S, math.ceil(PATIENCE_IN_CALLS * self._recorded.clock_ns / 1e9)
                ),
            )
            self._doubt = self._replayer.load(load, [tape_descriptor, box_descriptor])

    def _have_tape_written(self, descriptor: int) -> calls.TapeSent:
        self._candidate.take_turn()
        self._candidate.worker.say(calls.SendTape(self._replayer.binaries), [descriptor])
        reply = self._candidate.worker.expect(calls.TapeSent, calls.NoTape)
        if isinstance(reply, calls.NoTape):
            raise NotReplayable(f"It could not be recorded: {reply.reason}.")
        assert isinstance(reply, calls.TapeSent)
        if reply.tape_bytes > MAX_TAPE_BYTES:
            raise Rejection(Cause.FORGED_MESSAGE, "The worker described a tape larger than its file.")
        if reply.saved_bytes > self._candidate.transfer.max_output_bytes:
            raise NotReplayable("It keeps over a quarter of the GPU's memory between calls. Keep less.")
        return reply


@contextlib.contextmanager
def _leaving_room() -> Iterator[None]:
    try:
        yield
    except (JudgeOutOfMemory, torch.OutOfMemoryError):
        raise NotReplayable(f"The GPU has {replays.NO_ROOM} of its memory.") from None
