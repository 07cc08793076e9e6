"""The stamp's PTX, run instruction by instruction against a timer that ticks in 1.024 µs."""

import collections
import operator
import random
import re

import pytest

from fake_driver import GPU, on_a_fake_gpu
from kernelcup.cuda.programs import Program
from kernelcup.cuda.replay.stopwatch import Stopwatch
from support import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is loaded")

TICK_NS = 1024
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv}
OPERATIONS |= {"setp.eq": operator.eq, "setp.ne": operator.ne, "setp.lt": operator.lt, "mov": lambda x: x}


def closing_stamp_ns(ptx, now_ns, ghz, stall_ns):
    """What the stamp publishes if it begins at `now_ns`. It stalls once, as its loop is first fetched."""
    lines = [line.strip(" ;") for line in ptx.splitlines() if re.match(r"\s*[@a-z]", line)]
    registers, at, published = collections.defaultdict(int), 0, None
    while True:
        registers["%globaltimer"], registers["%clock64"] = now_ns - now_ns % TICK_NS, int(now_ns * ghz)
        words, at, now_ns = re.split(r"[ ,]+", lines[at]), at + 1, now_ns + 8
        if words[0].startswith("@") and not registers[words.pop(0)[1:]]:
            continue
        name, *operands = words
        if name.endswith(":"):
            now_ns, stall_ns = now_ns + stall_ns, 0
        elif name == "ret":
            return published
        elif name == "bra":
            at = lines.index(f"{operands[0]}:")
        elif name.startswith("ld."):
            # The host has released the opening stamp long ago.
            registers[operands[0]] = 1
        elif name.startswith("st."):
            published = registers[operands[1]]
        else:
            values = [int(word) if word.isdigit() else registers[word] for word in operands[1:]]
            registers[operands[0]] = OPERATIONS[re.match(r"setp\.\w+|\w+", name)[0]](*values)


@on_a_fake_gpu
def test_before_hopper_the_stamp_reads_between_the_ticks():
    GPU.major, chance = 8, random.Random(1)
    Program(ptx := Stopwatch().stamp_ptx)
    errors_ns = []
    for _ in range(100):
        began_ns, ghz = 10**12 + chance.randrange(10**6), chance.uniform(0.5, 2.6)
        errors_ns.append(closing_stamp_ns(ptx, began_ns, ghz, stall_ns=chance.randrange(900)) - began_ns)
    # An error that every reading shares is calibrated away.
    assert max(errors_ns) - min(errors_ns) < TICK_NS / 10
