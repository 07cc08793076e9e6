"""`check`, as a test suite uses it: the functions lie in the module that is running."""

import dataclasses
import functools
import threading
from xml.etree import ElementTree

import numpy
import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.functional import embedding, silu
from torch.utils.checkpoint import checkpoint

from kernelcup import InputError, Options, check
from kernelcup.formats.functions import calls, trials
from support import DEVICES

# All share one warm judge.
pytestmark = pytest.mark.xdist_group("check")

ONE = {"rows": 8, "width": 128}
UNTIMED = Options(mode="test")


def pair(rows, width, dtype=torch.float32):
    return torch.randn(rows, width, dtype=dtype), torch.randn(rows, width, dtype=dtype)


def swiglu(gate, up):
    return silu(gate) * up


def tested(mine, reference=swiglu, inputs=pair, cases=ONE, device="cpu", **settings):
    return check(mine, reference, inputs, UNTIMED, cases=cases, device=device, **settings)


tested.__test__ = False


def failures(run):
    return [case for case in run.tests if case.verdict != "accepted"]


def failed_trials(run):
    return [case.params.get("try") for case in failures(run)]


@triton.jit
def swiglu_kernel(gate, up, out, count, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    block = tl.program_id(0)
    if WIDE:
        block = block.to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    g, u = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < count)


def fused(gate, up, tiles=triton.cdiv, follows_strides=True, wide=True):
    if follows_strides:
        gate, up = gate.contiguous(), up.contiguous()
    out = torch.empty(gate.shape, dtype=gate.dtype, device=gate.device)
    swiglu_kernel[(tiles(out.numel(), 1024),)](gate, up, out, out.numel(), 1024, wide)
    return out


def with_backward(spoil=lambda gate, up, incoming, to_gate, to_up: (to_gate, to_up)):
    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            context.save_for_backward(gate, up)
            return silu(gate) * up

        @staticmethod
        def backward(context, incoming):
            gate, up = context.saved_tensors
            s = gate.float().sigmoid()
            to_gate, to_up = incoming * up * (s * (1 + gate * (1 - s))), incoming * (gate * s)
            return spoil(gate, up, incoming, to_gate.to(gate.dtype), to_up.to(up.dtype))

    return SwiGLU.apply


@pytest.fixture(scope="module")
def timed():
    def wrong_gradient_if_wide(gate, up, incoming, to_gate, to_up):
        return to_gate, to_up * (1.05 if gate.shape[1] == 512 else 1)

    cases = {"rows": [8], "width": [512, 128]}
    return check(
        with_backward(wrong_gradient_if_wide), swiglu, pair, cases=cases, backward=True, device="cpu"
    )


def test_a_wrong_gradient_is_named_and_the_other_cases_are_still_timed(timed):
    forward, wrong, small, backward = timed.benchmarks
    assert (timed.verdict, timed.cause, timed.score_us) == ("wrong_answer", "wrong_values", None)
    assert wrong.params == {"rows": 8, "width": 512, "pass": "backward"}
    assert (wrong.verdict, wrong.time_us) == ("wrong_answer", None)
    assert "the gradient of up" in wrong.message and "the gradient of gate" not in wrong.message
    for case in (forward, small, backward):
        assert case.verdict == "accepted" and case.time_us > 0 and case.baseline_us > 0
        assert 0 <= case.accuracy.max_absolute_error < 1e-4
    difference_us = backward.time_us - small.time_us
    assert (
        backward.backward_us == (difference_us if difference_us > 0 else None) and small.backward_us is None
    )
    # The forward pass holds the activation and the product at once.
    assert forward.peak_memory_bytes == 2 * 8 * 512 * 4
    assert backward.peak_memory_bytes > small.peak_memory_bytes


def test_the_table_has_every_case_and_is_what_pytest_shows(timed):
    title, headers, *rows = str(timed).splitlines()[:6]
    assert title.startswith("apply against swiglu, on CPU")
    assert headers.split() == ["width", "pass", "verdict", "error", "time", "speedup", "peak", "memory"]
    assert [row.split()[:3] for row in rows] == [
        ["512", "forward", "accepted"],
        ["512", "backward", "wrong_answer"],
        ["128", "forward", "accepted"],
        ["128", "backward", "accepted"],
    ]
    assert "µs" in rows[0] and "×" in rows[0] and rows[0].endswith("32.8 kB")
    with pytest.raises(
        AssertionError, match=r"(?s)\Awrong_answer: .*the gradient of up.*3 of 4 cases passed"
    ):
        timed.raise_if_rejected()


def test_time_is_plotted_against_size(timed, tmp_path):
    timed.plot().save(tmp_path / "plot.svg")
    marks = [title.text for title in ElementTree.parse(tmp_path / "plot.svg").iterfind(".//{*}title")]
    assert [mark.partition(":")[0] for mark in marks[:4]] == ["width=128", "width=512"] * 2
    assert f"{timed.benchmarks[0].time_us:,.0f}"[:-1] in marks[1]
    with pytest.raises(InputError, match="Did you mean 'width'"):
        timed.plot("widht")


@pytest.mark.parametrize("device", DEVICES)
def test_a_right_triton_kernel_passes_every_trial(device):
    run = tested(fused, cases=ONE | {"dtype": torch.bfloat16}, device=device)
    run.raise_if_rejected()
    huge = ["over 2**31 elements"] * (device == "cuda")
    tried = [None, "rows apart", "transposed", "odd size", "odd size", *huge]
    assert [case.params.get("try") for case in run.tests] == tried
    assert any("2**31" in note and "takes a GPU" in note for note in run.notes) == (device == "cpu")


def test_ignored_strides_are_found_unless_declared():
    flat = functools.partial(fused, follows_strides=False)
    run = tested(flat, cases=ONE | {"rows": [1, 4]}, skip=["ragged", "probes"])
    assert failed_trials(run) == ["rows apart", "transposed"] and "contiguous_only" in run.message
    assert tested(flat, contiguous_only=True, skip=["ragged", "probes"]).verdict == "accepted"


@pytest.mark.parametrize(
    ("inputs", "cases", "failing"),
    [(pair, ONE, ["odd size"] * 2), (lambda: pair(8, 128), None, ["odd shapes"])],
)
def test_a_dropped_tail_is_found(inputs, cases, failing):
    def whole_tiles(gate, up):
        out, end = torch.zeros(gate.numel()), gate.numel() // 256 * 256
        out[:end] = swiglu(gate, up).flatten()[:end]
        return out.view(gate.shape)

    run = tested(whole_tiles, inputs=inputs, cases=cases)
    assert failed_trials(run) == failing and "Mask the last tile" in run.message


def test_a_size_that_nobody_asked_for_may_be_refused():
    def even_only(gate, up):
        assert gate.shape[1] % 2 == 0, "the width must be even"
        return swiglu(gate, up)

    run = tested(even_only)
    assert run.verdict == "accepted"
    assert any("width=85" in note and "the width must be even" in note for note in run.notes)


def test_a_changed_input_is_found_unless_declared():
    def overwriting(gate, up):
        return up.mul_(silu(gate))

    run = tested(overwriting)
    assert run.cause == "changed_input" and "in_place=['up']" in run.message
    assert tested(overwriting, in_place=["up"], backward=True).verdict == "accepted"
    assert "names 'upp', which is no tensor. Did you mean 'up'?" in tested(fused, in_place=["upp"]).message


@pytest.mark.parametrize("seen_by_autograd", [True, False])
def test_a_function_that_works_in_place_is_timed_with_its_backward_pass(seen_by_autograd):
    def negated(x):
        output = -x
        (x if seen_by_autograd else x.data).zero_()
        return output

    settings = {"backward": True, "in_place": True, "skip": ["probes"], "device": "cpu"}
    run = check(negated, torch.neg, lambda: torch.randn(7), **settings)
    assert run.verdict == "accepted" and all(case.time_us for case in run.benchmarks)


def test_a_backward_pass_that_overwrites_the_incoming_gradient_is_found():
    reusing = with_backward(lambda gate, up, incoming, to_gate, to_up: (to_gate, incoming.copy_(to_up)))
    assert "It changes grad_output" in tested(reusing, backward=True).message


def test_what_the_reference_writes_is_part_of_the_answer():
    def add_and_square(total, x):
        return total.add_(x).square()

    assert "total after the call" in tested(lambda total, x: (total + x).square(), add_and_square).message
    assert tested(add_and_square, add_and_square).verdict == "accepted"


def test_fp32_that_is_computed_in_bf16_fails_only_in_fp32():
    run = tested(
        lambda gate, up: swiglu(gate.bfloat16(), up.bfloat16()).to(gate.dtype),
        cases=ONE | {"dtype": [torch.float32, torch.bfloat16]},
    )
    assert [case.verdict for case in run.tests] == ["wrong_answer", "accepted"]
    assert "as if it were computed in bf16" in run.message


def test_a_sum_that_is_accumulated_in_bf16_is_found():
    def summed(x, dtype):
        return sum(row.to(dtype) for row in x).to(x.dtype)

    def rows():
        return torch.randn(100, 1024, dtype=torch.bfloat16)

    narrow, wide = (functools.partial(summed, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    assert tested(narrow, lambda x: x.sum(0), rows, None).cause == "wrong_values"
    assert tested(wide, lambda x: x.sum(0), rows, None).verdict == "accepted"


def test_a_probe_finds_another_function():
    run = tested(lambda gate, up: swiglu(gate.clamp(max=10), up))
    assert run.cause == "different_function" and run.probes["large"] == "failed"
    assert 'skip=["probes"]' in run.message


def test_a_rotary_kernel_may_read_half_of_its_table():
    def inputs():
        return torch.randn(8, 64), torch.rand(8, 32).repeat(1, 2).cos()

    run = tested(lambda x, cos: x * cos[:, :32].repeat(1, 2), torch.mul, inputs, None, skip=["ragged"])
    assert run.verdict == "accepted" and run.probes["uneven"] == "passed"


def test_fused_attention_passes_against_a_reference_whose_gradient_a_probe_spoils():
    def naive(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    def inputs():
        return [torch.randn(1, 2, 64, 32, dtype=torch.bfloat16) for _ in range(3)]

    def fused_attention(q, k, v):
        return naive(q.float(), k.float(), v.float()).to(q.dtype)

    check(fused_attention, naive, inputs, Options(mode="test", seed=1), backward=True).raise_if_rejected()


def test_a_probe_holds_a_gradient_to_a_clamp_but_not_to_a_saturated_softmax():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := x.softmax(-1))
            return y

        @staticmethod
        def backward(context, incoming):
            (y,) = context.saved_tensors
            return y * (incoming - (incoming * y).sum(-1, keepdim=True))

    def inputs(rows):
        return torch.randn(rows, 256, dtype=torch.bfloat16)

    def clamped_on_the_way_forward(x):
        return x.clamp(max=7).detach() + (x - x.detach())

    settings = {"options": Options(mode="test", seed=1), "backward": True, "device": "cpu"}
    cases = {"rows": range(1, 8)}
    check(Softmax.apply, lambda x: x.softmax(-1), inputs, cases=cases, **settings).raise_if_rejected()
    run = check(clamped_on_the_way_forward, lambda x: x.clamp(max=7), inputs, cases={"rows": 4}, **settings)
    assert run.cause == "different_function" and "the gradient of x" in run.message


@pytest.mark.parametrize(
    ("reference", "repeated"),
    [(lambda x, w: x @ w, ("x", "grad_output")), (lambda x, w: (x * w).mean(), ("x", "w"))],
)
def test_the_end_of_a_huge_answer_follows_from_a_small_one(monkeypatch, reference, repeated):
    monkeypatch.setattr(trials, "INT32_ELEMENTS", 1000)
    tensors = {"x": torch.randn(8, 8), "w": torch.randn(8, 8)}
    tensors["grad_output"] = torch.randn_like(reference(**tensors))
    call = calls.Call({}, (calls.Slot("x"), calls.Slot("w")), {}, tensors, differentiated=("x", "w"))

    def answer(call):
        return calls.answer_to(calls.Subject(reference), call)

    repetition = trials.repetition_for(call, answer)
    assert (repetition.repeated, repetition.times) == (repeated, 17)
    ends = calls.last_blocks(answer(calls.repeated(call, repeated, repetition.times)), repetition)
    assert "the gradient of x" in ends
    torch.testing.assert_close(ends, {name: answer(call)[name] for name in ends})


def test_a_few_quantised_values_may_round_the_other_way():
    def against_rounding(mine):
        def quantised(x):
            return (x / (x.abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)

        def function(x):
            return mine(x * (127 / x.abs().amax(-1, keepdim=True))).to(torch.int8)

        return tested(function, quantised, lambda: torch.randn(256, 256), None).verdict

    assert against_rounding(lambda x: (x * (1 + 1e-5)).round()) == "accepted"
    assert against_rounding(torch.trunc) == "wrong_answer"
    assert (
        against_rounding(lambda x: x.round().flatten().index_fill(0, torch.tensor(9), -128).view(x.shape))
        == "wrong_answer"
    )


def test_an_argument_may_be_a_lambda_or_an_object_of_a_local_class():
    @dataclasses.dataclass
    class Settings:
        scale: torch.Tensor

    def scaled(x, activation, settings):
        assert isinstance(settings, Settings)
        return activation(x) * settings.scale

    def inputs():
        return torch.randn(8, 16), lambda x: x.sin(), Settings(torch.randn(()))

    tested(scaled, scaled, inputs, None).raise_if_rejected()
    assert "`inputs` or the reference raised" in tested(swiglu, swiglu, inputs, None).message


def test_the_cases_after_a_crash_or_an_error_are_still_judged():
    def fragile(gate, up):
        if len(gate) == 1:
            import os

            os.abort()
        if len(gate) == 2:
            raise ValueError("two rows")
        return swiglu(gate, up)

    run = tested(fragile, cases={"rows": torch.arange(1, 4), "width": 16}, device=torch.device("cpu"))
    assert [case.cause for case in run.tests] == ["crash", "exception", None]
    assert 'test_check.py", line' in run.tests[1].message and 'raise ValueError("two rows")' in str(run)


def test_a_missing_gradient_fails_unless_the_gradients_are_chosen():
    only_gate = with_backward(lambda gate, up, incoming, to_gate, to_up: (to_gate, None))
    assert "the gradient of up is None" in tested(only_gate, backward=True).message
    assert tested(only_gate, backward=["gate"]).verdict == "accepted"


def test_a_gradient_that_is_only_rounding_does_not_fail_a_right_function():
    def shifted(x, shift):
        return (x + shift).softmax(-1)

    def by_hand(x, shift):
        return (x + shift - (x + shift).logsumexp(-1, keepdim=True)).exp()

    tested(
        by_hand, shifted, lambda: (torch.randn(8, 64), torch.randn(8, 1)), None, backward=True
    ).raise_if_rejected()


def test_a_custom_operator_and_a_compiled_function_reach_the_worker():
    @torch.library.custom_op("checked::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda context, incoming: 3 * incoming)
    compiled = torch.compile(lambda x: 2 * x, backend="eager")
    for function, verdicts in [(double, ["accepted", "wrong_answer"]), (compiled, ["accepted"] * 2)]:
        run = tested(
            function, lambda x: x + x, lambda: torch.randn(7), None, backward=True, contiguous_only=True
        )
        assert [case.verdict for case in run.tests[:2]] == verdicts


def test_a_function_may_use_a_cache_and_torchs_odd_modules():
    @functools.cache
    def factor():
        return 2 + torch.backends.cudnn.benchmark

    tested(
        lambda x: torch.ops.aten.mul(x, factor()), lambda x: x + x, lambda: torch.randn(7), None
    ).raise_if_rejected()


def test_cases_keep_their_own_values_and_inputs_may_be_keywords():
    def inputs(shape, activation):
        assert type(shape) is tuple
        return {"x": torch.randn(shape), "sign": 1 if activation is torch.sin else -1}

    run = tested(
        lambda x, sign: x * 1.0,
        lambda *, sign, x: x * sign,
        inputs,
        [{"shape": (4, 8), "activation": torch.sin}, {"shape": (4, 8), "activation": torch.cos}],
    )
    assert [(case.params["activation"], case.verdict) for case in run.tests] == [
        ("sin", "accepted"),
        ("cos", "wrong_answer"),
    ]


def test_inputs_must_follow_the_seed():
    generator = torch.Generator()

    def unseeded(seed):
        return torch.rand(8, 64, generator=generator), torch.empty(8, 64)

    def seeded(seed):
        return torch.tensor(numpy.random.default_rng(seed).random((8, 64)), dtype=torch.float32), torch.empty(
            8, 64
        )

    def against_relu(mine, inputs):
        return tested(lambda x, out: out.copy_(mine(x)), lambda x, out: out.copy_(x.relu()), inputs, None)

    run = against_relu(torch.clone, unseeded)
    assert run.verdict == "task_error" and "`inputs`" in run.message and "`seed`" in run.message
    assert against_relu(torch.clone, seeded).cause == "different_function"
    assert against_relu(torch.relu, seeded).verdict == "accepted"


def test_a_probe_does_not_spoil_a_tensor_that_inputs_keeps():
    @functools.cache
    def scale():
        return torch.rand(64)

    run = tested(torch.mul, torch.mul, lambda: (scale(), torch.randn(8, 64)), None)
    assert run.verdict == "accepted" and set(run.probes.values()) == {"passed"}
    run = tested(lambda s, x: s.abs() * x, torch.mul, lambda: (scale(), torch.randn(8, 64)), None)
    assert run.cause == "different_function"


def test_an_output_may_be_a_dataclass_or_have_integer_keys():
    @dataclasses.dataclass
    class Output:
        layers: dict

    def layered(gate, up, finish=lambda x: x):
        return Output({0: gate * up, 1: finish(gate + up)})

    tested(layered, layered, backward=True).raise_if_rejected()
    run = tested(functools.partial(layered, finish=torch.neg), layered)
    assert run.cause == "wrong_values" and "the output['layers'][1]" in run.message
    assert tested(swiglu, lambda gate, up: {(0, 1): gate}).verdict == "task_error"


def test_a_reference_may_write_what_was_there_or_write_only_now_and_then():
    def clipped(gate, up):
        return gate.clamp_(-6, 6) * up

    def clipped_if_large(gate, up):
        return clipped(gate, up) if gate.abs().max() > 6 else gate * up

    def out_of_place(gate, up):
        return gate.clamp(-6, 6) * up

    tested(clipped, clipped, backward=True).raise_if_rejected()
    assert "gate after the call" in tested(out_of_place, clipped, backward=True).message
    tested(clipped, clipped_if_large).raise_if_rejected()


def test_no_gradient_is_the_same_as_zeros_and_not_as_any_other():
    def detached(gate, up):
        return gate * up.detach().round()

    def rounded(gate, up):
        return gate * up.round()

    def straight_through(gate, up):
        return gate * (up.detach().round() + (up - up.detach()))

    tested(detached, rounded, backward=True).raise_if_rejected()
    tested(rounded, detached, backward=True).raise_if_rejected()
    assert "the gradient of up is not zero" in tested(straight_through, detached, backward=True).message
    tested(straight_through, detached, backward=["gate"]).raise_if_rejected()


def test_either_side_may_call_autograd_itself():
    def by_hand(x, incoming):
        return incoming * x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    def by_autograd(x, incoming):
        return torch.autograd.grad(silu(x), x, incoming)[0]

    def inputs():
        return torch.randn(8, 64, requires_grad=True), torch.randn(8, 64)

    tested(by_hand, by_autograd, inputs, None).raise_if_rejected()
    tested(lambda x, incoming: by_autograd(x.requires_grad_(), incoming), by_hand).raise_if_rejected()
    assert (
        tested(lambda x, incoming: incoming * x.sigmoid(), by_autograd, inputs, None).cause == "wrong_values"
    )


def test_a_gradient_may_be_sparse_or_come_through_a_reentrant_checkpoint():
    table = nn.Embedding(100, 32)

    def sparse(indices, scale):
        return embedding(indices, table.weight, sparse=True) * scale

    def checkpointed(indices, scale):
        return checkpoint(lambda scale: table(indices) * scale, scale, use_reentrant=True)

    def inputs():
        return torch.randint(100, (64,)), torch.randn(32)

    for mine, reference in [(sparse, checkpointed), (checkpointed, sparse)]:
        tested(mine, reference, inputs, None, backward=True).raise_if_rejected()


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("mine", "settings", "words"),
    [
        (3, {}, "`mine` must be a function or a module, and has the type int"),
        (swiglu, {"cases": {"rows": []}}, "0 cases"),
        (swiglu, {"cases": {"rows": range(10**6), "width": range(10**6)}}, "from 1 to 1,000"),
        (swiglu, {"cases": [3]}, "a dict of lists, or a list of dicts"),
        (swiglu, {"cases": ONE | {"seed": 1}}, "cannot have the key 'seed'"),
        (swiglu, {"cases": {"rows": 1, "widht": 2}}, "cannot be called with the keys"),
        (swiglu, {"skip": ["strides"]}, "'strides'"),
        (lambda gate, up: LOCK, {}, "<lambda> cannot be sent to the judge: cannot pickle '_thread.lock'"),
    ],
)
def test_wrong_usage_is_refused_with_its_cause(mine, settings, words):
    with pytest.raises(InputError) as refusal:
        tested(mine, **settings)
    assert words in str(refusal.value)


@pytest.mark.gpu
def test_an_offset_that_overflows_is_found():
    run = tested(functools.partial(fused, wide=False), cases=ONE | {"dtype": torch.bfloat16}, device="cuda")
    assert failed_trials(run) == ["over 2**31 elements"] and "int64" in run.message


@pytest.mark.gpu
def test_both_passes_are_replayed_and_weighed_on_a_gpu():
    cases = {"rows": 2048, "width": 4096, "dtype": torch.bfloat16}
    run = check(with_backward(), swiglu, pair, cases=cases, backward=True, skip=["huge"], device="cuda")
    run.raise_if_rejected()
    forward, backward = run.benchmarks
    assert (forward.proof, backward.proof) == ("replay", "replay"), run.notes
    assert backward.backward_us > forward.time_us and backward.baseline_us > forward.baseline_us
    assert forward.peak_memory_bytes == 2 * 2048 * 4096 * 2 < backward.peak_memory_bytes
    assert len(forward.end_to_end_samples_us) == 15
