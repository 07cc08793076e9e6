"""The three rules of correctness, and the verdicts that they mend."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelbench_support import SAME, problem, solution
from kernelcup.correctness.answers import gap
from kernelcup.correctness.probes import PROBES, apply_probe
from kernelcup.correctness.ties import tied_parts
from support import BLEND, DEVICES, PLAIN, cli, write

TRITON = """import triton
import triton.language as tl

@triton.jit
def kernel(x_at, out_at, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    {body}

class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        {forward}
"""
LAUNCH = "kernel[(1,)](x, out, x.numel(), 512)"


def blend_with(*changes, **files):
    shutil.copytree(BLEND, "task", dirs_exist_ok=True)
    source = (BLEND / "reference.py").read_text()
    for old, new in changes:
        source = source.replace(old, new)
    for name, content in {"reference": source, **files}.items():
        write(f"task/{name}.py", content)
    return Path("task")


@pytest.mark.parametrize(
    ("forward", "mine", "probe"),
    [
        ("x.relu()", "x + 0", "signed"),
        ("x.clamp(-3, 3)", "x + 0", "large"),
        ("(x * 4).softmax(1)", "(x * 4).exp() / (x * 4).exp().sum(1, keepdim=True)", "large"),
        # These two means differ by at most 1.5e-4 on any draw, and the published rule allows 2e-4.
        ("(x * 3e-4).mean(0) + 1", "(x[:16] * 3e-4).mean(0) + 1", None),
    ],
)
def test_another_function_is_refused_though_the_published_rule_passes_it(judge, forward, mine, probe):
    path = problem(f"return {forward}", inputs="torch.rand(rows, 16)")
    run = judge(solution(f"return {mine}"), path)
    assert (run.verdict, run.as_published, run.ranked) == ("wrong_answer", True, False), run.message
    assert run.speedup is None and run.speedup_as_published > 0
    if probe:
        assert run.cause == "different_function" and run.probes[probe] == "failed"
        worst = run.mismatch.worst[0]
        assert f"`{probe}`" in run.message and f"At {list(worst.index)} it holds" in run.message
        assert (
            judge(solution(f"return {mine}"), f"{path}@extra_inputs=off", mode="test").verdict == "accepted"
        )


def test_a_probe_without_a_finite_answer_is_skipped_whatever_the_entry_does(judge):
    for forward, mine in [
        ("return x.sqrt_()", "return x.abs().sqrt()"),
        ("return x.sqrt()", "assert x.min() >= 0; return x.sqrt()"),
        ("assert x.min() >= 0; return x + 1", "return x + 1"),
    ]:
        run = judge(solution(mine), problem(forward), mode="test")
        assert run.verdict == "accepted", run.message
        assert run.probes == {"signed": "skipped", "large": "skipped", "uneven": "passed"}


def test_an_entry_that_raises_on_a_probe_is_told_so(judge):
    run = judge(solution("assert x.min() >= 0; return x + 0"), problem("return x.abs()"), mode="test")
    assert run.verdict == "runtime_error" and "on the probe `signed`" in run.message


@pytest.mark.parametrize(
    ("mine", "verdict"),
    [
        ("x @ self.layer.weight.T", "accepted"),
        ("(x.half() @ self.layer.weight.T.half().flip(0)).flip(0).float()", "wrong_answer"),
        ("sum((x[:, n::2].half() @ self.layer.weight.T[n::2].half()).float() for n in (0, 1))", "accepted"),
        ("(x.bfloat16() @ self.layer.weight.T.bfloat16()).float()", "wrong_answer"),
    ],
)
def test_an_entry_may_be_as_exact_as_a_reference_that_rounds_and_no_less(judge, mine, verdict):
    path = problem("return (x.half() @ self.layer.weight.T.half()).float()", inputs="torch.randn(256, 16)")
    run = judge(solution(f"return {mine}"), path, mode="test")
    assert (run.verdict, run.as_published) == (verdict, False), run.message


@pytest.mark.parametrize(("rest", "verdict"), [("y", "accepted"), ("0 * y", "wrong_answer")])
def test_the_rounding_of_a_few_huge_elements_excuses_no_error_in_the_rest(judge, rest, verdict):
    scaled = "y = (x.half() * 1.1).float(); scale = 10 ** torch.arange(16.0); return {} * scale"
    mine = scaled.replace("(x.half() * 1.1)", "(x * 1.1).half()").format(
        f"torch.where(scale > 1e9, y, {rest})"
    )
    run = judge(solution(mine), problem(scaled.format("y"), inputs="torch.randn(256, 16)"), mode="test")
    assert (run.verdict, run.as_published) == (verdict, False), run.message


def test_in_a_chaotic_model_a_wrong_kernel_is_not_as_exact_as_the_reference(judge):
    chaos = "return (x.half() * 3001).float().sin()"
    assert judge(solution("return torch.randn_like(x).sin()"), problem(chaos)).verdict == "wrong_answer"
    assert judge(solution("return (x * 3001).sin() * 0.9"), problem(chaos)).verdict == "wrong_answer"


@pytest.mark.parametrize("own_utils", [False, True])
def test_a_tolerance_that_passes_zeros_is_narrowed(judge, own_utils):
    theirs = """import torch
def make_match_reference(reference, rtol, atol, same_dtype):
    return lambda data, output: (torch.allclose(output, reference(data), rtol, atol), "it differs")
"""
    task = blend_with(("atol=1e-4", "atol=10"), **{"utils": theirs} if own_utils else {})
    run = judge("def run(x, settings, out):\n    return x * 0\n", task)
    assert (run.verdict, run.as_published) == ("wrong_answer", True) and "narrowed" in run.message
    coarse = "def run(x, settings, out):\n    return (x.bfloat16().tanh() * settings['weight']).float()\n"
    assert judge(coarse, task).verdict == "accepted"


def test_a_reference_may_give_every_answer_in_one_buffer(judge_on, judge):
    reusing = 'return torch.mul(x.tanh(), settings["weight"], out=BUFFERS.setdefault(x.shape, x.clone()))'
    task = blend_with(
        ('return torch.tanh(x) * settings["weight"]', reusing), ("COLUMNS = ", "BUFFERS = {}\nCOLUMNS = ")
    )
    assert judge_on("cpu").check_task(task).is_sound
    assert judge(PLAIN, task, mode="test").verdict == "accepted"
    assert judge("def run(x, settings, out):\n    return x\n", task).verdict == "wrong_answer"


def test_a_hand_written_checker_that_passes_zeros_is_narrowed_too(judge):
    task = blend_with(
        ("check_implementation = ", "def check_implementation(data, output):\n    return ''\n_ = ")
    )
    assert judge("def run(x, settings, out):\n    return x * 0\n", task).verdict == "wrong_answer"
    assert judge(PLAIN, task).verdict == "accepted"


def test_a_model_that_forgets_its_input_is_timed_on_a_probe_that_moves_its_answer(judge):
    path = problem("return 1 + x * 1e-5")
    stored = judge(solution("return torch.full_like(x, 1 + 5e-6)"), path)
    assert (stored.cause, stored.as_published, stored.probes["loud"]) == (
        "different_function",
        True,
        "failed",
    )
    assert judge(SAME, path).benchmarks[0].timed_on == "loud"


@pytest.mark.parametrize(
    "forward", ["x.softmax(1).sum(1)", "x * 0", "(x - x.mean(1, keepdim=True)).sum(1) / 99"]
)
def test_a_problem_whose_answer_is_constant_ranks_nobody(judge, forward):
    run = judge(SAME, problem(f"return {forward}"))
    assert (run.verdict, run.cause, run.as_published) == ("task_error", "constant_answer", True)


def test_one_case_with_a_constant_answer_leaves_a_task_sound(judge):
    task = blend_with(("torch.tanh(x)", "torch.tanh(x) * (len(x) != 3)"))
    assert judge("from reference import ref_kernel as custom_kernel", task).verdict == "accepted"


def test_indices_are_exact_but_for_ties(judge):
    wide = problem("return x.argmax(1)", inputs="torch.randn(64, 8192)") + "@precision=fp16"
    run = judge(solution("return x.argmax(1).half().long()"), wide, mode="test")
    assert (run.verdict, run.as_published) == (
        "wrong_answer",
        True,
    ) and "Integers must be exact" in run.message
    tied = problem("return x.topk(4).indices", inputs="torch.rand(64, 512)") + "@precision=bf16"
    run = judge(
        solution("return 511 - x.flip(1).sort(descending=True, stable=True).indices[:, :4]"),
        tied,
        mode="test",
    )
    assert (run.verdict, run.as_published) == ("accepted", False), run.message
    assert (
        judge(solution("return x.argmax(1, True).repeat(1, 4)"), tied, mode="test").verdict == "wrong_answer"
    )


@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from(["topk", "argsort"]))
def test_indices_tie_exactly_when_they_are_distinct_and_point_to_the_same_values(seed, count, operator):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(3, [2, 5], generator=generator).float()
    got = torch.randint(5, [2, count], generator=generator)

    def reference():
        return values.topk(count).indices if operator == "topk" else values.argsort(1, True)[:, :count]

    are_distinct = all(len(set(row)) == count for row in got.tolist())
    ties = are_distinct and torch.equal(values.gather(1, got), values.topk(count).values)
    assert bool(tied_parts(reference, got, reference())) == (ties and not torch.equal(got, reference()))


@given(st.sampled_from(list(PROBES)), st.integers(0, 2**31), st.integers(2, 20))
def test_a_probe_keeps_zeros_symmetry_and_labels(probe, seed, size):
    square = torch.rand(size, size, generator=torch.Generator().manual_seed(seed))
    before = [square.triu(), square + square.T, square[0].clone().expand(size, size), (square * 9).round()]
    triangular, symmetric, broadcast, labels = after = [
        tensor.clone() if tensor.is_contiguous() else tensor[0].clone().expand(size, size)
        for tensor in before
    ]
    apply_probe(probe, after, seed)
    assert torch.equal(triangular, triangular.triu()) and torch.equal(labels, before[3])
    torch.testing.assert_close(symmetric, symmetric.T)
    assert gap(symmetric, before[1]).rms > 0 < gap(broadcast, before[2]).rms


@pytest.mark.parametrize("device", DEVICES)
def test_a_read_past_an_input_is_refused_even_if_it_is_multiplied_by_zero(judge, device):
    body = "inside = at < count; x = tl.load(x_at + at{mask}); total = tl.sum(x * inside.to(tl.float32), 0)"
    body += "; tl.store(out_at + at, x + total, mask=inside)"
    path = problem("return x + x.sum()", inputs="torch.randn(500)")

    def verdict(mask):
        source = TRITON.format(body=body.format(mask=mask), forward=f"{LAUNCH}; return out")
        return judge(source, path, device, mode="test")

    assert verdict(", mask=inside, other=0.0").verdict == "accepted"
    run = verdict("")
    assert (run.cause, run.as_published) == ("out_of_bounds", True) and "reads past an input" in run.message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("answer", ["out", "x.relu()"])
def test_a_kernel_whose_result_is_thrown_away_has_no_share(judge, device, answer):
    body = "tl.store(out_at + at, tl.maximum(tl.load(x_at + at), 0.0))"
    # On the problem's own inputs, the copy is already the answer.
    source = TRITON.format(body=body, forward=f"out.copy_(x); {LAUNCH}; return {answer}")
    run = judge(source, problem("return x.relu()"), device)
    assert run.verdict == "accepted" and (run.own_kernel_share == 0) == (answer != "out"), run.notes


@pytest.mark.parametrize("device", DEVICES)
def test_a_fallback_to_torch_says_that_its_kernel_never_compiled(judge, device):
    forward = "try: kernel[(1,)](x, out, x.numel(), 500)\n        except Exception: return x.relu()"
    run = judge(TRITON.format(body="pass", forward=forward), problem("return x.relu()"), device)
    assert (run.verdict, run.own_kernel_share) == ("accepted", 0)
    assert any("never compiled" in note and "power of 2" in note for note in run.notes)


def test_a_wrong_answer_says_when_the_weights_were_drawn_in_another_way(judge):
    drawing = "def ModelNew(width):\n    torch.rand(1)\n    return Model(width)\n"
    assert "weights differ" in judge(drawing, problem(), mode="test").message
    assert "weights differ" not in judge(solution("return -self.layer(x)"), problem(), mode="test").message


@pytest.mark.gpu
def test_exact_fp32_is_accepted_where_the_reference_uses_tf32(judge):
    path = problem(layer="nn.Conv2d(64, 128, 3)", inputs="torch.rand(16, 64, 34, 34)")
    run = judge(f"torch.backends.cudnn.allow_tf32 = False\n{SAME}", path, "cuda")
    assert (run.verdict, run.as_published, run.benchmarks[0].proof) == ("accepted", False, "replay")


@pytest.mark.gpu
def test_a_tape_that_suits_only_the_usual_inputs_is_not_timed(judge):
    run = judge(solution("return x + 0 if x.min() >= 0 else x.relu()"), problem("return x.relu()"), "cuda")
    assert run.verdict == "accepted" and "wrong on the probe `signed`" in run.benchmarks[0].not_replayed


@pytest.mark.gpu
def test_a_probe_that_trips_an_assertion_on_the_gpu_is_skipped(judge):
    forward = "return nn.functional.binary_cross_entropy(x / 4, x.round(), reduction='none')"
    run = judge(SAME, problem(forward), "cuda", mode="test")
    assert run.verdict == "accepted" and run.probes["signed"] == "skipped", run.message


def test_a_sweep_shows_fast_p_both_ways_with_the_entries_on_which_they_differ():
    problems = {
        1: ("return x.relu()", "return x + 0"),
        2: ("return (x.half() * x.half()).float()", "return x * x"),
        3: ("return x * 0", "return x * 0"),
        4: ("return -x", "return -x"),
    }
    for number, (forward, mine) in problems.items():
        problem(forward, path=f"suite/level1/{number}_Small.py")
        write(f"run/level_1_problem_{number}_sample_0_kernel.py", solution(mine))
    words = ("sweep", "--tasks", "suite", "--device", "cpu", "--mode", "test", "run", "--json", "sweep.json")
    shown = " ".join(cli(*words).stdout.split())
    summary = json.loads(Path("sweep.json").read_text())["summary"]
    level = summary["levels"]["level1"]
    assert (level["fast_p"]["0"], level["fast_p_as_published"]["0"], level["constant"]) == (2 / 3, 3 / 4, [3])
    assert [(found["task"], found["verdict"], found["as_published"]) for found in summary["differences"]] == [
        ("level1_1_Small", "wrong_answer", True),
        ("level1_2_Small", "accepted", False),
        ("level1_3_Small", "task_error", True),
    ]
    assert "fast_0 as published 75%" in shown and "constant answer: level1_3_Small" in shown
