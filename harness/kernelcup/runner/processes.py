"""The runner's handles on the fork server and on what it forks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Failure
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.processes import Ended, Ready, Spawn
from kernelcup.runner.devices import Device
from kernelcup.sandbox.supervisor import MAX_OUTPUT_BYTES, MAX_PROCESSES
from kernelcup.sandbox.view import PATH_VARIABLES

SETTINGS = {
    "KERNELCUP_SANDBOX": ("namespaces", "landlock", "none"),
    "KERNELCUP_TIMER": ("replay", "cupti", "events"),
}
# Nothing else of the caller's environment reaches a task or an entry.
PASSED_VARIABLES = (
    *PATH_VARIABLES,
    *(
        "CC",
        "CXX",
        "MAX_JOBS",
        "HOME",
        "TMPDIR",
        "PYTHONPATH",
        "PYTHONHOME",
        "PYTHONUSERBASE",
        "TRITON_PTXAS_PATH",
    ),
    *SETTINGS,
)
FIXED_VARIABLES = {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1", "KINETO_LOG_LEVEL": "6", "USER": "kernelcup"}
SERVER_PROGRAM = """
import os, sys
if sys.argv[1] not in sys.path:
    sys.path.insert(0, sys.argv[1])
from kernelcup.sandbox.fork_server import serve
serve(int(sys.argv[2]))
os._exit(0)
"""
# From Hopper on, a card's best instructions, such as wgmma, exist only in the target with an `a`.
FIRST_SPECIFIC_CAPABILITY = (9, 0)
# Freeing tens of gigabytes of a GPU's memory takes seconds.
ENDING_S = 60.0
LAST_WORDS_S = 2.0


class ServerLost(Exception):
    pass


class Child:
    """A judge or a worker. It ends, with all that it started, when this handle or this process does."""

    def __init__(self, connection: socket.socket, lifeline: socket.socket, spawn: Spawn) -> None:
        self.connection, self._lifeline, self._spawn = connection, lifeline, spawn
        self._ended: Ended | None = None

    def end(self, grace_s: float = 0.0) -> Ended:
        """Gives it `grace_s` to end by itself, and returns once nothing of it is left."""
        if self._ended is None:
            self._ended = Ended()
            channel: Channel[Ended] = Channel(self._lifeline, Ended)
            with self.connection, self._lifeline, contextlib.suppress(ChannelClosed, TimeoutError):
                with contextlib.suppress(TimeoutError):
                    self._ended = channel.receive(grace_s)
                self._lifeline.shutdown(socket.SHUT_WR)
                while True:
                    self._ended = channel.receive(ENDING_S)
        return self._ended

    def explain_end(self) -> Failure:
        """For a worker that went away without a word."""
        ended = self.end(LAST_WORDS_S)
        limit_gb = self._spawn.memory_limit_bytes / 1e9
        cause, event = {
            "memory": (
                Cause.HOST_MEMORY,
                f"used over {limit_gb:.3g} GB of the host's memory (see --memory-limit)",
            ),
            "processes": (Cause.TOO_MANY_PROCESSES, f"ran over {MAX_PROCESSES} processes at once"),
            "output": (Cause.TOO_MUCH_OUTPUT, f"printed over {MAX_OUTPUT_BYTES >> 20} MiB"),
            None: (Cause.CRASH, describe_end(ended)),
        }[ended.exceeded]
        return Failure(cause, f"The entry's process {event}.")


class ForkServer:
    def __init__(self, device: Device) -> None:
        environment = environment_for(device)
        ours, theirs = socket.socketpair()
        package_parent = str(Path(__file__).parents[2])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVER_PROGRAM, package_parent, str(theirs.fileno())],
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Out of Ctrl-C's reach, so that its children are ended in order.
                start_new_session=True,
            )
        self._channel: Channel[Ready] = Channel(ours, Ready)
        self._ready: Ready | None = None
        self._listening = threading.Lock()

    def ready(self) -> Ready:
        with self._listening:
            try:
                self._ready = self._ready or self._channel.receive()
            except ChannelClosed:
                raise ServerLost from None
            return self._ready

    def spawn(self, request: Spawn) -> Child:
        connection, their_connection = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        child = Child(connection, lifeline, request)
        with their_connection, their_lifeline, contextlib.suppress(ChannelClosed):
            self._channel.send(request, [their_connection.fileno(), their_lifeline.fileno()])
            return child
        child.end()
        raise ServerLost

    def close(self) -> None:
        # Until it is ready it cannot notice that it is not wanted, and has started nothing.
        self._process.kill()
        self._process.wait()
        with self._listening:
            self._channel.close()


def describe_end(ended: Ended) -> str:
    if ended.returncode is None:
        return "closed its connection"
    if ended.returncode >= 0:
        return f"exited with status {ended.returncode}"
    number = -ended.returncode
    name = signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"
    return f"was killed by {name} ({signal.strsignal(number)})"


def environment_for(device: Device) -> dict[str, str]:
    environment = {name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ}
    for name, choices in SETTINGS.items():
        if (given := environment.get(name)) and given not in choices:
            raise InputError(f"{name} is {given!r}, and must be one of: {', '.join(choices)}.")
    # ninja lies beside this Python's scripts, even where its environment was never activated.
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # The fork server works in another folder.
    for name in environment.keys() & {"PYTHONPATH", *PATH_VARIABLES} - {"PATH", "LD_LIBRARY_PATH"}:
        folders = filter(None, environment[name].split(os.pathsep))
        environment[name] = os.pathsep.join(str(Path(folder).absolute()) for folder in folders)
    environment |= FIXED_VARIABLES | {"CUDA_VISIBLE_DEVICES": device.uuid or ""}
    if device.capability:
        # Named, so that a prebuild without the GPU builds the same thing.
        architecture = "{}.{}".format(*device.capability) + "a" * (
            device.capability >= FIRST_SPECIFIC_CAPABILITY
        )
        environment |= dict.fromkeys(("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST"), architecture)
    else:
        environment["TRITON_INTERPRET"] = "1"
    return environment
