"""Runs as the files that KernelBench's analysis script reads."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from kernelcup.formats.kernelbench.names import RUN_FOLDER, ProblemName, parse_problem, parse_sample
from kernelcup.model.failure import Cause
from kernelcup.model.run import NO_DEVICE, Mode, Run, Verdict

RESULTS_FILE, BASELINE_FILE = "eval_results.json", "baseline_time.json"
UNTIMED_MS = -1.0


class Campaign(NamedTuple):
    """Runs that belong in one set of KernelBench's files."""

    folder: str
    author: str
    device: str
    settings: str
    only_tested: bool


class Sample(NamedTuple):
    dated: str
    digest: str
    result: dict[str, Any]
    baseline_ms: float | None


Samples = dict[ProblemName, dict[int | str, Sample]]
"""A sample's key is its number or, where its name gives none, text that sorts in the order of sending."""


def kernelbench_files(runs: Iterable[Run], task_names: Iterable[str]) -> Iterator[tuple[PurePath, Any]]:
    """A sample's latest run counts. Several campaigns get a folder each."""
    found: defaultdict[Campaign, Samples] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        if (problem := parse_problem(run.task)) and not run.altered:
            named = parse_sample(run.name)
            campaign = Campaign(
                str(run.metadata.get(RUN_FOLDER, "")),
                run.author,
                run.environment.device,
                problem.settings,
                run.mode is Mode.TEST,
            )
            key = named.number if named else run.received + run.submission
            tries, sample = found[campaign][problem], _sample(run)
            if key not in tries or tries[key].dated <= sample.dated:
                tries[key] = sample
    _adopt_unjudged(found)
    _drop_swept_since(found)
    listed = [*filter(None, map(parse_problem, task_names))]
    # A quick pass in test mode must neither replace the times nor count each sample a second time.
    for campaign in [campaign for campaign in found if not campaign.only_tested]:
        found.pop(campaign._replace(only_tested=True), None)
    for number, ((folder, author, device, settings, _), samples) in enumerate(found.items(), 1):
        words = [str(number), PurePath(folder).name, author, device, settings]
        label = re.sub(r"[^\w=,.]+", "-", "-".join(filter(None, words)))[:80]
        for path, content in _files(samples, listed):
            yield PurePath(label if len(found) > 1 else "", path), content


def _adopt_unjudged(found: dict[Campaign, Samples]) -> None:
    """An unreadable file reached no device, and is a failed sample on each of its author's."""
    for stray in [campaign for campaign in found if campaign.device == NO_DEVICE]:
        if homes := [s for s in found if s != stray and s._replace(device=NO_DEVICE) == stray]:
            for (problem, samples), home in itertools.product(found.pop(stray).items(), homes):
                found[home][problem] = samples | found[home][problem]


def _drop_swept_since(found: dict[Campaign, Samples]) -> None:
    """Samples that were stored without their folder give way once all of them have been swept with it."""

    def sources(samples: Samples) -> set[tuple[ProblemName, int | str, str]]:
        return {(name, key, sample.digest) for name in samples for key, sample in samples[name].items()}

    for bare in [campaign for campaign in found if not campaign.folder]:
        swept = (found[other] for other in found if other.folder and other._replace(folder="") == bare)
        if sources(found[bare]) <= set().union(*map(sources, swept)):
            del found[bare]


def _files(samples: Samples, listed: Sequence[ProblemName]) -> Iterator[tuple[str, Any]]:
    baselines = {}
    for level in sorted({problem.level for problem in samples}):
        attempted = {p: _numbered(samples[p]) for p in sorted(samples) if p.level == level}
        results = {
            str(problem.number): [{"sample_id": number, **tries[number].result} for number in sorted(tries)]
            for problem, tries in attempted.items()
        }
        yield f"level{level}/{RESULTS_FILE}", results
        # Their script leaves out of fast_p every problem that has no line here, and so would flatter it.
        times_ms = {problem.file: UNTIMED_MS for problem in listed if problem.level == level}
        times_ms |= {problem.file: _baseline_ms(tries) for problem, tries in attempted.items()}
        for problem, tries in attempted.items():
            if any(sample.result["metadata"]["cause"] == Cause.CONSTANT_ANSWER for sample in tries.values()):
                del times_ms[problem.file]
        baselines[f"level{level}"] = {file: {"mean": time_ms} for file, time_ms in times_ms.items()}
    yield BASELINE_FILE, baselines


def _baseline_ms(samples: dict[int, Sample]) -> float:
    """Their script divides this by sample 0's time, and would take -1 over -1 for a speedup of 1."""
    if (first := samples.get(0)) and first.result["correctness"]:
        return first.baseline_ms or 0.0
    return next((sample.baseline_ms for sample in samples.values() if sample.baseline_ms), UNTIMED_MS)


def _numbered(samples: dict[int | str, Sample]) -> dict[int, Sample]:
    free = (number for number in itertools.count() if number not in samples)
    return {key if isinstance(key, int) else next(free): samples[key] for key in sorted(samples, key=str)}


def _sample(run: Run) -> Sample:
    case = run.benchmarks[0] if run.score_us else None
    times_ms = [time_us / 1000 for time_us in case.samples_us] if case else []
    failed_to_compile = run.verdict is Verdict.COMPILE_ERROR or run.cause == Cause.BUILD_TIMEOUT
    result = {
        "compiled": run.verdict.is_judgement and not failed_to_compile,
        "correctness": run.verdict is Verdict.ACCEPTED,
        "metadata": {
            "hardware": run.environment.device,
            "run": run.id,
            "verdict": run.verdict,
            "cause": run.cause,
            "as_published": run.as_published,
            "message": run.message,
            "notes": run.notes,
        },
        "runtime": run.score_us / 1000 if run.score_us else UNTIMED_MS,
        "runtime_stats": _statistics(times_ms) if times_ms else {},
    }
    baseline_ms = case.baseline_us / 1000 if case and case.baseline_us else None
    # A run that was reused from another entry of the same source is older than its own submission.
    return Sample(max(run.created, run.received), run.entry.digest, result, baseline_ms)


def _statistics(times_ms: list[float]) -> dict[str, float]:
    return {
        "mean": statistics.fmean(times_ms),
        "std": statistics.pstdev(times_ms),
        "min": min(times_ms),
        "max": max(times_ms),
        "num_trials": len(times_ms),
    }
