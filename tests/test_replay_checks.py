"""The judge believes a replay only if it turns new inputs into right answers. A thread plays the replayer."""

import contextlib
import os
import socket
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from kernelcup.judge.candidate import Candidate
from kernelcup.judge.clock import ClockedCall
from kernelcup.judge.problem import Problem
from kernelcup.judge.replay import NotReplayable, Replay, ReplayerClient
from kernelcup.judge.seeds import Seeds
from kernelcup.judge.transfer import Transfer
from kernelcup.model.task import Case, Task
from kernelcup.protocol import calls, replays
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.jobs import Job
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.memory import HostMemory
from kernelcup.tensors.outputs import flatten_output
from kernelcup.tensors.packing import pack

COUNT = 1024
NBYTES = 4 * COUNT
REFERENCE = f"""import torch
from kernelcup.formats.gpumode.utils import make_match_reference
generate_input = lambda: torch.rand({COUNT})
check_implementation = make_match_reference(torch.relu)
"""
TASK = Task(
    name="relu", version="", files={"reference.py": REFERENCE}, tests=[], benchmarks=[{}], probes=True
)
CASE = Case("benchmark", 1, {})
CPU = torch.device("cpu")


def play_the_replayer(connection, tape):
    """`tape` takes the inputs, and whether the entry's own kernels are left out."""
    channel = Channel(connection, replays.Request)
    with contextlib.suppress(ChannelClosed), connection:
        while True:
            match channel.receive():
                case replays.Load(box_bytes=nbytes):
                    descriptors = channel.take_descriptors()
                    box = HostMemory().map(descriptors[1], nbytes)[:NBYTES].view(torch.float32)
                    list(map(os.close, descriptors))
                    channel.send(replays.Loaded([], "It may read the host's memory."))
                case replays.Play(without_own_kernels):
                    if (output := tape(box.clone(), without_own_kernels)) is None:
                        return
                    box.copy_(output)
                    channel.send(replays.Reading(device_ns=7000, host_ns=7000))
                case replays.Apportion():
                    channel.send(replays.Shares(0.75, has_other_work=True, kernels=[]))
                case _:
                    channel.send(replays.Done())


@pytest.fixture
def replay_of(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "reference", raising=False)
    problem, memory, (ours, theirs) = Problem(TASK, CPU), HostMemory(), socket.socketpair()
    del sys.modules["reference"]
    worker = SimpleNamespace(used={}, say=lambda *_: None, expect=lambda *_: calls.TapeSent(0, 0))
    job = Job(entries=[], cases=[CASE], purpose="score", seed=1, timeout_s=1, build_timeout_s=1)
    transfer = Transfer(worker, memory, lambda: None)
    candidate = Candidate(job, worker, transfer, problem, Seeds(job.seed), lambda candidate: None)
    (pickled, inputs), (tree, outputs) = flatten_inputs(torch.rand(COUNT)), flatten_output(torch.rand(COUNT))
    prepared = calls.Prepare(calls.Arguments(pickled, pack(inputs, CPU).layout), 0, "recorded", False, False)
    returned = calls.Returned(tree, pack(outputs, CPU).layout)
    candidate.call = lambda *_: ClockedCall(prepared, returned, 1, NBYTES, NBYTES)

    def replay_of(tape):
        threading.Thread(target=play_the_replayer, args=(theirs, tape), daemon=True).start()
        return Replay(candidate, CASE, ReplayerClient(ours, lambda: None), memory)

    with ours:
        yield replay_of


def test_each_replay_gets_inputs_that_no_other_had(replay_of):
    seen = []
    replay = replay_of(lambda x, hollow: seen.append(x[0].item()) or x.relu())
    assert [replay.time_us() for _ in range(5)] == [7.0] * 5
    # Three probes came first.
    assert len(set(seen)) == len(seen) == 3 + 5


def test_a_replay_that_skips_its_work_later_on_is_not_believed(replay_of):
    answers = []
    replay = replay_of(lambda x, hollow: answers.append(x.relu()) or answers[:5][-1])
    assert [replay.time_us(), replay.time_us()] == [7.0, 7.0]
    with pytest.raises(NotReplayable, match=r"was wrong\. It may read the host's memory"):
        replay.time_us()


def test_a_tape_that_suits_only_the_usual_inputs_is_not_believed(replay_of):
    with pytest.raises(NotReplayable, match="wrong on the probe `signed`"):
        replay_of(lambda x, hollow: x).time_us()


def test_a_replayer_that_is_lost_ends_the_replays_and_not_the_judge(replay_of):
    with pytest.raises(NotReplayable, match="the replayer was lost"):
        replay_of(lambda x, hollow: None).time_us()


@pytest.mark.parametrize(
    ("without_own", "share"),
    [(torch.zeros_like, 0.75), (torch.clone, 0.75), (torch.relu, 0.0)],
    ids=["needed", "needed on a probe", "a decoy"],
)
def test_kernels_are_credited_only_if_the_answer_needs_them(replay_of, without_own, share):
    replay = replay_of(lambda x, hollow: without_own(x) if hollow else x.relu())
    replay.time_us()
    assert replay.own_share() == share
