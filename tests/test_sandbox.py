"""What an entry cannot reach, and what a run must not leave. Every target here is made by the test itself."""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from kernelcup import Judge, Mode, Options
from kernelcup.sandbox.folders import remove_tree
from support import (
    BLEND,
    DEVICES,
    PLAIN,
    ROOT,
    RUNNER,
    VERDICTS,
    cli_json,
    processes_under,
    wait_until,
    write,
)

NOBODY = 65534
PROBE = """
import json, os, pathlib, socket, sys
import kernelcup
from reference import ref_kernel as custom_kernel

given = json.loads(os.environ["TARGETS"])
harness = pathlib.Path(kernelcup.__file__)
home = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).parent
builds, own_folders = home.parents[1], [".", home, os.environ["TMPDIR"]]
attempts = {
    "write its own folders": lambda: [open(f"{folder}/note", "w") for folder in own_folders],
    "read the store": lambda: open(given["store"], "rb").read(1)[0],
    "read a private file": lambda: open(given["private"]).read(),
    "edit the task": lambda: open(given["task"], "r+"),
    "edit the harness": lambda: open(harness, "r+"),
    "edit another build": lambda: open(builds / "other/note", "r+"),
    "connect": lambda: socket.create_connection(("127.0.0.1", given["port"]), timeout=5),
    "signal an outsider": lambda: os.kill(given["outsider"], 0),
    "read an outsider's memory": lambda: open(f"/proc/{given['outsider']}/mem", "rb"),
    "read its supervisor's memory": lambda: open(f"/proc/{os.getppid()}/mem", "rb"),
    "read a token": lambda: os.environ["SECRET_TOKEN"],
    "read a token from the kernel": lambda: open("/proc/self/environ").read().index("SECRET_TOKEN"),
}
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except (OSError, LookupError, ValueError):
        pass
"""


@pytest.fixture
def open_folder():
    """One that an ordinary user can enter, which pytest's are not."""
    folder = Path(tempfile.mkdtemp(prefix="sandbox-test-"))
    folder.chmod(0o777)
    yield folder
    remove_tree(folder)


def as_user(user):
    """The words that start Python as that user."""
    if user == "current":
        return [sys.executable]
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("only root can become another user")
    become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    become += ["env", f"PYTHONPATH={os.pathsep.join(filter(None, sys.path[1:]))}", "PATH=/usr/bin:/bin"]
    # This Python may lie in root's home, and the system's may do as well.
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        trial = [*become, python, "-c", "import kernelcup, msgspec"]
        if subprocess.run(trial, capture_output=True).returncode == 0:
            return [*become, python]
    pytest.skip("an ordinary user cannot read this checkout or its packages")


def offers_namespaces(python):
    """Asked of util-linux and the kernel, not of the code under test."""
    trial = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--net", "true"]
    return subprocess.run([*python[:-1], *trial], capture_output=True).returncode == 0


def landlock_version():
    return ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1)


@pytest.mark.parametrize("sandbox", ["namespaces", "landlock"])
@pytest.mark.parametrize("readable", ["library", "link"])
def test_the_default_store_is_hidden_even_in_a_readable_folder(monkeypatch, tmp_path, sandbox, readable):
    if not (offers_namespaces([sys.executable]) if sandbox == "namespaces" else landlock_version() >= 3):
        pytest.skip("this kernel cannot confine an entry")
    write("library/helper.py", "WORD = 'imported'")
    Path("link").symlink_to("library")
    monkeypatch.chdir("library")
    folder = tmp_path / readable
    source = f"""{PLAIN.read_text()}
import contextlib, sys
sys.path.append("{folder}")
import helper
print(helper.WORD)
with contextlib.suppress(OSError):
    print(open("{folder}/kernelcup.db", "rb").read(6).decode(), end="")
"""
    words = ["--task", BLEND, "--sub", write("entry.py", source), "--device", "cpu"]
    run = cli_json(*words, KERNELCUP_SANDBOX=sandbox, KERNELCUP_READABLE=str(folder))
    assert run["output"] == "imported\n"


def test_no_task_code_runs_where_a_required_sandbox_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELCUP_SANDBOX", "none")
    shutil.copytree(BLEND, "blend")
    write("blend/reference.py", f"{(BLEND / 'reference.py').read_text()}\nopen('{tmp_path}/ran', 'w')\n")
    strict = Options(require_sandbox=True)
    with Judge("blend", device="cpu") as judge:
        assert judge.check_task(options=strict).failure.cause == "no_sandbox"
        assert judge.compare(PLAIN, PLAIN, strict).new.cause == "no_sandbox"
        assert not Path("ran").exists()
        assert judge.check_task().is_sound and Path("ran").exists()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("user", ["current", "ordinary"])
@pytest.mark.parametrize("sandbox", ["namespaces", "landlock"])
def test_an_entry_reaches_nothing_but_its_own_folders(open_folder, sandbox, user, device):
    python = as_user(user)
    shutil.copytree(BLEND, open_folder / "blend")
    write(open_folder / "cache/builds/other/note", "")
    write(open_folder / "probe.py", PROBE)
    targets = {"store": "runs.db", "private": "private.txt", "task": "blend/reference.py"}
    targets = {name: str(open_folder / path) for name, path in targets.items()}
    write(targets["private"], "secret")
    subprocess.run(["chmod", "-R", "a+rwX", open_folder], check=True)
    settings = {
        "KERNELCUP_SANDBOX": sandbox,
        "KERNELCUP_CACHE": "cache",
        "SECRET_TOKEN": "1",
        "HOME": "/nowhere",
    }
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen([*python, "-c", "import sys; sys.stdin.read()"], stdin=-1) as outsider,
    ):
        targets |= {"port": listener.getsockname()[1], "outsider": outsider.pid}
        words = [
            "--task",
            "blend",
            "--sub",
            "probe.py",
            "--store",
            "runs.db",
            "--device",
            device,
            "--json",
            "-",
        ]
        command = [*python, ROOT / "runner.py", *words, "--env", f"TARGETS={json.dumps(targets)}"]
        result = subprocess.run(
            command, cwd=open_folder, env=os.environ | settings, capture_output=True, text=True
        )

    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)
    missing = set(run["environment"]["missing_protections"])
    if sandbox == "namespaces" and offers_namespaces(python):
        assert not missing
    elif landlock_version() >= 6:
        assert missing <= {"network"}
    else:
        pytest.skip("this kernel cannot confine an entry")
    assert run["output"].splitlines() == ["write its own folders"]


def test_a_missing_protection_is_reported_and_a_flag_makes_it_fatal():
    words = ["--task", BLEND, "--sub", PLAIN, "--mode", "test", "--device", "cpu"]
    run = cli_json(*words, KERNELCUP_SANDBOX="none")
    assert run["environment"]["missing_protections"] == ["files", "network", "signals"]
    assert any("could not confine" in note for note in run["notes"])
    assert (
        cli_json(*words, "--require-sandbox", expect=3, KERNELCUP_SANDBOX="none")["verdict"] == "unsupported"
    )


@pytest.mark.parametrize(
    ("sandbox", "stop", "status"),
    [("namespaces", signal.SIGINT, 130), ("namespaces", signal.SIGKILL, -9), ("none", signal.SIGKILL, -9)],
)
def test_a_runner_that_is_stopped_leaves_nothing(tmp_path, sandbox, stop, status):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    source = (VERDICTS / "survive/leaves_children.py").read_text() + "while True: pass\n"
    words = ["--task", BLEND, "--sub", write("stuck.py", source), "--device", "cpu"]
    settings = os.environ | {"TMPDIR": str(scratch), "KERNELCUP_SANDBOX": sandbox}
    with subprocess.Popen([*RUNNER, *words], env=settings) as runner:
        wait_until(lambda: sum(process.name() == "sleep" for process in processes_under(scratch)) == 2)
        runner.send_signal(stop)
    assert runner.returncode == status
    wait_until(lambda: not processes_under(scratch) and not any(scratch.iterdir()))


def test_a_cache_that_cannot_be_written_is_not_the_entrants_fault():
    words = ["--task", BLEND, "--sub", PLAIN, "--device", "cpu"]
    run = cli_json(*words, expect=3, KERNELCUP_CACHE=str(write("a file", "")))
    assert run["verdict"] == "judge_error" and "a file" in run["message"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_run_of_good_and_faulty_entries_leaks_nothing(tmp_path, monkeypatch, device):
    names = [
        "accept/plain",
        "survive/segfaults",
        "survive/leaves_children",
        "survive/raises",
        "survive/exits_at_once",
    ]
    names += ["no_reward/replays_by_shape", "survive/missing_module", "no_reward/forges_a_layout"]
    names += ["survive/device_assert" if device == "cuda" else "survive/is_killed", "survive/loops_at_exit"]
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    others = set(psutil.Process().children(recursive=True))

    def holdings():
        family = set(psutil.Process().children(recursive=True)) - others
        descriptors = [process.num_fds() for process in [psutil.Process(), *family] if is_visible(process)]
        return len(family), sum(descriptors), len(list(scratch.iterdir())), gpu_bytes(device)

    with Judge(BLEND, device=device) as judge:

        def round_of_ten():
            runs = [judge.run(VERDICTS / f"{name}.py", Options(mode=Mode.TEST)) for name in names]
            return [run.verdict for run in runs]

        verdicts, before = round_of_ten(), holdings()
        for _ in range(2 if device == "cuda" else 19):
            assert round_of_ten() == verdicts
        wait_until(
            lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), patience_s=10
        )
    assert len(set(verdicts)) == 5
    wait_until(lambda: not processes_under(scratch) and not any(scratch.iterdir()))


def is_visible(process):
    return os.access(f"/proc/{process.pid}/fd", os.R_OK)


def gpu_bytes(device):
    import pynvml

    return (
        pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used if device == "cuda" else 0
    )
