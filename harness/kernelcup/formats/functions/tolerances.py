"""The tolerance of a function's check. It follows the dtypes and the answer's size, so nobody chooses one."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from kernelcup.correctness.answers import (
    Named,
    gap,
    is_integral,
    is_wide_float,
    paired,
    parts_of,
    peak_of,
    quantised_size,
    size_of,
)
from kernelcup.correctness.masks import mask_threshold, unmasked
from kernelcup.correctness.match import Match, Tolerance, match_outputs, match_tensors
from kernelcup.correctness.survey import MOST_OF_THE_WAY
from kernelcup.formats.functions.calls import INCOMING, Call

# With fewer elements, the RMS error is hardly steadier than one element's.
MANY_ELEMENTS = 1000
# Nor is it steadier where one element makes up more than this share of the sum of squares.
MOST_SHARE_OF_ONE = 1 / 16


class Precision(NamedTuple):
    """The errors that an answer may have, as shares of its size."""

    element: float
    rms: float


# One rounding has an RMS error of a fifth of the dtype's epsilon. So three quarters of it leave room for
# about twelve roundings, and none for a long sum in that dtype. The bounds for fp32 leave room for long sums
# and fast intrinsics, and lie below one rounding to fp16 or TF32.
PRECISIONS = {
    torch.float64: Precision(1e-9, 5e-10),
    torch.float32: Precision(1e-4, 5e-5),
    torch.float16: Precision(4 * 2**-10, 0.75 * 2**-10),
    torch.bfloat16: Precision(4 * 2**-7, 0.75 * 2**-7),
}
# A huge case asks where a kernel reads and writes, and not how it rounds.
COARSE = Precision(PRECISIONS[torch.bfloat16].element, math.inf)
ONE_STEP = Tolerance(0.0, 1.0)
# These are the RMS errors, as shares of the answer's size, up to which a narrower type explains a miss.
NARROWER = {1e-3: "fp16 or TF32, which is the default of `tl.dot`", 1e-2: "bf16"}
# An element that lies near an input's may err by this many epsilons, and by a share of their distance. For a
# step in place, such as an optimiser's, that share lies below a usual weight decay. Any other answer may lie
# near an input by chance, and need only be told from it.
UPDATE_EPSILONS = 16
SHARE_OF_A_STEP = 1 / 250
# Rounding may flip the sign that Lion steps by, in one element and in this share of the others.
SHARE_OF_FLIPS = 1e-5


def compare(call: Call, got: Any, expected: Named) -> Match:
    match = _within_precision(call, got, expected, call.sizes)
    for name, part, right in paired(got, expected) if match.passed else ():
        updates = _as_updates(call, name, part, right, match.accuracy.tolerance_used or 0.0)
        for stricter in (*_without_mask(call, name, part, right), *updates):
            if not stricter.passed:
                accuracy = replace(match.accuracy, tolerance_used=stricter.accuracy.tolerance_used)
                return Match(False, stricter.message, accuracy, mismatch=stricter.mismatch)
    return match


def _without_mask(call: Call, name: str, part: torch.Tensor, right: torch.Tensor) -> Iterator[Match]:
    if (threshold := mask_threshold(right)) < math.inf:
        got, expected = (Named({name: unmasked(some, right, threshold)}) for some in (part, right))
        yield _within_precision(call, got, expected, {})


def _as_updates(
    call: Call, name: str, part: torch.Tensor, right: torch.Tensor, used: float
) -> Iterator[Match]:
    """A small change to an input would vanish in a tolerance that follows the input's size."""
    if not (is_wide_float(right.dtype) and right.numel()) or call.repetition:
        return
    element = _precision(call, right).element
    rounding = min(UPDATE_EPSILONS * torch.finfo(right.dtype).eps, element)
    alike = {n: t for n, t in call.tensors.items() if t.shape == right.shape and is_wide_float(t.dtype)}
    # An update takes a second tensor. A function of one, such as a soft cap, merely resembles its input.
    if sum(not source.startswith(INCOMING) for source in alike) < 2:
        return
    flips = SHARE_OF_FLIPS + 1 / right.numel() if right.numel() >= MANY_ELEMENTS else 0.0
    for source, before in alike.items():
        is_step = source in call.written
        # Most answers are within rounding, and need not pay for a closer look.
        if not is_step and used * element <= rounding:
            continue
        update, peak = gap(right, before), peak_of(right)
        # A round trip, such as a transform and its inverse, differs from its input by rounding alone.
        noise = 0.0 if is_step else rounding * peak
        if noise < update.worst < peak:
            allowed = SHARE_OF_A_STEP * update.rms if is_step else MOST_OF_THE_WAY * update.worst
            atol = max(allowed, element * update.worst) + noise + _least_step(right)
            match = match_tensors(part, right, Tolerance(rounding, atol, share_required=1 - flips), name=name)
            reason = f"The answer is within {update.worst:.3g} of {source}, and the tolerance follows that.\n"
            yield Match(match.passed, reason + match.message, match.accuracy, mismatch=match.mismatch)


def _within_precision(call: Call, got: Any, expected: Named, usual_sizes: dict[str, float]) -> Match:
    rights = parts_of(expected)
    sizes = {name: max(size_of(right), usual_sizes.get(name, 0.0)) for name, right in rights.items()}
    precisions = {name: _precision(call, right) for name, right in rights.items()}
    tolerances = {name: _tolerance(right, sizes[name], precisions[name]) for name, right in rights.items()}
    match = match_outputs(got, expected, lambda name, right: tolerances.get(name, Tolerance(0.0, 0.0)))
    gaps = {name: gap(part, right) for name, part, right in paired(got, expected) if not is_integral(right)}
    worst = max((error.worst for error in gaps.values()), default=0.0)
    accuracy = replace(match.accuracy, max_absolute_error=worst if math.isfinite(worst) else None)
    if not match.passed:
        name = match.mismatch.output if match.mismatch else ""
        hint = _narrower_type(gaps[name].rms, sizes[name], precisions[name]) if name in gaps else ""
        return Match(False, match.message + hint, accuracy, match.cause, match.mismatch)
    for name, part, right in paired(got, expected):
        if quantised_size(right) and not (near := match_tensors(part, right, ONE_STEP, name=name)).passed:
            return near
    for name, error in gaps.items():
        allowed = precisions[name].rms * sizes[name] + _least_step(rights[name])
        if error.rms > allowed and _has_steady_rms(rights[name], sizes[name]):
            message = (
                f"The RMS error of {name} is {error.rms:.3g}, where its size is {sizes[name]:.3g} and "
                f"{allowed:.3g} is allowed. Look for a sum that is accumulated in too narrow a type."
            )
            return Match(False, message, replace(accuracy, tolerance_used=error.rms / allowed))
    return Match(True, accuracy=accuracy)


def _has_steady_rms(right: torch.Tensor, size: float) -> bool:
    is_dominated = size * math.sqrt(MOST_SHARE_OF_ONE * right.numel()) < peak_of(right) < math.inf
    return right.numel() >= MANY_ELEMENTS and not is_dominated


def _precision(call: Call, right: torch.Tensor) -> Precision:
    """The coarsest type among the inputs and this part decides, since a kernel may round to it on the way."""
    if right.is_floating_point() and right.itemsize == 1:
        return Precision(*[torch.finfo(right.dtype).eps] * 2)
    dtypes = [part.dtype.to_real() for part in (right, *call.tensors.values()) if not is_integral(part)]
    if call.repetition and dtypes:
        return COARSE
    return max(
        (PRECISIONS.get(dtype, PRECISIONS[torch.bfloat16]) for dtype in dtypes), default=Precision(0, 0)
    )


def _tolerance(right: torch.Tensor, size: float, precision: Precision) -> Tolerance:
    if precision.rms and (steps := quantised_size(right)):
        # An error of some share of a step carries that share of the elements to the next one.
        share = precision.rms * steps + 1 / right.numel()
        return Tolerance(0.0, 0.0, same_dtype=True, share_required=max(1 - share, 0.0))
    if is_integral(right) or not right.numel():
        return Tolerance(0.0, 0.0, same_dtype=True)
    # An element near zero errs as much as its large neighbours do. In an answer with a few large rows, such
    # as causal attention's, that is well above the RMS.
    peak = peak_of(right)
    scale = math.sqrt(size * peak) if size < peak < math.inf else size
    return Tolerance(precision.element, precision.element * scale + _least_step(right), same_dtype=True)


def _least_step(right: torch.Tensor) -> float:
    """The distance between subnormal numbers, below which no error can be asked for."""
    return torch.finfo(right.dtype).tiny * torch.finfo(right.dtype).eps


def _narrower_type(error: float, size: float, precision: Precision) -> str:
    for most, narrower in NARROWER.items() if precision <= PRECISIONS[torch.float32] else ():
        if PRECISIONS[torch.float32].rms * size < error <= most * size:
            return f"\nThe RMS error is {error / size:.2g} of its size, as if it were computed in {narrower}."
    return ""
