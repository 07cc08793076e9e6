"""A gradient jumps at a kink, such as a ReLU's. Rounding decides on which side a value near one falls."""

from collections.abc import Iterator

import torch

from kernelcup.correctness.answers import Parts, gap, size_of
from kernelcup.correctness.exact import SHAKES, Question

# The inputs move by this share of themselves, which is what a sum of many thousand terms errs by in fp32.
NUDGE = 2**-17
# A smaller move, as a share of the gradient's size, is within the tolerance of fp32.
LEAST_JUMP = 1e-4
# Two moves that differ by less than this share of the jump are the same move.
ALIKE = 1 / 32


def across_kinks(question: Question, got: Parts, right: Parts) -> Iterator[Parts]:
    """Gives `right`, with each element moved towards `got` by as much as a nudge makes it jump.

    Each answer knows of more jumps than the one before it.
    """
    centre = question.credible_fp64 or question.parts
    reach: Parts = {}
    for seed in range(SHAKES):
        # A value that one nudge moves away from its kink, the opposite one moves across it.
        up, down = (question.nudged(seed, share) for share in (NUDGE, -NUDGE))
        has_jumped = False
        for name in got if up and down else ():
            moves = [side[name] - centre[name] for side in (up, down)]
            # A smooth gradient moves as far one way as the other.
            if gap(moves[0], -moves[1]).worst > (least := LEAST_JUMP * size_of(right[name])):
                # The two nudges share an element's kinks between them, and a kernel may cross them all.
                jump = 2 * torch.maximum(*map(torch.abs, moves)).nan_to_num_(0.0, 0.0)
                # Both nudges leave an equality, such as a label's with -100, alike. No rounding does.
                jump.masked_fill_((jump <= least) | ((moves[0] - moves[1]).abs() < ALIKE * jump), 0)
                reach[name], has_jumped = torch.maximum(jump, reach.get(name, jump)), True
        if has_jumped:
            yield {name: got[name].clamp(right[name] - far, right[name] + far) for name, far in reach.items()}
