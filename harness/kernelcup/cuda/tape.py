"""A tape is the GPU work of one call. An entry can write any tape it likes, so every part is bounded."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kernelcup.protocol.layout import MAX_TENSORS

MAX_TAPE_BYTES = 256 << 20
MAX_OPERATIONS = 20_000
MAX_PREDECESSORS = 256
MAX_SPANS = 20_000
MAX_BINARIES = 1000
MAX_PARAMETER_BYTES = 32 << 10
MAX_NAME_CHARACTERS = 16_000
ADDRESS_LIMIT = 1 << 57
# A worker leaves its first free addresses unused, since the replayer needs those for itself.
SKIPPED_ADDRESS_BYTES = 4 << 30

# These are the driver's numbers for a launch's attributes.
COOPERATIVE, CLUSTER, CLUSTER_POLICY, OVERLAP, PRIORITY, PREFERRED_CLUSTER, CARVE_OUT = 2, 4, 5, 6, 8, 11, 14
LARGE_CLUSTER_MODE, SHARED_MEMORY_MODE = 17, 18
# A tape may carry these, each with a value of so many words. No other is allowed, since some name an event or
# an address, and one would pin data in the L2 cache.
LAUNCH_ATTRIBUTE_WORDS = {
    COOPERATIVE: 1,
    CLUSTER: 3,
    CLUSTER_POLICY: 1,
    PRIORITY: 1,
    PREFERRED_CLUSTER: 3,
    CARVE_OUT: 1,
    LARGE_CLUSTER_MODE: 1,
    SHARED_MEMORY_MODE: 1,
}
# The replayer sets these attributes of a function, in this order: the mode, the limit and the carve-out of
# its shared memory; its cluster's three sizes, leave for large clusters, and their scheduling policy.
SETTABLE_FUNCTION_ATTRIBUTES = (17, 8, 9, 11, 12, 13, 14, 15)
# The driver has none of these yet. A tape carries any that it gains, to name it if a replay lacks it.
FUTURE_FUNCTION_ATTRIBUTES = range(18, 32)

Address = Annotated[int, Meta(ge=0, lt=ADDRESS_LIMIT)]
Size = Annotated[int, Meta(ge=0, le=1 << 40)]
Positive = Annotated[int, Meta(ge=1, le=1 << 40)]
Word = Annotated[int, Meta(ge=0, lt=1 << 32)]
Signed = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]


class BadTape(ValueError):
    pass


class Span(Struct, frozen=True, array_like=True):
    address: Address
    nbytes: Size

    @property
    def end(self) -> int:
        return self.address + self.nbytes


class Rows(Struct, frozen=True, array_like=True):
    """The memory that a copy or a fill touches, which is usually a single row."""

    address: Address
    width_bytes: Positive
    count: Positive = 1
    pitch_bytes: Size = 0

    @property
    def span(self) -> Span:
        return Span(self.address, (self.count - 1) * self.pitch_bytes + self.width_bytes)


class Kernel(Struct, frozen=True, tag=True, array_like=True):
    binary: Word
    name: Name
    dimensions: tuple[Word, Word, Word, Word, Word, Word, Word]
    """The grid, the block, and the bytes of dynamic shared memory."""
    parameters: Annotated[bytes, Meta(max_length=MAX_PARAMETER_BYTES)]
    function_attributes: Annotated[dict[Word, Signed], Meta(max_length=32)]
    launch_attributes: Annotated[dict[int, Annotated[list[Signed], Meta(max_length=3)]], Meta(max_length=8)]
    overlaps: bool = False
    """It may start before the kernel ahead of it has ended: a programmatic dependent launch."""
    unknown_attributes: Annotated[list[Signed], Meta(max_length=8)] = []
    """The launch had these too. They are newer than this release, and are named if the replay fails."""


class Fill(Struct, frozen=True, tag=True, array_like=True):
    destination: Rows
    value: Word
    element_bytes: Literal[1, 2, 4]


class Copy(Struct, frozen=True, tag=True, array_like=True):
    destination: Rows
    source: Rows


class Upload(Struct, frozen=True, tag=True, array_like=True):
    destination: Rows
    content: bytes


class Download(Struct, frozen=True, tag=True, array_like=True):
    source: Rows


Operation = Kernel | Fill | Copy | Upload | Download


class Step(Struct, frozen=True, array_like=True):
    operation: Operation
    after: Annotated[list[Word], Meta(max_length=MAX_PREDECESSORS)]
    """The earlier steps that it waits for."""


class Binary(Struct, frozen=True, array_like=True):
    cubin: bytes | None
    """It is None if the replayer has the cubin from an earlier tape."""
    is_own: bool
    """Whether the entry brought it, rather than torch or a vendor's library."""


class Variable(Struct, frozen=True, array_like=True):
    """A `__device__` or `__constant__` variable: the only memory whose address differs in the replayer."""

    binary: Word
    name: Name
    span: Span


Spans = Annotated[list[Span], Meta(max_length=MAX_SPANS)]


class Tape(Struct, frozen=True, kw_only=True):
    steps: Annotated[list[Step], Meta(max_length=MAX_OPERATIONS)]
    binaries: Annotated[dict[Word, Binary], Meta(max_length=MAX_BINARIES)]
    variables: Annotated[list[Variable], Meta(max_length=MAX_SPANS)]
    allocations: Spans
    """All other memory that the steps can reach."""
    saved: Spans
    """The memory that may hold state from earlier calls. Its contents are sent separately, in this order."""
    inputs: Span
    outputs: Annotated[list[Span], Meta(max_length=MAX_TENSORS)]
    """The blocks of the output's layout."""
    left_out: Annotated[list[Annotated[str, Meta(max_length=100)]], Meta(max_length=20)] = []
    """What the call did that a tape cannot hold. It may explain a wrong replay."""


def read_tape(encoded: bytes) -> Tape:
    """A kernel's own pointers cannot be checked. They reach only the replayer, which holds no secret."""
    try:
        tape = msgspec.msgpack.decode(encoded, type=Tape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadTape(str(error)) from None
    if not tape.steps:
        raise BadTape("it holds no work for the GPU")
    for number, step in enumerate(tape.steps):
        if any(earlier >= number for earlier in step.after):
            raise BadTape("a step waits for itself or for a later one")
        _check_operation(step.operation, tape)
    if any(variable.binary not in tape.binaries for variable in tape.variables):
        raise BadTape("a variable names no binary")
    touched = [rows.span for step in tape.steps for rows in rows_of(step.operation)]
    known = merged([*tape.allocations, *(variable.span for variable in tape.variables)])
    # Merging adds nothing where every span lies within the known ones.
    if merged([*known, *touched, *tape.saved, tape.inputs, *tape.outputs]) != known:
        raise BadTape("it touches memory that it does not list")
    return tape


def rows_of(operation: Operation) -> list[Rows]:
    """The memory of the GPU that a copy or a fill touches."""
    return [getattr(operation, side) for side in ("destination", "source") if hasattr(operation, side)]


def merged(spans: list[Span], alignment_bytes: int = 1) -> list[Span]:
    """Widens the spans to the alignment, sorts them, and joins those that touch."""
    edges: list[list[int]] = []
    for span in sorted((span for span in spans if span.nbytes), key=lambda span: span.address):
        start, end = span.address - span.address % alignment_bytes, span.end + -span.end % alignment_bytes
        if edges and start <= edges[-1][1]:
            edges[-1][1] = max(edges[-1][1], end)
        else:
            edges.append([start, end])
    return [Span(start, end - start) for start, end in edges]


def _check_operation(operation: Operation, tape: Tape) -> None:
    if any(rows.count > 1 and rows.pitch_bytes < rows.width_bytes for rows in rows_of(operation)):
        raise BadTape("the rows of a copy or a fill overlap")
    match operation:
        case Kernel(binary=binary) if binary not in tape.binaries:
            raise BadTape("a kernel names no binary")
        case Kernel(launch_attributes=given) if any(
            LAUNCH_ATTRIBUTE_WORDS.get(n) != len(given[n]) for n in given
        ):
            raise BadTape("a launch has an attribute that is not allowed")
        case Copy(to, source) if (to.width_bytes, to.count) != (source.width_bytes, source.count):
            raise BadTape("the two sides of a copy differ in size")
        case Upload(to, content) if len(content) != to.width_bytes * to.count:
            raise BadTape("the two sides of an upload differ in size")
        case Fill(to, value, size) if to.width_bytes % size or value >> 8 * size:
            raise BadTape("a fill does not fit its elements")
