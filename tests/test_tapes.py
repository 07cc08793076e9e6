"""Tapes, and the rules of timing, without a GPU."""

import itertools
import random
import shutil
import struct
import subprocess
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as some
from msgspec.structs import replace

from kernelcup.cuda.record import reachable_memory as reach
from kernelcup.cuda.record.callbacks import NativeCaller
from kernelcup.cuda.record.cubins import Cubin
from kernelcup.cuda.record.ordering import LEGACY, Ordering, Stream
from kernelcup.cuda.tape import (
    BadTape,
    Binary,
    Copy,
    Download,
    Fill,
    Kernel,
    Rows,
    Span,
    Step,
    Tape,
    Upload,
    Variable,
    merged,
    read_tape,
    rows_of,
)
from kernelcup.judge.clock import ClockedCall, whole_call_us
from kernelcup.judge.replay import EMPTY_KERNEL_NS, HOST_JITTER_NS, Calibration, NotReplayable
from kernelcup.judge.timing import PLANS, Card, Series, sample_until_stopped
from kernelcup.model.failure import Rejection
from kernelcup.model.run import Accuracy
from kernelcup.protocol.replays import Reading
from support import write

BASE = 1 << 46
KERNEL = Kernel(0, "blend", (1, 1, 1, 32, 1, 1, 0), bytes(16), {8: 0, 9: -1}, {4: [2, 1, 1]})
TAPE = Tape(
    steps=[
        Step(Upload(Rows(BASE, 4), b"1234"), []),
        Step(Fill(Rows(BASE + 64, 8, 2, 16), 7, 4), []),
        Step(KERNEL, [0, 1]),
        Step(Copy(Rows(BASE + 512, 16), Rows(BASE + 8192, 16)), [2]),
        Step(Download(Rows(BASE + 512, 4)), [3]),
    ],
    binaries={0: Binary(b"\x7fELF", is_own=True)},
    variables=[Variable(0, "table", Span(BASE + 8192, 16))],
    allocations=[Span(BASE, 4096)],
    saved=[Span(BASE + 1024, 64)],
    inputs=Span(BASE + 2048, 512),
    outputs=[Span(BASE + 512, 16)],
)
ENCODED = msgspec.msgpack.encode(TAPE)


def only(operation, after=()):
    return {"steps": [Step(operation, list(after))]}


def test_a_sound_tape_is_read_as_it_was_written():
    assert read_tape(ENCODED) == TAPE


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"steps": []}, "no work"),
        (only(KERNEL, after=[0]), "waits for itself"),
        (only(replace(KERNEL, binary=1)), "names no binary"),
        (only(replace(KERNEL, launch_attributes={1: [0]})), "attribute that is not allowed"),
        (only(replace(KERNEL, parameters=bytes(40_000))), "length"),
        (only(Copy(Rows(BASE, 8), Rows(BASE, 16))), "differ in size"),
        (only(Upload(Rows(BASE, 8), b"1")), "differ in size"),
        (only(Fill(Rows(BASE, 6), 0, 4)), "does not fit"),
        (only(Fill(Rows(BASE, 8, 1 << 30, 0), 0, 4)), "overlap"),
        (only(Download(Rows(BASE + 4090, 8))), "does not list"),
        ({"outputs": [Span(BASE - 1, 16)]}, "does not list"),
        ({"inputs": Span(BASE, 1 << 50)}, "<="),
        ({"steps": TAPE.steps[:1] * 20_001}, "length"),
    ],
)
def test_a_false_tape_is_refused_with_its_flaw(change, complaint):
    with pytest.raises(BadTape, match=complaint):
        read_tape(msgspec.msgpack.encode(replace(TAPE, **change)))


@given(some.randoms(use_true_random=False))
def test_a_spoiled_tape_is_refused_or_stays_within_its_own_memory(chance):
    for _ in range(20):
        spoiled = bytearray(ENCODED)
        for _ in range(chance.randint(1, 3)):
            spoiled[chance.randrange(len(spoiled))] = chance.randrange(256)
        try:
            tape = read_tape(bytes(spoiled))
        except BadTape:
            continue
        own = merged([*tape.allocations, *(variable.span for variable in tape.variables)])
        touched = [rows.span for step in tape.steps for rows in rows_of(step.operation)]
        for span in [*touched, *tape.saved, *tape.outputs, tape.inputs]:
            assert not span.nbytes or any(o.address <= span.address and span.end <= o.end for o in own)
        assert all(earlier < number for number, step in enumerate(tape.steps) for earlier in step.after)


@given(some.lists(some.builds(Span, some.integers(0, 200), some.integers(0, 40))), some.sampled_from([1, 8]))
def test_merged_spans_cover_the_same_pages_and_do_not_touch(spans, page):
    def pages(spans):
        return {address // page for span in spans for address in range(span.address, span.end)}

    result = merged(spans, page)
    assert pages(result) == pages(spans) and all(
        span.address % page == span.end % page == 0 for span in result
    )
    assert all(first.end < second.address for first, second in itertools.pairwise(result))


def test_steps_wait_as_cudas_streams_do():
    side, blocking, order = Stream(7, is_blocking=False), Stream(8, is_blocking=True), Ordering()
    order.enqueue(KERNEL, LEGACY)
    order.enqueue(KERNEL, side)
    order.enqueue(KERNEL, blocking)
    order.record_event(1, side)
    order.enqueue(KERNEL, side)
    order.wait_for_event(1, LEGACY)
    order.enqueue(KERNEL, LEGACY)
    order.synchronize(side)
    order.enqueue(KERNEL, Stream(9, is_blocking=False))
    order.synchronize(None)
    order.enqueue(KERNEL, side)
    assert [step.after for step in order.steps] == [[], [], [0], [1], [2, 1], [3], [5, 4]]


def test_sizes_that_look_like_pointers_into_the_judges_boxes_save_nothing_of_them(monkeypatch):
    inbox, outbox, workspace = (Span(number << 32, 3 << 30) for number in (3, 4, 5))
    inputs = Span(inbox.address, 128)

    def allocation_at(pointer):
        return next((s for s in (inbox, outbox, workspace) if s.address <= pointer < s.end), None)

    monkeypatch.setattr(reach, "allocation_at", allocation_at)
    monkeypatch.setattr(reach, "_torch_segments", list)
    sizes = struct.pack("6i", 256, 3, 256, 4, 256, 5)
    memory = reach.ReachableMemory([[reach.Allocation(inputs, [])]], [inbox, outbox])

    memory.follow([Step(replace(KERNEL, parameters=sizes), [])], [inputs.address])

    assert memory.found == {inputs: [], workspace: [workspace]}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_a_cubin_names_its_kernels_and_the_variables_that_the_host_may_set():
    source = """__constant__ float table[4]; __device__ int count, start = 3;
    __device__ int* pointer = &count;
    extern "C" __global__ void add(float* x) { x[0] = table[*pointer] + start; printf("%d", count); }"""
    write("a.cu", f"#include <cstdio>\n{source}")
    subprocess.run(["nvcc", "-cubin", "-arch=sm_90", "a.cu"], check=True)
    cubin = Cubin(Path("a.cubin").read_bytes(), NativeCaller(b""))
    assert cubin.has_kernel(b"add") and not cubin.has_kernel(b"ad")
    assert sorted(cubin.variables) == [b"count", b"start", b"table"]


class ScriptedReplay:
    traffic_bytes, kernels = 0, ()

    def __init__(self, times_us):
        self.times_us = iter(times_us)

    def time_us(self):
        if (time_us := next(self.times_us)) is None:
            raise NotReplayable("It was wrong.")
        return time_us

    def own_share(self):
        return None

    def close(self):
        pass


def sampled(times_us, card=Card(), fallback_us=(), purpose="score"):  # noqa: B008
    series = Series(ScriptedReplay(times_us), iter(fallback_us).__next__, end_to_end_us=[50.0])
    (stopped,) = sample_until_stopped([series], PLANS[purpose]._replace(budget_s=1e12, limit_s=1e12), 0.0)
    return series.result({}, Accuracy(), card, stopped)


def test_sampling_stops_when_it_is_precise_and_else_at_its_budget():
    steady, noisy = sampled([10.0] * 200), sampled(random.Random(1).choices([5.0, 10.0, 15.0, 20.0], k=200))
    assert (len(steady.samples_us), steady.stopped, steady.time_us) == (10, "precise", 10.0)
    assert (len(noisy.samples_us), noisy.stopped) == (PLANS["score"].most_samples, "budget")


@pytest.mark.parametrize(("purpose", "count"), [("quick score", 20), ("score", 80)])
def test_a_noisy_case_gets_fewer_samples_in_quick_mode(purpose, count):
    assert len(sampled([5.0, 20.0] * 100, purpose=purpose).samples_us) == count


def test_an_interval_of_two_ticks_is_precise_at_any_time_and_one_of_three_is_not():
    for least_ns in range(1600, 3200, 32):
        two, three = (sampled([least_ns / 1000, (least_ns + ns) / 1000] * 100) for ns in (64, 96))
        assert (two.stopped, three.stopped) == ("precise", "budget")


def test_after_one_wrong_replay_no_replay_counts():
    case = sampled([1.0] * 9 + [None], fallback_us=[500.0] * 20)
    assert (case.proof, case.not_replayed, case.bounded) == ("clock", "It was wrong.", True)
    assert case.samples_us == (500.0,) * 10


def test_a_time_far_under_the_speed_of_light_is_a_violation():
    with pytest.raises(Rejection, match="card needs 2 µs"):
        sampled([1.5] * 10, Card(floor_us=20.0))
    assert sampled([2.5] * 10, Card(floor_us=20.0)).time_us == 2.5


def test_a_reading_loses_its_enclosure_and_cannot_be_far_below_the_hosts():
    calibration = Calibration.of([Reading(2264, 7264)] * 5)
    assert calibration.time_us(Reading(2264, 7264 + HOST_JITTER_NS)) == EMPTY_KERNEL_NS / 1000
    assert calibration.time_us(Reading(101_400, 106_400)) == 100
    assert calibration.time_us(Reading(0, 106_400)) == pytest.approx(97.5, abs=0.01)


def test_a_whole_call_is_spared_only_the_least_time_of_the_judges_copies():
    call = ClockedCall(None, None, clock_ns=900_000, input_bytes=10**8, output_bytes=5 * 10**7)
    assert whole_call_us(call, peak_bytes_per_s=3e12) == pytest.approx(800)
