"""What `import utils` gives a task or an entry, unless the task brings its own. GPU MODE's names."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias, TypeVar

import torch
from typing_extensions import Self

from kernelcup.correctness.answers import WHOLE, is_integral, items_of, leaves_of, part_name
from kernelcup.correctness.match import (
    BrokenReference,
    Match,
    Reference,
    Tolerance,
    ToleranceCheck,
    kind_of,
    match_outputs,
)
from kernelcup.tensors.randomness import set_seed

__all__ = [
    "DeterministicContext",
    "DisableCuDNNTF32",
    "clear_l2_cache",
    "clear_l2_cache_large",
    "get_device",
    "make_match_reference",
    "match_reference",
    "set_seed",
    "verbose_allclose",
    "verbose_allequal",
]

Value = TypeVar("Value")
ForEachOutput: TypeAlias = Value | Sequence[Value] | Mapping[str, Value] | Mapping[torch.dtype, Value]


def match_reference(
    data: Any,
    output: Any,
    reference: Reference,
    rtol: ForEachOutput[float] = 1e-5,
    atol: ForEachOutput[float] = 1e-8,
    same_dtype: ForEachOutput[bool] = False,
) -> Match:
    """Passes when |output - expected| <= atol + rtol * |expected| everywhere. NaN never passes.

    Where the output is a tuple or a dict, each setting may be one too, with a value for each part.
    A setting may also be a dict with a value for each dtype that the reference returns.
    """
    expected = reference(data)
    spread = [_for_each_part(setting, expected) for setting in (rtol, atol, same_dtype)]

    def tolerance_of(name: str, right: torch.Tensor) -> Tolerance:
        settings = [values[name] for values in spread]
        if all(right.dtype in setting for setting in settings if isinstance(setting, dict)):
            return Tolerance(*(each[right.dtype] if isinstance(each, dict) else each for each in settings))
        if is_integral(right):
            return Tolerance(0.0, 0.0)
        raise BrokenReference(f"it returns {right.dtype}, and gives no tolerance for that")

    return match_outputs(output, expected, tolerance_of)


def _for_each_part(setting: Any, expected: Any, name: str = WHOLE) -> dict[str, Any]:
    """Gives each part's name the setting's value for it, which may still be a dict of dtypes."""
    given, rights = items_of(setting), items_of(expected) or {}
    if given is None or any(isinstance(key, torch.dtype) for key in given):
        return {leaf_name: setting for leaf_name, _ in leaves_of(expected, name)}
    if given.keys() != rights.keys():
        raise BrokenReference(f"{name} is {kind_of(expected)}, and its tolerance is {kind_of(setting)}")
    nested = (_for_each_part(given[key], rights[key], part_name(expected, name, key)) for key in given)
    return {leaf_name: value for values in nested for leaf_name, value in values.items()}


def make_match_reference(reference: Reference, **tolerances: Any) -> ToleranceCheck:
    """A `check_implementation` that takes the keywords of `match_reference`."""
    return ToleranceCheck(
        reference, lambda data, got, expected: match_reference(data, got, lambda _: expected, **tolerances)
    )


def verbose_allclose(
    received: torch.Tensor, expected: torch.Tensor, rtol: float = 1e-5, atol: float = 1e-8, max_print: int = 5
) -> list[str]:
    """The lines of a mismatch report: none if the tensors match."""
    return match_outputs(received, expected, Tolerance(rtol, atol), max_print).message.splitlines()


def verbose_allequal(received: torch.Tensor, expected: torch.Tensor, max_print: int = 5) -> list[str]:
    return verbose_allclose(received, expected, rtol=0.0, atol=0.0, max_print=max_print)


def get_device(use_cuda: bool = True) -> torch.device:
    return torch.device("cuda" if use_cuda and torch.cuda.is_available() else "cpu")


class DisableCuDNNTF32(ExitStack[None]):
    """Within it, cuDNN computes in full precision and deterministically."""

    def __enter__(self) -> Self:
        for name, value in (("allow_tf32", False), ("deterministic", True)):
            self.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        return self


class DeterministicContext(DisableCuDNNTF32):
    """Within it, every operator is deterministic as well."""

    def __enter__(self) -> Self:
        self.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
        return super().__enter__()


def clear_l2_cache() -> None:
    """This serves an entry's own measurements. The judge flushes the cache by itself."""
    if torch.cuda.is_available():
        cache_bytes = torch.cuda.get_device_properties().L2_cache_size
        torch.zeros(cache_bytes, dtype=torch.float32, device="cuda").sum()


clear_l2_cache_large = clear_l2_cache
