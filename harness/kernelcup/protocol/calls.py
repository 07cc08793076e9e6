"""Between the judge and a worker. One call is Prepare, Armed, Go, Returned."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kernelcup.model.entry import Entry, Files
from kernelcup.model.failure import Cause
from kernelcup.model.profile import Activity
from kernelcup.model.run import Location
from kernelcup.protocol.layout import Count, Layout, Node

REPLY_LIMIT_BYTES = 4 << 20
MAX_ACTIVITIES = MAX_WEIGHTS = 10_000
MAX_MESSAGE_CHARACTERS = 8_000
MAX_HEADLINE_CHARACTERS = 300

Box = Literal["inbox", "outbox"]
Style = Literal["plain", "recorded", "traced", "hollow", "weighed", "kept"]
"""A recorded call leaves a tape, and a traced one a profile. A hollow one skips interpreted kernels.

A weighed or recorded call reports its peak memory. The inputs of a kept one stay for `Repeat`.
"""
# Only a worker can know these. With any other cause, an entry would be choosing its own verdict.
WORKER_CAUSES = frozenset({
    Cause.WRONG_STRUCTURE, Cause.IMPORT_FAILED, Cause.BUILD_FAILED, Cause.NO_ENTRY_POINT, Cause.EXCEPTION,
    Cause.GPU_MEMORY, Cause.HOST_MEMORY, Cause.MISSING_HARDWARE, Cause.MISSING_SOFTWARE,
    Cause.OUT_OF_BOUNDS, Cause.INTERPRETER_GAP, Cause.DECLINED,
})  # fmt: skip


class Message(Struct, frozen=True, tag=True):
    pass


class Start(Message, frozen=True):
    """Until `Load`, the worker is trusted, and echoes part of each input."""

    on_gpu: bool
    records: bool


class Load(Message, frozen=True):
    entry: Entry
    task_files: Files
    model_seed: int = 0
    """This seeds a model's weights, and tells nothing of the inputs."""


class WarmUp(Message, frozen=True):
    """Has a baseline loaded and warmed up before its job. That job's `Load` then finds the work done."""

    load: Load


class Map(Message, frozen=True):
    """Comes with the descriptor of new shared memory, and has no reply."""

    box: Box
    nbytes: int


class Arguments(Struct, frozen=True):
    """A call's inputs, less the contents of their tensors."""

    pickled: bytes
    layout: Layout


class Prepare(Message, frozen=True):
    arguments: Arguments
    inbox_offset: int
    style: Style
    starts_case: bool
    is_test: bool = False
    """Asks for poison and guard zones, which a timed call must not have."""


class Go(Message, frozen=True):
    pass


class Repeat(Message, frozen=True):
    """Asks for so many more calls on the inputs that were kept, and for none of their outputs."""

    count: int


class SumWeights(Message, frozen=True):
    """Follows a wrong answer, which may be that of a model whose weights were drawn in another way."""


class SendTape(Message, frozen=True):
    """Comes with a file for the recorded call's tape. The answer is `TapeSent` or `NoTape`."""

    known_binaries: list[int]


class Save(Message, frozen=True):
    """Asks for the tape's saved contents, in the outbox."""


class Prebuild(Message, frozen=True):
    """Asks a worker without a GPU to build what an entry will need for these inputs."""

    load: Load
    arguments: list[Arguments]
    capability: tuple[int, int]


class Started(Message, frozen=True):
    cannot_record: str | None = None


class Loaded(Message, frozen=True):
    pass


class WeightSums(Message, frozen=True):
    sums: Annotated[list[tuple[int, float]], Meta(max_length=MAX_WEIGHTS)]


class Armed(Message, frozen=True):
    pass


class Repeated(Message, frozen=True):
    pass


class Building(Message, frozen=True):
    active: bool


class Interpreting(Message, frozen=True):
    """Triton's interpreter has begun another program, so it is slow rather than stuck."""


class Used(Message, frozen=True):
    """The entry has launched a kernel, or loaded a module that is neither its own nor installed."""

    kind: Literal["kernel", "module"]
    name: Annotated[str, Meta(max_length=MAX_HEADLINE_CHARACTERS)]
    """A module is named by its path."""


class Overflow(Message, frozen=True):
    """The output needs a larger outbox."""

    nbytes: Count


class Failed(Message, frozen=True):
    cause: Cause
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARACTERS)]
    headline: Annotated[str, Meta(max_length=MAX_HEADLINE_CHARACTERS)] | None = None
    location: Location | None = None


class Remarks(Struct, frozen=True):
    stand_in: Literal["interpreter", "emulation"] | None = None
    """What ran in the hardware's place, which makes the call's time meaningless."""
    skipped_tuning: bool = False
    skipped_kernels: bool = False
    has_built: bool = False
    peak_memory_bytes: Count | None = None
    failed_build: Annotated[str, Meta(max_length=MAX_HEADLINE_CHARACTERS)] | None = None
    """The error of a build that failed. Since the call returned, the entry must have caught it."""
    failed_launch: Failed | None = None
    """A launch failed, and the entry did not check it. That counts only if the output is wrong."""


class Returned(Message, frozen=True):
    tree: Node
    layout: Layout
    remarks: Remarks = Remarks()
    trace: Annotated[list[Activity], Meta(max_length=MAX_ACTIVITIES)] = []


class TapeSent(Message, frozen=True):
    tape_bytes: Count
    saved_bytes: Count


class NoTape(Message, frozen=True):
    reason: Annotated[str, Meta(max_length=MAX_HEADLINE_CHARACTERS)]


class Saved(Message, frozen=True):
    pass


Request = Start | Load | WarmUp | Map | Prepare | Go | Repeat | SumWeights | SendTape | Save | Prebuild
TapeReply = TapeSent | NoTape | Saved
Reply = (
    Started
    | Loaded
    | Armed
    | Building
    | Interpreting
    | Used
    | Overflow
    | Returned
    | Repeated
    | WeightSums
    | TapeReply
    | Failed
)
