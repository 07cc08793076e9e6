"""KernelBench's problems, solutions, settings, scores and files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_support import SAME, problem, solution
from kernelcup import InputError
from kernelcup.formats.catalog import find_task, list_tasks
from kernelcup.model.run import Environment, Verdict
from kernelcup.results.store import Store
from kernelcup.sweep.summary import SweepCounts
from support import DEVICES, cli, cli_json, make_run, write

# Other names for the same draws, and no import of what the problem has imported.
REPACKED = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        layer = nn.Linear(width, width)
        self.packed = nn.Parameter(torch.cat([layer.weight.T, layer.bias[None]]))

    def forward(self, x):
        assert not torch.is_grad_enabled() and len(x) == rows
        return x @ self.packed[:-1] + self.packed[-1]
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_solution_that_repacks_its_weights_is_accepted_and_set_beside_eager_pytorch(judge, device):
    run = judge(REPACKED, problem(), device)
    assert (run.verdict, run.task) == ("accepted", "level1_7_Small_Layer"), run.message
    assert run.ranked and run.speedup
    assert run.as_published and set(run.probes.values()) == {"passed"}


def test_weights_are_new_in_each_run_and_follow_its_seed(judge):
    telling = "class ModelNew(Model):\n    def __init__(self, n):\n        super().__init__(n)\n"
    telling += "        print(self.layer.weight[0, 0].item())\n"
    runs = [judge(telling, problem(), mode="test", seed=seed) for seed in (1, 2, 1)]
    assert [run.verdict for run in runs] == ["accepted"] * 3
    assert runs[0].output == runs[2].output != runs[1].output


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def ModelNew(width):\n    torch.rand(1)\n    return Model(width)\n", "wrong_values"),
        (solution("return self.layer(x).double()"), "wrong_dtype"),
        # In KernelBench's own evaluator, this would shrink the problem.
        ("rows = 1\n" + solution("return self.layer(x[:rows])"), "wrong_shape"),
        ("class Model(nn.Module):\n    pass\n", "no_entry_point"),
    ],
)
def test_a_faulty_solution_is_rejected(judge, source, cause):
    assert judge(source, problem(), mode="test").cause == cause


def test_settings_reach_both_sides_and_integers_stay_integers(judge):
    inputs = "torch.rand(rows, 16), torch.randint(300, 999, (rows,)), 2.5"
    path = problem("return self.layer(x) * more[1]", "nn.Sequential(nn.Linear(16, 16), nn.Dropout())", inputs)
    probe = solution(
        "print(x.dtype, more[0].dtype, torch.backends.cudnn.allow_tf32); return self.layer(x) * more[1]"
    )
    run = judge(probe, f"{path}@precision=bf16,mode=eval,tf32=off", mode="test")
    assert run.verdict == "accepted", run.message
    assert run.output.startswith("torch.bfloat16 torch.int64 False")


def test_checking_a_problem_whose_model_keeps_a_buffer_finds_it_sound(judge_on):
    forward = "self.last = getattr(self, 'last', x.clone()).copy_(x) + 0; return self.layer(self.last)"
    soundness = judge_on("cpu").check_task(problem(forward))
    assert soundness.is_sound, (soundness.failure, soundness.flaws)


def test_the_mutants_of_a_problem_leave_out_only_its_own_operations():
    script = f"""
import torch
from kernelcup.correctness import exact, mutants
from kernelcup.formats.catalog import find_task
from kernelcup.judge.problem import Problem
problem = Problem(find_task({problem("return self.layer(x).relu()")!r}), torch.device("cpu"))
print(*mutants.wrong_kernels(problem.spare_reference(), problem.generate(exact.Draw({{}}, 1))), sep="; ")
"""
    listed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert re.findall("`(.*?)`", listed) == ["linear", "relu"]


def test_settings_are_part_of_a_tasks_name_and_version():
    path = problem()
    plain = find_task(path)
    assert find_task(f"{path}@tolerance=1e-4, Mode=Train") == plain
    for name in ("level_1_problem_7", "7_small_layer", "suite/level1/7", plain.name):
        assert find_task(name, [Path("suite")]) == plain
    changes = ["precision=fp16", "tolerance=0.01", "mode=eval"]
    changes += ["tf32=on", "extra_inputs=off", "baseline=compile"]
    tasks = [find_task("7", [Path(f"suite@{change}")]) for change in changes]
    assert [task.name for task in tasks] == [f"{plain.name}@{change}" for change in changes]
    assert len({task.version for task in [plain, *tasks]}) == 7
    assert all(find_task(task.name, [Path("suite")]) == task for task in tasks)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("7@precison=fp16", "Did you mean 'precision'"),
        ("7@precision=fp8", "is fp32 or fp16 or bf16, not 'fp8'"),
        ("7@tolerance=nan", "a number between 0 and 1"),
        ("trimul@mode=eval", "only KernelBench problems"),
        ("solution.py", "does not define `Model` or `get_inputs`"),
    ],
)
def test_a_bad_setting_or_problem_is_refused_by_name(given, message):
    problem()
    write("solution.py", REPACKED)
    with pytest.raises(InputError, match=message):
        find_task(given, [Path("suite")])


def test_listing_a_tree_runs_none_of_it():
    problem(path="suite/level2/10_Huge.py", inputs="torch.rand(10**15)")
    problem(path="suite/level2/9_Downloads.py", layer="Hub.from_pretrained('name')")
    problem(path="suite/own.py")
    write("suite/script.py", "raise SystemExit")
    tasks = [listing.read() for listing in list_tasks(Path("suite"))]
    assert [(task.name, bool(task.unsupported)) for task in tasks] == [
        ("own", False),
        ("level2_9_Downloads", True),
        ("level2_10_Huge", False),
    ]
    assert "kernelbench_problem" not in sys.modules


def test_fast_p_takes_sample_0_strictly_over_all_of_a_level():
    counts = SweepCounts([Path("suite")])
    speedups = {1: [1.0, 9.0], 2: [None, 9.0], 3: [2.5, None], 4: []}
    for number, samples in speedups.items():
        problem(path=f"suite/level1/{number}_P.py")
        for sample, speedup in reversed(list(enumerate(samples))):
            name = f"level_1_problem_{number}_sample_{sample}_kernel.py"
            verdict = Verdict.ACCEPTED if speedup else Verdict.WRONG_ANSWER
            counts.add(make_run(task=f"level1_{number}_P", name=name, speedup=speedup, verdict=verdict))
    level = counts.levels()["level1"]
    assert level.fast_p == {0: 0.5, 0.5: 0.5, 0.8: 0.5, 1: 0.25, 1.5: 0.25, 2: 0.25}
    assert level.pass_at_k == pytest.approx({1: 2 / 3, 2: 1.0})


def test_a_run_folder_is_swept_by_level_and_exported_for_the_analysis_script():
    for path in ("level1/1_A.py", "level1/2_B.py", "level2/1_C.py"):
        problem(path=f"suite/{path}")
    write("run/level_1_problem_1_sample_0_kernel.py", REPACKED)
    write("run/level_1_problem_1_sample_1_kernel.py", "```python\n")
    write("run/level_2_problem_1_sample_0_kernel.py", b"\0binary")
    write("run/eval_results.json", "{}")
    swept = cli_json("sweep", "--tasks", "suite", "run", "--device", "cpu")
    first, second = (swept["summary"]["levels"][name] for name in ("level1", "level2"))
    assert (first["attempted"], first["fast_p"]["0"], first["pass_at_k"]) == (1, 0.5, {"1": 0.5, "2": 1.0})
    assert (second["attempted"], second["fast_p"]["0"]) == (1, 0.0)
    run = swept["results"][0]
    assert not any("names the task" in note for note in run["notes"])

    cli("export", "--format", "kernelbench", "out", "--tasks", "suite")
    right, broken = json.loads(Path("out/level1/eval_results.json").read_text())["1"]
    assert (right["sample_id"], right["correctness"], right["runtime"]) == (0, True, run["score_us"] / 1000)
    assert (broken["sample_id"], broken["compiled"], broken["runtime"]) == (1, False, -1)
    assert json.loads(Path("out/baseline_time.json").read_text()) == {
        "level1": {"1_A.py": {"mean": run["benchmarks"][0]["baseline_us"] / 1000}, "2_B.py": {"mean": -1}},
        "level2": {"1_C.py": {"mean": -1}},
    }


def test_an_export_keeps_authors_devices_and_settings_apart():
    with Store(Path("kernelcup.db"), writing=True) as store:
        store.save(make_run(task="level1_1_A"))
        store.save(make_run(task="level1_1_A", author="../bob"))
        store.save(make_run(task="level1_1_A@mode=eval"))
        store.save(make_run(task="level1_1_A", environment=Environment(device="Another GPU")))
    cli("export", "--format", "kernelbench", "out")
    files = list(Path("out").glob("*/level1/eval_results.json"))
    assert [len(json.loads(file.read_text())["1"]) for file in files] == [1] * 4


def exported(number=7):
    cli("export", "--format", "kernelbench", "out")
    return json.loads(Path("out/level1/eval_results.json").read_text())[str(number)]


def test_an_export_numbers_lines_as_they_were_sent_and_a_test_adds_nothing_to_their_times():
    lines = "\n".join(json.dumps({"source": source}) for source in (SAME, None))
    words = ["sweep", "--task", problem(), "-", "--device", "cpu"]
    timed = cli_json(*words, stdin=lines)["results"]
    cli(*words, "--mode", "test", stdin=lines)
    assert [sample["metadata"]["run"] for sample in exported()] == [run["id"] for run in timed]


def test_an_export_has_a_rewritten_sample_and_makes_up_no_speedup_for_it():
    words = ["sweep", "--task", problem(), "run", "--mode", "test", "--device", "cpu"]
    write("run/level_1_problem_7_sample_1_kernel.py", SAME)
    for source in ("1 / 0", SAME):
        cli(*words)
        write("run/level_1_problem_7_sample_0_kernel.py", source)
    cli(*words)
    assert [(sample["correctness"], sample["runtime"]) for sample in exported()] == [(True, -1)] * 2
    assert json.loads(Path("out/baseline_time.json").read_text()) == {
        "level1": {"7_Small_Layer.py": {"mean": 0}}
    }
