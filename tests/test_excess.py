"""The kernel that compares an output on a GPU must give just what torch's operators give."""

import math
import subprocess

import pytest
import torch
from triton import knobs

from kernelcup.correctness.excess import source_for, worst_excess
from kernelcup.correctness.match import Tolerance, match_tensors, without_diagnosis
from kernelcup.cuda.programs import HEADER

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = Tolerance(rtol=1e-2, atol=1e-3)


def by_torch(got, expected):
    return ((got.float() - expected.float()).abs() / TOLERANCE.allowed(expected.float())).max().item()


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_assembles(dtype, tmp_path):
    (source := tmp_path / "excess.ptx").write_text(HEADER + source_for(dtype))
    subprocess.run([knobs.nvidia.ptxas.path, "-arch=sm_80", source], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 33, 256, 70_001, 3_000_017])
def test_it_finds_one_wrong_element_wherever_that_is(dtype, count):
    generator = torch.Generator("cuda").manual_seed(count)
    # The slice leaves the tensors unaligned, and after a wrong element that is not theirs.
    expected = torch.randn(count + 1, device="cuda", generator=generator).to(dtype)[1:]
    near = torch.cat([expected[:1] + 9, expected * 1.002])[1:]
    assert worst_excess(near, expected, *TOLERANCE[:2]) == by_torch(near, expected) < 1
    for place in {0, count // 2, count - 1}:
        for wrong in (-77.0, math.inf, -math.inf, math.nan):
            (got := near.clone())[place] = wrong
            found = worst_excess(got, expected, *TOLERANCE[:2])
            assert found == pytest.approx(by_torch(got, expected), rel=0, abs=0, nan_ok=True)
            assert match_tensors(got, expected, TOLERANCE).mismatch.mismatched == 1
            with without_diagnosis():
                assert not match_tensors(got, expected, TOLERANCE).passed


@pytest.mark.gpu
def test_other_tensors_are_left_to_torch():
    square = torch.randn(8, 8, device="cuda")
    for got in (square.T, square.double(), square.half(), torch._neg_view(square)):
        assert worst_excess(got, square, *TOLERANCE[:2]) is None
    infinite = torch.full_like(square, -math.inf)
    with without_diagnosis():
        assert match_tensors(infinite, infinite, TOLERANCE).passed
