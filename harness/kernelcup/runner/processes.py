"""Starts a device's confined processes, by way of its fork server, and holds on to them."""

import contextlib
import os
import socket
import subprocess
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.options import Limits
from kernelcup.model.python import python_command
from kernelcup.model.task import Task
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.processes import Ended, Ready, Spawn
from kernelcup.runner.builds import BuildFolder
from kernelcup.runner.gpus import Device
from kernelcup.sandbox.folders import cache_folder
from kernelcup.sandbox.view import PATH_VARIABLES
from kernelcup.sandbox.weakness import cause_of_weakness

SANDBOXES = ("namespaces", "landlock", "none")
# Nothing else of the caller's environment reaches a task or an entry.
PASSED_VARIABLES = (
    *PATH_VARIABLES,
    *("CC", "CXX", "MAX_JOBS", "TRITON_PTXAS_PATH"),
    *("HOME", "TMPDIR", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "KERNELCUP_SANDBOX"),
)
FIXED_VARIABLES = {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1", "KINETO_LOG_LEVEL": "6", "USER": "kernelcup"}
# The OpenMP of conda's torch would start afresh in every fork, with threads and files that break the sandbox.
FIXED_VARIABLES["KMP_INIT_AT_FORK"] = "FALSE"
SERVER_PROGRAM = """
import os
from kernelcup.sandbox.fork_server import serve
serve(int(sys.argv[1]))
os._exit(0)
"""
# Half of the time in which a context is made and ended goes to its queues on the card, eight for kernels and
# eight for copies. A judge needs one of each. An entry's kernels keep all eight, which its streams may use.
JUDGE_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}
ENTRY_QUEUES = {"CUDA_DEVICE_MAX_COPY_CONNECTIONS": "2"}
# From Hopper on, a card's best instructions, such as wgmma, exist only in the target with an `a`.
FIRST_SPECIFIC_CAPABILITY = (9, 0)
# Freeing tens of gigabytes of a GPU's memory takes seconds.
ENDING_S = 60.0
LAST_WORDS_S = 2.0


class ServerLost(Exception):
    pass


class Process(Protocol):
    connection: socket.socket

    def end(self, grace_s: float = 0.0) -> Ended: ...


class Child(contextlib.AbstractContextManager["Child"]):
    """A judge or a worker. It ends, with all that it started, when this handle or this process does."""

    def __init__(self, connection: socket.socket, lifeline: socket.socket) -> None:
        self.connection, self._lifeline = connection, lifeline
        self._ended: Ended | None = None

    def __exit__(self, *exception: object) -> None:
        self.end()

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


class ForkServer:
    def __init__(self, device: Device) -> None:
        environment = environment_for(device)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command(SERVER_PROGRAM, str(theirs.fileno())),
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C must not reach it, so that its children are ended in order.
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
        child = Child(connection, lifeline)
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


class WorkerProcess(NamedTuple):
    process: Process
    folder: BuildFolder


class Launcher:
    """Starts one device's confined processes, for any thread."""

    def __init__(self, device: Device, secret_files: Sequence[Path]) -> None:
        self.device = device
        self._hidden = tuple(str(path.resolve()) for path in [*secret_files, cache_folder()])
        self._server = ForkServer(device)
        self._replacing = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        with self._replacing:
            self._is_closed = True
            self._server.close()

    @property
    def machine(self) -> Ready:
        with self._serving() as server:
            return server.ready()

    def require(self, limits: Limits) -> None:
        """This comes before any code of a task or an entry runs."""
        if self.device.obstacle:
            raise Rejection(Cause.MISSING_HARDWARE, f"{self.device.name} {self.device.obstacle}.")
        if limits.require_sandbox and (missing := self.machine.missing_protections):
            message = f"This machine cannot confine an entry's {', '.join(missing)}, as was required"
            raise Rejection(Cause.NO_SANDBOX, f"{message}: {cause_of_weakness()}.")

    def judge(self, task: Task, limits: Limits) -> Child:
        most_bytes = memory_limit_bytes(limits) if task.is_untrusted else psutil.virtual_memory().available
        spawn = Spawn(
            role="judge",
            memory_limit_bytes=most_bytes,
            readable=task.data_folders,
            hidden=self._hidden,
            variables=JUDGE_QUEUES,
        )
        return self._spawn(spawn)

    @contextlib.contextmanager
    def worker(
        self, task: Task, entry: Entry, variables: dict[str, str], limits: Limits, sees_gpu: bool = True
    ) -> Iterator[WorkerProcess]:
        setting = [self.machine.versions, self.device.capability, variables, limits.build_scope]
        # A task's code runs in the worker too, and can write to the build folder.
        with BuildFolder(entry, [*setting, task.cache_scope]) as folder:
            spawn = Spawn(
                role="worker",
                memory_limit_bytes=memory_limit_bytes(limits),
                home=str(folder.path),
                hidden=self._hidden,
                sees_gpu=sees_gpu,
                variables=variables | ({} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
            )
            with self._spawn(spawn) as process:
                yield WorkerProcess(process, folder)

    def replayer(self, limits: Limits) -> Child:
        return self._spawn(
            Spawn(role="replayer", memory_limit_bytes=memory_limit_bytes(limits), hidden=self._hidden)
        )

    def _spawn(self, spawn: Spawn) -> Child:
        with self._serving() as server:
            return server.spawn(spawn)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[ForkServer]:
        """A lost fork server fails what needed it, and the next request gets a new one."""
        server = self._server
        try:
            yield server
        except ServerLost:
            with self._replacing:
                if self._server is server and not self._is_closed:
                    server.close()
                    self._server = ForkServer(self.device)
            raise Rejection(Cause.JUDGE_FAILED, "The fork server has ended.") from None


def memory_limit_bytes(limits: Limits) -> int:
    if limits.memory_limit_gb is None:
        return psutil.virtual_memory().total // 2
    return int(limits.memory_limit_gb * 1e9)


def environment_for(device: Device) -> dict[str, str]:
    environment = {name: os.environ[name] for name in PASSED_VARIABLES if name in os.environ}
    if (given := environment.get("KERNELCUP_SANDBOX")) and given not in SANDBOXES:
        raise InputError(f"KERNELCUP_SANDBOX is {given!r}, and must be one of: {', '.join(SANDBOXES)}.")
    # ninja lies beside this Python's scripts, even where its environment was never activated.
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # The fork server works in another folder.
    for name in environment.keys() & {"PYTHONPATH", *PATH_VARIABLES} - {"PATH", "LD_LIBRARY_PATH"}:
        folders = filter(None, environment[name].split(os.pathsep))
        environment[name] = os.pathsep.join(str(Path(folder).absolute()) for folder in folders)
    environment |= FIXED_VARIABLES | {"CUDA_VISIBLE_DEVICES": device.uuid or ""}
    if device.capability:
        environment |= ENTRY_QUEUES
        # The architecture is named, so that a prebuild without the GPU builds the same thing.
        architecture = "{}.{}".format(*device.capability) + "a" * (
            device.capability >= FIRST_SPECIFIC_CAPABILITY
        )
        environment |= dict.fromkeys(("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST"), architecture)
    else:
        # The profiler that weighs a call would warn of each older tensor that the call frees.
        environment |= {"TRITON_INTERPRET": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    return environment
