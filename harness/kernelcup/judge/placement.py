"""Where in the inbox a call's inputs lie."""

from kernelcup.protocol.calls import Style

STEP_BYTES = 4096
PLACES = 16
ROOM_BYTES = PLACES * STEP_BYTES
# An entry that captures a graph for each new address is slow in one call of these, which a median ignores.
CALLS_PER_PLACE = 4
# Larger inputs reach every part of the memory wherever they start.
MOST_MOVED_BYTES = 1 << 20


def inbox_offset(style: Style, starts_case: bool, calls_in_style: int, input_bytes: int) -> int:
    """Some addresses answer sooner than others, by a tenth of a 2 µs kernel's time, and each process has its
    own luck. So small inputs move on as they are timed.
    """
    if starts_case:
        # Away from the next call's, so that a kernel that keeps their addresses fails.
        return STEP_BYTES
    if style != "gated" or input_bytes > MOST_MOVED_BYTES:
        return 0
    return calls_in_style // CALLS_PER_PLACE % PLACES * STEP_BYTES
