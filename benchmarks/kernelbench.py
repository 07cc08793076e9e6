"""How much of KernelBench can be judged. TREE is its folder of levels, and may end in `@settings`.

python benchmarks/kernelbench.py load TREE                every problem's inputs, without memory
python benchmarks/kernelbench.py judge TREE [3/38 ...]    on a GPU: each model as its own solution
"""

import argparse
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from kernelcup import Judge
from kernelcup.formats.catalog import Listing, list_tasks
from kernelcup.formats.kernelbench.names import PROBLEM_MODULE, parse_problem
from kernelcup.model.entry import lay_out

LEVELS = (1, 2, 3)
LARGEST = (1, 45)
DRAWN_FROM_EACH_LEVEL = 20


def load(problems: dict[tuple[int, int], Listing]) -> None:
    from kernelcup.formats.kernelbench.checker import ModelProblem

    sizes_gb = {}
    for listing in problems.values():
        with tempfile.TemporaryDirectory() as folder:
            lay_out(listing.read().files, Path(folder))
            sys.path.insert(0, folder)
            sys.modules.pop(PROBLEM_MODULE, None)
            try:
                inputs = ModelProblem(f"{folder}/reference.py").inputs_without_memory()
                sizes_gb[listing.name] = sum(getattr(value, "nbytes", 0) for value in inputs) / 1e9
            except ModuleNotFoundError as error:
                print(f"{listing.name} needs {error.name}")
            sys.path.remove(folder)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{len(sizes_gb)} of {len(problems)} loaded, in {peak_gb:.1f} GB of memory")
    print(f"inputs: {sum(sizes_gb.values()):.0f} GB in all, and at most {max(sizes_gb.values()):.1f} GB")


def draw(problems: dict[tuple[int, int], Listing]) -> list[tuple[int, int]]:
    draws = [
        random.Random(level).sample([key for key in problems if key[0] == level], DRAWN_FROM_EACH_LEVEL)
        for level in LEVELS
    ]
    # Level by level in turn, so that a run that is cut short has seen all three.
    return list(dict.fromkeys([*(key for keys in zip(*draws, strict=True) for key in keys), LARGEST]))


def judge(chosen: list[Listing]) -> None:
    timed = 0
    with Judge() as warm:
        for listing in chosen:
            task, started = listing.read(), time.monotonic()
            run = warm.run(task.baseline, task=task)
            timed += run.score_us is not None
            outcome = f"{run.score_us:,.0f} µs" if run.score_us else f"{run.verdict}: {run.headline}"
            print(f"{task.name}: {outcome}, in {time.monotonic() - started:.1f} s", *run.notes, flush=True)
    print(f"{timed} of {len(chosen)} accepted and timed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["load", "judge"])
    parser.add_argument("tree", type=Path)
    parser.add_argument("named", nargs="*", metavar="LEVEL/NUMBER", help="in place of the seeded draw")
    arguments = parser.parse_args()
    named = ((parse_problem(listing.name), listing) for listing in list_tasks(arguments.tree))
    problems = {
        (name.level, name.number): listing for name, listing in named if name and name.level in LEVELS
    }
    if arguments.what == "load":
        load(problems)
    else:
        keys = [tuple(map(int, name.split("/"))) for name in arguments.named]
        judge([problems[key] for key in keys or draw(problems)])


if __name__ == "__main__":
    main()
