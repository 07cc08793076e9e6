"""Decides whether an output is right, by three rules that hold for every format.

1. Precise enough: it is within the tolerance of the reference or of the exact answer, or is as exact as the
   reference is.
2. The same function: on probes, it errs no more than low precision would explain.
3. It does not ignore its input: it keeps the limits that the case's survey has set.
"""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from kernelcup.correctness.answers import (
    Parts,
    gap,
    is_finite,
    is_integral,
    paired,
    parts_of,
    sample,
    size_of,
)
from kernelcup.correctness.exact import NARROW, Question
from kernelcup.correctness.kinks import across_kinks
from kernelcup.correctness.masks import error_below, mask_threshold, unmasked
from kernelcup.correctness.match import (
    BrokenReference,
    Match,
    Tolerance,
    ToleranceCheck,
    match_outputs,
    match_strictly,
    match_tensors,
)
from kernelcup.correctness.probes import PROBES, measurements_in
from kernelcup.correctness.survey import Survey
from kernelcup.correctness.ties import tied_parts
from kernelcup.model.failure import Cause
from kernelcup.tensors.randomness import generator_states, set_seed

# Two sound computations at one precision differ in their errors by these factors at most.
RMS_FACTOR, WORST_FACTOR = 2, 3
# In a chaotic model, rounding moves the answer almost as far as a new input does, and wrong kernels would be
# as exact as the reference. On KernelBench that share is above 12% in four problems, and else below 5%.
MOST_ROUNDING_OF_SIGNAL = 1 / 10
# An output that misses by this many tolerances, and by this many times the reference's own error, is far off.
FAR = 10
# A reference that uses more of the tolerance than this against itself can fail a right entry by chance.
MOST_OWN_NOISE = 0.25
# A reference that draws random numbers may take a rare branch on them, as stochastic depth does.
SEEDS_IF_RANDOM, MORE_SEEDS_S = 32, 1.0
SHOWN_INPUTS, SHOWN_VALUES = 2, 6


def judge_as_published(question: Question, output: object) -> Match:
    """Applies the format's own rule alone."""
    tolerance = question.subject.tolerance
    if tolerance is None:
        return question.subject.check(question.data, output)
    match = tolerance.compare(question.data, question.arranged(output), question.expected)
    return Match(True, accuracy=match.accuracy) if match.as_published else match


def judge_output(question: Question, survey: Survey, output: object) -> Match:
    got, tolerance = question.arranged(output), question.subject.tolerance
    if question.draw.probe:
        match = same_function(question, got)
    elif tolerance is None:
        match = question.subject.check(question.data, output)
    else:
        match = match_strictly(tolerance, question.data, got, question.expected)
        if not match.passed and match.cause is Cause.WRONG_VALUES:
            match = _precise_enough(question, survey, tolerance, got, match)
    if tolerance and not match.passed:
        _require_one_answer(question, tolerance, match)
    return _within_limits(question, survey, got, match) if match.passed else match


def accepts(question: Question, survey: Survey, output: object) -> bool:
    """Judges an output that is probably far off. No exact answer is computed for one that is."""
    got = question.arranged(output)
    is_far_off = (
        question.subject.tolerance
        and not question.draw.probe
        and any(
            gap(part, right).rms > max(survey.signals.get(name, 0.0) / 2, question.least_allowance(name))
            for name, part, right in paired(got, question.expected)
            if not is_integral(right)
        )
    )
    if is_far_off:
        match = judge_as_published(question, output)
        return match.passed and _within_limits(question, survey, got, match).passed
    return judge_output(question, survey, output).passed


def _precise_enough(
    question: Question, survey: Survey, tolerance: ToleranceCheck, got: Any, miss: Match
) -> Match:
    """Rule 1, for an output that has missed the reference."""
    if miss.mismatch and miss.mismatch.not_finite:
        return miss
    for parts in _other_right_answers(question, survey, tolerance, got, miss):
        if match_strictly(tolerance, question.data, got, question.answer_with(parts)).passed:
            return Match(True, accuracy=miss.accuracy, as_published=miss.as_published)
    return miss


def _other_right_answers(
    question: Question, survey: Survey, tolerance: ToleranceCheck, got: Any, miss: Match
) -> Iterator[Parts]:
    """A part that is as exact as the reference stands in for the expected one, and so passes."""
    if tied := tied_parts(question.ask_again, got, question.expected):
        yield tied
    rounded = [question.parts]
    chosen: Parts = {}
    for exact in question.exact_answers():
        chosen, is_far_off = {}, False
        for name, part, right in paired(got, question.expected):
            error, own_errors = gap(part, exact[name]), [gap(answer[name], exact[name]) for answer in rounded]
            bound = MOST_ROUNDING_OF_SIGNAL * survey.signals.get(name, 0.0)
            if any(
                error.rms <= RMS_FACTOR * own.rms
                and error.worst <= WORST_FACTOR * own.worst
                and own.rms < bound
                for own in own_errors
            ):
                chosen[name] = _excused(part.to(right.dtype), right, exact[name])
            elif len(rounded[0]) == 1 or error.rms <= gap(part, right).rms:
                chosen[name] = exact[name]
            if miss.mismatch and miss.mismatch.output == name and miss.accuracy.share_outside is None:
                used = miss.accuracy.tolerance_used or 0
                is_far_off = used > FAR and error.worst > FAR * own_errors[0].worst
        if not is_far_off:
            yield chosen | tied
        rounded.append(exact)
    gradients = {
        name: part
        for name, part, right in paired(got, question.expected)
        if tolerance.is_gradient(name)
        and part.dtype == right.dtype
        and part.dtype in NARROW
        and is_finite(part)
    }
    # Only a gradient is excused, so nothing is tried for an entry whose output is wrong as well.
    others = chosen | tied
    if gradients and tolerance.compare(question.data, got, question.answer_with(others | gradients)).passed:
        yield from (others | near for near in across_kinks(question, gradients, question.parts | others))


def _excused(part: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Where a few elements dwarf the rest, their rounding would excuse any error in the smaller half. So if
    that half errs far more than the reference's does, it is held to the tolerance.
    """
    if is_integral(exact) or exact.itemsize == 1:
        return part
    sizes = sample(exact).abs()
    middle = min(float(sizes.nanmedian()), mask_threshold(exact))
    is_small = sizes <= middle
    error, own = (gap(sample(some)[is_small], sample(exact)[is_small]).rms for some in (part, rounded))
    return part if error <= FAR * own else torch.where(exact.abs() <= middle, exact, part)


def _require_one_answer(question: Question, tolerance: ToleranceCheck, miss: Match) -> None:
    """Before an entry is called wrong, the reference must agree with itself."""
    answer, is_random = _sampled_answer(question, seed=None)
    # The tolerance was never meant for a probe, so there it cannot tell whether the reference is steady.
    if question.draw.probe and not is_random:
        return
    deadline = time.monotonic() + MORE_SEEDS_S
    seeds = (n for n in range(SEEDS_IF_RANDOM) if n == 0 or (is_random and time.monotonic() < deadline))
    others = (_sampled_answer(question, seed)[0] for seed in seeds)
    # State can put the two sides out of step, but not before either has been called.
    earlier = [] if question.is_first else [_sampled(question, question.expected)]
    for other in itertools.chain(earlier, others):
        own = tolerance.compare(question.data, other, answer)
        noise, missed_by = own.accuracy.tolerance_used or 0.0, miss.accuracy.tolerance_used or math.inf
        if not own.passed or (noise > MOST_OWN_NOISE and missed_by < FAR * noise):
            raise BrokenReference(
                "its reference gives two answers for one input, so it draws random numbers or keeps state "
                f"between calls, and no entry can be held to it{tolerance.advice_on_noise}"
            )


def _sampled_answer(question: Question, seed: int | None) -> tuple[Any, bool]:
    """Another answer of the reference, and whether it drew random numbers for that."""
    reference, data = question.subject.spare_reference(), question.subject.generate(question.draw)
    if seed is not None:
        set_seed(seed)
    states = generator_states()
    return _sampled(question, question.arranged(reference(data))), generator_states() != states


def _sampled(question: Question, answer: Any) -> Any:
    return question.answer_with({name: sample(part).clone() for name, part in parts_of(answer).items()})


def same_function(question: Question, got: Any) -> Match:
    """Rule 2. The tolerance was never meant for a probe's inputs, so this asks only for the same function."""
    if not question.is_fit:
        return Match(True)
    pairs = list(paired(got, question.expected))
    if len(pairs) < len(parts_of(got)) or not pairs:
        form = match_outputs(got, question.expected, Tolerance(0.0, 0.0))
        return Match(form.passed, _heading(question) + form.message, cause=form.cause, as_published=True)
    # A part that holds a mask is judged as a whole, and then without it.
    off = [
        (name, part, right, below)
        for name, part, right in pairs
        for below in dict.fromkeys([math.inf, mask_threshold(right)])
        if not error_below(below, part, right) <= question.least_allowance(name, below)
    ]
    tied = tied_parts(question.ask_again, got, question.expected) if off else {}
    for name, part, right, below in off:
        if name in tied:
            continue
        for exact in _ever_more_exact(question):
            error, allowed = error_below(below, part, exact[name]), question.allowance(name, exact, below)
            if error <= allowed:
                break
        else:
            may_cancel = question.subject.tolerance and question.subject.tolerance.is_gradient(name)
            if may_cancel and math.isfinite(error) and question.is_ill_conditioned(name):
                continue
            size = size_of(unmasked(right, right, below))
            reason = f"Its RMS error is {error:.3g} in an answer of size {size:.3g}"
            return _refusal(question, name, part, allowed, f"{reason}, and may be {allowed:.3g}.")
    return Match(True)


def _ever_more_exact(question: Question) -> Iterator[Parts]:
    if not question.without_tf32:
        yield question.parts
    yield from question.exact_answers()


def _within_limits(question: Question, survey: Survey, got: Any, match: Match) -> Match:
    """Rule 3."""
    limits = survey.limits.get(probe := question.draw.probe)
    if not limits or (probe and not question.is_fit):
        return match
    for name, part, right in paired(got, question.expected):
        if limit := limits.get(name):
            allowed = limit.rms_error * max(1.0, size_of(right) / (limit.size or math.inf))
            if not (error := gap(part, right).rms) <= allowed:
                reason = (
                    f"The task's tolerance would pass {limit.shortcut}, or nearly, so it is narrowed here: "
                    f"the RMS error of {name} is {error:.3g}, where {allowed:.3g} is allowed."
                )
                return _refusal(question, name, part, allowed, reason, match.as_published)
    return match


def _heading(question: Question) -> str:
    if not (name := question.draw.probe):
        return ""
    return (
        f"It computes another function: it is wrong on the probe `{name}`.\n"
        f"There, {PROBES[name].description}. Look for {PROBES[name].finds}.\n"
    )


def _refusal(
    question: Question, name: str, part: torch.Tensor, allowed: float, reason: str, as_published: bool = True
) -> Match:
    """Shows the worst elements with both answers, and the inputs that led to them."""
    detail = match_tensors(part, question.parts[name], Tolerance(0.0, allowed), name=name)
    place = detail.mismatch.worst[0].index if detail.mismatch and detail.mismatch.worst else None
    lines = [_heading(question) + reason, *detail.message.splitlines()]
    inputs = measurements_in(question.subject.generate(question.draw))
    for tensor in [tensor for tensor in inputs if tensor.min() < tensor.max()][:SHOWN_INPUTS]:
        low, high = (value.item() for value in tensor.aminmax())
        row = tensor[(0,) * (tensor.dim() - 1)]
        first = ", ".join(f"{value:.4g}" for value in row[:SHOWN_VALUES].tolist())
        lines.append(f"The input {list(tensor.shape)} spans {low:.4g} to {high:.4g}, and begins {first}.")
        if place and tensor.shape == part.shape:
            lines[-1] += f" At {list(place)} it holds {tensor[place].item():.7g}."
    cause = Cause.DIFFERENT_FUNCTION if question.draw.probe else Cause.WRONG_VALUES
    return Match(False, "\n".join(lines), cause=cause, mismatch=detail.mismatch, as_published=as_published)
