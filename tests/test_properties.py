"""Seeded property tests of the messages, the tensor transfer, the matcher and the statistics."""

import contextlib
import math
import random
import socket

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelcup.correctness import answers, match
from kernelcup.formats.gpumode import utils
from kernelcup.model.profile import Activity, make_profile
from kernelcup.model.statistics import median_estimate
from kernelcup.protocol import calls
from kernelcup.protocol.channel import BadMessage, Channel, ChannelClosed
from kernelcup.protocol.layout import Block, Layout, ScalarNode, SequenceNode, TensorNode, View
from kernelcup.tensors import packing
from kernelcup.tensors.memory import HostMemory

LAYOUT = Layout([Block(64, False)], [View(0, "torch.float32", (4, 4), (4, 1), 0)])
RETURNED = calls.Returned(SequenceNode([TensorNode(0), ScalarNode("text")], True), LAYOUT)
COUNTS = st.integers(0, 40) | st.sampled_from([1 << 31, (1 << 32) + 1, 1 << 48])
DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]


def received(content, size=None):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall((len(content) if size is None else size).to_bytes(4, "little") + content)
        return Channel(ours, calls.Reply, calls.REPLY_LIMIT_BYTES).receive(timeout_s=5)


def test_a_message_arrives_as_it_was_sent():
    assert received(msgspec.msgpack.encode(RETURNED)) == RETURNED


@given(st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=4), st.binary(max_size=8))
def test_a_corrupted_message_is_a_reply_or_is_refused(changes, tail):
    content = bytearray(msgspec.msgpack.encode(RETURNED))
    for position, byte in changes.items():
        content[position % len(content)] = byte
    with contextlib.suppress(BadMessage):
        assert isinstance(received(bytes(content) + tail), calls.Reply)


@given(st.integers(1, (1 << 32) - 1))
def test_a_length_that_lies_is_refused_without_being_believed(size):
    with pytest.raises(BadMessage if size > calls.REPLY_LIMIT_BYTES else ChannelClosed):
        received(b"", size)


def test_a_message_nested_beyond_reason_is_refused():
    opening = msgspec.msgpack.encode(SequenceNode([0], True))[:-2]
    with pytest.raises(BadMessage):
        received(b"\x82\xa4type\xa8Returned\xa4tree" + opening * 5000)


@st.composite
def views_of_one_storage(draw):
    base = torch.arange(4096).to(draw(st.sampled_from(DTYPES)))
    views = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.integers(0, 5), max_size=3))
        strides = [draw(st.integers(0, 100)) for _ in shape]
        views.append(base.as_strided(shape, strides, draw(st.integers(0, 2000))))
    return views


@given(st.lists(views_of_one_storage(), min_size=1, max_size=3))
def test_tensors_cross_with_their_values_strides_and_aliasing(groups):
    sent = [view for group in groups for view in group]
    packed = packing.pack(sent, torch.device("cpu"))
    buffer = torch.zeros(packing.packed_bytes(packed.layout), dtype=torch.uint8)
    packed.copy_into(buffer.data_ptr(), HostMemory())
    packing.validate(packed.layout, len(buffer), 1 << 20)

    arrived = packing.unpack(packed.layout, packing.split(packed.layout, buffer))

    pairs = list(zip(sent, arrived, strict=True))
    assert all(torch.equal(before, after) and before.stride() == after.stride() for before, after in pairs)
    shifts = {
        (
            before.untyped_storage().data_ptr(),
            after.storage_offset() - before.storage_offset(),
            after.untyped_storage().data_ptr(),
        )
        for before, after in pairs
        if before.numel()
    }
    assert len(shifts) == len({storage for storage, *_ in shifts})


@given(
    st.lists(st.builds(Block, COUNTS | st.just(1024), st.booleans()), min_size=1, max_size=2),
    st.integers(0, 2),
    st.sampled_from([*map(str, DTYPES), "torch.qint8", "nonsense"]),
    st.lists(st.tuples(COUNTS, COUNTS), max_size=3),
    COUNTS,
)
def test_a_layout_that_validates_stays_inside_the_buffer(blocks, block, dtype, axes, offset):
    view = View(block, dtype, tuple(size for size, _ in axes), tuple(stride for _, stride in axes), offset)
    layout, guarded = Layout(blocks, [view]), torch.ones(4096, dtype=torch.uint8)
    buffer = guarded[:2048].zero_()
    try:
        packing.validate(layout, len(buffer), 1 << 16)
    except packing.BadLayout:
        return
    (tensor,) = packing.unpack(layout, packing.split(layout, buffer))
    assert not tensor.ne(0).any()


@given(
    st.integers(0, 1 << 30),
    st.lists(st.integers(0, 6), max_size=3),
    st.sampled_from([0.0, 1e-3, 0.5]),
    st.sampled_from([0.0, 1e-3, 0.5]),
    st.sampled_from([0.0, 1e-3, 0.3]),
    st.sampled_from([None, math.nan, math.inf, -math.inf]),
    st.sampled_from([5, 1 << 25]),
)
def test_the_matcher_agrees_with_isclose_whatever_the_size_of_its_pieces(
    seed, shape, rtol, atol, noise, odd, piece
):
    generator = torch.Generator().manual_seed(seed)
    expected = torch.randn(shape, generator=generator)
    got = expected + noise * torch.randn(shape, generator=generator)
    if odd is not None and got.numel():
        got.view(-1)[seed % got.numel()] = odd
        expected.view(-1)[-1] = math.inf if seed % 2 else 0.0
    wrong = int((~torch.isclose(got, expected, rtol, atol)).sum())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answers, "PIECE_ELEMENTS", piece)
        passed, message = match.match_outputs(got, expected, match.Tolerance(rtol, atol))

    assert passed == (wrong == 0)
    assert passed or message.startswith(f"{wrong} of {got.numel()} elements")


def test_the_checkers_of_utils_report_what_they_find():
    expected = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    check = utils.make_match_reference(lambda data: expected, rtol=0, atol=0.5)
    assert check(None, expected + 0.25).accuracy.tolerance_used == 0.5
    assert "at [1, 0]: got 9, expected 3 (12 times" in check(None, expected.where(expected != 3, 9))[1]
    assert utils.verbose_allclose(expected, expected) == []
    assert utils.verbose_allequal(torch.tensor([1 << 60]), torch.tensor([(1 << 60) + 1]))


@pytest.mark.parametrize("count", [6, 10, 40, 80])
def test_the_medians_interval_holds_the_truth_19_times_in_20(count):
    rng = random.Random(count)
    estimates = [median_estimate([rng.lognormvariate(0, 1) for _ in range(count)]) for _ in range(2000)]
    assert 0.945 <= sum(estimate.low <= 1 <= estimate.high for estimate in estimates) / 2000 <= 0.99


def test_a_profile_counts_the_gaps_in_which_no_stream_was_busy():
    trace = [
        Activity("first", 102, 110, 0),
        Activity("beside", 105, 140, 1),
        Activity("last", 150, 160, 0),
    ]
    assert [kernel.gap_us for kernel in make_profile(trace).kernels] == [0, 0, 0.01]
