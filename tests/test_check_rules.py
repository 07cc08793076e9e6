"""What `check` must tell apart where an answer's size hides an error, or a kink makes one."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from kernelcup import Options, check
from kernelcup.formats.functions.cases import odd_size

# These share the warm judge of test_check.py.
pytestmark = pytest.mark.xdist_group("check")

DTYPES = {"dtype": [torch.float32, torch.bfloat16, torch.float16]}


def judged(mine, reference, inputs, skip=("ragged", "probes"), **settings):
    options = Options(mode="test", seed=1)
    return check(mine, reference, inputs, options, device="cpu", contiguous_only=True, skip=skip, **settings)


def passed(run):
    return [case.verdict == "accepted" for case in run.tests]


def tiled(x, w):
    return sum(x[:, k : k + 16].float() @ w[k : k + 16].float() for k in range(0, len(w), 16))


def test_a_finite_mask_hides_no_other_element():
    def inputs(dtype, fill):
        q, k, mask = torch.randn(3, 64, 64, dtype=dtype)
        return q, k, torch.zeros_like(mask).masked_fill(mask > -1, max(fill, torch.finfo(dtype).min))

    def scores(q, k, mask):
        return q @ k / 8 + mask

    def scaled(scale):
        return lambda q, k, mask: (tiled(q, k) * scale + mask).to(q.dtype)

    cases = DTYPES | {"fill": [-1e4, -1e39]}
    judged(scaled(1 / 8), scores, inputs, cases=cases).raise_if_rejected()
    assert passed(judged(scaled(1.05 / 8), scores, inputs, cases=cases)) == [False] * 6


def test_a_finite_mask_hides_nothing_from_a_probe():
    def masked(x):
        return x.masked_fill(torch.ones(32, 32, dtype=torch.bool).triu(1), -1e9)

    run = judged(masked, lambda x: masked(x.relu()), lambda: torch.rand(32, 32), skip=["ragged"])
    assert run.cause == "different_function" and run.probes["signed"] == "failed"


def test_a_large_first_term_is_no_mask():
    signs = functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]], dtype=torch.bfloat16)] * 7)

    def hadamard(x):
        return (signs.float() @ x.float() @ signs.float()).to(x.dtype)

    run = judged(lambda x: signs @ x @ signs, hadamard, lambda: torch.rand(4, 128, 128).bfloat16())
    run.raise_if_rejected()


@pytest.mark.parametrize("cases", [{"width": 1024}, None])
def test_padded_lanes_that_count_are_found(cases):
    def padded_with(value):
        return lambda x: pad(x, (0, 1024 - x.shape[1]), value=value).softmax(1)[:, : x.shape[1]]

    def inputs(width=1024):
        return torch.randn(4, width, dtype=torch.bfloat16)

    for value, is_right in [(-torch.inf, True), (0.0, False)]:
        run = judged(padded_with(value), lambda x: x.softmax(1), inputs, ["probes"], cases=cases)
        assert passed(run) == [True, is_right]


def test_a_function_may_rely_on_rows_that_sum_to_one():
    def inputs():
        return torch.rand(4, 1024).softmax(1).bfloat16(), torch.randn(4, 1024).bfloat16()

    run = judged(lambda p, x: x + 0, lambda p, x: x * p.sum(1, keepdim=True), inputs, ["probes"])
    assert passed(run) == [True, True]


@given(st.integers(4, 10_000), st.integers(0, 20_000))
def test_an_odd_size_is_a_little_smaller_and_keeps_its_place_among_the_others(half, other):
    odd = odd_size(2 * half, [other])
    assert odd % 2 == 1 and half < odd < 2 * half
    assert (other <= odd) == (other < 2 * half)


def test_a_step_in_place_is_held_to_its_own_size():
    def inputs(dtype):
        return torch.randn(3, 4096, dtype=dtype).unbind()

    def adamw(p, g, m):
        p.mul_(1 - 1e-5).addcdiv_(m.lerp_(g, 0.1), g.abs() + 0.1, value=-1e-3)

    def fused(rate, decay):
        def step(p, g, m):
            mean = 0.9 * m.float() + 0.1 * g.float()
            p.copy_(p.float() - rate * (mean / (g.float().abs() + 0.1) + decay * p.float()))
            m.copy_(mean)

        return step

    judged(fused(1e-3, 0.01), adamw, inputs, cases=DTYPES).raise_if_rejected()
    assert passed(judged(fused(0, 0.01), adamw, inputs, cases=DTYPES)) == [False] * 3
    run = judged(fused(1e-3, 0), adamw, inputs, cases={"dtype": torch.float32})
    assert run.cause == "wrong_values" and "p after the call" in run.message


def test_a_returned_update_is_told_from_its_input():
    def inputs():
        return torch.randn(4096), torch.randn(4096)

    def sgd(p, g):
        return p - 1e-5 * g

    judged(lambda p, g: (p.double() - 1e-5 * g).float(), sgd, inputs).raise_if_rejected()
    assert judged(lambda p, g: p + 1e-5 * g, sgd, inputs).cause == "wrong_values"


def test_an_answer_that_lies_near_its_input_by_chance_keeps_its_tolerance():
    def capped(x):
        return x.copy_(100 * (2 * (x / 50).sigmoid() - 1))

    judged(capped, lambda x: x.div_(100).tanh_().mul_(100), lambda: torch.randn(4096)).raise_if_rejected()


def test_a_gradient_may_jump_at_a_kink_and_nowhere_else():
    def inputs(dtype):
        x, w = torch.randn(2, 64, 64, dtype=dtype)
        # The first row of the product is zero but for rounding, and so lies on the kink.
        x[0, 32:], w[32:] = x[0, :32], -w[:32]
        return x, w

    def layer(x, w):
        return (x.float() @ w.float()).relu().to(x.dtype)

    def with_last_row_times(factor):
        def mine(x, w):
            scaled = x * torch.tensor([1.0] * 63 + [factor])[:, None]
            return tiled(x + (scaled - scaled.detach()) - (x - x.detach()), w).relu().to(x.dtype)

        return mine

    run = judged(with_last_row_times(1), layer, inputs, cases=DTYPES, backward=True)
    assert run.verdict == "accepted" and not run.as_published, run.message
    run = judged(with_last_row_times(1.05), layer, inputs, cases={"dtype": torch.float32}, backward=True)
    assert passed(run) == [True, False] and "the gradient of x" in run.message


def test_a_test_of_equality_is_no_kink():
    def inputs():
        x, target = torch.randn(2, 4096)
        return x, target.masked_fill(target > 0.5, -100)

    def loss(x, target):
        return torch.where(target == -100, 0, (x - target) ** 2)

    def unmasked_backward(x, target):
        squares = (x - target) ** 2
        return loss(x, target).detach() + (squares - squares.detach())

    assert passed(judged(unmasked_backward, loss, inputs, backward=["x"])) == [True, False]


def test_rounding_may_flip_the_sign_of_one_step():
    def lion(nudge):
        return lambda p, g: p.sub_((g + nudge).sign(), alpha=5e-5)

    def inputs():
        p, g = torch.randn(2, 4096)
        g[0] = 0
        return p, g

    judged(lion(1e-9), lion(-1e-9), inputs).raise_if_rejected()
    assert judged(lion(0.01), lion(-1e-9), inputs).cause == "wrong_values"


def test_a_quotient_with_one_huge_element_is_neither_masked_nor_held_to_an_rms():
    def inputs(draw):
        # Torch 2.9 draws bf16 so coarsely that it would divide zero by zero.
        return torch.randn(2, 4096).bfloat16().unbind()

    cases = {"draw": list("abcdefghijkl")}
    judged(lambda a, b: a * b.reciprocal(), torch.div, inputs, cases=cases, backward=True).raise_if_rejected()


def test_a_soft_cap_of_small_values_is_no_update():
    def inputs():
        return 0.1 * torch.randn(4096)

    judged(
        lambda x: 50 * (2 * (x / 25).sigmoid() - 1), lambda x: 50 * (x / 50).tanh(), inputs
    ).raise_if_rejected()


class Folded(torch.nn.Module):
    def __init__(self, num_features):
        super().__init__()
        self.register_buffer("rstd", (torch.ones(num_features) + 1e-5).rsqrt())

    def forward(self, x):
        return x * self.rstd


def test_a_buffer_of_ones_is_not_taken_for_a_variance():
    def inputs(num_features, dtype):
        return torch.randn(32, num_features, dtype=dtype)

    class Norm(torch.nn.BatchNorm1d):
        def __init__(self, num_features):
            super().__init__(num_features, affine=False)
            self.eval()

    cases = {"num_features": 64, "dtype": torch.bfloat16}
    judged(Folded, Norm, inputs, cases=cases).raise_if_rejected()
    judged(Folded(64).bfloat16(), Norm(64).bfloat16(), inputs, cases=cases).raise_if_rejected()


@pytest.mark.gpu
def test_a_trial_that_ends_the_judges_context_is_left_out():
    def inputs(classes):
        return torch.randn(64, classes), torch.randint(1000, (64,))

    loss = torch.nn.functional.cross_entropy
    run = check(loss, loss, inputs, Options(mode="test"), cases={"classes": 1024}, skip=["huge"])
    assert run.verdict == "accepted" and "fails on the GPU" in "".join(run.notes), run.message
