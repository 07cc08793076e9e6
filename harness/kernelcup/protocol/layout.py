"""How a set of tensors is described to another process. The bounds here hold for untrusted input too."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_TENSORS = 4096
MAX_DIMENSIONS = 16
MAX_COUNT = 1 << 48

Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Counts = Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]


class Block(Struct, frozen=True, array_like=True):
    """A stretch of one storage. Tensors that alias each other share a block."""

    nbytes: Count
    on_host: bool
    """Belongs to the CPU, in a run on a GPU."""


class View(Struct, frozen=True, array_like=True):
    block: Count
    dtype: Annotated[str, Meta(max_length=32)]
    shape: Counts
    strides: Counts
    offset: Count
    """This counts elements, from the start of the block."""


class Layout(Struct, frozen=True, array_like=True):
    blocks: Annotated[list[Block], Meta(max_length=MAX_TENSORS)]
    views: Annotated[list[View], Meta(max_length=MAX_TENSORS)]
    margin_bytes: Annotated[int, Meta(ge=0, le=1 << 20, multiple_of=512)] = 0
    """Left free on each side of each block."""


Scalar = bool | int | float | str | None


class TensorNode(Struct, frozen=True, tag=True, array_like=True):
    view: Count


class ScalarNode(Struct, frozen=True, tag=True, array_like=True):
    value: Scalar


class SequenceNode(Struct, frozen=True, tag=True, array_like=True):
    items: "list[Node]"
    is_tuple: bool


class MappingNode(Struct, frozen=True, tag=True, array_like=True):
    items: "dict[Scalar, Node]"


Node = TensorNode | ScalarNode | SequenceNode | MappingNode
