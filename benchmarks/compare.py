"""How often `compare` sees a difference that is not there, and one of 3% that is. On a GPU.

python benchmarks/compare.py [--tries 20]
"""

import argparse
from collections import Counter
from pathlib import Path

from kernelcup import Judge, Options

HERE = Path(__file__).parent
STARTER = HERE.parent / "reference/rmsnorm_h2048/starter.py"
SPINNER = (HERE / "spinner.py").read_text()
# The 10 µs case reads 10.9 µs, so this adds 3% of it.
SLOWER_SPINNER = SPINNER.replace("1000 * length_us", "1000 * length_us + 320")


def tally(label: str, task: str | Path, case: int, old: str | Path, new: str | Path, tries: int) -> None:
    with Judge(task, device="cuda") as judge:
        comparisons = [judge.compare(old, new, Options(case=case)) for _ in range(tries)]
    ratios = [comparison.ratio or float("nan") for comparison in comparisons]
    outcomes = dict(Counter(comparison.outcome for comparison in comparisons))
    print(
        f"{label}, {comparisons[0].old.score_us:.2f} µs: {outcomes}, {min(ratios):.4f} to {max(ratios):.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=20)
    tries = parser.parse_args().tries
    tally("An RMSNorm kernel and itself", "rmsnorm_h2048", 1, STARTER, STARTER, tries)
    tally("A spinning kernel and one 3% longer", HERE / "spin", 2, SPINNER, SLOWER_SPINNER, tries)
