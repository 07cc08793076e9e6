"""Proves a task sound: its inputs follow the seed, and its checker tells right from wrong."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kernelcup.correctness import mutants
from kernelcup.correctness.answers import is_integral, parts_of, with_parts
from kernelcup.correctness.exact import Draw, Question
from kernelcup.correctness.probes import USUAL_PROBES, UnfitProbe
from kernelcup.correctness.rules import same_function
from kernelcup.judge.problem import Problem
from kernelcup.judge.seeds import Seeds
from kernelcup.model.failure import Rejection
from kernelcup.model.task import Params
from kernelcup.protocol.jobs import Audited, Finding
from kernelcup.tensors.inputs import are_equal, flatten_inputs

NARROW_DTYPES = (torch.bfloat16, torch.float16)


class Auditor:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._seeds = problem, Seeds(seed)
        self._findings: list[Finding] = []
        self._answered: list[tuple[Draw, set[torch.dtype]]] = []

    def examine(self, params: Params) -> None:
        bits = self._problem.seed_bits(params)
        # Unpoisoned, an output buffer among the inputs would differ from one draw to the next.
        draw, other = (Draw(params, self._seeds.draw(bits=bits), poisoned=True) for _ in range(2))
        self._findings += self._examine(draw, other)

    def conclusion(self) -> Audited:
        """A task accepts a kernel only if all of its cases do, so the wrong kernels are tried last."""
        findings, notes = [*self._findings, *self._narrow_dtypes()], []
        if draws := [draw for draw, _ in self._answered]:
            wrong, unexercised = self._accepted_kernels(draws)
            detail = f"it accepts a kernel that {', and one that '.join(wrong)}" if wrong else ""
            findings.append(Finding(draws[0].params, "the wrong kernels fail", not wrong, detail))
            notes = [
                f"The task accepts a kernel that {mutant}, since its inputs never show the difference. "
                f"The probe `{probe}` does. Unless entries may count on that, widen the inputs or use probes."
                for mutant, probe in unexercised.items()
            ]
        return Audited(findings, notes)

    def _examine(self, draw: Draw, other: Draw) -> Iterator[Finding]:
        problem, params, generate = self._problem, draw.params, self._problem.generate

        def fails(name: str, *answers: Iterable[tuple[str, Any]]) -> Finding:
            accepted = (what for some in answers for what, answer in some if self._passes(draw, answer))
            first = next(accepted, None)
            return Finding(
                params, f"{name} fails", not first, f"the checker accepts {first}" if first else ""
            )

        yield Finding(params, "one seed gives one input", are_equal(generate(draw), generate(draw)))
        yield Finding(
            params, "another seed gives another input", not are_equal(generate(draw), generate(other))
        )
        if not problem.has_reference:
            yield Finding(params, "the reference exists", False, "reference.py does not define `ref_kernel`")
            return
        expected = problem.reference(generate(draw))
        exact = self._exact_answer(draw)
        yield (finite := _finiteness(params, expected, exact))
        if not finite.passed:
            return
        own = problem.check(generate(draw), expected)
        yield Finding(params, "the reference passes its own check", *own)
        if own.passed:
            self._answered.append((draw, {part.dtype for part in parts_of(expected).values()}))
        if own.passed and exact is not None:
            yield _own_error(problem, params, generate(draw), exact)
        del exact
        yield fails("an output of zeros", [("it", mutants.zeros(expected))])
        yield fails("a constant", mutants.constants(expected))
        yield fails("an echoed input", mutants.echoes(expected, flatten_inputs(generate(draw))[1]))
        yield fails("another seed's answer", [("it", problem.reference(generate(other)))])
        yield fails("one wrong output", mutants.each_output(expected, mutants.wholly))
        # A rule that lets a share of the elements miss is meant to let an edge go.
        spoilers = [mutants.zeroed_in_part]
        spoilers += [] if own.accuracy.share_allowed_outside else [mutants.wrong_at_an_edge]
        yield fails("a partly wrong output", *(mutants.each_output(expected, spoil) for spoil in spoilers))

    def _exact_answer(self, draw: Draw) -> Any:
        question = Question(self._problem, draw, is_put_to_an_entry=False)
        return question.answer_with(question.credible_fp64) if question.credible_fp64 else None

    def _passes(self, draw: Draw, answer: Any) -> bool:
        """Uses the task's own checker, since its author should learn of a hole that the judge closes."""
        try:
            return self._problem.check(self._problem.generate(draw), answer).passed
        except Rejection:
            return False

    def _narrow_dtypes(self) -> Iterator[Finding]:
        """A tolerance that is made for a task's narrow cases lets its wide ones be computed as narrowly."""
        used = {dtype for _, dtypes in self._answered for dtype in dtypes}
        narrow = next((dtype for dtype in NARROW_DTYPES if dtype in used), None)
        for draw, dtypes in self._answered:
            if narrow and dtypes & {torch.float32, torch.float64} and not dtypes & {*NARROW_DTYPES}:
                expected = self._problem.reference(self._problem.generate(draw))
                floats = {name: part for name, part in parts_of(expected).items() if not is_integral(part)}
                rounded = {name: part.to(narrow).to(part.dtype) for name, part in floats.items()}
                if not all(torch.equal(rounded[name], part) for name, part in floats.items()):
                    passes = self._passes(draw, with_parts(expected, rounded))
                    detail = (
                        f"the checker accepts it in {narrow}. Give `rtol` and `atol` a value for each dtype"
                    )
                    yield Finding(
                        draw.params, "a wide case fails in a narrow dtype", not passes, detail * passes
                    )

    def _accepted_kernels(self, draws: list[Draw]) -> tuple[list[str], dict[str, str]]:
        """The mutants that pass and are another function: on the task's own inputs, and only on a probe."""
        problem = self._problem
        kernels = mutants.wrong_kernels(problem.spare_reference(), problem.generate(draws[0]))
        wrong: set[str] = set()
        for draw in draws:
            for probe in (None, *problem.survey(draw.params).probes) if kernels else ():
                for name, question, answer in self._answers(kernels, draw._replace(probe=probe)):
                    if answer is None or not problem.accepts(question, answer):
                        del kernels[name]
                    elif not probe and _differs(question, answer):
                        wrong.add(name)
        unexercised: dict[str, str] = {}
        # Where the task has not asked for probes, its reference may end the GPU's context on one.
        with contextlib.suppress(UnfitProbe):
            for probe in () if problem.task.probes else USUAL_PROBES:
                rest = {
                    name: kernel for name, kernel in kernels.items() if name not in {*wrong, *unexercised}
                }
                for name, question, answer in self._answers(rest, draws[0]._replace(probe=probe)):
                    if answer is not None and _differs(question, answer):
                        unexercised[name] = probe
        return [name for name in kernels if name in wrong], unexercised

    def _answers(self, kernels: dict[str, mutants.Mutant], draw: Draw) -> Iterator[tuple[str, Question, Any]]:
        """The answer is None if the mutant cannot run, which a real kernel would notice too."""
        for name, kernel in list(kernels.items()):
            question = Question(self._problem, draw, is_put_to_an_entry=False)
            if draw.probe and not question.is_fit:
                return
            try:
                answer = kernel(self._problem.spare_reference(), self._problem.generate(draw))
            except Exception:
                answer = None
            yield name, question, answer


def _differs(question: Question, answer: Any) -> bool:
    return not same_function(question, question.arranged(answer)).passed


def _finiteness(params: Params, expected: Any, exact: Any) -> Finding:
    """An infinity that fp64 gives too is meant, as is the logarithm of a row that is masked out."""
    if any(part.isnan().any() for part in _floats(expected)):
        return Finding(params, "the reference is finite", False, "it holds NaN")
    infinities = _infinities(expected)
    if infinities and exact is not None and infinities > _infinities(exact):
        return Finding(params, "the reference is finite", False, "it overflows, where fp64 does not")
    return Finding(params, "the reference has no NaN" if infinities else "the reference is finite", True)


def _own_error(problem: Problem, params: Params, data: Any, exact: Any) -> Finding:
    match = problem.check(data, exact)
    used = match.accuracy.tolerance_used
    size = f" {used:.3g} times over" if used else ""
    detail = "" if match.passed else f"the reference's own error exceeds the tolerance{size}"
    return Finding(params, "the tolerance covers the reference's own error", match.passed, detail, used)


def _floats(answer: Any) -> Iterator[torch.Tensor]:
    floats = (part for part in parts_of(answer).values() if part.is_floating_point())
    return (part.float() if part.itemsize == 1 else part for part in floats)


def _infinities(answer: Any) -> int:
    return sum(int(part.isinf().count_nonzero()) for part in _floats(answer))
