"""Between the judge and a replayer. Every request has one reply, and any may be `Refused`."""

from collections.abc import Callable

from kernelcup.model.profile import KernelUse
from kernelcup.protocol.calls import Message
from kernelcup.protocol.channel import BadMessage, Channel, ChannelClosed
from kernelcup.protocol.worker_client import HEARTBEAT_S

NO_ROOM = "no room for a second copy"


class Load(Message, frozen=True):
    """Comes with the descriptors of the tape's file and of a new box, which holds its saved contents."""

    tape_bytes: int
    box_bytes: int
    input_bytes: int
    output_bytes: list[int]
    """The size of each block of the output, as the judge accepted it from the recorded call."""
    output_starts: list[int]
    """Where in the box each of those blocks is wanted."""
    patience_s: float
    """One replay may take this long."""


class Play(Message, frozen=True):
    """The box holds new inputs, and is to hold the output. Without a tape, an empty kernel is played."""

    without_own_kernels: bool = False


class GetReady(Message, frozen=True):
    """Follows each replay. It asks for the work before the next one that leaves the card to the judge."""


class Apportion(Message, frozen=True):
    """Asks how the tape's time divides between the entry's kernels and the libraries'."""


class Count(Message, frozen=True):
    """Asks for the tape's kernels with their hardware counters. It may slow whatever is played later."""


class Unload(Message, frozen=True):
    pass


class Reading(Message, frozen=True):
    device_ns: int
    """The time on the GPU's timer, from the moment for which the work was released to the closing stamp."""
    host_ns: int
    """The same on the replayer's clock, with the return to the host."""


class Loaded(Message, frozen=True):
    binaries: list[int]
    """Later tapes need not bring these binaries."""
    doubt: str
    """The likeliest reason, should a replay be wrong."""


class Shares(Message, frozen=True):
    own_share: float
    has_other_work: bool
    """Whether the tape holds anything but the entry's own kernels."""
    kernels: list[KernelUse]


class Counted(Message, frozen=True):
    kernels: list[KernelUse]
    obstacle: str | None = None


class Done(Message, frozen=True):
    """Answers `GetReady` and `Unload`."""


class Refused(Message, frozen=True):
    """The next request meets a new replayer, which remembers nothing."""

    reason: str


Request = Load | Play | GetReady | Apportion | Count | Unload
Reply = Loaded | Reading | Shares | Counted | Done | Refused


def await_reply(channel: Channel[Reply], heartbeat: Callable[[], None], spin_s: float = 0.0) -> Reply:
    """There is no deadline here, since a replayer keeps its own."""
    while True:
        try:
            return channel.receive(HEARTBEAT_S, spin_s)
        except TimeoutError:
            heartbeat()
        except (ChannelClosed, BadMessage):
            return Refused("the replayer was lost")
