"""Many entries at once, here and through a scheduler, and the Python API."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import wait
from pathlib import Path

import psutil
import pytest

import kernelcup
from kernelcup.formats.submissions import read_sources
from kernelcup.results.store import Store
from kernelcup.sweep.summary import TaskCounts
from support import (
    BLEND,
    DEVICES,
    PLAIN,
    ROOT,
    RUNNER,
    VERDICTS,
    cli,
    cli_json,
    make_run,
    sleeper,
    wait_until,
    write,
)

GOOD = PLAIN.read_text()
SWEEP = ("sweep", "--task", BLEND)


def stored():
    with Store(Path("kernelcup.db")) as store:
        return store.history()


@pytest.mark.parametrize("device", DEVICES)
def test_a_sweep_gives_every_entry_one_result_and_judges_a_source_once(device):
    write("entries/a.py", GOOD)
    write("entries/b.py", GOOD)
    write("entries/binary.py", b"\0\1\2")
    write("entries/notes.md", "Not an entry.")
    write("entries/team/submission.py", (VERDICTS / "survive/segfaults.py").read_text())
    lines = [
        {"source": sleeper(0), "author": "bo"},
        {"files": {"../x.py": ""}},
        {"source": "import absent", "name": "c"},
    ]
    stream = "\n".join([*map(json.dumps, lines), "", "{broken"])
    words = [*SWEEP, "entries", "-", "--device", device]

    result = cli(*words, "--json", "-", stdin=stream)

    runs, summary = json.loads(result.stdout).values()
    assert [(run["name"], run["verdict"]) for run in runs] == [
        ("a.py", "accepted"),
        ("b.py", "accepted"),
        ("binary.py", "compile_error"),
        ("team", "runtime_error"),
        ("stdin:1", "accepted"),
        ("stdin:2", "compile_error"),
        ("c", "compile_error"),
        ("stdin:5", "compile_error"),
    ]
    assert runs[0]["score_us"] == runs[1]["score_us"] and runs[4]["author"] == "bo"
    assert summary["fast_p"]["0"] == 3 / 8
    assert all(text in result.stderr for text in ("3 accepted", "fast_1", "No module named 'absent'", "rank"))
    assert [run["id"] for run in cli_json(*words, stdin=stream)["results"]] == [run["id"] for run in runs]
    assert len(stored()) == 8
    assert "Imported 8 runs" in cli("import", "-", "--store", "other.db", stdin=result.stdout).stdout


def test_a_quick_sweep_takes_few_samples_resumes_and_lends_nothing_to_a_board():
    uneven = "import itertools, time\npauses = itertools.cycle([0, 0.002, 0.004])\n" + GOOD
    uneven += (
        "\nplain = custom_kernel\ncustom_kernel = lambda data: time.sleep(next(pauses)) or plain(data)\n"
    )
    write("uneven.py", uneven)

    def swept(mode):
        (run,) = cli_json(*SWEEP, "uneven.py", "--mode", mode, "--device", "cpu")["results"]
        return run

    quick = swept("quick")
    assert len(quick["benchmarks"][0]["samples_us"]) <= 20 and len(quick["tests"]) == 2
    assert quick["speedup"] and quick["reward"] and not quick["ranked"]
    assert swept("quick")["id"] == quick["id"]
    ranked = swept("leaderboard")
    assert ranked["ranked"] and ranked["id"] != quick["id"]


def test_a_sweep_that_timed_nothing_calls_no_entry_slow():
    result = cli(*SWEEP, PLAIN, "--mode", "test", "--device", "cpu")
    assert "fast_0 100%, pass@1 100%" in result.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_resumes(stop):
    for number in range(5):
        write(f"entries/{number}.py", f"{GOOD}\nimport time\ntime.sleep(0.4)  # {number}\n")
    words = [*SWEEP, "entries", "--mode", "test", "--device", "cpu"]
    with subprocess.Popen([*RUNNER, *words]) as sweep:
        finished = wait_until(stored)
        sweep.send_signal(stop)
    assert sweep.returncode and len(stored()) < 5

    ids = [run["id"] for run in cli_json(*words)["results"]]
    assert finished[-1].id == ids[0] and len(set(ids)) == len(stored()) == 5


def test_stored_entries_are_judged_again_after_their_task_changes():
    shutil.copytree(BLEND, "tasks/blend")
    with kernelcup.Judge("blend", device="cpu", store="kernelcup.db") as judge:
        sources = {"ada": GOOD, "bo": GOOD.replace("tanh(x)", "tanh(x[:32])"), "cy": sleeper(0)}
        runs = [judge.run(source, kernelcup.Options(author=author)) for author, source in sources.items()]
        twin = judge.run(GOOD, kernelcup.Options(author="ADA"))
    cli("withdraw", runs[2].id, "--reason", "late")
    write("tasks/blend/task.yml", (BLEND / "task.yml").read_text().replace("16", "40"))

    again = cli_json("rejudge", "--task", "blend", "--device", "cpu")["results"]

    assert [(run["author"], run["verdict"]) for run in again] == [("ada", "accepted"), ("bo", "wrong_answer")]
    new, old = sorted((board["rows"] for board in cli_json("leaderboard")["boards"]), key=len)
    assert len(old) == 2 and [(row["id"], row["created"]) for row in new] == [
        (again[0]["id"], runs[0].received)
    ]
    cli("withdraw", runs[0].id, "--reason", "copied"), cli("withdraw", twin.id, "--reason", "copied")
    assert [[row["author"] for row in b["rows"]] for b in cli_json("leaderboard")["boards"]] == [["bo"]]


def test_a_withdrawn_score_is_not_lent_to_a_copy():
    with kernelcup.Judge(BLEND, device="cpu", store="kernelcup.db") as judge:
        first, twin = judge.sweep([write("a.py", GOOD), write("b.py", GOOD)])
        cli("withdraw", first.id, "--reason", "unfair")
        (copy,) = judge.sweep(GOOD, kernelcup.Options(author="bo"))
        (again,) = judge.sweep(Path("a.py"), again=True)
    assert twin.created == first.created < copy.received < copy.created
    assert again.id != first.id and cli_json("show", again.id)["withdrawn"]["reason"] == "unfair"


def test_a_sweep_takes_entries_of_many_tasks_and_gives_their_other_keys_back():
    for name in ("one", "two"):
        shutil.copytree(BLEND, f"suite/{name}")
    lines = [
        {"source": GOOD, "task": "one", "step": 7, "tags": ["a"], "loss": float("nan")},
        {"source": "def custom_kernel(data): return data[0]", "task": "one"},
        {"source": f"#!POPCORN leaderboard one\n{GOOD}", "task": "two"},
        {"source": f"#!POPCORN leaderboard two\n{GOOD}"},
    ]
    words = ["sweep", "--tasks", "suite", "-", "--mode", "test", "--device", "cpu"]

    runs, summary = cli_json(*words, stdin="\n".join(map(json.dumps, lines))).values()

    assert [(run["task"], run["cause"]) for run in runs] == [
        ("one", None),
        ("one", "wrong_values"),
        ("two", None),
        ("two", None),
    ]
    assert runs[0]["metadata"] == {"step": 7, "tags": ["a"], "loss": None} and runs[1]["metadata"] == {}
    assert summary["pass_at_k"] == {"1": 0.75, "2": 1.0} and summary["fast_p"]["0"] == 0.75
    assert summary["tasks"]["one"]["verdicts"] == {"accepted": 1, "wrong_answer": 1}

    lines = [lines[3], {"source": GOOD, "task": "three", "step": 8}, lines[0] | {"step": 9}]
    runs = cli_json(*words, "--task", "one", stdin="\n".join(map(json.dumps, lines)))["results"]
    assert [(run["task"], run["cause"], run["metadata"].get("step")) for run in runs] == [
        ("one", None, None),
        ("three", "unknown_task", 8),
        ("one", None, 9),
    ]


def test_an_entry_without_a_task_is_neither_stored_nor_counted_as_a_task():
    words = ["sweep", "-", "--mode", "test", "--device", "cpu"]
    assert "Give --task" in cli(*words, stdin=json.dumps({"source": GOOD}), expect=2).stderr
    lines = [json.dumps({"source": GOOD, "task": str(BLEND), "sample": number}) for number in range(2)]
    summary = cli_json(*words, stdin="\n".join([*lines, "{broken"]))["summary"]
    assert summary["verdicts"] == {"accepted": 2, "compile_error": 1} and len(stored()) == 2
    assert summary["pass_at_k"] == {"1": 1.0, "2": 1.0} and summary["fast_p"]["0"] == 1.0


def test_errors_that_differ_only_in_the_numbers_of_their_files_are_one_kind():
    counts = TaskCounts()
    for number in (1, 20):
        headline = f"SyntaxError: invalid syntax (sample_{number}_fp16.py, line {number})"
        counts.add(make_run(None, verdict=kernelcup.Verdict.COMPILE_ERROR, headline=headline))
    assert counts.errors == {"compile_error: SyntaxError: invalid syntax (sample_N_fp16.py, line N)": 2}


def test_the_folders_of_an_inbox_name_their_authors():
    for path in ("inbox/ada/submission.py", "inbox/bo/first.py", "inbox/submission.py"):
        write(path, GOOD)
    runs = cli_json(*SWEEP, "inbox", "--author-from-folder", "--mode", "test", "--device", "cpu")["results"]
    assert [run["author"] for run in runs[:2]] == ["ada", "bo"] and runs[2]["author"] != "inbox"


def test_what_could_not_be_judged_is_judged_once_the_machine_is_mended():
    words = [*SWEEP, PLAIN, "--mode", "test", "--device", "cpu"]
    (refused,) = cli_json(*words, "--require-sandbox", KERNELCUP_SANDBOX="none")["results"]
    (judged,) = cli_json(*words)["results"]
    assert (refused["verdict"], judged["verdict"]) == ("unsupported", "accepted")
    assert judged["received"] == refused["received"]


def test_two_sweeps_at_once_store_each_entry_once():
    for number in range(4):
        write(f"entries/{number}.py", f"{GOOD}# {number}\n")
    command = [*RUNNER, *SWEEP, "entries", "--mode", "test", "--device", "cpu"]
    assert [sweep.wait() for sweep in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert sorted(run.name for run in stored()) == [f"{number}.py" for number in range(4)]


def test_a_folder_is_one_entry_only_if_its_main_file_uses_the_rest():
    write("all/alice/main.py", "from helper import custom_kernel\n")
    write("all/alice/helper.py", GOOD)
    write("all/drafts/submission.py", GOOD)
    write("all/drafts/second.py", GOOD)
    names = [submission.entry.name for submission in read_sources([Path("all")])]
    assert names == ["alice", "drafts/second.py", "drafts/submission.py"]


@contextlib.contextmanager
def cluster(workers):
    """A real scheduler, and workers in processes of their own."""
    distributed = pytest.importorskip("distributed")
    settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "harness"), *sys.path])}
    with contextlib.ExitStack() as stack:
        local = distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0"
        )
        address = stack.enter_context(local).scheduler_address
        options = [
            "--resources",
            "GPU=1",
            "--nthreads",
            "1",
            "--no-nanny",
            "--no-dashboard",
            "--host",
            "127.0.0.1",
        ]
        options += ["--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *options]
        processes = [stack.enter_context(subprocess.Popen(command, env=settings)) for _ in range(workers)]
        for process in processes:
            stack.callback(process.kill)
        wait_until(lambda: len(local.scheduler.workers) == workers)
        yield address, processes


@pytest.mark.parametrize("device", DEVICES)
def test_every_entry_has_exactly_one_result_when_a_worker_is_killed_midway(device):
    for number in range(8):
        ending = "os._exit(1)" if number == 5 else ""
        write(f"entries/{number}.py", f"{GOOD}\nimport os, time\ntime.sleep(0.4)  # {number}\n{ending}\n")
    with cluster(workers=2) as (address, workers):
        words = [*SWEEP, "entries", "--device", device, "--scheduler", address, "--json", "swept.json"]
        with subprocess.Popen([*RUNNER, *words]) as sweep:
            wait_until(stored)
            workers[0].kill()
            assert len(stored()) < 8

    assert sweep.returncode == 0
    verdicts = [run["verdict"] for run in json.loads(Path("swept.json").read_text())["results"]]
    assert verdicts == ["accepted"] * 5 + ["compile_error"] + ["accepted"] * 2
    assert sorted(run.name for run in stored()) == [f"{number}.py" for number in range(8)]


def test_an_empty_address_of_a_scheduler_is_refused():
    pytest.importorskip("distributed")
    assert "address is empty" in cli(*SWEEP, PLAIN, "--scheduler", " ", expect=2).stderr
    with kernelcup.Judge(BLEND, scheduler="") as judge, pytest.raises(kernelcup.InputError, match="is empty"):
        judge.run(GOOD)


def test_a_cluster_compares_checks_and_refuses_as_this_machine_does():
    with cluster(workers=1) as (address, _), kernelcup.Judge(BLEND, device="cpu", scheduler=address) as judge:
        assert judge.check_task().is_sound
        assert judge.compare("pass", "pass").old.cause == "no_entry_point"
        with pytest.raises(kernelcup.InputError, match=r"^There is no benchmark 99: .* here\.$"):
            judge.compare(GOOD, GOOD, kernelcup.Options(case=99))


def test_a_cluster_stops_what_is_cancelled_and_closing_cancels_the_rest(caplog):
    def is_judging():
        return len(psutil.Process(worker.pid).children(recursive=True)) > 3

    with cluster(workers=1) as (address, (worker,)):
        with kernelcup.Judge(BLEND, device="cpu", scheduler=address) as judge:
            endless = judge.submit(sleeper(1000))
            wait_until(is_judging)
            assert endless.cancel()
            assert judge.submit(GOOD, kernelcup.Options(mode="test")).result(60).verdict == "accepted"
            left = judge.submit(sleeper(1000))
            assert "no workers" not in caplog.text
            worker.kill()
            wait_until(lambda: f"{address} has no workers. Waiting for one" in caplog.text)
        assert left.cancelled() and wait([left], 60).done
