"""`check` from a script, a notebook, the command line and a row of the gate."""

import os
import re
import subprocess
import sys

import nbclient
import nbformat
import pytest
from msgspec.structs import replace

from kernelcup import InputError, Options
from kernelcup.formats.functions.cases import Operator
from kernelcup.formats.functions.libraries import read_library
from kernelcup.formats.functions.tasks import read_function_task
from support import ROOT, cli, cli_json, write

ENVIRONMENT = {"PYTHONPATH": str(ROOT / "harness")}
REFERENCE = """import torch


def double(x):
    return x + x


def inputs(rows, dtype=torch.float32):
    return torch.randn(rows, 16, dtype=dtype)
"""
KERNEL = """import torch
import triton
import triton.language as tl


@triton.jit
def twice(value):
    return 2 * value


@triton.autotune([triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 1024})], key=["count"])
@triton.jit
def kernel(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, twice(tl.load(x + at, at < count)), at < count)


def mine(x):
    out = torch.empty_like(x := x.contiguous())
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out
"""


def run_script(source):
    script = write("script.py", source)
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | ENVIRONMENT
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_example_of_the_readme_runs_and_a_script_brings_the_modules_beside_it():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert "check(" in example and len(example.splitlines()) < 10
    write("reference.py", REFERENCE)
    write("ops/__init__.py", "")
    write("ops/kernels.py", KERNEL)
    more = """
import reference
from kernelcup import Options
from ops.kernels import kernel

def launch(x):
    kernel[(1,)](x, out := torch.empty_like(x), x.numel())
    return out

settings = {"cases": {"rows": 2}, "contiguous_only": True, "skip": ["huge"]}
print(check(launch, reference.double, reference.inputs, Options(mode="test"), **settings))
"""
    printed = run_script(example + more)
    verdicts = re.findall(r"^(\w+): (\d+) of \2 cases? passed", printed, re.M)
    assert [verdict for verdict, _ in verdicts] == ["accepted", "accepted"], printed
    assert "backward" in printed and "µs" in printed


def test_a_notebook_checks_its_own_cells_and_shows_a_table_and_a_plot(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        KERNEL,
        REFERENCE + "\nfrom kernelcup import check",
        "check(mine, double, inputs, cases={'rows': 3}, device='cpu')",
        "def wrong(x):\n    assert len(x) != 3, '<b>three</b>'\n    return 2 * x",
        "run = check(wrong, double, inputs, cases={'rows': [2, 3, 4]}, device='cpu')\nrun",
        "run.plot()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    right, wrong, plot = (cell.outputs[-1].data for cell in notebook.cells if cell.outputs)
    assert "<table>" in right["text/html"] and "accepted: 3 of 3 cases passed" in right["text/plain"]
    assert "assert len(x) != 3" in wrong["text/plain"] and "2 of 3 cases passed" in wrong["text/plain"]
    assert "&lt;b&gt;three" in wrong["text/html"] and "<b>three" not in wrong["text/html"]
    assert plot["image/svg+xml"].count("<circle") == 4 and "<svg" in wrong["text/html"]


def test_the_command_takes_files_and_reports_every_case(tmp_path):
    write("reference.py", REFERENCE)
    write("ops.py", "def mine(x):\n    return 2 * x + (x.dtype.itemsize == 2 and len(x) == 2)\n")
    files = ["ops.py:mine", "--reference", "reference.py:double", "--inputs", "reference.py:inputs"]
    keys = ["--set", "rows=2,4", "--set", "dtype=float32,half"]
    run = cli_json("check", *files, *keys, "--device", "cpu", "--plot", "plot.svg", expect=1)
    assert [(*case["params"].values(), case["verdict"]) for case in run["benchmarks"]] == [
        (2, "float32", "accepted"),
        (2, "half", "wrong_answer"),
        (4, "float32", "accepted"),
        (4, "half", "accepted"),
    ]
    assert run["benchmarks"][0]["peak_memory_bytes"] >= 2 * 16 * 4 and "--seed" in run["message"]
    assert "<polyline" in (tmp_path / "plot.svg").read_text() and not (tmp_path / "kernelcup.db").exists()
    assert "does not have the form" in cli("check", "ops.py", *files[1:], expect=2).stderr
    assert "is an input" in cli("check", *files, "--json", "ops.py", expect=2).stderr


def test_a_row_of_the_gate_names_its_functions(tmp_path, cpu):
    write("src/lib/__init__.py", "")
    write("src/lib/ops.py", "def relu(x):\n    return x * (x > 0)\n\n\ndef copy(x):\n    return x + 0\n")
    write("tests/references.py", REFERENCE)
    operator = Operator(cases={"rows": 3, "dtype": ["bfloat16"]}, backward=True)
    task = read_function_task(tmp_path, "torch:relu", "tests.references:inputs", operator, "src")
    relu, copy = (read_library(tmp_path, "src", "lib.ops", name) for name in ("relu", "copy"))
    verdicts = [cpu.run(entry, Options(mode="test"), task=task).verdict for entry in (relu, copy)]
    assert verdicts == ["accepted", "wrong_answer"]
    other = read_function_task(
        tmp_path, "torch:relu", "tests.references:inputs", replace(operator, backward=False), "src"
    )
    assert other.version != task.version
    with pytest.raises(InputError, match="There is no module nowhere"):
        read_function_task(tmp_path, "nowhere:relu", "tests.references:inputs", operator)
