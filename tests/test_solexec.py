"""SOL-ExecBench problems and solutions, in small fixtures of our own."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from kernelcup import InputError, Mode
from kernelcup.formats.catalog import find_task, list_tasks
from kernelcup.formats.entries import read_entry
from kernelcup.formats.flashinfer.schema import evaluate_size
from kernelcup.formats.flashinfer.solexec import _as_fp4, _fit_to_role
from kernelcup.formats.submissions import read_sources
from support import DEVICES, write

RETURNING = "def run(x, q_norm_weight):\n    return x[:, ::2] * q_norm_weight\n"
FILLING = "def run(x, q_norm_weight, y):\n    assert q_norm_weight.eq(1).all()\n    y += x[:, ::2]\n"


def problem(reference=RETURNING, half="width // 2", inputs=None, tolerance=None, **more):
    definition = {
        "name": "evens",
        "axes": {
            "rows": {"type": "var"},
            "width": {"type": "const", "value": 200},
            "half": {"type": "expr", "expression": half},
        },
        "inputs": {
            "x": {"shape": ["rows", "width"], "dtype": "float32"},
            "q_norm_weight": {"shape": ["1"], "dtype": "float32"},
        },
        "outputs": {"y": {"shape": ["rows", "half"], "dtype": "float32"}},
        "reference": reference,
    }
    write("suite/L1/001_evens/definition.json", json.dumps(definition | more))
    workload = {"uuid": "w", "axes": {"rows": 2}, "inputs": inputs or {}}
    workload |= {"tolerance": tolerance} if tolerance else {}
    return write("suite/L1/001_evens/workload.jsonl", json.dumps(workload)).parent


def solution(source, path="kernel.py", folder=".", **spec):
    spec = {"languages": ["pytorch"], "target_hardware": ["LOCAL"], "entry_point": f"{path}::run"} | spec
    record = {"name": "mine", "definition": "evens", "author": "a model", "spec": spec}
    sources = [{"path": path} | ({"content": source} if source else {})]
    return write(f"{folder}/solution.json", json.dumps(record | {"sources": sources}))


@pytest.mark.parametrize("device", DEVICES)
def test_a_solution_fills_zeroed_outputs_by_default(judge, device):
    run = judge(solution(FILLING), problem(), device)
    assert run.verdict == "accepted" and run.speedup, run.message


def test_a_problem_is_sound(judge_on):
    assert [str(flaw) for flaw in judge_on("cpu").check_task(problem()).flaws] == []


def test_a_suite_lists_its_problems_and_sweeps_its_solutions():
    folder = problem()
    write(folder / "reference.py", RETURNING)
    write(folder / "kernel.py", FILLING)
    solution(None, folder=folder)
    assert [listing.name for listing in list_tasks(Path("suite"))] == ["evens"]
    assert len({find_task(name).version for name in (folder, "suite/evens", "suite/001_evens")}) == 1
    (submission,) = read_sources([Path("suite")])
    assert (submission.entry.files, submission.entry.task_hint) == ({"kernel.py": FILLING}, "evens")


def test_only_a_solutions_own_folder_lends_it_sources():
    write("private.py", "token = 1")
    path = solution(None, folder="mine")
    Path("mine/kernel.py").symlink_to("../private.py")
    with pytest.raises(InputError, match="leaves the entry's folder"):
        read_entry(path)
    (line,) = read_sources([write("lines.jsonl", solution(None, "private.py").read_text())])
    assert "has no `content`" in line.unreadable


MASKED = RETURNING.replace(
    "return x[:, ::2] * q_norm_weight", "y = x[:, ::2] * 1\n    y[0, 0] = -1e999\n    return y"
)


@pytest.mark.parametrize(
    ("reference", "tolerance", "change", "verdict"),
    [
        (RETURNING, None, "y += 0.008 + 0.008 * y.abs()", "accepted"),
        (RETURNING, None, "y[0, :2] += 9", "accepted"),
        (RETURNING, None, "y[0, :3] += 9", "wrong_answer"),
        (RETURNING, None, "y[0, 0] = float('nan')", "wrong_answer"),
        (RETURNING, {"max_error_cap": 2, "max_atol": 100}, "y[0, 0] += 1.5", "accepted"),
        (RETURNING, {"max_error_cap": 2, "max_atol": 100}, "y[0, 0] += 2.5", "wrong_answer"),
        (RETURNING, {"max_error_cap": 5, "max_atol": 100}, "y.clamp_(0, 0)", "wrong_answer"),
        (MASKED, {"allow_negative_inf": True}, "y[0, 0] = -1e999", "accepted"),
        (MASKED, {"allow_negative_inf": True}, "pass", "wrong_answer"),
        (MASKED, None, "y[0, 0] = -1e999", "task_error"),
    ],
)
def test_a_workloads_tolerance_holds(judge, reference, tolerance, change, verdict):
    run = judge(solution(f"{FILLING}    {change}\n"), problem(reference, tolerance=tolerance), mode=Mode.TEST)
    assert run.verdict == verdict, run.message


def test_custom_inputs_follow_the_seed_and_autograd_is_on(judge):
    reference = """import torch
def make(sizes, device):
    assert sizes == {"rows": 2, "width": 200, "half": 100}
    return {"q_norm_weight": 3.0, "x": torch.rand(2, 200, device=device)}
def run(x, q_norm_weight):
    x = x.detach().requires_grad_()
    return torch.autograd.grad((q_norm_weight * x * x).sum(), x)[0][:, ::2]
"""
    custom = {name: {"type": "custom"} for name in ("x", "q_norm_weight")}
    task = problem(reference, inputs=custom, custom_inputs_entrypoint="make")
    run = judge(solution(reference, destination_passing_style=False), task, mode=Mode.TEST)
    assert run.verdict == "accepted", run.message
    with pytest.raises(InputError, match="custom_inputs_entrypoint"):
        find_task(problem(inputs=custom))


def test_a_stored_input_is_found_in_flashinfers_dataset(monkeypatch):
    stored = {"type": "safetensors", "path": "data/flashinfer-trace/blob/x.safetensors", "tensor_key": "x"}
    with pytest.raises(InputError, match="FLASHINFER_TRACE_DIR"):
        find_task(problem(inputs={"x": stored}))
    save_file({"x": torch.ones(2, 200)}, write("trace/blob/x.safetensors", ""))
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", "trace")
    assert find_task("suite/evens").data_folders == (str(Path("trace/blob").resolve()),)


def test_a_tolerance_and_an_expression_are_part_of_the_version():
    variants = [{}, {"tolerance": {"max_atol": 0.5}}, {"half": "width // 4"}]
    assert len({find_task(problem(**variant)).version for variant in variants}) == 3


@pytest.mark.parametrize(
    "expression",
    ["width / 3", "1 // 0", "rows - 9", "9 ** 9 ** 9", "(-1) ** 0.5", "half", "exit()", "1 +", "1e999"],
)
def test_an_expression_that_is_no_size_is_refused(expression):
    with pytest.raises(InputError, match=r"workload.jsonl:1: .* is not a size"):
        find_task(problem(half=expression))


@given(st.integers(0, 10**6), st.integers(1, 1000))
def test_an_expression_is_pythons_arithmetic(n, k):
    assert evaluate_size("-(-n // k) * k + n % k + (2 * k) / 2 + 2 ** 3", {"n": n, "k": k}) == (
        -(-n // k) * k + n % k + k + 8
    )


@pytest.mark.parametrize(
    ("name", "about", "holds"),
    [
        ("layernorm2_bias", "", lambda t: t.eq(0).all()),
        ("mask", "a causal attention mask", lambda t: t.tril().eq(0).all() and t[0, 1] < -1e38),
        ("keep_mask", "binary", lambda t: set(t.unique().tolist()) == {0, 1}),
        ("rope_cos", "", lambda t: t.max() <= 1 and t.mean() > 0.5),
        ("running_var", "", lambda t: t.min() >= 0.1),
        ("A_cumsum", "", lambda t: t.diff().le(0).all()),
        ("routing_weights", "", lambda t: t.sum(-1).allclose(torch.tensor(1.0))),
        ("up_proj", "", lambda t: 0.09 < t.std() < 0.11),
        ("hidden_states", "", lambda t: 0.9 < t.std() < 1.1),
    ],
)
def test_a_random_input_depends_on_its_name(name, about, holds):
    generator = torch.Generator().manual_seed(0)
    assert holds(_fit_to_role(torch.randn(100, 100, generator=generator), name, about, generator))


def test_fp4_inputs_are_packed_in_pairs():
    assert _as_fp4(torch.tensor([0.6, -9.0, 3.1, 0.1])).view(torch.uint8).tolist() == [0xF1, 0x05]


def test_compile_options_reach_the_compiler(judge):
    source = """#include <pybind11/pybind11.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("run", [](pybind11::object x, pybind11::object, pybind11::object y) {
    y.attr("copy_")(x.attr("view")(2, -1, STEP).attr("select")(2, 0));
  });
}
"""
    path = solution(source, "main.cpp", languages=["cuda_cpp"], compile_options={"cflags": ["-DSTEP=2"]})
    run = judge(path, problem(), mode=Mode.TEST)
    assert run.verdict == "accepted", run.message
    assert "--use_fast_math" in run.entry.compile_options.cuda_cflags
    plain = read_entry(solution(source, "main.cpp", languages=["cuda_cpp"]))
    assert plain.compile_options.cuda_cflags == () and plain.digest != run.entry.digest


def test_elements_that_were_never_written_do_not_fit_the_share_that_may_miss(judge):
    partly = (
        "def run(x, q_norm_weight, y):\n    y.view(-1)[:-2] = (x[:, ::2] * q_norm_weight).flatten()[:-2]\n"
    )
    run = judge(solution(partly), problem(), mode=Mode.TEST)
    assert (run.verdict, run.as_published) == ("wrong_answer", True) and "never written" in run.message
