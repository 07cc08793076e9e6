"""What the tests share: where things are, and how to run the command line."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kernelcup.model.entry import Entry
from kernelcup.model.run import CaseResult, Environment, Mode, Run, Verdict
from kernelcup.model.submission import new_id
from kernelcup.runner.devices import find_devices

ROOT = Path(__file__).parents[1]
BLEND = ROOT / "tests/fixtures/blend"
VERDICTS = ROOT / "tests/verdicts"
PLAIN = VERDICTS / "accept/plain.py"
SAMPLES = Path(os.environ.get("KERNELCUP_SAMPLES", ROOT.parent / "shared/samples"))
RUNNER = [sys.executable, str(ROOT / "runner.py")]
HAS_GPU = find_devices("auto")[0].is_gpu
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="other authors' samples are not in this checkout"
)


def cli(*words, expect=0, stdin=None, **variables):
    result = subprocess.run(
        [*RUNNER, *map(str, words)], input=stdin, capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def cli_json(*words, **options):
    return json.loads(cli(*words, "--json", "-", **options).stdout)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def sleeper(seconds):
    """A right answer that takes at least this long."""
    return (
        "import time\nfrom reference import ref_kernel\n\n\n"
        f"def custom_kernel(data):\n    time.sleep({seconds})\n    return ref_kernel(data)\n"
    )


def make_run(score_us=100.0, author="ada", source="pass\n", **fields):
    """A ranked run, as if it had been judged."""
    case = CaseResult(params={"rows": 32}, verdict=Verdict.ACCEPTED, time_us=score_us, baseline_us=200.0)
    name, created = fields.pop("name", "entry.py"), fields.get("created", "2026-01-01T00:00:00+00:00")
    defaults = {
        "id": new_id(),
        "submission": new_id(),
        "created": created,
        "received": created,
        "task": "blend",
        "task_version": "1" * 12,
        "mode": Mode.LEADERBOARD,
        "verdict": Verdict.ACCEPTED,
        "message": "",
        "uncertainty_us": 0.0,
        "ranked": True,
        "seed": 1,
        "benchmarks": (case,),
        "environment": Environment(device="Some GPU", timing_method="cupti"),
        "entry": Entry(name=name, files={"entry.py": source}, main="entry.py"),
    }
    return Run(score_us=score_us, author=author, name=name, **(defaults | fields))


def processes_under(folder):
    """Those whose temporary folder is this one: everything that a run with that TMPDIR started."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.environ().get("TMPDIR", "").startswith(str(folder)):
                found.append(process)
        except psutil.Error:
            continue
    return found


def wait_until(condition, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result
