"""What a task must refuse: answers that are made from the right one, and kernels made from the reference."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from kernelcup.correctness.match import Reference
from kernelcup.correctness.probes import measurements_in

PART = 8
# Fewer elements than this may all be near zero by chance.
LEAST_ZEROED = 16
# Of a deep model's operations, this many are left out, one at a time.
MOST_LEFT_OUT = 6
# Leaving out an operation that only moves or converts values would make no other function.
_ONLY_MOVES = re.compile("__get|clone|contiguous|copy|detach|expand|flatten|float|like|reshape|view")

Answers = Iterator[tuple[str, Any]]
"""Each has a description, and is made only when it is wanted, since an output may take gigabytes."""
Spoiler = Callable[[torch.Tensor], Iterator[tuple[str, torch.Tensor]]]


Mutant = Callable[[Reference, Any], Any]
"""Takes a reference and its inputs, and answers as a wrong kernel would."""


def wrong_kernels(reference: Reference, data: Any, most_left_out: int = MOST_LEFT_OUT) -> dict[str, Mutant]:
    """The reference with one of its operations left out, or reading half of its input twice."""
    with _LeavingOut(None) as listing:
        reference(data)
    names, last = listing.operations, len(listing.operations) - 1
    spread = (round(step * last / (most_left_out - 1)) for step in range(most_left_out))
    numbers = range(len(names)) if len(names) <= most_left_out else spread
    kernels: dict[str, Mutant] = {
        f"leaves out operation {n + 1}, `{names[n]}`": partial(_without, n) for n in numbers
    }
    return kernels | ({"reads half of its input twice": _reading_half} if measurements_in(data) else {})


def _without(number: int, reference: Reference, data: Any) -> Any:
    with _LeavingOut(number):
        return reference(data)


def _reading_half(reference: Reference, data: Any) -> Any:
    first = measurements_in(data)[0]
    along_longest = first.movedim(first.shape.index(max(first.shape)), 0)
    half = len(along_longest) // 2
    along_longest[half : 2 * half] = along_longest[:half].clone()
    return reference(data)


class _LeavingOut(TorchFunctionMode):
    """Lists the operations whose result is like their first argument, and so could be left out unnoticed."""

    def __init__(self, number: int | None) -> None:
        super().__init__()
        self.operations: list[str] = []
        self._number = number

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), args[0] if args else None
        if not isinstance(given, torch.Tensor) or not given.is_floating_point() or _ONLY_MOVES.search(name):
            return func(*args, **(kwargs or {}))
        is_left_out = len(self.operations) == self._number
        # The operation may work in place, and only its result shows whether it counts.
        unchanged = given.clone() if is_left_out else given
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (given.shape, given.dtype):
            return result
        self.operations.append(name)
        return unchanged if is_left_out else result


def zeros(expected: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.zeros_like, expected)


def constants(expected: Any) -> Answers:
    yield "ones", tree_map_only(torch.Tensor, torch.ones_like, expected)
    yield "the mean", tree_map_only(torch.Tensor, lambda part: torch.full_like(part, _mean(part)), expected)


def echoes(expected: Any, inputs: list[torch.Tensor]) -> Answers:
    shapes = {getattr(leaf, "shape", None) for _, leaf in tree_flatten_with_path(expected)[0]}
    # Packed FP4 cannot be converted to anything.
    for number, given in enumerate(inputs, 1):
        if given.shape in shapes and given.dtype != torch.float4_e2m1fn_x2:
            yield f"input tensor {number}", _echoing(expected, given)


def each_output(expected: Any, spoil: Spoiler) -> Answers:
    """One output at a time is spoilt, and the others are right."""
    leaves, structure = tree_flatten_with_path(expected)
    for number, (path, leaf) in enumerate(leaves):
        if isinstance(leaf, torch.Tensor | int | float) and (right := _as_tensor(leaf)).numel():
            for how, wrong in spoil(right):
                if not torch.equal(wrong, right):
                    parts = [part for _, part in leaves]
                    parts[number] = wrong.view(leaf.dtype) if isinstance(leaf, torch.Tensor) else wrong.item()
                    yield f"the output{keystr(path)} with {how}", structure.unflatten(parts)


def wholly(right: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if right.numel() >= LEAST_ZEROED:
        yield "zeros throughout", torch.zeros_like(right)
    yield "nonsense throughout", _nonsense(right)


def zeroed_in_part(right: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if (count := right.numel() // PART) < LEAST_ZEROED:
        return
    for end, part in (("first", slice(count)), ("last", slice(-count, None))):
        wrong = right.clone(memory_format=torch.contiguous_format)
        wrong.view(-1)[part] = 0
        yield f"zeros in its {end} eighth", wrong
    if right.dim() > 1 and (columns := right.shape[-1] // PART):
        wrong = right.clone()
        wrong[..., -columns:] = 0
        yield "zeros in the last eighth of each row", wrong


def wrong_at_an_edge(right: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Where a kernel's masks go wrong."""
    if right.dim():
        for edge, index in (("row", (-1,) * max(right.dim() - 1, 1)), ("column", (..., -1))):
            wrong = right.clone()
            wrong[index] = _nonsense(right[index])
            yield f"nonsense in its last {edge if right.dim() > 1 else 'element'}", wrong


def _as_tensor(leaf: torch.Tensor | float) -> torch.Tensor:
    if not isinstance(leaf, torch.Tensor):
        return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
    # Few operators know fp8 or FP4, so those are spoilt as bytes.
    return leaf.detach().view(torch.uint8 if leaf.is_floating_point() and leaf.itemsize == 1 else leaf.dtype)


def _nonsense(right: torch.Tensor) -> torch.Tensor:
    if not (right.is_floating_point() or right.is_complex()):
        # A checker may use them as indices, and one out of range would end its CUDA context.
        return (right == 0).to(right.dtype)
    largest = right.abs().nan_to_num(0.0, 0.0).max().item()
    return torch.full_like(right, -min(4 * largest + 1, torch.finfo(right.dtype).max))


def _echoing(expected: Any, given: torch.Tensor) -> Any:
    return tree_map_only(
        torch.Tensor, lambda part: given.to(part) if part.shape == given.shape else part, expected
    )


def _mean(part: torch.Tensor) -> float:
    # The mean of one number is the answer itself, which proves nothing.
    if part.numel() <= 1 or part.is_complex():
        return 1.0
    return part.double().nan_to_num_(0.0, 0.0, 0.0).mean().item()
