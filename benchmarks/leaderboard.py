"""How long `leaderboard`, `--help` and saving a run take, with 100,000 runs in the store."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from kernelcup import Judge, Run
from kernelcup.results.store import Store

ROOT = Path(__file__).parents[1]
RUNS, AUTHORS, TASKS = 100_000, 1000, 4


def variation(run: Run, number: int) -> Run:
    return replace(
        run,
        id=random.randbytes(8).hex(),
        submission=random.randbytes(8).hex(),
        task=f"task{random.randrange(TASKS)}",
        author=f"author{random.randrange(AUTHORS)}",
        score_us=random.lognormvariate(5, 1),
        entry=replace(run.entry, files={"entry.py": f"# {number}\n"}),
    )


def median_s(*words: str | Path) -> float:
    durations_s = []
    for _ in range(9):
        started = time.monotonic()
        subprocess.run([sys.executable, ROOT / "runner.py", *words], check=True, capture_output=True)
        durations_s.append(time.monotonic() - started)
    return statistics.median(durations_s)


def saving_ms(run: Run, path: Path) -> float:
    """With opening the store, as a single command does."""
    started = time.monotonic()
    with Store(path, writing=True) as store:
        store.save(variation(run, random.getrandbits(64)))
    return 1000 * (time.monotonic() - started)


if __name__ == "__main__":
    random.seed(0)
    with Judge("rmsnorm_h2048", device="cpu") as judge:
        real = judge.run(ROOT / "reference/rmsnorm_h2048/baseline.py")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        with Store(path, writing=True) as store:
            store.save(*(variation(real, number) for number in range(RUNS)))
        print(f"{RUNS:,} runs, {AUTHORS:,} authors, {TASKS} boards, {path.stat().st_size / 1e6:.0f} MB")
        print(f"leaderboard: {median_s('leaderboard', '--store', path):.2f} s")
        print(f"leaderboard --json -: {median_s('leaderboard', '--store', path, '--json', '-'):.2f} s")
        pairs = [(saving_ms(real, Path(folder, "empty.db")), saving_ms(real, path)) for _ in range(21)]
        empty_ms, full_ms = map(statistics.median, zip(*pairs, strict=True))
        print(f"Saving a run: {full_ms:.1f} ms, and {empty_ms:.1f} ms in a store that starts empty")
        print(f"--help: {median_s('--help'):.2f} s")
