"""Comparing entries, and the gate on real repositories."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelcup.results.compare import compare_runs
from repositories import commit, git, start
from support import BLEND, PLAIN, ROOT, VERDICTS, cli, cli_json, make_run, sleeper, write

GOOD = PLAIN.read_text()
WRONG = GOOD.replace("torch.tanh(x)", "torch.tanh(x) * 1.01")
GATE = ("gate", "--base", "main", "--device", "cpu")


def findings(*words, expect):
    checks = cli_json(*GATE, *words, expect=expect)["checks"]
    return {
        check["path"].removeprefix("submissions/blend/"): f"{check['status']}, {check['summary']}"
        for check in checks
    }


@pytest.mark.parametrize(
    ("new_us", "uncertainty_us", "outcome"),
    [(103, 0.2, "slower"), (97, 0.2, "faster"), (100.4, 0.2, "same"), (103, 5, "inconclusive")],
)
def test_a_difference_counts_only_when_it_is_clear(new_us, uncertainty_us, outcome):
    comparison = compare_runs(make_run(100), make_run(new_us, uncertainty_us=uncertainty_us))
    assert (comparison.outcome, comparison.ratio) == (outcome, pytest.approx(new_us / 100))


def test_runs_of_different_boards_are_not_compared():
    assert compare_runs(make_run(100), make_run(50, task_version="2" * 12)).ratio is None


def test_compare_gives_the_new_time_over_the_old():
    words = ["compare", "--task", BLEND, "--device", "cpu", "--sub", write("slow.py", sleeper(0.03))]
    result = cli_json(*words, "--sub", PLAIN)
    assert (
        result["outcome"] == "faster" and result["interval"][0] < result["ratio"] < result["interval"][1] < 1
    )
    assert [case["params"] for case in result["cases"]] == [{"rows": 32}]
    rejected = cli_json(*words, "--sub", write("wrong.py", WRONG), expect=1)
    assert (rejected["ratio"], rejected["new"]["verdict"]) == (None, "wrong_answer")


def test_a_good_change_passes_whatever_happened_to_its_files():
    start({"old name.py": sleeper(0.03), "gone.py": "x = 1\n", "untouched.py": WRONG, "mended.py": WRONG})
    git("mv", "submissions/blend/old name.py", "submissions/blend/nouveau né.py")
    write("submissions/blend/nouveau né.py", sleeper(0))
    write("submissions/blend/mended.py", GOOD)
    write("submissions/blend/a folder/submission.py", "from helper import custom_kernel\n")
    write("submissions/blend/a folder/helper.py", GOOD)
    write("submissions/blend/README.md", "Not an entry.")
    git("rm", "submissions/blend/gone.py")
    commit()
    git("switch", "main")
    write("submissions/blend/later on main.py", WRONG)
    commit()
    git("switch", "change")

    found = findings(expect=0)
    assert found.pop("nouveau né.py").startswith("passed, faster")
    assert found == {
        "a folder": "passed, accepted, a new entry",
        "mended.py": "passed, accepted, not compared, as its earlier revision was wrong_answer",
        "gone.py": "deleted, by this change",
    }


def test_a_rejection_or_a_slowdown_fails_and_is_reported_everywhere():
    start({"slowed.py": GOOD, "broken.py": GOOD})
    write("submissions/blend/slowed.py", sleeper(0.03))
    write(
        "submissions/blend/broken.py",
        "def custom_kernel(data):\n    raise ValueError('\\n::error::<b>```\\x1b')\n",
    )
    commit()
    log = cli(*GATE, "--summary", "gate.md", "--junit", "gate.xml", expect=1, GITHUB_ACTIONS="true").stdout

    summary = Path("gate.md").read_text()
    assert "The gate failed: 2 failed" in summary and "slower" in summary and "````text" in summary
    suite = ElementTree.parse("gate.xml").find("testsuite")
    assert suite.get("failures") == "2" and suite.find("testcase/failure").get("message") == "runtime_error"
    token = log.splitlines()[0].removeprefix("::stop-commands::")
    obeyed = log.partition(f"\n::{token}::\n")[2].splitlines()
    assert [line.partition(",title")[0] for line in obeyed] == [
        "::error file=submissions/blend/broken.py,line=2",
        "::error file=submissions/blend/slowed.py",
    ]


def test_gate_all_fails_on_an_entry_that_it_cannot_read():
    start({"two/one.py": GOOD, "two/other.py": GOOD})
    assert findings(expect=0) == {}
    assert findings("--all", expect=1) == {"two": "failed, unreadable"}


def test_a_slowdown_within_the_threshold_passes():
    start({"entry.py": GOOD})
    write("submissions/blend/entry.py", sleeper(0.03))
    assert findings("--threshold", "999999", expect=0)["entry.py"].startswith("passed, slower")


def test_a_change_cannot_loosen_its_task_and_a_changed_task_judges_all_its_entries():
    start({"edited.py": GOOD, "untouched.py": GOOD, "sloppy.py": GOOD.replace("tanh(x)", "tanh(x[:32])")})
    write("tasks/blend/reference.py", (BLEND / "reference.py").read_text().replace("rtol=1e-4", "rtol=0.05"))
    write("tasks/blend/task.yml", (BLEND / "task.yml").read_text().replace("16", "40"))
    write("submissions/blend/edited.py", WRONG)
    commit()
    assert findings(expect=1) == {
        "tasks/blend": "passed, a changed task: sound",
        "edited.py": "failed, wrong_answer",
        "sloppy.py": "failed, wrong_answer under the changed task",
        "untouched.py": "passed, accepted, the same code",
    }


@pytest.mark.parametrize("way", ["attributes", "letter case"])
def test_a_change_cannot_pass_the_bases_task_off_as_new(way):
    start({})
    write("tasks/blend/reference.py", (BLEND / "reference.py").read_text().replace("rtol=1e-4", "rtol=0.05"))
    write("submissions/blend/entry.py", WRONG)
    if way == "attributes":
        write(".gitattributes", "tasks/blend/reference.py working-tree-encoding=UTF-16LE\n")
    else:
        for root in ("tasks", "submissions"):
            Path(root, "blend").rename(Path(root, "Blend"))
    assert "failed, wrong_answer" in findings(expect=1).values()


def test_a_stray_entry_and_a_task_made_unjudgeable_do_not_go_unseen():
    start({"entry.py": GOOD})
    write("submissions/stray.py", GOOD)
    write("tasks/blend/task.yml", (BLEND / "task.yml").read_text() + "multi_gpu: true\n")
    found = findings(expect=1)
    assert found["submissions/stray.py"].startswith("failed, an entry must lie")
    assert found["entry.py"] == "unverified, unsupported under the changed task"


def test_a_new_task_is_checked_and_marked_and_cannot_stand_in_for_a_bundled_one():
    start({})
    for name in ("fresh", "trimul"):
        shutil.copytree("tasks/blend", f"tasks/{name}")
        write(f"submissions/{name}/entry.py", GOOD)
    write("submissions/nowhere/entry.py", GOOD)
    Path("submissions/fresh/link.py").symlink_to(PLAIN)
    commit()
    found = findings(expect=1)
    assert found["tasks/fresh"] == "passed, a new task: sound"
    assert found["submissions/fresh/entry.py"] == "passed, accepted, a new entry (by a new task)"
    assert found["submissions/trimul/entry.py"] == "failed, runtime_error"
    assert found["submissions/nowhere/entry.py"].startswith("failed, there is no task")
    assert found["submissions/fresh/link.py"].startswith("failed, a link")


def test_what_cannot_be_verified_is_no_pass_unless_a_flag_says_so():
    start({})
    for name in ("survive/needs_cuda.py", "accept/triton_autotuned.py"):
        write(f"submissions/blend/{Path(name).name}", (VERDICTS / name).read_text())
    commit()
    expected = {
        "needs_cuda.py": "unverified, unsupported",
        "triton_autotuned.py": "unverified, accepted, not timed",
    }
    assert findings(expect=3) == findings("--allow-unverified", expect=0) == expected


def test_where_the_required_sandbox_is_missing_a_changed_task_does_not_run(tmp_path):
    start({"entry.py": GOOD})
    marker = tmp_path / "it ran"
    write("tasks/blend/reference.py", f"open({str(marker)!r}, 'w')\n" + (BLEND / "reference.py").read_text())
    checks = cli_json(*GATE, "--require-sandbox", expect=3, KERNELCUP_SANDBOX="none")["checks"]
    assert [check["status"] for check in checks] == ["unverified"] * 2 and not marker.exists()
    cli(*GATE, KERNELCUP_SANDBOX="none")
    assert marker.exists()


def test_no_change_passes_and_a_missing_base_is_explained(tmp_path, monkeypatch):
    assert "not a git repository" in cli(*GATE, expect=2, GIT_CEILING_DIRECTORIES=str(tmp_path.parent)).stderr
    start({"entry.py": WRONG})
    assert "no entry or task changed" in cli(*GATE).stdout
    assert "'--all' is not a commit" in cli("gate", "--base=--all", expect=2).stderr
    write("notes.txt", "")
    commit()
    git("clone", "--depth=1", "--no-single-branch", tmp_path.as_uri(), "shallow")
    monkeypatch.chdir("shallow")
    assert "fetch-depth: 0" in cli("gate", "--base", "origin/main", expect=2).stderr


@pytest.mark.skipif(shutil.which("actionlint") is None, reason="there is no actionlint")
def test_the_workflows_pass_actionlint():
    # Laid out as on a runner, so that their use of the action is checked too.
    git("init")
    shutil.copytree(ROOT / ".github", ".github")
    write("base/action.yml", (ROOT / "action.yml").read_text())
    workflows = sorted(Path(".github/workflows").glob("*.yml"))
    result = subprocess.run(["actionlint", *workflows], capture_output=True, text=True)
    assert len(workflows) == 2 and result.returncode == 0, result.stdout
