"""Serves slime's `--custom-rm-path`. A sample's `label` is the problem's source."""

import asyncio
import statistics
from typing import Any

from kernelcup.rewards.judging import submit


async def reward(args: Any, samples: Any, **_: object) -> float | list[float]:
    """slime passes one sample, or with `--group-rm` a list of all that answer one prompt."""
    group = samples if isinstance(samples, list) else [samples]
    futures = [submit(args.rm_url, sample.response, sample.label, sample.metadata) for sample in group]
    runs = await asyncio.gather(*map(asyncio.wrap_future, futures))
    for sample, run in zip(group, runs, strict=True):
        outcome = {"verdict": run.verdict.value, "speedup": run.speedup, "feedback": run.feedback}
        sample.metadata = {**(sample.metadata or {}), "kernelcup": outcome}
        sample.remove_sample |= run.reward is None
    # A removed sample still counts in its group's mean, so it gets the reward that leaves the mean alone.
    neutral = statistics.fmean([run.reward for run in runs if run.reward is not None] or [0.0])
    rewards = [neutral if run.reward is None else run.reward for run in runs]
    return rewards if isinstance(samples, list) else rewards[0]
