"""What the gate says of slower calls, and of all that it could not judge."""

import os
import random
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pip
import pytest
from msgspec.structs import replace
from ruamel.yaml import YAML

from kernelcup import Options
from kernelcup.formats.entries import entry_from_source, read_entry
from kernelcup.gate.changes import Change
from kernelcup.gate.checks import Gatekeeper
from kernelcup.gate.coverage import uncovered_kernels
from kernelcup.gate.review import exit_code, review
from kernelcup.gate.snapshots import Repository, Snapshots
from kernelcup.model.run import Environment
from kernelcup.model.task import Task
from kernelcup.report.gate import checks_as_junit, headline
from kernelcup.results.compare import compare_runs
from repositories import start
from support import BLEND, PLAIN, ROOT, cli, make_run, write

ROW = '[[tool.kernelcup.entries]]\ntask = "blend"\nfunction = "{}"\nroot = "{}"\n'
KERNELS = """import triton
import triton.language as tl


@triton.jit
def doubled(x):
    return x * 2


@triton.jit
def forward(x, out):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + at, doubled(tl.sigmoid(doubled(tl.load(x + at)))) - 1)


@triton.jit
def backward(x):
    tl.store(x, 2)


@triton.jit
def untouched(x):
    pass


def blend(x, settings, out):
    (backward if x.requires_grad else forward)[(len(x),)](x, out)
    return out * settings["weight"]
"""


@pytest.fixture
def gate(cpu):
    return lambda: list(review(Repository(Path.cwd()), "main", Gatekeeper(cpu, Options(), 1e6), []))


def on_a_gpu(*whole_calls_us, **fields):
    """A run whose kernels take 20 µs in each case."""
    run = make_run(20, environment=Environment(device="Some GPU", timing_method="replay"))
    cases = [
        replace(
            run.benchmarks[0],
            params={"rows": rows},
            end_to_end_us=time_us,
            **{"end_to_end_samples_us": (time_us, time_us + 1, time_us + 2)} | fields,
        )
        for rows, time_us in enumerate(whole_calls_us)
    ]
    return replace(run, benchmarks=tuple(cases))


def gated(old, *attempts, **settings):
    """Takes recorded measurements through the gate, one for each time that it asks. The last stays."""

    class Recorded:
        def run(self, *arguments, task):
            return old

        def compare(self, *arguments, task, runs=iter(attempts)):  # noqa: B008
            return compare_runs(old, next(runs, attempts[-1]))

    task = Task(name="t", version="1", files={}, tests=[], benchmarks=[], ranking_by="geom", **settings)
    change = Change("op", entry_from_source("new"), entry_from_source("old"))
    check = Gatekeeper(Recorded(), Options(), 0.03).entry(change, task, None)
    return check.status, check.summary.removeprefix("same: 1.000 of its earlier time")


def test_more_time_on_the_host_fails_if_it_is_clear_and_seen_again():
    old = on_a_gpu(26)
    assert gated(old, on_a_gpu(46), on_a_gpu(46)) == ("failed", "; end to end slower: 1.77")
    assert gated(old, on_a_gpu(46), on_a_gpu(26)) == gated(old, on_a_gpu(28)) == ("passed", "")
    assert gated(old, on_a_gpu(13)) == ("passed", "; end to end faster: 0.50")


def test_a_slow_core_neither_fails_the_same_code_nor_hides_a_slower_call():
    def status(new_us, seed):
        chance = random.Random(seed)

        def measured(time_us):
            """A quarter of all processes are 1.6 times slower throughout, and as many for most loops."""
            slow_loops = chance.choice([0, 0, 12, 15])
            loops_us = [time_us * chance.uniform(1, 1.05) * (1.6 if n < slow_loops else 1) for n in range(15)]
            return on_a_gpu(statistics.median(loops_us), end_to_end_samples_us=tuple(loops_us))

        judge = SimpleNamespace(compare=lambda *_, task: compare_runs(measured(69), measured(new_us)))
        task = Task(name="t", version="1", files={}, tests=[], benchmarks=[], ranking_by="geom")
        change = Change("op", entry_from_source("new"), entry_from_source("old"))
        return Gatekeeper(judge, Options(), 0.03).entry(change, task, None).status

    assert {status(69, seed) for seed in range(200)} == {"passed"}
    assert {status(89, seed) for seed in range(200)} == {"failed"}


def test_each_case_of_a_function_counts_by_itself():
    old, new = (
        on_a_gpu(26, 9000, 9000, 9000, 9000, 9000, 9000),
        on_a_gpu(46, 9020, 9020, 9020, 9020, 9020, 9020),
    )
    assert gated(old, new) == ("passed", "")
    assert gated(old, new, new, judges_every_case=True) == ("failed", "; end to end slower: 1.77 with rows=0")


def test_a_case_that_was_not_replayed_is_held_only_to_the_clocks_precision():
    def clocked(time_us):
        run = on_a_gpu(time_us, time_us=time_us, proof="clock", bounded=True)
        return replace(run, score_us=time_us)

    assert gated(clocked(100), clocked(105))[0] == "passed"
    assert gated(on_a_gpu(100), clocked(100), judges_every_case=True)[0] == "passed"
    assert gated(clocked(100), clocked(150), clocked(150), judges_every_case=True)[0] == "failed"


def test_without_the_sandbox_that_it_requires_the_gate_never_passes():
    start({})
    write("submissions/blend/entry.py", "wrong")
    words = ["gate", "--base", "main", "--require-sandbox", "--allow-unverified", "--junit", "gate.xml"]
    assert "1 could not be judged." in cli(*words, expect=3, KERNELCUP_SANDBOX="none").stdout
    assert 'errors="1"' in Path("gate.xml").read_text()


def test_what_never_ran_is_counted_apart_from_what_was_right(gate):
    start({})
    write("submissions/blend/asserts.py", "def custom_kernel(data):\n    assert data[0].is_cuda\n")
    write("submissions/blend/interpreted.py", KERNELS.replace("def blend", "def run"))
    checks = gate()
    assert headline(checks, exit_code(checks, True)) == (
        "The gate passed: 1 never ran here, 1 right but not timed."
    )
    assert 'skipped="2"' in checks_as_junit(checks, allow_unverified=True)


@pytest.mark.parametrize("folder", ["src", "kernels"])
def test_a_function_among_the_tests_gets_the_package_of_its_own_revision(gate, folder):
    write("pyproject.toml", ROW.format("adapters:blend", "test"))
    write("test/adapters.py", "from liger_kernel.ops import blend\n")
    write(f"{folder}/liger_kernel/__init__.py", "")
    write(
        f"{folder}/liger_kernel/ops.py",
        "from .inner import custom_kernel\nblend = lambda *data: custom_kernel(data)",
    )
    inner = write(f"{folder}/liger_kernel/inner.py", PLAIN.read_text())
    start({})
    assert read_entry(Path("test/adapters.py:blend")).further_roots == (folder,)
    write(inner, PLAIN.read_text().replace("torch.tanh(x)", "torch.tanh(x) * 1.01"))
    assert [(check.status, check.summary) for check in gate()] == [("failed", "wrong_answer")]


def test_a_changed_kernel_that_no_row_launches_is_named(gate):
    write("pyproject.toml", ROW.format("mylib.ops:blend", "."))
    write("mylib/__init__.py", "")
    write("mylib/ops.py", KERNELS)
    start({})
    write(
        "mylib/ops.py",
        KERNELS.replace("x * 2", "x + x").replace("(x, 2)", "(x, 3)").replace("pass", "pass  # so"),
    )
    write("mylib/other.py", KERNELS.partition("\n\n\ndef blend")[0].replace("doubled", "twice"))
    ran, *uncovered = checks = gate()
    assert ran.run.launched == ("forward",) and exit_code(checks, allow_unverified=True) == 0
    assert {check.path: check.summary.partition(": ")[2] for check in uncovered} == {
        "mylib/ops.py": "backward",
        "mylib/other.py": "twice, forward, backward, untouched",
    }
    assert "2 with changed kernels that never ran" in headline(checks, 0)


def test_cuda_kernels_are_known_by_the_names_on_a_tape(tmp_path):
    source = "".join(
        f"template <int N> __global__ void __launch_bounds__(128) {name}(float* x) {{ *x = 1; }}\n"
        for name in ("norm", "rms_norm")
    )
    write("old/rows.cu", source)
    new = write("new/rows.cu", source.replace("= 1", "= 2"))
    run = make_run(entry=read_entry(new), launched=("_Z8rms_normILi4EEvPf",))
    (check,) = uncovered_kernels(
        Snapshots(tmp_path, tmp_path / "old", tmp_path / "new"), [Path("rows.cu")], [run]
    )
    assert check.summary == "changed, and never ran: norm"


def test_the_note_on_small_cases_names_only_what_did_not_run(judge):
    write("task/reference.py", (BLEND / "reference.py").read_text())
    write("task/task.yml", (BLEND / "task.yml").read_text() + "cpu_benchmarks: [{rows: 2}]\n")
    (note,) = [note for note in judge(PLAIN, Path("task"), mode="test").notes if "not covered" in note]
    assert "1 benchmark " in note and "test" not in note


def wheel(name, version, *requirements):
    lines = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {r}" for r in requirements),
    ]
    with zipfile.ZipFile(path := write(f"wheels/{name}-{version}-py3-none-any.whl", ""), "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{name}-{version}.dist-info/RECORD", "")
    return path


def test_the_action_leaves_an_older_torch_as_it_is(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "library"], check=True)
    (packages,) = Path("library").glob("lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pip.__file__).parent)
    zipfile.ZipFile(wheel("torch", "2.1")).extractall(packages)
    wheel("torch", "99")
    # This stands in for the checkout of the action, which pip could not build without a network.
    project = write(
        "action/pyproject.toml",
        (ROOT / "pyproject.toml")
        .read_text()
        .replace('"hatchling"', "")
        .replace('"hatchling.build"', '"backend"\nbackend-path = ["."]'),
    ).parent
    built = wheel("kernelcup", "1", "torch>=2.9").absolute()
    write(
        project / "backend.py",
        f"import shutil\nbuild_wheel = lambda to, *rest, **more: shutil.copy('{built}', to).split('/')[-1]",
    )
    variables = {
        "PYTHON": "library/bin/python",
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_ACTION_PATH": str(project.absolute()),
    }
    offline = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_FIND_LINKS": "wheels",
    }
    step = YAML(typ="safe").load(ROOT / "action.yml")["runs"]["steps"][0]["run"]
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", step], env=offline | variables, capture_output=True, text=True
    )
    assert "ResolutionImpossible" in result.stderr and (packages / "torch-2.1.dist-info").is_dir()
    assert result.returncode == 2 and "beside torch==2.1, which stays as it is. It needs " in result.stdout
    assert "torch>=" in result.stdout.splitlines()[-1]
