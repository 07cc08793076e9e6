"""The gate on a library's own functions, and code that an entry imports from outside itself."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from kernelcup import Judge, Options, api
from kernelcup.formats.entries import entry_from_source, read_entry
from kernelcup.formats.imports import outside_imports
from kernelcup.gate.checks import Gatekeeper
from kernelcup.gate.review import review
from kernelcup.gate.snapshots import Repository
from kernelcup.model.errors import InputError
from kernelcup.results.compare import compare_runs
from repositories import commit, git, start
from support import BLEND, ROOT, cli, make_run, write

ROW = '[[tool.kernelcup.entries]]\ntask = "blend"\nfunction = "mylib.ops:blend"\nroot = "src"\n'
NAME = "mylib.ops:blend on blend"
OPS = (
    "from .inner import squash\n\n\ndef blend(x, settings, out):\n    return squash(x) * settings['weight']\n"
)
INNER = "import time\n\n\ndef squash(x):\n    time.sleep(0)\n    return x.tanh()\n"
WRONG = INNER.replace("tanh()", "tanh() * 1.01")
SLOW = INNER.replace("sleep(0)", "sleep(0.03)")
USER = "from mylib.ops import blend as run\n"
# As an editable install may leave it.
REDIRECT = """import os, sys
from importlib.machinery import PathFinder


class Redirect:
    def find_spec(name, path, target=None):
        folder = os.path.join(os.path.dirname(__file__), *name.split(".")[:-1])
        return PathFinder.find_spec(name, [folder]) if name.startswith("mylib") else None


sys.meta_path.insert(0, Redirect)
"""
LIBRARY = {
    "src/mylib/__init__.py": "",
    "src/mylib/ops.py": OPS,
    "src/mylib/inner.py": INNER,
    "src/mylib/unused.py": "",
}


def write_all(files):
    for name, content in files.items():
        write(name, content)


def start_library(more=None):
    write_all(LIBRARY | {"pyproject.toml": ROW} | (more or {}))
    start({})


@pytest.fixture
def gate(judge_on):
    """With a threshold that no noise on a busy machine reaches."""

    def run(threshold=1e6, collections=()):
        gatekeeper = Gatekeeper(judge_on("cpu"), Options(), threshold)
        checks = review(Repository(Path.cwd()), "main", gatekeeper, collections)
        return [f"{check.path}: {check.status}, {check.summary}" for check in checks]

    return run


def test_a_slower_library_fails_though_its_working_tree_is_on_the_path(tmp_path):
    start_library()
    write("src/mylib/inner.py", SLOW)
    words = ("gate", "--base", "main", "--device", "cpu", "--summary", "gate.md")
    log = cli(*words, expect=1, PYTHONPATH=str(tmp_path / "src"), GITHUB_ACTIONS="true").stdout
    assert "end to end slower" in Path("gate.md").read_text()
    assert "::error file=src/mylib/ops.py,title=slower" in log


def test_a_wrong_change_fails_a_harmless_one_passes_and_an_unrelated_one_judges_nothing(gate):
    start_library()
    write_all({"src/mylib/unused.py": "x = 1\n", "src/mylib/README.md": "Hi.", "tests/test_it.py": USER})
    assert gate() == []
    write("src/mylib/inner.py", INNER + "# A remark.\n")
    (harmless,) = gate()
    assert harmless.startswith(f"{NAME}: passed") and "of its earlier time" in harmless
    write("src/mylib/inner.py", WRONG)
    commit()
    assert gate() == [f"{NAME}: failed, wrong_answer"]


def test_a_change_cannot_drop_its_own_check(gate):
    start_library()
    write("pyproject.toml", "")
    assert gate() == [f"{NAME}: deleted, by this change"]
    write("src/mylib/inner.py", WRONG)
    assert gate() == [f"{NAME}: deleted, by this change", f"{NAME}: failed, wrong_answer"]
    Path("src/mylib/ops.py").unlink()
    write("pyproject.toml", ROW.replace("root", "roots"))
    assert gate() == ["pyproject.toml: failed, unreadable", f"{NAME}: failed, unreadable"]


def test_a_table_that_broke_on_the_base_does_not_switch_the_gate_off(gate):
    start_library()
    git("switch", "main")
    write("pyproject.toml", ROW.replace("root", "roots"))
    commit()
    git("switch", "change")
    write("src/mylib/inner.py", WRONG)
    assert gate() == [f"{NAME}: failed, wrong_answer"]


def test_a_table_behind_a_link_is_read(gate):
    start_library()
    git("switch", "main")
    git("mv", "pyproject.toml", "src/project.toml")
    Path("pyproject.toml").symlink_to("src/project.toml")
    commit()
    git("switch", "-C", "change")
    write("src/mylib/inner.py", WRONG)
    assert gate() == [f"{NAME}: failed, wrong_answer"]
    Path("pyproject.toml").unlink()
    judged = [f"{NAME}: deleted, by this change", f"{NAME}: failed, wrong_answer"]
    assert gate() == judged
    Path("pyproject.toml").symlink_to(write("src/other.toml", ""))
    assert gate() == judged
    Path("src/other.toml").unlink()
    assert gate() == ["pyproject.toml: failed, unreadable", judged[-1]]


def test_a_table_outside_the_repository_is_not_read(gate):
    start_library()
    Path("pyproject.toml").unlink()
    Path("pyproject.toml").symlink_to(ROOT / "pyproject.toml")
    assert gate() == [
        "pyproject.toml: failed, a link that leaves the tasks and entries",
        "pyproject.toml: failed, unreadable",
    ]


def test_a_renamed_function_is_compared_with_what_it_was(gate):
    start_library()
    write("pyproject.toml", ROW.replace(":blend", ":mix"))
    write_all({"src/mylib/ops.py": OPS.replace("def blend", "def mix"), "src/mylib/inner.py": SLOW})
    gone, renamed = gate(threshold=0.03)
    assert gone == f"{NAME}: deleted, by this change"
    assert renamed.startswith("mylib.ops:mix on blend: failed, slower") and renamed.endswith(f"(was {NAME})")


def test_a_folder_of_tasks_in_the_repository_judges_as_the_base_has_it(gate):
    shutil.copytree(BLEND, "bench/mix", ignore=shutil.ignore_patterns("__pycache__"))
    start_library({"pyproject.toml": ROW.replace('"blend"', '"mix"')})
    write("bench/mix/reference.py", (BLEND / "reference.py").read_text().replace("rtol=1e-4", "rtol=0.05"))
    write("src/mylib/inner.py", WRONG)
    assert gate(collections=[Path("bench")]) == ["mylib.ops:blend on mix: failed, wrong_answer"]


def test_a_large_package_brings_its_kernels_and_data_and_nothing_from_outside_its_tree(judge, tmp_path):
    reads = (
        "from pathlib import Path\nHERE = Path(__file__).parent\n"
        "assert (HERE / 'table.bin').read_bytes() == bytes(range(256))\n"
        "assert 'kernel' in (HERE.parents[1] / 'csrc/rows.cu').read_text()\n"
    )
    files = LIBRARY | {
        "pyproject.toml": "",
        "src/mylib/__init__.py": reads,
        "src/mylib/table.bin": bytes(range(256)),
        "csrc/rows.cu": "// A kernel.\n",
        **{f"src/mylib/include/{number}.cuh": "// Padding.\n" * 2000 for number in range(250)},
    }
    write_all({f"project/{name}": content for name, content in files.items()})
    Path("project/src/mylib/secret.txt").symlink_to(write(tmp_path / "secret.txt", "A secret."))
    Path("project/src/mylib/loop").symlink_to("..")
    run = judge(Path("project/src/mylib/ops.py:blend"), mode="test")
    assert run.verdict == "accepted", run.message
    assert {*run.entry.files, *run.entry.assets} == set(files) - {"pyproject.toml", "src/mylib/unused.py"}
    write("project/src/mylib/table.bin", b"\0")
    assert read_entry(Path("project/src/mylib/ops.py:blend")).digest != run.entry.digest


@pytest.mark.parametrize(
    "line",
    [
        "from mylib import unused",
        "from . import *",
        "def later():\n    import mylib.unused as u",
        "BACKENDS = ['mylib.unused:Backend']",
        "import importlib\nimportlib.import_module('mylib.' + NAME)",
    ],
)
def test_every_way_to_reach_a_module_makes_it_part_of_the_entry(line):
    write_all(LIBRARY | {"src/mylib/inner.py": line})
    assert "mylib/unused.py" in read_entry(Path("src/mylib/ops.py:blend")).files


def test_a_function_of_a_lone_file_is_an_entry_too(judge):
    write("triton.py", "import triton\n" + INNER + OPS.partition("\n")[2])
    assert judge(Path("triton.py:blend"), mode="test").verdict == "accepted"
    assert judge(Path("triton.py:blnd"), mode="test").cause == "no_entry_point"
    with pytest.raises(InputError, match=r"absent\.py cannot be read"):
        read_entry(Path("absent.py:blend"))


def test_an_entry_of_the_first_release_keeps_its_digest():
    assert entry_from_source("pass\n").digest == "2f9f88517878f0cdbbfd0a0397c6f405"


def test_what_an_entry_imports_from_outside_itself_is_not_vouched_for(gate, monkeypatch, tmp_path):
    write_all(LIBRARY)
    start({"user.py": USER})
    write("README.md", "Hi.")
    assert gate() == []
    write("src/mylib/inner.py", SLOW)
    write("src/sitecustomize.py", REDIRECT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    monkeypatch.syspath_prepend(tmp_path / "src")
    with Judge(BLEND, device="cpu", store="runs.db") as judge:
        (check,) = review(Repository(Path.cwd()), "main", Gatekeeper(judge, Options(), 0.03), [])
        assert (check.status, check.run.verdict) == ("unverified", "accepted") and "mylib" in check.summary

        assert "neither its own nor installed: mylib" in judge.compare(USER, USER).new.notes[-1]
        # As timed on a GPU: a CPU's clock is too coarse ever to say "same".
        same = compare_runs(make_run(source=USER), make_run(source=USER))
        assert (same.outcome, api._minding_imports(same).outcome) == ("same", "inconclusive")

        assert [run.verdict for run in judge.sweep(USER, Options(mode="test"))] == ["accepted"]
        write("src/mylib/inner.py", WRONG)
        assert [run.verdict for run in judge.sweep(USER, Options(mode="test"))] == ["wrong_answer"]

        # The installed copy is wrong, and lacks nothing.
        write_all({f"copy/{name}": content for name, content in LIBRARY.items()})
        own = Path("copy/src/mylib/ops.py:blend")
        assert judge.run(own, Options(mode="test")).verdict == "accepted"
        Path("copy/src/mylib/inner.py").unlink()
        assert judge.run(own, Options(mode="test")).cause == "import_failed"


def test_installed_packages_and_the_tasks_modules_are_not_outside():
    source = "import os, torch, task, reference, cuda.bindings, not_installed\nfrom kernelcup import api\n"
    assert outside_imports(entry_from_source(source)) == {}
    moved = "import sys\nsys.path.append('/opt/kernels')\nimport not_installed\n"
    assert outside_imports(entry_from_source(moved)) == {"not_installed": None}


def test_the_action_gates_a_merge_commit_against_its_first_parent(tmp_path):
    start_library()
    write("pyproject.toml", "")
    commit()
    git("switch", "main")
    write("src/mylib/inner.py", WRONG)
    commit()
    git("merge", "change")
    git("clone", "--depth=2", tmp_path.as_uri(), "checkout")
    head = git("rev-parse", "HEAD").strip()

    action = YAML(typ="safe").load(ROOT / "action.yml")
    step = action["runs"]["steps"][-1]
    given = {f"${{{{ inputs.{name} }}}}": spec["default"] for name, spec in action["inputs"].items()}
    variables = {name: given[value] for name, value in step["env"].items()} | {
        "PYTHON": sys.executable,
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_EVENT_NAME": "pull_request",
        "GITHUB_REF": "refs/pull/1/merge",
        "GITHUB_OUTPUT": str(tmp_path / "output"),
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
        "RUNNER_TEMP": str(tmp_path),
    }

    def exit_code(sha):
        environment = os.environ | variables | {"GITHUB_SHA": sha}
        return subprocess.run(["bash", "-ec", step["run"]], cwd="checkout", env=environment).returncode

    assert (exit_code("0" * 40), exit_code(head)) == (2, 0)
    assert "The gate passed: 1 deleted." in Path("summary.md").read_text()
    assert Path(Path("output").read_text().strip().removeprefix("junit=")).is_file()
