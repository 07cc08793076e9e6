"""A running `Judge` beside KernelBench's evaluator, on one GPU, one after the other, with empty caches.

python benchmarks/rival.py verdict CHECKOUT         five problems with nothing to build, one at a time
python benchmarks/rival.py rate CHECKOUT PAIRS      many solutions, all given at once

CHECKOUT is KernelBench's repository. Each line of PAIRS is a JSON object with the paths of a `problem` and a
`solution`, from that file's folder, and KernelBench's `backend`.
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
from typing import NamedTuple

from kernelcup import Judge, Run

FIVE_PROBLEMS = ["level1/18", "level2/8", "level3/16", "level1/73", "level2/12"]
# As their scripts run it: in a new process for each solution, with 5 checks and 100 timed calls.
THEIR_PROGRAM = """
import pathlib, sys
from kernelbench.eval import eval_kernel_against_ref
problem, solution = (pathlib.Path(name).read_text() for name in sys.argv[1:3])
result = eval_kernel_against_ref(
    problem, solution, backend=sys.argv[3],
    num_correct_trials=5, num_perf_trials=100, measure_performance=True,
)
print(f"\\ncorrect, {result.runtime:g} ms" if result and result.correctness else "\\nnot correct")
"""


class Pair(NamedTuple):
    problem: Path
    solution: Path
    backend: str


def theirs(pair: Pair, python: str, checkout: Path) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"), cache)
        environment, started = os.environ | caches | {"PYTHONPATH": str(checkout / "src")}, time.monotonic()
        ended = subprocess.run(
            [python, "-c", THEIR_PROGRAM, *pair], env=environment, capture_output=True, text=True, check=False
        )
        outcome = f"failed: {ended.stderr[-300:]!r}" if ended.returncode else ended.stdout.splitlines()[-1]
        return time.monotonic() - started, outcome


def outcome_of(run: Run) -> str:
    if run.score_us and run.speedup:
        return f"accepted, {run.score_us / 1000:.3f} ms, speedup {run.speedup:.3f}"
    return " ".join([run.verdict, run.headline or "", *run.notes])


def verdict(judge: Judge, python: str, checkout: Path, solution: Path) -> None:
    solution.write_text("ModelNew = Model\n")
    ratios = []
    for name in FIVE_PROBLEMS:
        (problem,) = (checkout / "KernelBench").glob(f"{name}_*.py")
        started = time.monotonic()
        run = judge.run(solution, task=problem)
        our_s = time.monotonic() - started
        their_s, outcome = theirs(Pair(problem, solution, "cuda"), python, checkout)
        print(f"{name}: theirs {their_s:.2f} s ({outcome}), ours {our_s:.2f} s ({outcome_of(run)})")
        if not (run.speedup and outcome.startswith("correct")):
            sys.exit("Both must accept the solution and time it, or their times cannot be compared.")
        ratios.append(their_s / our_s)
    print(f"Ours comes {statistics.geometric_mean(ratios):.2f} times as soon, as a geometric mean.")


def rate(judge: Judge, python: str, checkout: Path, index: Path) -> None:
    lines = map(json.loads, index.read_text().splitlines())
    pairs = [
        Pair(index.parent / row["problem"], index.parent / row["solution"], row["backend"]) for row in lines
    ]
    started = time.monotonic()
    futures = [judge.submit(pair.solution.read_text(), reference=pair.problem.read_text()) for pair in pairs]
    for pair, future in zip(pairs, futures, strict=True):
        print(f"ours, {pair.solution.name}: {outcome_of(future.result())}")
    print(f"ours: {per_hour(len(pairs), started)}")
    started = time.monotonic()
    for pair in pairs:
        duration_s, outcome = theirs(pair, python, checkout)
        print(f"theirs, {pair.solution.name}: {outcome}, in {duration_s:.1f} s")
    print(f"theirs: {per_hour(len(pairs), started)}")


def per_hour(count: int, started: float) -> str:
    duration_s = time.monotonic() - started
    return f"{count} solutions in {duration_s:.1f} s, {3600 * count / duration_s:,.0f} an hour"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["verdict", "rate"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("pairs", type=Path, nargs="?")
    parser.add_argument("--python", default=sys.executable, help="one with KernelBench's dependencies")
    given = parser.parse_args()
    if given.what == "rate" and given.pairs is None:
        parser.error("`rate` needs PAIRS")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KERNELCUP_CACHE"] = f"{folder}/cache"
        with Judge() as judge:
            (timer, *_) = judge.pool.timers
            print(f"{timer.device}, timed by {timer.method}")
            if given.what == "verdict":
                verdict(judge, given.python, given.checkout, Path(folder, "solution.py"))
            else:
                rate(judge, given.python, given.checkout, given.pairs)


if __name__ == "__main__":
    main()
