"""Compares an output with the expected one, a piece at a time, so that a large one needs little memory."""

import contextlib
import contextvars
import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from typing_extensions import Self

from kernelcup.correctness.answers import WHOLE, items_of, part_name, pieces, unequal_integers, with_parts
from kernelcup.correctness.excess import worst_excess
from kernelcup.correctness.patterns import ErrorMap, unravel
from kernelcup.model.failure import Cause
from kernelcup.model.run import Accuracy, Mismatch, WrongElement
from kernelcup.tensors.outputs import BadOutput, flatten_output
from kernelcup.tensors.poison import is_unwritten

Reference = Callable[[Any], Any]

_is_only_asked_whether = contextvars.ContextVar("is_only_asked_whether", default=False)


class BrokenReference(Exception):
    """The expected output is unusable, which is the task's fault."""


def require_comparable(answer: object, entry_name: str, reference_name: str) -> None:
    """An entry that returned the same answer must be able to send it to the judge."""
    try:
        flatten_output(answer)
    except BadOutput as error:
        message = f"no {entry_name} can be compared with {reference_name}, since {error}"
        raise BrokenReference(message) from None


class Match(tuple[bool, str]):
    """The `(passed, message)` pair that a checker returns, with what was measured on the way."""

    passed: bool
    message: str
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
        match.passed, match.message = passed, message
        match.accuracy, match.cause, match.mismatch = accuracy or Accuracy(), cause, mismatch
        match.as_published = passed if as_published is None else as_published
        return match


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


ToleranceOfPart = Callable[[str, torch.Tensor], Tolerance]
"""Takes the name of a part, and its expected values."""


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
    is_gradient: Callable[[str], bool] = lambda name: False
    """Takes a part's name. A gradient may be a small difference of large terms, or jump at a kink."""

    def __call__(self, data: Any, output: Any) -> Match:
        return self.compare(data, self.arrange(data, output), self.arrange(data, self.reference(data)))


@contextlib.contextmanager
def without_diagnosis() -> Iterator[None]:
    """Use this where only `passed` is read. On a GPU, loading the kernels of a diagnosis takes 0.2 s."""
    token = _is_only_asked_whether.set(True)
    try:
        yield
    finally:
        _is_only_asked_whether.reset(token)


def match_outputs(
    got: object, expected: object, tolerance: Tolerance | ToleranceOfPart, listed: int = 5, name: str = WHOLE
) -> Match:
    """Matches tensors, or containers of them, part by part."""
    if isinstance(expected, int | float) and isinstance(got, int | float):
        got, expected = (torch.tensor(number, dtype=torch.float64) for number in (got, expected))
    if isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor):
        own = tolerance(name, expected) if callable(tolerance) else tolerance
        return match_tensors(got, expected, own, listed, name)
    if isinstance(expected, str | None) and isinstance(got, str | None) and got == expected:
        return Match(True)
    parts, rights = items_of(got), items_of(expected)
    is_same_kind = isinstance(got, dict) == isinstance(expected, dict)
    if parts is None or rights is None or not is_same_kind or parts.keys() != rights.keys():
        message = f"{name} is {kind_of(got)}, expected {kind_of(expected)}"
        return Match(False, message, cause=Cause.WRONG_STRUCTURE)
    accuracy, objection = Accuracy(), None
    for key, right in rights.items():
        match = match_outputs(parts[key], right, tolerance, listed, part_name(expected, name, key))
        if not match.as_published:
            return match
        accuracy, objection = worst_accuracy(accuracy, match.accuracy), objection if match.passed else match
    return objection or Match(True, accuracy=accuracy)


def match_strictly(check: ToleranceCheck, data: Any, got: Any, expected: Any) -> Match:
    """By the task's tolerance, except that a relative one does not hold for integers."""
    match = check.compare(data, got, expected)
    for name, part, right in unequal_integers(got, expected) if match.passed else ():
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


def kind_of(value: object) -> str:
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
        message = f"{name} is on {got.device}, expected {expected.device}"
        return Match(False, message, cause=Cause.WRONG_DEVICE)
    kinds = {(tensor.is_floating_point(), tensor.is_complex()) for tensor in (got, expected)}
    if len(kinds) > 1 or (tolerance.same_dtype and got.dtype != expected.dtype):
        message = f"{name} has dtype {got.dtype}, expected {expected.dtype}"
        return Match(False, message, cause=Cause.WRONG_DTYPE)
    if expected.dtype == torch.float4_e2m1fn_x2:
        raise BrokenReference("it returns packed FP4, which no tolerance can compare")
    errors = _Errors(got.shape, tolerance, listed)
    for got_piece, expected_piece in pieces(got.detach(), expected.detach()):
        errors.add(got_piece, expected_piece)
    return errors.match(name)


class _Errors:
    """Gathers the errors of one tensor, whose pieces come in index order."""

    def __init__(self, shape: torch.Size, tolerance: Tolerance, listed: int) -> None:
        self._shape, self._tolerance, self._listed = shape, tolerance, listed
        self._places = ErrorMap(shape)
        self._worst: list[WrongElement] = []
        self._seen = self._mismatched = self._not_finite = self._unwritten = 0
        self._used = self._absolute = self._relative = 0.0

    def add(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        tolerance, position = self._tolerance, self._seen
        self._seen += got.numel()
        if not tolerance.either and (used := worst_excess(got, expected, *tolerance[:2])) is not None:
            is_wrong = used > 1 and tolerance.share_required == 1 and _is_only_asked_whether.get()
            if used < 1 or is_wrong:
                self._used = max(self._used, used)
                self._mismatched += is_wrong
                return
        is_narrow = all(tensor.is_floating_point() and tensor.itemsize <= 4 for tensor in (got, expected))
        dtype = torch.complex128 if got.is_complex() else torch.float32 if is_narrow else torch.float64
        wide_got, wide_expected = got.to(dtype), expected.to(dtype)
        error, allowed = (wide_got - wide_expected).abs(), tolerance.allowed(wide_expected)
        if tolerance.either:
            finite_error = error.nan_to_num(0.0, 0.0)
            relative_error = (finite_error / (wide_expected.abs() + 1e-8)).nan_to_num(0.0)
            self._absolute = max(self._absolute, finite_error.max().item())
            self._relative = max(self._relative, relative_error.max().item())
        excess = error / allowed
        # NaN fails this test too, so anything out of the ordinary gets the closer look below.
        if (used := excess.max().item()) < 1:
            self._used = max(self._used, used)
            return

        if wide_expected.isnan().any():
            raise BrokenReference("the reference's output contains NaN")
        # Integers beyond 2**53 can differ and still convert to the same float.
        equal = got == expected if dtype == torch.float64 and got.itemsize == 8 else wide_got == wide_expected
        wrong = ~(equal | (error.isfinite() & (error <= allowed) & (allowed > 0)))
        excess = excess.nan_to_num_(math.inf, math.inf).masked_fill_(equal, 0.0).flatten()
        if count := int(wrong.sum()):
            self._mismatched += count
            self._places.add(wrong, position)
        if tolerance.share_required < 1:
            self._unwritten += int((wrong & is_unwritten(got)).sum())
        self._not_finite += int((wrong & ~wide_got.isfinite()).sum())
        self._used = max(self._used, excess.nan_to_num(posinf=0.0).max().item())
        for index in excess.topk(min(self._listed, count)).indices.tolist():
            element = WrongElement(
                index=unravel(position + index, self._shape),
                got=_for_json(wide_got.flatten()[index].item()),
                expected=_for_json(wide_expected.flatten()[index].item()),
                tolerance_used=times if math.isfinite(times := excess[index].item()) else None,
            )
            self._worst.append(element)

    def match(self, name: str) -> Match:
        either, required, total = self._tolerance.either, self._tolerance.share_required, self._seen
        accuracy = Accuracy(
            tolerance_used=self._used,
            max_absolute_error=self._absolute if either else None,
            max_relative_error=self._relative if either else None,
            share_outside=self._mismatched / max(total, 1) if required < 1 else None,
            share_allowed_outside=round(1 - required, 9) if required < 1 else None,
        )
        as_published = not self._not_finite and total - self._mismatched >= required * total
        if as_published and not self._unwritten:
            return Match(True, accuracy=accuracy)
        mismatch = Mismatch(
            output=name,
            elements=total,
            mismatched=self._mismatched,
            not_finite=self._not_finite,
            worst=tuple(heapq.nlargest(self._listed, self._worst, key=_how_wrong)),
            pattern=self._places.pattern(self._mismatched),
        )
        message = _describe(mismatch, self._tolerance)
        if unwritten := self._unwritten:
            message = f"{unwritten:,} elements were never written, which is no rounding error.\n{message}"
        return Match(False, message, accuracy, mismatch=mismatch, as_published=as_published)


def _how_wrong(element: WrongElement) -> float:
    return math.inf if element.tolerance_used is None else element.tolerance_used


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
