"""GPU MODE problems and FlashInfer datasets, in small fixtures of our own."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from kernelcup import InputError, Mode
from kernelcup.formats.catalog import find_task, list_tasks
from kernelcup.formats.entries import read_entry
from kernelcup.formats.flashinfer.traces import flashinfer_traces
from support import DEVICES, cli, cli_json, write

PROBLEM_YML = """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../eval.py"}
lang: "py"
config: {main: "eval.py"}
templates: {Python: "../template.py"}
tests:
  - {"size": 5, "negate": False, "seed": 11}
benchmarks:
  - {"size": 8, "negate": True, "seed": 12}
  - {"size": 9, "negate": False, "seed": 13}
"""
PROBLEM = """
import dataclasses
import torch
from utils import complaints

@dataclasses.dataclass
class Settings:
    negate: bool
    bias: torch.Tensor

def generate_input(size, negate, seed):
    grid = torch.randn(size, 2 * size)
    return {"views": [grid[:, ::2], grid.T]}, Settings(negate, torch.randn(size))

def ref_kernel(data):
    nested, settings = data
    assert isinstance(settings.negate, bool)
    evens, whole = nested["views"]
    assert evens.data_ptr() == whole.data_ptr() and evens.stride(1) == 2
    return (-evens if settings.negate else evens) + settings.bias, whole.sum(0)

def check_implementation(data, output):
    return complaints(output, ref_kernel(data))
"""
UTILS = """
def complaints(got, expected):
    return "" if all(a.allclose(b) for a, b in zip(got, expected, strict=True)) else "too far apart"
"""
AS_REFERENCE = "from reference import ref_kernel as custom_kernel\n"


def problems(task_yml=PROBLEM_YML, reference=PROBLEM):
    write(
        "problems/course.yaml", "name: Course\nproblems:\n  - {directory: course/views_py, name: views_v2}\n"
    )
    write("problems/course/utils.py", UTILS)
    write("problems/course/views_py/task.yml", task_yml)
    write("problems/course/views_py/reference.py", reference)
    return Path("problems/course/views_py")


@pytest.mark.parametrize("device", DEVICES)
def test_a_problem_runs_with_its_own_utils_and_custom_inputs(judge, device):
    # On a GPU its tensors stay on the host, so one kernel gives the timer something to see.
    reference = PROBLEM.replace("= data\n", f"= data\n    torch.ones(1, device='{device}')\n")
    run = judge(AS_REFERENCE, problems(reference=reference), device)
    assert (run.verdict, run.task) == ("accepted", "views_v2"), run.message
    assert run.score_us == run.benchmarks[-1].time_us and run.speedup


@pytest.mark.parametrize(
    ("returned", "cause", "status"),
    [
        ("data[1].bias, data[1].bias", "too far apart", "INCORRECT_NUMERICAL"),
        ("None", "could not read the output", "INCORRECT_SHAPE"),
    ],
)
def test_a_hand_written_checker_rejects(judge, returned, cause, status):
    run = judge(f"def custom_kernel(data):\n    return {returned}\n", problems())
    assert run.verdict == "wrong_answer" and cause in run.message
    assert [trace["evaluation"]["status"] for trace in flashinfer_traces(run)] == [status]


def test_a_checker_that_refuses_its_own_reference_is_the_tasks_fault(judge):
    task = problems(reference=PROBLEM.replace("complaints(output, ref_kernel(data))", "False, 'never'"))
    assert judge(AS_REFERENCE, task).verdict == "task_error"


def test_a_seed_that_is_added_to_the_values_stays_small(judge):
    task = problems(reference=PROBLEM.replace("2 * size)", "2 * size) + seed"))
    source = f"{AS_REFERENCE}plain = custom_kernel\n"
    source += (
        "def custom_kernel(data):\n    assert data[0]['views'][0].max() < 20_000\n    return plain(data)\n"
    )
    assert judge(source, task).verdict == "accepted"


def test_a_problem_for_several_gpus_is_unsupported(judge):
    run = judge(AS_REFERENCE, problems(PROBLEM_YML + "multi_gpu: true\n"))
    assert run.verdict == "unsupported" and "several GPUs" in run.message


def test_board_names_and_directives_resolve_in_a_folder_of_problems():
    version = find_task(problems()).version
    assert [task["name"] for task in cli_json("tasks", "problems")["tasks"]] == ["views_v2"]
    for given, hint in [
        ("problems/views_v2", None),
        ("problems", "views_v2"),
        ("problems/course/views_py/task.yml", None),
    ]:
        assert find_task(given, hint=hint).version == version
    assert find_task("VIEWS_V2", [Path("problems")]).version == version


def dataset(op_type="scale", inputs=None, old=False):
    definition = {
        "name": "scale_c4",
        "type" if old else "op_type": op_type,
        "axes": {"rows": {"type": "var"}, "columns": {"type": "const", "value": 40}},
        "inputs": {
            "x": {"shape": ["rows", "columns"], "dtype": "float32"},
            "order": {"shape": ["columns"], "dtype": "int64"},
            "factor": {"shape": None, "dtype": "float32"},
        },
        "outputs": {"y": {"shape": ["rows", "columns"], "dtype": "float32"}},
        "reference": "def run(x, order, factor):\n    return x[:, order] * factor\n",
    }
    write("data/definitions/misc/scale_c4.json", json.dumps(definition))
    Path("data/blob").mkdir(exist_ok=True)
    save_file({"order": torch.arange(40).flip(0), "x": torch.ones(2, 40)}, "data/blob/given.safetensors")
    given = {
        "order": {"type": "safetensors", "path": "./blob/given.safetensors", "tensor_key": "order"},
        "factor": {"type": "scalar", "value": 2.5},
    }
    workload = {"axes": {"rows": 2}, "inputs": given | (inputs or {})} | ({} if old else {"uuid": "w1"})
    line = {"definition": "scale_c4", "workload": workload, "solution": None, "evaluation": None}
    write(f"data/{'traces/workloads' if old else 'workloads/misc'}/some.jsonl", json.dumps(line))
    return "data/scale_c4"


def solution(source, path="main.py", siblings=None, **spec):
    spec = {"language": "python", "entry_point": f"{path}::run", "dependencies": None} | spec
    record = {"name": "mine", "definition": "scale_c4", "author": "a model", "spec": spec}
    sources = [{"path": name, "content": text} for name, text in {path: source, **(siblings or {})}.items()]
    return write("solution.json", json.dumps(record | {"sources": sources}))


RETURNING = "def run(x, order, factor):\n    return x[:, order] * factor\n"
FILLING = "def run(x, order, factor, y):\n    y.copy_(x[:, order] * factor)\n"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("source", "spec"),
    [
        (FILLING, {"destination_passing_style": True}),
        (RETURNING, {"destination_passing_style": False}),
        (FILLING, {}),
        (
            RETURNING.replace("return x[:, order] * factor", "return {'y': x[:, order] * factor}"),
            {"language": "Python", "entry_point": "run"},
        ),
    ],
    ids=["filling", "returning", "inferred", "old"],
)
def test_a_solution_is_judged_in_either_style(judge, source, spec, device):
    run = judge(solution(source, **spec), dataset(old="language" in spec), device)
    assert run.verdict == "accepted" and run.speedup, run.message


@pytest.mark.parametrize(
    ("source", "layout"),
    [
        (FILLING.replace(", y)", ", y=None)") + "    return y\n", {}),
        ("def run(*given):\n    given[3].copy_(given[0][:, given[1]] * given[2])\n", {}),
        (RETURNING.replace("factor)", "factor, device=None)"), {}),
        (
            "import torch\none = torch.nn.Parameter(torch.ones(()))\n"
            "def run(x, order, factor, y):\n    torch.mul(x[:, order] * factor, one, out=y)\n",
            {},
        ),
        ("from ..common import run\n", {"path": "impl/main.py", "siblings": {"common.py": RETURNING}}),
        ("from . import run\n", {"siblings": {"__init__.py": RETURNING}}),
    ],
    ids=["optional output", "star", "optional setting", "no_grad", "parent import", "package"],
)
def test_a_solution_is_called_as_flashinfer_calls_it(judge, source, layout):
    run = judge(solution(source, **layout), dataset(), mode=Mode.TEST)
    assert run.verdict == "accepted", run.message


@pytest.mark.parametrize("as_array", [False, True])
def test_loose_definitions_and_workloads_in_json_files_are_found(as_array):
    version = find_task(dataset()).version
    line = json.loads(Path("data/workloads/misc/some.jsonl").read_text())
    write("data/workloads/misc/some.json", json.dumps([line] if as_array else line, indent=2))
    Path("data/workloads/misc/some.jsonl").unlink()
    assert find_task("data/scale_c4").version == version

    Path("loose").mkdir()
    for path in [*Path("data").rglob("*.json"), Path("data/blob"), solution(RETURNING)]:
        path.rename(Path("loose", path.name))
    assert [listing.name for listing in list_tasks(Path("loose"))] == ["scale_c4"]
    assert find_task("scale_c4", [Path("loose")]).version == version


def named_dataset(name, reference, inputs, outputs, axes, stored=None):
    def specs(tensors):
        return {name: {"dtype": spec.split()[0], "shape": spec.split()[1:]} for name, spec in tensors.items()}

    constants = {axis: {"type": "const", "value": size} for axis, size in axes.items()}
    definition = {"name": name, "axes": constants, "inputs": specs(inputs), "outputs": specs(outputs)}
    path = write(f"named/{name}.json", json.dumps(definition | {"reference": reference}))
    save_file(stored or {}, "named/given.safetensors")
    given = {
        key: {"type": "safetensors", "path": "given.safetensors", "tensor_key": key} for key in stored or {}
    }
    write(
        path.with_suffix(".jsonl"),
        json.dumps({"definition": name, "workload": {"axes": {}, "inputs": given}}),
    )
    return path


INDEXER = """import torch

def run(q, cache, weights, lengths, table):
    pages = cache.flatten(1)
    keys = pages[:, :8 * 16].view(torch.float8_e4m3fn).float().view(-1, 16)
    keys = keys * pages[:, 8 * 16:].view(torch.float32).reshape(-1, 1)
    assert keys.isfinite().all() and 0.8 < keys.std() < 1.2
    chosen = torch.full((2, 6), -1, dtype=torch.int32, device=q.device)
    for row, length in enumerate(lengths.tolist()):
        tokens = (8 * table[row, :, None] + torch.arange(8, device=q.device)).flatten()[:length]
        scores = weights[row] @ (q[row].float() @ keys[tokens].T).relu()
        ranked = tokens[scores.argsort(descending=True)]
        chosen[row, :min(6, length)] = ranked[:6]
    # change
    return chosen
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("chosen = chosen.flip(1)", None),
        ("chosen[1, 0] = chosen[1, 1]", "is chosen twice"),
        ("chosen[0, 5] = 8 * 4 + 4", "past its end"),
        ("chosen[1, 0] = 2**31 - 1", "in none of its sequence's pages"),
        ("chosen[1, 0] = ranked[-1]", "scores of the chosen tokens"),
        ("chosen[1, 5] = -1", "scores of the chosen tokens"),
        ("chosen = chosen.long()", "has dtype"),
    ],
)
def test_an_indexer_is_judged_by_the_scores_of_its_tokens(judge, change, complaint, device):
    inputs = {
        "q_index_fp8": "float8_e4m3fn batch heads dim",
        "k_index_cache_fp8": "int8 pages page_size 1 20",
        "weights": "float32 batch heads",
        "seq_lens": "int32 batch",
        "block_table": "int32 batch 3",
    }
    axes = {"batch": 2, "heads": 8, "dim": 16, "pages": 6, "page_size": 8, "topk": 6}
    stored = {
        "seq_lens": torch.tensor([4, 20]).int(),
        "block_table": torch.tensor([[4, 0, 0], [5, 1, 3]]).int(),
    }
    task = named_dataset(
        "dsa_topk_indexer_small", INDEXER, inputs, {"chosen": "int32 batch topk"}, axes, stored
    )
    run = judge(INDEXER.replace("# change", change), task, device, mode=Mode.TEST)
    assert run.verdict == ("wrong_answer" if complaint else "accepted"), run.message
    assert complaint in run.message if complaint else not run.message


@pytest.mark.parametrize(
    ("name", "returned", "verdict"),
    [
        ("dsa_sparse_attention_small", "2 * q", "accepted"),
        ("dsa_sparse_attention_small", "3 * q", "wrong_answer"),
        ("dsa_sparse_attention_small", "2 * q, q + 2", "wrong_answer"),
        ("moe_fp8_block_scale_small", "2 * q", "wrong_answer"),
        ("moe_fp8_block_scale_small", "2 * q, (q + 1).index_fill(0, q.argmax(), -9)", "accepted"),
    ],
)
def test_a_definitions_name_chooses_its_rule(judge, name, returned, verdict):
    outputs = {"output": "float32 n", "lse": "float32 n"}
    task = named_dataset(
        name, "def run(q):\n    return 2 * q, q + 1\n", {"q": "float32 n"}, outputs, {"n": 40}
    )
    assert judge(f"def run(q):\n    return {returned}\n", task, mode=Mode.TEST).verdict == verdict


@pytest.mark.parametrize(
    ("op_type", "change", "verdict"),
    [
        ("scale", "y = y * 1.009", "accepted"),
        ("scale", "y = y + 0.009", "accepted"),
        ("scale", "y = y + 0.008 + 0.008 * y.abs()", "wrong_answer"),
        ("scale", "y[0, 0] += 1", "wrong_answer"),
        ("scale", "y = y.double()", "wrong_answer"),
        ("MoE", "y[0, :4] += 1", "accepted"),
        ("moe", "y[0, :5] += 1", "wrong_answer"),
        ("moe", "y[0, 0] = float('inf')", "wrong_answer"),
        ("sampling", "pass", "unsupported"),
    ],
)
def test_their_pass_rule_holds(judge, op_type, change, verdict):
    source = f"def run(x, order, factor):\n    y = x[:, order] * factor\n    {change}\n    return y\n"
    assert judge(source, dataset(op_type), mode=Mode.TEST).verdict == verdict


def test_a_reference_at_odds_with_its_definition_is_the_tasks_fault(judge):
    task, path = dataset(), Path("data/definitions/misc/scale_c4.json")
    write(path, path.read_text().replace("* factor", "* factor * order.double()"))
    run = judge(RETURNING, task, mode=Mode.TEST)
    assert run.verdict == "task_error" and "declares `y` as float32" in run.message


def test_fixed_inputs_come_with_a_warning():
    assert find_task(dataset()).notes == ()
    fixed = {"x": {"type": "safetensors", "path": "blob/given.safetensors", "tensor_key": "x"}}
    assert "replayed answer cannot be ruled out" in find_task(dataset(inputs=fixed)).notes[0]


@pytest.mark.parametrize("path", ["../main.py", "/tmp/main.py", "a\\..\\..\\main.py"])
def test_a_path_that_leaves_its_folder_is_refused(path):
    with pytest.raises(InputError, match="leaves its folder"):
        read_entry(solution(RETURNING, path))
    with pytest.raises(InputError, match="leaves the dataset"):
        find_task(dataset(inputs={"x": {"type": "safetensors", "path": path, "tensor_key": "x"}}))


@pytest.mark.parametrize(
    ("source", "binding"),
    [("PYBIND11_MODULE(name, m) {}", "torch"), ("TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, f)", "tvm-ffi")],
)
def test_an_older_solutions_binding_is_inferred(source, binding):
    assert read_entry(solution(source, "main.cpp", language="CUDA")).binding == binding


def test_export_writes_their_traces():
    dataset()
    sources = [
        RETURNING,
        RETURNING.replace("* factor", "+ 1"),
        RETURNING.replace("factor\n", "factor, 1\n"),
        "import absent",
    ]
    for number, source in enumerate(sources):
        solution(source, entry_point="main.py::run").rename(write(f"solutions/{number}.json", ""))
    cli("sweep", "--task", "data/scale_c4", "solutions", "--device", "cpu")

    traces = [json.loads(line) for line in cli("export", "--format", "flashinfer").stdout.splitlines()]

    assert {(trace["definition"], trace["solution"], trace["workload"]["uuid"]) for trace in traces} == {
        ("scale_c4", "mine", "w1")
    }
    assert [
        (e["status"], "correctness" in e, "performance" in e) for e in (t["evaluation"] for t in traces)
    ] == [
        ("PASSED", True, True),
        ("INCORRECT_NUMERICAL", True, False),
        ("INCORRECT_SHAPE", False, False),
        ("COMPILE_ERROR", False, False),
    ]
