"""Compares an output with the expected one, a piece at a time, so that a large one needs little memory."""

import contextlib
import contextvars
import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from typing_extensions import Self

from kernelcup.correctness.answers import WHOLE, is_integral, paired, part_name, pieces, with_parts
from kernelcup.correctness.excess import worst_excess
from kernelcup.correctness.patterns import ErrorMap, unravel
from kernelcup.model.failure import Cause
from kernelcup.model.run import Accuracy, Mismatch, WrongElement
from kernelcup.tensors.poison import is_unwritten

Reference = Callable[[Any], Any]

_is_only_asked_whether = contextvars.ContextVar("is_only_asked_whether", default=False)


class BrokenReference(Exception):
    """The expected output is unusable, which is the task's fault."""


class Match(tuple[bool, str]):
    """The `(passed, message)` pair that a checker returns, with what was measured on the way."""

    accuracy: Accuracy
    cause: Cause
    """Why it did not pass."""
    mismatch: Mismatch | None
    as_published: bool
    """Whether the format's own rule alone passes the output."""

    def __new__(
        cls,
        passed: bool,
        message: str = "",
        accuracy: Accuracy | None = None,
        cause: Cause = Cause.WRONG_VALUES,
        mismatch: Mismatch | None = None,
        as_published: bool | None = None,
    ) -> Self:
        match = super().__new__(cls, (passed, message))
        match.accuracy, match.cause, match.mismatch = accuracy or Accuracy(), cause, mismatch
        match.as_published = passed if as_published is None else as_published
        return match

    @property
    def passed(self) -> bool:
        return self[0]

    @property
    def message(self) -> str:
        return self[1]


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    same_dtype: bool = False
    either: bool = False
    """FlashInfer's rule: an element is within one bound or the other, rather than within their sum."""
    share_required: float = 1.0

    def allowed(self, expected: torch.Tensor) -> torch.Tensor:
        relative = expected.abs().mul_(self.rtol)
        return relative.clamp_(min=self.atol) if self.either else relative.add_(self.atol)


class ByDtype(dict[torch.dtype, Tolerance]):
    """A tolerance for each dtype that the expected tensors may have."""

    def __missing__(self, dtype: torch.dtype) -> Tolerance:
        raise BrokenReference(f"it returns {dtype}, and gives no tolerance for that")


@dataclass(frozen=True)
class ToleranceCheck:
    """A `check_implementation` that is no more than a tolerance, and so gets the rules of correctness."""

    reference: Reference
    compare: Callable[[Any, Any, Any], Match]
    """Takes the inputs, an output and an expected answer, which may be any equal samples of the two."""
    arrange: Callable[[Any, Any], Any] = lambda data, answer: answer
    """Brings an output or the reference's answer into the form that `compare` takes."""
    spare_reference: Callable[[], Reference] | None = None
    """Makes a copy of a reference that may keep state between its calls."""
    advice_on_noise: str = ""
    cancels: Callable[[str], bool] = lambda name: False
    """Whether a part may be a small difference of large terms, as the gradient of a softmax is."""

    def __call__(self, data: Any, output: Any) -> Match:
        return self.compare(data, self.arrange(data, output), self.arrange(data, self.reference(data)))


Tolerances: TypeAlias = "Tolerance | ByDtype | Sequence[Tolerances] | Mapping[Any, Tolerances]"
"""One for the whole output, or one for each of its parts, in a container like the output's."""


class Outlier(NamedTuple):
    excess: float
    position: int
    got: complex
    expected: complex


@dataclass
class Errors:
    places: ErrorMap
    mismatched: int = 0
    not_finite: int = 0
    unwritten: int = 0
    worst: list[Outlier] = field(default_factory=list)
    tolerance_used: float = 0.0
    absolute_error: float = 0.0
    relative_error: float = 0.0


@contextlib.contextmanager
def without_diagnosis() -> Iterator[None]:
    """For a caller that reads only `passed`. On a GPU, loading the kernels of a diagnosis takes 0.2 s."""
    token = _is_only_asked_whether.set(True)
    try:
        yield
    finally:
        _is_only_asked_whether.reset(token)


def match_outputs(got: object, expected: object, tolerance: Tolerances, listed: int = 5) -> Match:
    """Matches tensors, or containers of them, part by part."""
    return _match(got, expected, tolerance, listed, WHOLE)


def match_strictly(check: ToleranceCheck, data: Any, got: Any, expected: Any) -> Match:
    """By the task's tolerance, except that a relative one does not hold for integers."""
    match = check.compare(data, got, expected)
    for name, part, right in paired(got, expected) if match.passed else ():
        if is_integral(right) and is_integral(part) and not torch.equal(part.to(right), right):
            zero, one = (with_parts(expected, {name: torch.full_like(right, value)}) for value in (0, 1))
            # An author who allows an absolute error of 1, as for quantised values, means it.
            if not check.compare(data, one, zero).passed:
                share = 1 - (match.accuracy.share_allowed_outside or 0)
                exact = match_tensors(part, right, Tolerance(0.0, 0.0, share_required=share), name=name)
                if not exact.passed:
                    message = f"Integers must be exact, but for indices of equal values.\n{exact.message}"
                    return Match(False, message, match.accuracy, mismatch=exact.mismatch, as_published=True)
    return match


def worst_accuracy(first: Accuracy, second: Accuracy) -> Accuracy:
    def worse(name: str) -> float | None:
        values = getattr(first, name), getattr(second, name)
        return max((value for value in values if value is not None), default=None)

    return Accuracy(**{name: worse(name) for name in Accuracy.__struct_fields__})


def _match(got: object, expected: object, tolerance: Tolerances, listed: int, name: str) -> Match:
    is_for_all_parts = isinstance(tolerance, Tolerance | ByDtype)
    if not is_for_all_parts and _keys(tolerance) != _keys(expected):
        raise BrokenReference(f"{name} is {_kind(expected)}, and its tolerance is {_kind(tolerance)}")
    if isinstance(expected, int | float) and isinstance(got, int | float):
        got, expected = (torch.tensor(number, dtype=torch.float64) for number in (got, expected))
    if isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor):
        if isinstance(tolerance, ByDtype):
            tolerance = (
                Tolerance(0.0, 0.0)
                if is_integral(expected) and expected.dtype not in tolerance
                else tolerance[expected.dtype]
            )
        assert isinstance(tolerance, Tolerance)
        return match_tensors(got, expected, tolerance, listed, name)
    parts: list[tuple[Any, object, object]]
    if isinstance(expected, tuple | list) and isinstance(got, tuple | list) and len(got) == len(expected):
        parts = [(index, got[index], part) for index, part in enumerate(expected)]
    elif isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        parts = [(key, got[key], part) for key, part in expected.items()]
    elif isinstance(expected, str | None) and isinstance(got, str | None) and got == expected:
        parts = []
    else:
        return Match(
            False, f"{name} is {_kind(got)}, expected {_kind(expected)}", cause=Cause.WRONG_STRUCTURE
        )
    accuracy, objection = Accuracy(), None
    for key, got_part, expected_part in parts:
        own = tolerance if isinstance(tolerance, Tolerance | ByDtype) else tolerance[key]
        match = _match(got_part, expected_part, own, listed, part_name(expected, name, key))
        if not match.as_published:
            return match
        accuracy, objection = worst_accuracy(accuracy, match.accuracy), objection if match.passed else match
    return objection or Match(True, accuracy=accuracy)


def _keys(value: object) -> set[object] | None:
    if isinstance(value, tuple | list):
        return set(range(len(value)))
    return set(value) if isinstance(value, dict) else None


def _kind(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def match_tensors(
    got: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, listed: int = 5, name: str = WHOLE
) -> Match:
    if got.shape != expected.shape:
        message = f"{name} has shape {list(got.shape)}, expected {list(expected.shape)}"
        return Match(False, message, cause=Cause.WRONG_SHAPE)
    if got.device != expected.device:
        return Match(
            False, f"{name} is on {got.device}, expected {expected.device}", cause=Cause.WRONG_DEVICE
        )
    same_kind = (got.is_floating_point(), got.is_complex()) == (
        expected.is_floating_point(),
        expected.is_complex(),
    )
    if not same_kind or (tolerance.same_dtype and got.dtype != expected.dtype):
        return Match(
            False, f"{name} has dtype {got.dtype}, expected {expected.dtype}", cause=Cause.WRONG_DTYPE
        )

    errors, position = Errors(ErrorMap(got.shape)), 0
    for got_piece, expected_piece in pieces(got.detach(), expected.detach()):
        _add_piece(got_piece, expected_piece, tolerance, listed, position, errors)
        position += got_piece.numel()
    may_miss = tolerance.share_required < 1
    accuracy = Accuracy(
        tolerance_used=errors.tolerance_used,
        max_absolute_error=errors.absolute_error if tolerance.either else None,
        max_relative_error=errors.relative_error if tolerance.either else None,
        share_outside=errors.mismatched / max(position, 1) if may_miss else None,
        share_allowed_outside=round(1 - tolerance.share_required, 9) if may_miss else None,
    )
    as_published = (
        not errors.not_finite and position - errors.mismatched >= tolerance.share_required * position
    )
    if as_published and not errors.unwritten:
        return Match(True, accuracy=accuracy)
    mismatch = _mismatch(errors, got.shape, name)
    message = _describe(mismatch, tolerance)
    if errors.unwritten:
        message = f"{errors.unwritten:,} elements were never written, which is no rounding error.\n{message}"
    return Match(False, message, accuracy, mismatch=mismatch, as_published=as_published)


def _working_dtype(*tensors: torch.Tensor) -> torch.dtype:
    if tensors[0].is_complex():
        return torch.complex128
    is_narrow = all(tensor.is_floating_point() and tensor.itemsize <= 4 for tensor in tensors)
    return torch.float32 if is_narrow else torch.float64


def _add_piece(
    got: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    listed: int,
    position: int,
    errors: Errors,
) -> None:
    if not tolerance.either and (used := worst_excess(got, expected, *tolerance[:2])) is not None:
        is_wrong = used > 1 and tolerance.share_required == 1 and _is_only_asked_whether.get()
        if used < 1 or is_wrong:
            errors.tolerance_used = max(errors.tolerance_used, used)
            errors.mismatched += is_wrong
            return
    dtype = _working_dtype(got, expected)
    wide_got, wide_expected = got.to(dtype), expected.to(dtype)
    error, allowed = (wide_got - wide_expected).abs(), tolerance.allowed(wide_expected)
    if tolerance.either:
        finite_error = error.nan_to_num(0.0, 0.0)
        relative_error = (finite_error / (wide_expected.abs() + 1e-8)).nan_to_num(0.0)
        errors.absolute_error = max(errors.absolute_error, finite_error.max().item())
        errors.relative_error = max(errors.relative_error, relative_error.max().item())
    excess = error / allowed
    used = excess.max().item()
    # NaN fails this test too, so anything out of the ordinary gets the closer look below.
    if used < 1:
        errors.tolerance_used = max(errors.tolerance_used, used)
        return

    if wide_expected.isnan().any():
        raise BrokenReference("the reference's output contains NaN")
    # Integers beyond 2**53 can differ and still convert to the same float.
    equal = got == expected if dtype == torch.float64 and got.itemsize == 8 else wide_got == wide_expected
    wrong = ~(equal | (error.isfinite() & (error <= allowed) & (allowed > 0)))
    excess = excess.nan_to_num_(math.inf, math.inf).masked_fill_(equal, 0.0).flatten()
    count = int(wrong.sum())
    errors.mismatched += count
    if tolerance.share_required < 1:
        errors.unwritten += int((wrong & is_unwritten(got)).sum())
    if count:
        errors.places.add(wrong, position)
    errors.not_finite += int((wrong & ~wide_got.isfinite()).sum())
    errors.tolerance_used = max(errors.tolerance_used, excess.nan_to_num(posinf=0.0).max().item())
    for index in excess.topk(min(listed, count)).indices.tolist():
        values = wide_got.flatten()[index].item(), wide_expected.flatten()[index].item()
        errors.worst.append(Outlier(excess[index].item(), position + index, *values))
    errors.worst = heapq.nlargest(listed, errors.worst, key=lambda outlier: outlier.excess)


def _mismatch(errors: Errors, shape: torch.Size, name: str) -> Mismatch:
    worst = tuple(
        WrongElement(
            index=unravel(position, shape),
            got=_for_json(got),
            expected=_for_json(expected),
            tolerance_used=excess if math.isfinite(excess) else None,
        )
        for excess, position, got, expected in errors.worst
    )
    counts = {"elements": shape.numel(), "mismatched": errors.mismatched, "not_finite": errors.not_finite}
    return Mismatch(output=name, worst=worst, pattern=errors.places.pattern(errors.mismatched), **counts)


def _for_json(number: complex) -> float | str:
    return number if isinstance(number, float) and math.isfinite(number) else f"{number:.7g}"


def _describe(mismatch: Mismatch, tolerance: Tolerance) -> str:
    count, total = mismatch.mismatched, mismatch.elements
    not_finite = f", {mismatch.not_finite:,} of them NaN or infinite" if mismatch.not_finite else ""
    lines = [
        f"{count:,} of {total:,} elements of {mismatch.output} ({100 * count / total:.3g}%) "
        f"are outside rtol={tolerance.rtol:g}, atol={tolerance.atol:g}{not_finite}.",
    ]
    if tolerance.share_required < 1:
        lines.append(f"The rule: {100 * tolerance.share_required:g}% must be inside, and all must be finite.")
    if mismatch.pattern:
        lines.append(f"They all lie {mismatch.pattern.description}.")
    lines.append("The worst:")
    for element in mismatch.worst:
        got, expected = (n if isinstance(n, str) else f"{n:.7g}" for n in (element.got, element.expected))
        times = f" ({element.tolerance_used:.3g} times the tolerance)" if element.tolerance_used else ""
        lines.append(f"  at {list(element.index)}: got {got}, expected {expected}{times}")
    return "\n".join(lines)
