"""Proves a task sound: its inputs follow the seed, and its checker tells right from wrong."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelcup.correctness import mutants
from kernelcup.judge.problem import Problem
from kernelcup.model.task import Params
from kernelcup.protocol.jobs import Finding
from kernelcup.tensors.inputs import flatten_inputs


def audit_case(problem: Problem, params: Params, seed: int, other_seed: int) -> Iterator[Finding]:
    def draw(seed: int = seed) -> Any:
        # Unpoisoned, an output buffer among the inputs would differ from one draw to the next.
        return problem.generate(params, seed, poisoned=True)

    def fails(name: str, *answers: Iterable[tuple[str, Any]]) -> Finding:
        accepted = (what for some in answers for what, answer in some if problem.accepts(draw(), answer))
        first = next(accepted, None)
        return Finding(params, f"{name} fails", not first, f"the checker accepts {first}" if first else "")

    yield Finding(params, "one seed gives one input", _are_equal(draw(), draw()))
    yield Finding(params, "another seed gives another input", not _are_equal(draw(), draw(other_seed)))
    if not problem.has_reference:
        yield Finding(params, "the reference exists", False, "reference.py does not define `ref_kernel`")
        return

    expected = problem.reference(draw())
    exact = problem.exact_answer(draw(), expected)
    yield (finite := _finiteness(params, expected, exact))
    if not finite.passed:
        return
    own = problem.check(draw(), expected)
    yield Finding(params, "the reference passes its own check", *own)
    if own.passed and exact is not None:
        yield _own_error(problem, params, draw(), exact)
    del exact

    yield fails("an output of zeros", [("it", mutants.zeros(expected))])
    yield fails("a constant", mutants.constants(expected))
    yield fails("an echoed input", mutants.echoes(expected, flatten_inputs(draw())[1]))
    yield fails("another seed's answer", [("it", problem.reference(draw(other_seed)))])
    yield fails("one wrong output", mutants.each_output(expected, mutants.wholly))
    # A rule that lets a share of the elements miss is meant to let an edge go.
    spoilers = [mutants.zeroed_in_part]
    spoilers += [] if own.accuracy.share_allowed_outside else [mutants.wrong_at_an_edge]
    yield fails("a partly wrong output", *(mutants.each_output(expected, spoil) for spoil in spoilers))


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
    for part in tree_leaves(answer):
        if (
            isinstance(part, torch.Tensor)
            and part.is_floating_point()
            and part.dtype != torch.float4_e2m1fn_x2
        ):
            yield part.float() if part.itemsize == 1 else part


def _infinities(answer: Any) -> int:
    return sum(int(part.isinf().count_nonzero()) for part in _floats(answer))


def _are_equal(first: Any, second: Any) -> bool:
    (first_rest, first_tensors), (second_rest, second_tensors) = flatten_inputs(first), flatten_inputs(second)
    return first_rest == second_rest and all(
        torch.equal(_as_bytes(one), _as_bytes(other))
        for one, other in zip(first_tensors, second_tensors, strict=True)
    )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    as_integers = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
    return as_integers.contiguous().flatten().view(torch.uint8)
