"""Turns the inputs of a case into those of a trial, on which the usual bugs of kernels show."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from kernelcup.correctness.answers import Named, Parts, gap, is_integral, is_wide_float, parts_of, size_of
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.formats.functions import calls
from kernelcup.formats.functions.calls import INCOMING, Answer, Call, Repetition, repeated
from kernelcup.formats.functions.cases import LEAST_SIZE, TRANSPOSED, odd_size
from kernelcup.model.failure import Cause, Rejection

# Rows stay aligned to 16 bytes, as TMA needs, and Triton compiles nothing anew for such a stride.
GAP_ELEMENTS = 16
INT32_ELEMENTS = 1 << 31
# A part follows a power of the repetitions if it lies within this share of its size.
MOST_DEVIATION = 0.01


def strided(call: Call, layout: str) -> Call:
    """The same values, in memory with gaps. Parameters stay, since no model holds strided ones."""
    spread = _transposed if layout == TRANSPOSED else _rows_apart
    changed = {name: spread(tensor) for name, tensor in call.inputs.items() if tensor.dim()}
    return replace(call, tensors=call.tensors | changed, is_strided=True)


def trimmed(call: Call) -> Call:
    """For inputs whose sizes are no keys of the case. Each axis of an even length is cut to an odd one."""
    inputs = call.inputs
    if not all(tensor.is_floating_point() for tensor in inputs.values()) or _may_be_sizes(call):
        raise Rejection(Cause.DECLINED, "No size is a key of `cases`, and an integer may depend on one.")
    fixed = {size for name, tensor in call.tensors.items() if name not in inputs for size in tensor.shape}
    sizes = {size for tensor in call.tensors.values() for size in tensor.shape}
    # A function may rely on rows that sum to one, so those lose only one element.
    sizes |= {tensor.shape[-1] - 1 for tensor in inputs.values() if _has_unit_rows(tensor)}

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        ends = (size if size in fixed else odd_size(size, sizes) for size in tensor.shape)
        return tensor[tuple(map(slice, ends))].contiguous()

    return replace(call, tensors=call.tensors | {name: cut(tensor) for name, tensor in inputs.items()})


def repetition_for(call: Call, reference: Callable[[Call], Answer]) -> Repetition:
    """Finds how to repeat the inputs so that a whole block of a tensor lies beyond an offset in int32.

    The reference could hardly run on that beside the entry. So it runs on two blocks, and shows whether its
    answer for the last one follows from its answer for one alone.
    """
    small = parts_of(Named(reference(call)))
    for names in _batch_guesses(call):
        try:
            names += _incoming_that_grow(call, names, reference)
            double = parts_of(Named(reference(repeated(call, names, 2))))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            continue
        # An incoming gradient that no longer fits the output gives no gradients.
        if small.keys() == double.keys() and (parts := _predictable_parts(small, double)):
            blocks = [call.tensors[name] for name in names] + [small[n] for n in parts if parts[n][0]]
            return Repetition(math.ceil(INT32_ELEMENTS / max(map(torch.numel, blocks))) + 1, names, parts)
    raise Rejection(Cause.DECLINED, "The inputs cannot be repeated along their first axis.")


def _batch_guesses(call: Call) -> Iterator[tuple[str, ...]]:
    """The inputs that may share the first one's first axis. A square weight has it only by chance."""
    inputs = {n: t for n, t in call.inputs.items() if t.dim() and not n.startswith(INCOMING)}
    for first in list(inputs.values())[:2]:
        if not first.numel() or {len(first), first.numel()} & _may_be_sizes(call):
            continue
        alike = {name: tensor for name, tensor in inputs.items() if len(tensor) == len(first)}
        guesses = (
            tuple(
                name for name, tensor in alike.items() if tensor.dim() == first.dim() or is_integral(tensor)
            ),
            tuple(name for name, tensor in alike.items() if tensor is first or is_integral(tensor)),
            tuple(alike),
        )
        yield from dict.fromkeys(guesses)


def _incoming_that_grow(
    call: Call, names: tuple[str, ...], reference: Callable[[Call], Answer]
) -> tuple[str, ...]:
    inputs = {name: tensor for name, tensor in call.tensors.items() if not name.startswith(INCOMING)}
    if len(inputs) == len(call.tensors):
        return ()
    output, *_ = reference(repeated(replace(call, tensors=inputs), names, 2)).values()
    parts = calls.differentiable_parts(output)
    return tuple(name for name, part in parts.items() if part.shape != call.tensors[name].shape)


def _predictable_parts(small: Parts, double: Parts) -> dict[str, tuple[int | None, int]]:
    grown = {
        name: len(part)
        for name, part in small.items()
        if part.dim() and part.numel() and double[name].shape == (2 * len(part), *part.shape[1:])
    }
    # A sum over millions of equal blocks rounds badly, so it is compared only if there is nothing else.
    reduced = [
        name for name, part in small.items() if part.shape == double[name].shape and not is_integral(part)
    ]
    found = {}
    for name in grown or reduced:
        part, last = small[name], double[name][-grown[name] :] if grown else double[name]
        # Scaled by millions, fp16 would leave its range.
        can_scale = part.dtype in (torch.bfloat16, torch.float32, torch.float64)
        for power in (0, -1, 1) if can_scale else (0,):
            if gap(last * 2.0**-power if power else last, part).rms <= MOST_DEVIATION * size_of(part):
                found[name] = (grown.get(name), power)
                break
    return found


def _has_unit_rows(tensor: torch.Tensor) -> bool:
    """Whether it holds probabilities, their logarithms or unit vectors."""
    if not (tensor.dim() and tensor.numel() and is_wide_float(tensor.dtype)):
        return False
    row = tensor[(0,) * (tensor.dim() - 1)].float()
    return any(abs(terms.sum() - 1) < MOST_DEVIATION for terms in (row.abs(), row.exp(), row.square()))


def _may_be_sizes(call: Call) -> set[int]:
    numbers = tree_leaves((call.arguments, call.keywords))
    return {number for number in numbers if type(number) is int and number >= LEAST_SIZE}


def _rows_apart(tensor: torch.Tensor, gap_elements: int = GAP_ELEMENTS) -> torch.Tensor:
    *rows, width = tensor.shape
    # Torch cannot fill or copy every narrow dtype as itself.
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return plain.new_zeros(*rows, width + gap_elements)[..., :width].copy_(plain).view(tensor.dtype)


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 1:
        return _rows_apart(tensor[:, None], gap_elements=1)[:, 0]
    axes = [*reversed(range(tensor.dim()))]
    return _rows_apart(tensor.permute(axes)).permute(axes)
