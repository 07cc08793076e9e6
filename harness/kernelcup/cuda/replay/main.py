"""Serves the judge's requests. A tape may crash or hang its player, so that is a child, and replaced."""

import contextlib
import os
import signal
import socket
import traceback

import torch

from kernelcup.cuda.driver import DriverError
from kernelcup.cuda.replay.addresses import HeldRange
from kernelcup.cuda.replay.context import Context
from kernelcup.cuda.replay.player import Player, likeliest_fault
from kernelcup.cuda.tape import BadTape, read_tape
from kernelcup.protocol import replays
from kernelcup.protocol.channel import Channel, ChannelClosed

LOADING_S = 30.0
SPIN_S = 0.05
REFUSED, DISMISSED = 3, 4


def serve(connection: socket.socket) -> None:
    held = HeldRange()
    channel: Channel[replays.Request] = Channel(connection, replays.Request)
    with contextlib.suppress(ChannelClosed):
        while (status := _in_child(channel, held)) != DISMISSED:
            if status != REFUSED:
                reason = "it did not end" if status == -signal.SIGALRM else f"it crashed (status {status})"
                channel.send(replays.Refused(reason))


def _in_child(channel: Channel[replays.Request], held: HeldRange) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        Replayer(channel, held).serve()
    except ChannelClosed:
        os._exit(DISMISSED)
    except Exception as error:
        signal.setitimer(signal.ITIMER_REAL, 0)
        channel.send(replays.Refused(_describe(error)))
        os._exit(REFUSED)
    finally:
        os._exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, BadTape):
        return f"the recording is unusable: {error}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"the GPU has {replays.NO_ROOM} of the entry's memory"
    return f"it failed with {error if isinstance(error, DriverError) else traceback.format_exc()}"


class Replayer:
    def __init__(self, channel: Channel[replays.Request], held: HeldRange) -> None:
        self._channel, self._held = channel, held
        self._context: Context | None = None
        self._player: Player | None = None
        self._patience_s = LOADING_S

    def serve(self) -> None:
        while True:
            # A core that sleeps between requests comes back cold.
            request = self._channel.receive(spin_s=SPIN_S if self._context else 0.0)
            # The alarm kills this process, wherever in the driver it is.
            signal.setitimer(
                signal.ITIMER_REAL, self._patience_s if isinstance(request, replays.Play) else LOADING_S
            )
            reply = self._answer(request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._channel.send(reply)

    def _answer(self, request: replays.Request) -> replays.Reply:
        context = self._context = self._context or Context(self._held)
        if isinstance(request, replays.Load):
            tape_descriptor, box_descriptor = self._channel.take_descriptors()
            # The worker can still write to the file, so only a copy may be read.
            tape = read_tape(os.pread(tape_descriptor, request.tape_bytes, 0))
            self._player = Player(context, tape, request, box_descriptor)
            self._patience_s = request.patience_s
            os.close(tape_descriptor)
            os.close(box_descriptor)
            return replays.Loaded(list(context.modules.loaded), likeliest_fault(tape))
        if self._player is None:
            return context.time(context.empty)
        match request:
            case replays.Play():
                return self._player.play(request.without_own_kernels)
            case replays.Apportion():
                return self._player.shares()
            case replays.Count():
                return self._player.counted()
            case replays.GetReady():
                self._player.get_ready()
            case replays.Unload():
                self._player.release()
                self._player = None
        return replays.Done()
