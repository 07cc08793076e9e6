"""The rate of a sweep beside that of single commands, and the client's memory.

python benchmarks/sweep.py rate [--entries 100] [--singles 12] [--mode quick] [--scheduler ADDRESS]
python benchmarks/sweep.py memory

The first needs a GPU. Its single commands are always in leaderboard mode.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
RUNNER = [sys.executable, str(ROOT / "runner.py")]
WARPS = (2, 4, 8)
FAULTS = [
    ("* weight)", "+ weight)"),
    ("tl.rsqrt", "tl.reciprocal_root"),
    ("def custom_kernel(data: input_t)", "def custom_kernel(data: input_t"),
    ("    return out", "    return out[1:]"),
    ("tl.program_id(0) * HIDDEN", "tl.program_id(0).to(tl.int64) * HIDDEN + (1 << 40)"),
]


def triton_entry(number: int) -> str:
    """A kernel that no other entry shares. Every fifth has a fault."""
    source = (ROOT / "reference/rmsnorm_h2048/starter.py").read_text()
    source = source.replace("1e-6", f"{1e-6 + number * 1e-12!r}")
    source = source.replace("out, hidden)", f"out, hidden, num_warps={WARPS[number % len(WARPS)]})")
    if number % 5 == 4:
        right, wrong = FAULTS[number // 5 % len(FAULTS)]
        assert right in source
        source = source.replace(right, wrong)
    return source


def rate(entries: int, singles: int, mode: str, scheduler: str | None) -> None:
    Path("entries").mkdir()
    for number in range(entries):
        Path(f"entries/{number:04}.py").write_text(triton_entry(number))
    flags = ["--mode", mode, *(["--scheduler", scheduler] if scheduler else [])]
    duration_s, swept = command("sweep", "--task", "rmsnorm_h2048", "entries", *flags, cache="sweep")
    print(f"sweep: {entries} entries in {duration_s:.1f} s, {3600 * entries / duration_s:,.0f} an hour")
    print(swept["summary"]["verdicts"])
    show_scatter(swept["results"])
    # The baseline is timed once for a machine, so single commands are spared it too.
    Path("single").mkdir()
    if Path("sweep/baselines").exists():
        Path("sweep/baselines").rename("single/baselines")
    for run in [run for run in swept["results"] if run["score_us"]][::-1][:singles]:
        duration_s, alone = command(
            "--task", "rmsnorm_h2048", "--sub", f"entries/{run['name']}", cache="single"
        )
        print(
            f"{run['name']} alone: {duration_s:.1f} s, {3600 / duration_s:,.0f} an hour; "
            f"{alone['score_us']:.3f} µs against the sweep's {run['score_us']:.3f} "
            f"({run['score_us'] / alone['score_us'] - 1:+.2%})"
        )


def show_scatter(runs: list[dict]) -> None:
    """Entries with the same number of warps differ only in a constant, and so are equally quick."""
    for kind, warps in enumerate(WARPS):
        scores = [run["score_us"] for run in runs[kind :: len(WARPS)] if run["score_us"]]
        if len(scores) > 1:
            mean, deviation = statistics.fmean(scores), statistics.stdev(scores)
            print(
                f"{len(scores)} with {warps} warps: {mean:.3f} µs, standard deviation {deviation / mean:.2%}"
            )


def command(*words: str, cache: str) -> tuple[float, dict]:
    started = time.monotonic()
    settings = os.environ | {"KERNELCUP_CACHE": cache}
    result = subprocess.run([*RUNNER, *words, "--json", "-"], env=settings, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.monotonic() - started, json.loads(result.stdout)


def memory() -> None:
    subprocess.run([*RUNNER, "new", "tiny"], check=True, capture_output=True)
    source = Path("reference/tiny/baseline.py").read_text()
    for count in (100, 1000):
        lines = (
            json.dumps({"source": f"{source}# {count} {number} {'.' * 20_000}\n"}) for number in range(count)
        )
        Path("entries.jsonl").write_text("\n".join(lines))
        words = ["sweep", "--task", "tiny", "entries.jsonl", "--device", "cpu", "--json", "results.json"]
        settings = os.environ | {"KERNELCUP_CACHE": "cache"}
        client, peak_bytes = psutil.Popen([*RUNNER, *words], env=settings, stdout=subprocess.DEVNULL), 0
        while client.poll() is None:
            peak_bytes = max(peak_bytes, client.memory_info().rss)
            time.sleep(0.1)
        verdicts = json.loads(Path("results.json").read_text())["summary"]["verdicts"]
        print(f"{count} entries of 20 kB: the client peaked at {peak_bytes / 1e6:.1f} MB; {verdicts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "memory"])
    parser.add_argument("--entries", type=int, default=100)
    parser.add_argument("--singles", type=int, default=12)
    parser.add_argument("--mode", default="leaderboard")
    parser.add_argument("--scheduler")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if arguments.what == "rate":
            rate(arguments.entries, arguments.singles, arguments.mode, arguments.scheduler)
        else:
            memory()
