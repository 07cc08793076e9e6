"""A competitor's tools: one test, stored runs side by side, watching, debugging and wrapping."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from kernelcup.model.errors import InputError
from kernelcup.results.store import Store
from kernelcup.workbench.tools import read_wrapper
from support import BLEND, DEVICES, PLAIN, ROOT, RUNNER, cli, cli_json, make_run, sleeper, wait_until, write

GOOD = PLAIN.read_text()
WRONG_AT_16 = GOOD.replace("torch.tanh(x)", "torch.tanh(x) * (1 + (len(x) == 16))")
ON_BLEND = ("--task", BLEND, "--device", "cpu", "--sub")
OVERRUN = """import torch
import triton
import triton.language as tl


@triton.jit
def overrun(pointer, count):
    tl.store(pointer + count + tl.arange(0, 4), 0.0)


def run(x, settings, out):
    overrun[(1,)](out, out.numel())
    return torch.tanh(x) * settings["weight"]
"""


def tool(name, script):
    path = write(Path.cwd() / "bin" / name, f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_one_test_runs_alone_with_the_inputs_that_it_has_among_the_others(judge):
    whole, alone = judge(WRONG_AT_16, seed=7), judge(WRONG_AT_16, seed=7, test=2)
    assert len(alone.tests) == 1 and alone.message == whole.message and "test 2" in alone.message
    first = judge(WRONG_AT_16, test=1)
    assert (first.verdict, first.benchmarks, first.altered) == ("accepted", (), True)
    assert "There is no test 3: the task has 2" in cli(*ON_BLEND, PLAIN, "--test", 3, expect=2).stderr


def test_compare_takes_stored_runs_and_their_task():
    old = make_run(source=sleeper(0.01))
    with Store(Path("kernelcup.db"), writing=True) as store:
        store.save(old)
    result = cli_json("compare", old.id[:8], PLAIN, "--tasks", BLEND.parent, "--device", "cpu")
    assert result["outcome"] == "faster" and result["old"]["id"] != old.id
    assert "no run whose id begins" in cli("compare", "--sub", "0" * 16, "--sub", PLAIN, expect=2).stderr


def test_watch_judges_each_save_and_gives_up_on_one_that_is_outdated():
    entry, log = write("entry.py", sleeper(0.03)), Path("log")

    def wait_for_round(number):
        wait_until(lambda: log.read_text().count("Waiting for the next save") == number)

    with log.open("w") as stream:
        process = subprocess.Popen([*RUNNER, *ON_BLEND, entry, "--watch"], stdout=stream, stderr=stream)
    try:
        wait_for_round(1)
        entry.unlink()
        wait_for_round(2)
        write(entry, "while True:\n    pass\n")
        wait_until(lambda: log.read_text().endswith("\n\n"))
        write(entry, WRONG_AT_16)
        wait_for_round(3)
        write(entry, GOOD)
        wait_for_round(4)
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and not Path("kernelcup.db").exists()
    _, missing, wrong, good, _ = log.read_text().split("Waiting for the next save")
    assert "cannot be read" in missing and "wrong_answer" in wrong and "Since the last time, faster" in good


@pytest.mark.parametrize("device", DEVICES)
def test_a_dump_holds_the_very_call_that_failed(judge, device):
    def dumped(source, **options):
        judge(source, device=device, mode="test", dump_folder=".", **options)
        return {path.name: torch.load(path) for path in Path().iterdir()}

    second_call = "calls = []\ndef run(x, settings, out):\n    calls.append(0)\n"
    second_call += "    return x.tanh_() * settings['weight'] + (len(calls) == 2)\n"
    found = dumped(second_call)
    x, settings, _ = found["inputs.pt"]
    torch.testing.assert_close(found["expected.pt"], x.tanh() * settings["weight"])
    torch.testing.assert_close(found["output.pt"], found["expected.pt"] + 1)

    found = dumped("def custom_kernel(data):\n    raise ValueError\n", test=2)
    assert found.keys() == {"inputs.pt", "expected.pt"} and len(found["expected.pt"]) == 16
    adding = dumped("def run(x, settings, out):\n    return out.add_(x.tanh() * settings['weight'])\n")
    assert adding["inputs.pt"][2].min() > 1e30 and adding["output.pt"].min() > 1e30
    dumped("def custom_kernel(data):\n    raise ValueError\n")
    assert dumped(GOOD).keys() == dumped("import absent").keys() == found.keys()


def test_a_dump_takes_four_bit_inputs_and_its_folder_stays_out_of_the_entrys_reach(tmp_path):
    planted = tmp_path / "new/dump/planted"
    source = f"import os\ndef custom_kernel(data):\n    os.system('touch {planted}')\n"
    source += "    return data[-1].fill_(9)\n"
    words = ("--task", "nvfp4_dual_gemm", "--device", "cpu", "--sub", write("entry.py", source), "--dump")
    run = cli_json(*words, "new/dump", expect=1)
    assert run["notes"][-1] == "The failing call is in new/dump: inputs.pt, output.pt, expected.pt."
    assert torch.load("new/dump/inputs.pt")[0].dtype == torch.float4_e2m1fn_x2
    assert not planted.exists() or "files" in run["environment"]["missing_protections"]
    assert "cannot be made" in cli(*words, "entry.py", expect=2).stderr


def test_debug_stops_at_a_breakpoint_and_where_the_entry_raises():
    source = GOOD.replace("def custom_kernel(data):", "def custom_kernel(data):\n    look(len(data[0]))")
    source += "\n\ndef look(rows):\n    if rows == 3:\n        breakpoint()\n    1 / (rows - 16)\n"
    keys = "p 'stopped', rows\nc\nc\np 'raised', rows\nq\n"
    result = cli(*ON_BLEND, write("entry.py", source), "--debug", stdin=keys, expect=1)
    assert "('stopped', 3)" in result.stdout and "('raised', 16)" in result.stdout
    for words in ("unsandboxed", "Passed test 1", "runtime_error", "In test 2", "ZeroDivisionError"):
        assert words in result.stderr
    assert not Path("kernelcup.db").exists()


def test_a_wrapper_sees_only_the_entrys_process_whose_answer_is_then_checked():
    ncu = tool("ncu", 'echo "$1 $2 $3 $4 $5" > flags; shift 5; exec "$@"')
    shutil.copytree(BLEND, "task")
    reference = Path("task/reference.py")
    printing = "    print('drawn')\n    generator ="
    write(reference, reference.read_text().replace("    generator =", printing, 1))
    entry = WRONG_AT_16.replace("(data):\n", "(data):\n    print('called')\n")
    words = ("--task", "task", "--device", "cpu", "--sub", write("entry.py", entry), "--test", 2)
    result = cli(*words, "--wrap", f"{ncu} -f", expect=1)
    assert "wrong_answer" in result.stderr and "In test 2" in result.stderr
    assert Path("flags").read_text() == "--clock-control none --profile-from-start off -f\n"
    assert result.stdout.split() == ["called", "called"]


def test_debug_refuses_what_the_judge_refuses():
    stored = "from reference import ref_kernel\nfirst = {}\n"
    stored += "def custom_kernel(data):\n    return first.setdefault(len(data[0]), ref_kernel(data))\n"
    said = cli(*ON_BLEND, write("entry.py", stored), "--debug", expect=1).stderr
    assert "wrong_answer" in said and "wrong on the second" in said


def test_a_tool_that_complains_fails_the_command():
    result = cli(*ON_BLEND, PLAIN, "--wrap", tool("strict", '"$@"; exit 7'), expect=1)
    assert "Passed benchmark 1" in result.stderr and "ended with status 7" in result.stderr


def test_each_tool_gets_the_flags_that_it_needs_and_ncu_leaves_the_clocks_alone(monkeypatch):
    for name in ("ncu", "compute-sanitizer", "cuda-gdb"):
        monkeypatch.setenv("PATH", f"{tool(name, '').parent}:{os.environ['PATH']}")
    assert read_wrapper("env A=1 ncu --set full").command[3:5] == ["--clock-control", "none"]
    assert read_wrapper("ncu --clock-control=none").command.count("--clock-control") == 0
    assert "--padding" not in read_wrapper("compute-sanitizer --tool racecheck").command
    assert read_wrapper("cuda-gdb -q").command == ["cuda-gdb", "-q", "--args"]
    for typed in (
        "ncu --clock-control base",
        "env ncu --clock-control=boost",
        "",
        "absent-tool",
        "ncu 'open",
    ):
        with pytest.raises(InputError):
            read_wrapper(typed)


@pytest.mark.parametrize(
    "flags", [("--debug", "--require-sandbox"), ("--debug", "--watch"), ("--wrap", "env", "--dump", "x")]
)
def test_flags_that_cannot_go_together_are_refused(flags):
    assert flags[0] in cli(*ON_BLEND, PLAIN, *flags, expect=2).stderr


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="there is no compute-sanitizer")
def test_compute_sanitizer_names_the_line_of_an_overrun():
    words = ("--task", BLEND, "--sub", write("entry.py", OVERRUN), "--wrap", "compute-sanitizer")
    printed = cli(*words, expect=1).stdout
    assert "Invalid __global__ write" in printed and "entry.py:8" in printed


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("ncu") is None, reason="there is no ncu")
def test_ncu_reports_the_entrys_kernel_and_no_other():
    starter = ROOT / "reference/rmsnorm_h2048/starter.py"
    printed = cli("--sub", starter, "--wrap", "ncu --metrics gpu__time_duration.sum").stdout
    assert printed.count("==PROF== Profiling") == 1 and "rmsnorm_kernel" in printed
