"""Rule 3: no answer passes that ignores its input.

A case is surveyed before any entry is judged on it. Where zeros or another input's answer would pass, its
tolerance is narrowed to what tells them apart, or it is timed on a probe that moves the answer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from kernelcup.correctness.answers import FEW_ELEMENTS, Parts, gap, is_integral, paired, sample, size_of
from kernelcup.correctness.exact import Draw, JudgedTask, Question
from kernelcup.correctness.match import match_strictly, without_diagnosis
from kernelcup.correctness.probes import USUAL_PROBES
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.model.task import Params
from kernelcup.tensors.inputs import are_equal

# An entry may stray this share of the way from the right answer to one that ignores the input. A tolerance
# that allows more would pass such an answer on some seeds, or soon would.
MOST_OF_THE_WAY = 1 / 4
# Of an answer with few elements, this many others are drawn, and the one at the middle distance is taken.
DRAWS_FOR_FEW = 7
# An answer with more parts is tried as a whole, since each trial compares them all.
MOST_PARTS_TRIED_ALONE = 16


class Limit(NamedTuple):
    """A narrowed tolerance for one part of the answer."""

    rms_error: float
    size: float
    """The part's size in the survey. The limit grows with a larger answer."""
    shortcut: str
    """What the task's own tolerance would pass."""


LimitsByPart = dict[str, Limit]


class Survey(NamedTuple):
    signals: dict[str, float] = {}  # noqa: RUF012
    """How far a new input moves each part of the answer, as an RMS."""
    limits: dict[str | None, LimitsByPart] = {}  # noqa: RUF012
    """The keys are the probes, and None for the task's own inputs."""
    probes: tuple[str, ...] = ()
    timed_on: str | None = None
    """The probe whose inputs the timed calls get, since on the usual ones a kernel could skip its work."""
    is_constant: bool = False


def survey_case(subject: JudgedTask, params: Params, probes: Sequence[str]) -> Survey:
    """`probes` are those that may be used. The seeds are fixed, so every run gets the same rules."""
    usual = _draw_answers(subject, params, None)
    question, shortcuts = usual
    farthest = [*shortcuts.values()][-1]
    signals = {name: gap(part, farthest[name]).rms for name, part in question.parts.items()}
    survey = Survey(signals, {}, tuple(probe for probe in probes if probe in USUAL_PROBES))
    # With probes to choose from, inputs are sought first on which no kernel is refused for its low precision.
    lenient = [(probe, _coarse_rounding) for probe in [None, *probes] if probes]
    for probe, noise in [*lenient, *((probe, Question.rounding) for probe in [*reversed(probes), None])]:
        limits, all_fail = _narrowed(*(_draw_answers(subject, params, probe) if probe else usual), noise)
        if all_fail or not probe:
            survey.limits[probe] = limits
        if all_fail:
            needed = [probe] if probe and probe not in survey.probes else []
            return survey._replace(probes=(*survey.probes, *needed), timed_on=probe)
    return survey._replace(is_constant=True)


def _narrowed(
    question: Question, shortcuts: dict[str, Parts], noise: Callable[[Question, str], float]
) -> tuple[LimitsByPart, bool]:
    """The limits that lie well above the noise, and whether every shortcut then fails."""
    right, is_probe = question.parts, question.draw.probe is not None
    limits: LimitsByPart = {}
    all_fail = bool(shortcuts)
    for shortcut, wrong in shortcuts.items():
        # The task's tolerance does not hold on a probe.
        blind, is_narrowed = list(right if is_probe else _blind_parts(question, wrong)), False
        for name in blind:
            distance = gap(right[name], wrong[name]).rms
            if 0 < distance < math.inf and distance >= 2 * (least := noise(question, name)):
                limit = Limit(max(MOST_OF_THE_WAY * distance, least), size_of(right[name]), shortcut)
                limits[name], is_narrowed = min(limit, limits.get(name, limit)), True
        if not is_narrowed and 0 < len(blind) == len(right):
            all_fail &= not is_probe and not _passes(question, wrong, right)
    return limits, all_fail


def _coarse_rounding(question: Question, name: str) -> float:
    return max(question.allowance(name, question.most_exact), question.rounding(name))


def _draw_answers(
    subject: JudgedTask, params: Params, probe: str | None
) -> tuple[Question, dict[str, Parts]]:
    """A question, and the answers to it that ignore its input."""

    def ask(seed: int) -> Question:
        return Question(subject, Draw(params, seed, probe=probe), is_put_to_an_entry=False)

    question = ask(1)
    if probe and not question.is_fit:
        return question, {}
    right = question.parts
    shortcuts = {"zeros": {name: part.new_zeros(()).expand(part.shape) for name, part in right.items()}}

    def distance(other: Parts) -> float:
        return sum(gap(part, right[name]).rms for name, part in other.items())

    count = DRAWS_FOR_FEW if sum(part.numel() for part in right.values()) < FEW_ELEMENTS else 1
    others = [
        {name: part for name, part, _ in paired(ask(2 + n).expected, question.expected)} for n in range(count)
    ]
    shares_memory = any(
        part.numel() and part.data_ptr() == right[name].data_ptr() for name, part in others[0].items()
    )
    if shares_memory and not subject.reuses_memory:
        subject.reuses_memory = True
        return _draw_answers(subject, params, probe)
    other = sorted(others, key=distance)[count // 2] if count > 1 else others[0]
    # Where the shapes follow the seed, no other answer fits. Where the inputs do not, there is no other.
    if other.keys() == right.keys() and (distance(other) or _inputs_vary(subject, params)):
        shortcuts["another input's answer"] = other
    return question, shortcuts


def _inputs_vary(subject: JudgedTask, params: Params) -> bool:
    return not are_equal(*(subject.generate(Draw(params, seed, poisoned=True)) for seed in (1, 2)))


def _blind_parts(question: Question, wrong: Parts) -> Iterator[str]:
    """The parts in which the task's checker hardly tells the wrong answer from the right one."""
    right = question.parts
    yield from (name for name, part in right.items() if is_integral(part) and not gap(part, wrong[name]).rms)
    floats = [name for name, part in right.items() if not is_integral(part)]

    def passes_on_the_way(names: list[str], view: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        viewed = {name: view(part) for name, part in right.items()}
        strayed = {name: _on_the_way(viewed[name], view(wrong[name])) for name in names}
        return _passes(question, viewed | strayed, viewed)

    for names in [[name] for name in floats] if len(floats) <= MOST_PARTS_TRIED_ALONE else [floats]:
        # A tolerance that fails a sample fails the whole, so most cases are cleared at little cost.
        may_pass = question.subject.tolerance is None or passes_on_the_way(names, sample)
        if may_pass and passes_on_the_way(names, lambda part: part):
            yield from names


def _on_the_way(right: torch.Tensor, wrong: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if right.itemsize < 4 else right.dtype
    between = torch.lerp(right.to(dtype), wrong.to(dtype), MOST_OF_THE_WAY)
    # Infinities, such as the logarithm of a masked row, stay as they are.
    return torch.where(between.isnan(), right.to(dtype), between, out=between).to(right.dtype)


def _passes(question: Question, parts: Parts, right: Parts) -> bool:
    """A checker may well raise on an answer that is made up."""
    subject, answer, expected = question.subject, question.answer_with(parts), question.answer_with(right)
    try:
        if subject.tolerance:
            with without_diagnosis():
                return match_strictly(subject.tolerance, question.data, answer, expected).passed
        return subject.check(subject.generate(question.draw), answer).passed
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
