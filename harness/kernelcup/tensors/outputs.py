"""Outputs come from untrusted code, so they travel as a plain tree and the bytes of its tensors."""

from collections.abc import Sequence

import msgspec
import torch

from kernelcup.protocol.layout import (
    MAX_COUNT,
    MAX_DIMENSIONS,
    MAX_TENSORS,
    MappingNode,
    Node,
    Scalar,
    ScalarNode,
    SequenceNode,
    TensorNode,
)
from kernelcup.tensors.packing import DTYPES, BadLayout, extent

MAX_DEPTH = 8
MAX_TREE_BYTES = 2 << 20
# Compacting a tensor costs one copy of it; sending its gaps along costs two copies of them.
MAX_SPARSENESS = 1.5


class BadOutput(Exception):
    """What was returned is not data."""


def flatten_output(output: object) -> tuple[Node, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []
    tree = _flatten(output, tensors, depth=0)
    if not isinstance(tree, TensorNode):
        _require_sendable(tree)
    return tree, tensors


def _require_sendable(tree: Node) -> None:
    """A message that the judge cannot read would count as forged, and this is only a wrong answer."""
    try:
        if len(msgspec.msgpack.encode(tree)) > MAX_TREE_BYTES:
            raise BadOutput(f"the output holds over {MAX_TREE_BYTES >> 20} MiB of Python values, not tensors")
    except (OverflowError, UnicodeError) as error:
        raise BadOutput(f"the output holds a value that cannot be checked: {error}") from None


def _flatten(value: object, tensors: list[torch.Tensor], depth: int) -> Node:
    # Not a closure: one that calls itself is a cycle, and would keep the tensors until a collection.
    if depth > MAX_DEPTH or len(tensors) >= MAX_TENSORS:
        raise BadOutput(f"the output is over {MAX_DEPTH} levels deep, or has over {MAX_TENSORS} tensors")
    if isinstance(value, torch.Tensor):
        tensors.append(_plain(value))
        return TensorNode(len(tensors) - 1)
    if isinstance(value, tuple | list):
        return SequenceNode([_flatten(item, tensors, depth + 1) for item in value], isinstance(value, tuple))
    if isinstance(value, dict):
        return MappingNode({_key(key): _flatten(item, tensors, depth + 1) for key, item in value.items()})
    if value is None or type(value) in (bool, int, float, str):
        return ScalarNode(value)  # type: ignore[arg-type]
    raise BadOutput(f"the output is a {type(value).__name__}, not a tensor")


def _key(key: object) -> Scalar:
    if key is None or type(key) in (bool, int, float):
        return key  # type: ignore[return-value]
    # A member of an enum of strings or integers is equal to its plain value.
    if isinstance(key, int | str):
        return int(key) if isinstance(key, int) else str.__str__(key)
    raise BadOutput(f"the output has a key that is a {type(key).__name__}, not a string or a number")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory as it is now, without the behaviour that a subclass may have added."""
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise BadOutput(
                f"the output is a {type(tensor).__name__}, a tensor subclass that computes lazily"
            )
        with torch._C.DisableTorchFunction():
            tensor = torch.Tensor.detach(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
        raise BadOutput(f"the output is not a dense tensor in memory ({tensor.layout}, on {tensor.device})")
    if str(tensor.dtype) not in DTYPES or tensor.dim() > MAX_DIMENSIONS:
        raise BadOutput(
            f"the output has {tensor.dim()} dimensions of {tensor.dtype}, which cannot be checked"
        )
    if max([*tensor.shape, *tensor.stride(), 0]) > MAX_COUNT:
        raise BadOutput(f"the output has shape {list(tensor.shape)}, which is too large to be right")
    return tensor.resolve_conj().resolve_neg()


def compacted(tensor: torch.Tensor) -> torch.Tensor:
    is_sparse = extent(tensor.shape, tensor.stride()) > MAX_SPARSENESS * tensor.numel()
    return tensor.contiguous() if is_sparse else tensor


def restore_output(node: Node, tensors: Sequence[torch.Tensor], depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise BadLayout("the output is nested too deeply")
    match node:
        case TensorNode(view):
            if view >= len(tensors):
                raise BadLayout("the output names a tensor that was not sent")
            return tensors[view]
        case SequenceNode(nodes, is_tuple):
            items = [restore_output(item, tensors, depth + 1) for item in nodes]
            return tuple(items) if is_tuple else items
        case MappingNode(named):
            return {key: restore_output(item, tensors, depth + 1) for key, item in named.items()}
        case ScalarNode(value):
            return value
