"""How well the judge's checker tells right kernels from wrong ones, beside KernelBench's own rule.

python benchmarks/mutations.py judge KernelBench results.jsonl [SHARD SHARDS]
python benchmarks/mutations.py every PROBLEM.py results.jsonl
python benchmarks/mutations.py report results.jsonl

Each problem's model is turned into right variants, at other precisions, and into wrong ones. They are called
in this process, and judged as an entry's calls are. A second `judge` takes only what the first has left.
`judge` leaves out a few operations of each problem, one at a time, and `every` all those of one problem.
"""

import contextlib
import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernelcup.correctness import mutants
from kernelcup.correctness.answers import parts_of, with_parts
from kernelcup.correctness.exact import Draw, Question
from kernelcup.correctness.probes import UnfitProbe
from kernelcup.formats.kernelbench.names import PROBLEM_MODULE
from kernelcup.formats.kernelbench.problems import problems_in, read_problem
from kernelcup.judge.problem import Problem
from kernelcup.model.failure import Rejection

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
MODEL_SEED, STORED_SEED, FIRST_SEED = 7, 100, 101

Variant = Callable[[Question], Any]
Row = dict[str, Any]


@contextlib.contextmanager
def tf32(is_allowed: bool) -> Iterator[None]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


def in_fp16(question: Question) -> Any:
    answer = question.ask_again(torch.autocast(DEVICE.type, torch.float16))
    return with_parts(
        answer, {name: p.float() for name, p in parts_of(answer).items() if p.dtype is torch.half}
    )


def variants_of(problem: Problem, most_left_out: int) -> dict[str, Variant]:
    def mutated(kernel: mutants.Mutant, question: Question) -> Any:
        return kernel(problem.spare_reference(), problem.generate(question.draw))

    stored = problem.reference(problem.generate(Draw({}, STORED_SEED)))
    data = problem.generate(Draw({}, STORED_SEED))
    kernels = mutants.wrong_kernels(problem.spare_reference(), data, most_left_out)
    return {
        "right: the model itself": lambda question: question.ask_again(),
        "right: exact fp32": lambda question: question.ask_again(tf32(False)),
        "right: TF32 throughout": lambda question: question.ask_again(tf32(True)),
        "right: fp16": in_fp16,
        "wrong: zeros": lambda question: mutants.zeros(stored),
        "wrong: a stored answer": lambda question: stored,
        **{f"wrong: {name}": partial(mutated, kernel) for name, kernel in kernels.items()},
    }


def judge_variants(problem: Problem, most_left_out: int) -> Row:
    """Gives each variant `theirs`, and `ours`, which is "accepted" or says what refused it."""
    problem.begin_run(MODEL_SEED)
    survey = problem.survey({})
    row: Row = {"timed_on": survey.timed_on, "narrowed": any(survey.limits.values()), "variants": {}}
    row["task_error"] = "constant_answer" if problem.ranks_nobody({}) else None
    # A model and its copy draw the same random numbers in their first calls, which would hide a dropout.
    parts_of(Question(problem, Draw({}, STORED_SEED)).expected)
    left = variants_of(problem, most_left_out)
    for seed, probe in enumerate([None, *survey.probes], FIRST_SEED):
        question = Question(problem, Draw({}, seed, probe=probe))
        for name, variant in list(left.items()):
            try:
                output = variant(question)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                # A variant that cannot run is neither right nor wrong.
                del left[name]
                row["variants"].pop(name, None)
                continue
            try:
                match = problem.judge(question, output)
            except Rejection as rejection:
                return row | {"task_error": rejection.failure.cause}
            del output
            found = row["variants"].setdefault(name, {"theirs": match.as_published, "ours": "accepted"})
            if not match.passed:
                found["ours"] = probe or "usual inputs"
                del left[name]
        del question
    return row


def judge_problem(path: Path, most_left_out: int) -> Row:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        problem = Problem(read_problem(path), DEVICE)
        try:
            while True:
                try:
                    return judge_variants(problem, most_left_out)
                except UnfitProbe as unfit:
                    problem.unfit_probes |= {str(unfit)}
        finally:
            problem.end_run()
            for name in ("reference", PROBLEM_MODULE):
                del sys.modules[name]


def read_rows(results: Path) -> list[Row]:
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def judge(suite: str, results: str, shard: str = "0", shards: str = "1") -> None:
    paths = [
        path for level in (1, 2, 3) for path in problems_in(Path(suite, f"level{level}").resolve(), False)
    ]
    judge_each(paths[int(shard) :: int(shards)], Path(results), mutants.MOST_LEFT_OUT)


def every(problem: str, results: str) -> None:
    judge_each([Path(problem).resolve()], Path(results), sys.maxsize)


def judge_each(paths: list[Path], results: Path, most_left_out: int) -> None:
    done = {row["problem"] for row in read_rows(results)}
    for path in paths:
        name, started = f"{path.parent.name[-1]}/{path.name.partition('_')[0]}", time.monotonic()
        if name in done:
            continue
        try:
            row = {"problem": name, **judge_problem(path, most_left_out)}
            row["seconds"] = round(time.monotonic() - started, 1)
            with results.open("a") as file:
                print(json.dumps(row), file=file)
        except (MemoryError, torch.OutOfMemoryError, Rejection) as error:
            print(f"{name} is left for later: {error!r:.200}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


def report(results: str) -> None:
    rows = sorted(read_rows(Path(results)), key=lambda row: [int(n) for n in row["problem"].split("/")])

    def found(kind: str, holds: Callable[[bool, bool], bool], among: list[Row]) -> list[tuple[str, str]]:
        return [
            (row["problem"], name)
            for row in among
            for name, variant in row["variants"].items()
            if name.startswith(kind) and holds(variant["theirs"], variant["ours"] == "accepted")
        ]

    judged = [row for row in rows if not row["task_error"]]
    print(f"{len(rows)} problems, {len(found('wrong', lambda *_: True, rows))} wrong kernels")
    print("| Variant | Is | By KernelBench's rule | By ours |")
    kinds = dict.fromkeys(name for row in rows for name in row["variants"] if "leaves out" not in name)
    for kind in [*kinds, "wrong: leaves out"]:
        is_right = kind.startswith("right")
        theirs = found(kind, lambda theirs, ours, is_right=is_right: theirs != is_right, rows)
        ours = found(kind, lambda theirs, ours, is_right=is_right: ours != is_right, judged)
        print(f"| {kind} | {'refused' if is_right else 'accepted'} | {len(theirs)} | {len(ours)} |")
    for title, listed in {
        "Right, and refused by ours alone": found("right", lambda theirs, ours: theirs and not ours, judged),
        "Wrong, and accepted by ours alone": found("wrong", lambda theirs, ours: ours and not theirs, judged),
        "Wrong, and refused by ours alone": found("wrong", lambda theirs, ours: theirs and not ours, judged),
        "Timed on a probe": [(row["problem"], row["timed_on"]) for row in judged if row["timed_on"]],
        "A task_error": [(row["problem"], row["task_error"]) for row in rows if row["task_error"]],
    }.items():
        print(f"\n{title}: {len(listed)}", *(f"  {problem} {what}" for problem, what in listed), sep="\n")


if __name__ == "__main__":
    {"judge": judge, "every": every, "report": report}[sys.argv[1]](*sys.argv[2:])
