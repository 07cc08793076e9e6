"""What the matcher allows, and what it says about a mismatch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelcup.correctness import answers, match
from kernelcup.formats.gpumode import utils
from kernelcup.model.run import IndexRange

PAIR = torch.ones(4), torch.ones(3)


def checked(expected, output, **tolerances):
    return utils.make_match_reference(lambda data: expected, **tolerances)(None, output)


def test_each_output_of_a_tuple_has_its_own_tolerance():
    assert checked(PAIR, (PAIR[0], PAIR[1] + 0.1), rtol=0, atol=(1e-3, 0.2)).passed
    refused = checked(PAIR, (PAIR[0] + 0.1, PAIR[1]), rtol=0, atol=(1e-3, 0.2))
    assert "the output[0]" in refused.message and "atol=0.001" in refused.message


def test_tolerances_follow_dicts_and_nesting():
    expected, atol = {"y": PAIR, "lse": PAIR[0]}, {"y": [0.0, 0.2], "lse": 0.0}
    assert checked(expected, expected | {"y": (PAIR[0], PAIR[1] + 0.1)}, atol=atol).passed
    assert not checked(expected, expected | {"lse": PAIR[0] + 0.1}, atol=atol).passed


def test_one_setting_may_follow_the_outputs_and_another_the_dtypes():
    expected, rtol = (PAIR[0], PAIR[1].double()), {torch.float32: 0.0, torch.float64: 0.2}
    assert checked(expected, (expected[0] + 0.1, expected[1] * 1.1), rtol=rtol, atol=(0.2, 0.0)).passed
    assert not checked(expected, (expected[0] * 1.1, expected[1]), rtol=rtol, atol=(0.0, 0.2)).passed


def test_packed_fp4_is_no_answer_to_hold_to_a_tolerance():
    packed = torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(match.BrokenReference, match="packed FP4"):
        checked(packed, packed)


@pytest.mark.parametrize(
    ("expected", "tolerances"),
    [(PAIR, {"atol": (1, 1, 1)}), (PAIR, {"atol": (1, 1), "rtol": (1,)}), (PAIR[0], {"atol": (1, 1)})],
)
def test_tolerances_that_do_not_fit_the_output_are_the_tasks_fault(expected, tolerances):
    with pytest.raises(match.BrokenReference):
        checked(expected, expected, **tolerances)


@pytest.mark.parametrize("piece", [100, 1 << 25])
@pytest.mark.parametrize(
    ("shape", "spoilt", "place"),
    [
        ((70, 96), (slice(64, None),), "the last 6 rows (64 to 69)"),
        ((70, 96), (slice(1, None),), "the last 69 rows (1 to 69)"),
        ((70, 256), (..., slice(63, None, 64)), "the last column of a tile of 64"),
        ((4, 16, 32), (2,), "batch 2"),
        ((70, 96), (slice(32, 64), 31), "rows 32 to 63, and in column 31"),
        ((1000,), (slice(992, None),), "the last 8 positions (992 to 999)"),
        ((2, 5, 8, 8), (slice(None), 0), "the first position (0) of axis 1"),
    ],
)
def test_a_mismatch_says_where_the_errors_lie(monkeypatch, piece, shape, spoilt, place):
    monkeypatch.setattr(answers, "PIECE_ELEMENTS", piece)
    output = torch.ones(shape)
    output[spoilt] = 0
    assert f"They all lie in {place}.\n" in checked(torch.ones(shape), output).message


def test_a_pattern_is_data_too():
    output = torch.ones(8, 128)
    output[:, 31::32] = 0
    assert checked(torch.ones(8, 128), output).mismatch.pattern.spans == (IndexRange(1, 31, 31, period=32),)


@given(st.integers(0, 1 << 30), st.sampled_from([1, 2, 5, 30, 2000, 12_000]))
def test_errors_that_fall_at_random_have_no_pattern(seed, count):
    output = torch.ones(12_000)
    output[torch.randperm(12_000, generator=torch.Generator().manual_seed(seed))[:count]] = 0
    assert checked(torch.ones(3, 40, 100), output.view(3, 40, 100)).mismatch.pattern is None
