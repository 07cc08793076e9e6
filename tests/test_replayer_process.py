"""The replayer's process, against a fake driver: it outlives whatever a tape does to its child."""

import os
import signal
import socket
import time

import pytest

from fake_driver import KERNEL_NS, on_a_fake_gpu
from kernelcup.cuda.replay import main as replayer
from kernelcup.cuda.tape import read_tape
from kernelcup.protocol import replays
from kernelcup.protocol.channel import Channel
from support import HAS_GPU, write

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is loaded, and test_replay.py uses it")


@on_a_fake_gpu
def test_a_replayer_says_why_it_refuses_a_tape_or_is_lost_on_it_and_a_new_one_goes_on():
    troubles = {b"crash": lambda: os.kill(os.getpid(), signal.SIGKILL), b"hang": lambda: time.sleep(60)}

    def read_with_trouble(content):
        if content == b"hang":
            # The alarm that is already set would take half a minute.
            assert signal.setitimer(signal.ITIMER_REAL, 0.01)[0]
        troubles.get(content, lambda: None)()
        return read_tape(content)

    replayer.read_tape, (ours, theirs) = read_with_trouble, socket.socketpair()
    if not (server := os.fork()):
        ours.close()
        replayer.serve(theirs)
        os._exit(0)
    channel = Channel(ours, replays.Reply)
    for content, words in {b"junk": "is unusable", b"crash": "it crashed", b"hang": "it did not end"}.items():
        with write("tape", content).open() as file:
            channel.send(replays.Load(len(content), 0, 0, [], [], 1.0), [file.fileno()] * 2)
        assert words in channel.receive(30).reason
        channel.send(replays.Play())
        assert channel.receive(30).device_ns == KERNEL_NS
    channel.close()
    assert os.waitpid(server, 0)[1] == 0
