"""`check` on modules: how the reference's parameters and statistics reach the function."""

import pytest
import torch
from torch import nn

from kernelcup import Options, check

# These share the warm judge of test_check.py.
pytestmark = pytest.mark.xdist_group("check")


def judged(mine, reference, inputs, cases, **settings):
    return check(mine, reference, inputs, Options(mode="test"), cases=cases, device="cpu", **settings)


class Norm(nn.Module):
    def __init__(self, normalized_shape, flaw=None):
        super().__init__()
        self.weight, self.flaw = nn.Parameter(torch.ones(normalized_shape)), flaw

    def forward(self, x):
        normed = x.float() * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        if self.flaw == "no weight":
            return normed.to(x.dtype)
        weight = 2 * self.weight - self.weight.detach() if self.flaw == "gradient" else self.weight
        return (normed * weight).to(x.dtype)


def test_a_module_gets_the_parameters_of_the_reference_in_the_dtype_of_the_case():
    def inputs(dtype):
        return torch.randn(8, 32, dtype=dtype)

    def against_torch(flaw, **settings):
        cases = {"dtype": [torch.bfloat16, torch.float32]}
        return judged(Norm(32, flaw), nn.RMSNorm(32, eps=1e-6), inputs, cases, **settings)

    against_torch(None, backward=True).raise_if_rejected()
    assert "the gradient of the parameter weight" in against_torch("gradient", backward=True).message
    # The weight starts as ones, on which this would be right.
    assert against_torch("no weight").verdict == "wrong_answer"


def test_a_class_is_built_for_each_case():
    def inputs(normalized_shape, eps):
        return torch.randn(4, normalized_shape)

    run = judged(Norm, nn.RMSNorm, inputs, {"normalized_shape": [16, 32], "eps": 1e-6}, backward=True)
    run.raise_if_rejected()
    assert {"normalized_shape": 11, "eps": 1e-6, "try": "odd size", "pass": "backward"} in [
        case.params for case in run.tests
    ]


def test_a_closure_shares_the_parameters_that_it_captures():
    layer = nn.Linear(16, 8)
    run = judged(
        lambda x: x @ layer.weight.T + layer.bias.detach(),
        layer,
        lambda: torch.randn(4, 16),
        None,
        backward=True,
    )
    assert "the gradient of the parameter bias is None" in run.message


class BatchNorm(nn.Module):
    def __init__(self, num_features, has_mean=True):
        super().__init__()
        self.scale, self.has_mean = nn.Parameter(torch.ones(num_features)), has_mean
        self.shift = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, x):
        mean, variance = (
            (x.mean(0), x.var(0, False)) if self.training else (self.running_mean, self.running_var)
        )
        return (x - mean * self.has_mean) * (variance + 1e-5).rsqrt() * self.scale + self.shift


def batch(num_features=32):
    return torch.randn(16, num_features)


def test_a_module_gets_the_running_statistics_of_the_reference():
    reference = nn.BatchNorm1d(32).eval()
    judged(BatchNorm(32).eval(), reference, batch, None, backward=True).raise_if_rejected()
    assert judged(BatchNorm(32, has_mean=False).eval(), reference, batch, None).cause == "wrong_values"
    reference.running_var.uniform_(1, 9)
    judged(BatchNorm(32).eval(), reference, batch, None).raise_if_rejected()


def test_the_parameters_of_classes_are_matched_by_value_too():
    judged(BatchNorm, nn.BatchNorm1d, batch, {"num_features": [16, 32]}, backward=True).raise_if_rejected()


def test_each_side_keeps_its_own_mask():
    class Masked(nn.Module):
        def __init__(self, mask, apply):
            super().__init__()
            self.mask, self.masked = nn.Buffer(mask), apply

        def forward(self, x):
            return self.masked(x, self.mask)

    ones = torch.ones(16, 32)
    reference = Masked(ones.tril(), torch.mul)
    judged(Masked(ones.triu(1), lambda x, mask: x - x * mask), reference, batch, None).raise_if_rejected()
    assert judged(Masked(ones, torch.mul), reference, batch, None).cause == "wrong_values"


def test_probes_leave_parameters_and_statistics_alone():
    reference = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8)).eval()
    packed = reference[0].weight.detach().T.contiguous()
    run = judged(lambda x: reference[1](x @ packed + reference[0].bias), reference, batch, None)
    assert run.verdict == "accepted" and set(run.probes.values()) == {"passed"}
