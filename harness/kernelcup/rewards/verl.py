"""Serves verl's `custom_reward_function`. A row's `reward_model.ground_truth` is the problem's source."""

from collections.abc import Sequence

from kernelcup.model.run import Run, Verdict
from kernelcup.rewards.judging import submit

Score = dict[str, float | str]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: object = None,
    *,
    server: str | None = None,
    unjudged_score: float = 0.0,
    **_: object,
) -> Score:
    """Serves the reward managers that ask about one reply at a time: `naive` and `dapo`."""
    return _score(submit(server, solution_str, ground_truth, extra_info).result(), unjudged_score)


def compute_scores(
    data_sources: Sequence[str],
    solution_strs: Sequence[str],
    ground_truths: Sequence[str],
    extra_infos: Sequence[object],
    *,
    server: str | None = None,
    unjudged_score: float = 0.0,
    **_: object,
) -> list[Score]:
    """Serves the `batch` reward manager. All replies are sent at once, which keeps every GPU busy."""
    rows = zip(solution_strs, ground_truths, extra_infos, strict=True)
    futures = [submit(server, *row) for row in rows]
    return [_score(future.result(), unjudged_score) for future in futures]


def _score(run: Run, unjudged_score: float) -> Score:
    """verl puts each key into an array for the whole batch, so none may be missing or None."""
    return {
        "score": unjudged_score if run.reward is None else run.reward,
        "judged": float(run.reward is not None),
        "acc": float(run.verdict is Verdict.ACCEPTED),
        "speedup": run.speedup or 0.0,
        "verdict": run.verdict.value,
        "feedback": run.feedback,
    }
