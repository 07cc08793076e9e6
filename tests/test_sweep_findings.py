"""What a sweep refuses, reuses and waits for."""

import json
from pathlib import Path

from kernelbench_support import problem
from kernelcup import Judge, Options
from support import BLEND, PLAIN, cli, cli_json, write

TEST = Options(mode="test")


def test_a_sweep_needs_the_sandbox_unless_a_flag_says_otherwise(tmp_path):
    entry = write("entry.py", f"open({str(tmp_path / 'escaped')!r}, 'w')\n{PLAIN.read_text()}")
    words = ["sweep", "--task", BLEND, entry, "--mode", "test", "--device", "cpu"]
    assert "--allow-weak-sandbox" in cli(*words, expect=2, KERNELCUP_SANDBOX="none").stderr
    assert not Path("escaped").exists()
    assert "1 accepted" in cli(*words, "--allow-weak-sandbox", KERNELCUP_SANDBOX="none").stdout


def test_a_line_that_is_nested_almost_to_the_end_of_the_stack_fails_alone():
    lines = [f'{{"source": 5, "deep": {"[" * levels}{"]" * levels}}}' for levels in range(940, 1000, 4)]
    lines.append(json.dumps({"source": PLAIN.read_text(), "shallow": [[1]]}))
    path = write("lines.jsonl", "\n".join(lines))
    *deep, last = cli_json("sweep", "--task", BLEND, path, "--mode", "test", "--device", "cpu")["results"]
    assert {run["cause"] for run in deep} == {"unreadable"} and "32 levels" in deep[0]["message"]
    assert (last["verdict"], last["metadata"]) == ("accepted", {"shallow": [[1]]})


def test_only_what_loaded_code_from_outside_itself_is_judged_again(tmp_path, monkeypatch):
    library = write("outside/mylib/ops.py", "raise ValueError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "outside"))
    computed = "import importlib\ncustom_kernel = importlib.import_module('my' + 'lib.ops').custom_kernel\n"
    with Judge(BLEND, device="cpu", store="runs.db") as judge:
        broken, plain = judge.sweep([computed, PLAIN], TEST)
        write(library, PLAIN.read_text())
        mended, reused = judge.sweep([computed, PLAIN], TEST)
    assert (broken.verdict, mended.verdict) == ("compile_error", "accepted")
    assert mended.imported == (str(tmp_path / "outside/mylib"),)
    assert (reused.id, reused.imported) == (plain.id, ())


def test_each_run_folder_is_exported_as_it_was_last_swept():
    def sweep(folder, source):
        write(f"{folder}/level_1_problem_1_sample_0_kernel.py", source)
        list(judge.sweep(Path(folder), TEST))

    def exported():
        cli("export", "--format", "kernelbench", "out")
        results = {
            path.parts[1]: json.loads(path.read_text()) for path in Path("out").glob("*/level1/*.json")
        }
        return {name.split("-")[1]: result["1"][0]["correctness"] for name, result in results.items()}

    problem(path="suite/level1/1_A.py")
    right, wrong = "class ModelNew(Model):\n    pass\n", "not python"
    with Judge(device="cpu", store="kernelcup.db", tasks="suite") as judge:
        for folder, source in [("A", right), ("B", wrong), ("A", right)]:
            sweep(folder, source)
        assert exported() == {"A": True, "B": False}
        for folder, source in [("A", wrong), ("A", right), ("B", right), ("B", wrong)]:
            sweep(folder, source)
        assert exported() == {"A": True, "B": False}


def test_samples_that_were_stored_without_their_folder_are_exported_once_after_its_sweep():
    problem(path="suite/level1/1_A.py")
    sample = write("A/level_1_problem_1_sample_0_kernel.py", "class ModelNew(Model):\n    pass\n")
    with Judge(device="cpu", store="kernelcup.db", tasks="suite") as judge:
        list(judge.sweep({"name": sample.name, "source": sample.read_text()}, TEST))
        (swept,) = judge.sweep(sample.parent, TEST)
    cli("export", "--format", "kernelbench", "out")
    (result,) = json.loads(Path("out/level1/eval_results.json").read_text())["1"]
    assert result["metadata"]["run"] == swept.id


def test_a_sample_that_was_withdrawn_without_its_folder_stays_withdrawn():
    problem(path="suite/level1/1_A.py")
    sample = write("A/level_1_problem_1_sample_0_kernel.py", "class ModelNew(Model):\n    pass\n")
    with Judge(device="cpu", store="kernelcup.db", tasks="suite") as judge:
        (earlier,) = judge.sweep({"name": sample.name, "source": sample.read_text()}, TEST)
        cli("withdraw", earlier.id, "--reason", "copied")
        list(judge.sweep(sample.parent, TEST))
    assert [run["excluded"] for run in cli_json("history")["runs"]] == ["withdrawn"] * 2
