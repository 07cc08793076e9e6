"""A run as one number from 0 to 1, for training a model."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelcup.model.run import Run

# Every rejection earns the same. With credit for getting further, a model would learn to return zeros.
REJECTED = 0.0
WITHOUT_OWN_KERNELS = 0.1
WITH_OWN_KERNELS = 0.5
BEST = 1.0
# One problem with a wasteful reference must not outweigh the rest of a batch.
MOST_REWARDED_SPEEDUP = 5.0


def reward_of(run: "Run") -> float | None:
    """None where the run says nothing about the entry, so that a trainer can leave it out."""
    if not run.verdict.is_judgement:
        return None
    if run.verdict != "accepted":
        return REJECTED
    if lacks_own_kernels(run):
        return WITHOUT_OWN_KERNELS
    speed = min((run.speedup or 0.0) / MOST_REWARDED_SPEEDUP, 1.0)
    return WITH_OWN_KERNELS + (BEST - WITH_OWN_KERNELS) * speed


def lacks_own_kernels(run: "Run") -> bool:
    """Only a replay can show a decoy on a GPU, so an entry that cannot be replayed gets no credit either."""
    if run.own_kernel_share is None:
        return run.environment.timing_method == "replay" and run.score_us is not None
    return run.own_kernel_share == 0
