"""Imports torch once, and forks every other process. It never touches CUDA, and never sees a secret.

Each request makes three processes, each the parent of the next: the cleaner, which stays outside the sandbox;
the supervisor, which is inside it; and the judge, worker or replayer that was asked for.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import platform
import resource
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import triton
from triton.runtime.cache import triton_key

from kernelcup.building.extensions import compile_extension_builder
from kernelcup.cuda.replay import main as replayer
from kernelcup.judge import main as judge
from kernelcup.model import VERSION
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.processes import Ended, Ready, Spawn
from kernelcup.sandbox import landlock, linux, namespaces
from kernelcup.sandbox.folders import CACHE_VARIABLES, remove_tree
from kernelcup.sandbox.strength import Sandbox, strongest_sandbox, succeeds_in_child
from kernelcup.sandbox.supervisor import Supervisor
from kernelcup.sandbox.view import FileView, linked_packages, plan_view
from kernelcup.worker import main as worker

# Most workers would otherwise import these for themselves.
PRELOADED = (
    "setuptools.command.build_ext",
    "triton.language",
    "triton.runtime.interpreter",
    "triton.testing",
)
MAX_FILE_BYTES = 16 << 30
MAX_THREADS = 4096


def serve(descriptor: int) -> None:
    channel: Channel[Spawn] = Channel(socket.socket(fileno=descriptor), Spawn)
    _prepare()
    sandbox = strongest_sandbox()
    # The kernel reaps the cleaners, so that this process need not wait for them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ChannelClosed):
        channel.send(Ready(_versions(), sandbox.missing_protections))
        while True:
            _launch(channel, channel.receive(), sandbox)


def _launch(channel: Channel[Spawn], spawn: Spawn, sandbox: Sandbox) -> None:
    def start() -> None:
        channel.close()
        Confinement(spawn, sandbox, connection, lifeline).run()

    connection, lifeline = channel.take_descriptors()
    fork(start)
    os.close(connection)
    os.close(lifeline)


def _prepare() -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    compile_extension_builder()
    # The OpenMP of conda's torch would leave this file behind, since this process ends by being killed.
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink(missing_ok=True)
    # Every child would otherwise search these folders for itself.
    for folder in sys.path:
        linked_packages(folder)
    if os.environ["CUDA_VISIBLE_DEVICES"]:
        # Triton imports this at a process's first launch.
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
        # NumPy imports this when the recorder first sorts pointers.
        importlib.import_module("numpy.ma")
        # This hashes all of Triton, which takes most of a second, and remembers the result.
        triton_key()
        # The driver makes this device on first use, which it cannot do from inside the sandbox.
        if not Path("/dev/nvidia-uvm").exists():
            succeeds_in_child(lambda: ctypes.CDLL("libcuda.so.1").cuInit(0))
    # A collection in a child would copy every page that holds one of these objects.
    gc.freeze()


def _versions() -> dict[str, str]:
    versions = {"kernelcup": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions["triton"] = triton.__version__
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    return versions


def fork(body: Callable[[], None]) -> int:
    """The child skips exit handlers, which are its parent's, or an entry's that may never return."""
    if child := os.fork():
        return child
    try:
        body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Confinement:
    def __init__(self, spawn: Spawn, sandbox: Sandbox, connection: int, lifeline: int) -> None:
        self._spawn, self._sandbox = spawn, sandbox
        self._connection, self._lifeline = connection, lifeline

    def run(self) -> None:
        """The cleaner holds the lifeline to the end, so its closing tells the runner that nothing is left."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        scratch = Path(tempfile.mkdtemp(prefix="kernelcup-")).resolve()
        try:
            with self._reporting_failure():
                view = plan_view(scratch, self._spawn)
                if self._sandbox is Sandbox.NAMESPACES:
                    namespaces.detach()
            supervisor = fork(lambda: self._supervise(view))
            os.close(self._connection)
            os.waitpid(supervisor, 0)
        finally:
            remove_tree(scratch)

    def _supervise(self, view: FileView) -> None:
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        # The first process of a namespace ignores signals from within it, unless it has a handler for them.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._sandbox is Sandbox.NAMESPACES:
            with self._reporting_failure():
                namespaces.isolate(view)
        reading, writing = os.pipe()
        child = fork(lambda: self._child(view, writing))
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        os.close(writing)
        os.close(self._connection)
        lifeline = socket.socket(fileno=self._lifeline)
        ended = Supervisor(child, reading, lifeline, self._spawn.memory_limit_bytes).watch()
        with contextlib.suppress(ChannelClosed):
            Channel(lifeline, Ended).send(ended)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Until the child runs, nothing that is printed reaches the run's message."""
        try:
            yield
        except OSError as error:
            ended = Ended(returncode=1, output=f"Its sandbox could not be set up: {error}")
            Channel(socket.socket(fileno=os.dup(self._lifeline)), Ended).send(ended)
            raise

    def _child(self, view: FileView, output: int) -> None:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.closerange(3, self._connection)
        os.closerange(self._connection + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        # In a session of its own, an entry that signals its whole process group reaches nothing of ours.
        os.setsid()
        self._confine(view)
        home = Path(self._spawn.home or view.scratch / "cache")
        os.environ.update({variable: str(home / name) for variable, name in CACHE_VARIABLES.items()})
        os.environ.update({"HOME": str(view.scratch), "TMPDIR": str(view.scratch)} | self._spawn.variables)
        tempfile.tempdir = None
        (view.scratch / "task").mkdir()
        os.chdir(view.scratch / "task")
        connection = socket.socket(fileno=self._connection)
        if self._spawn.role == "worker":
            worker.serve(connection, home)
        else:
            # Other processes of the same user cannot read this one's memory then, whatever the sandbox.
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
            (judge if self._spawn.role == "judge" else replayer).serve(connection)

    def _confine(self, view: FileView) -> None:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        _lower_limit(resource.RLIMIT_CORE, 0)
        if self._spawn.role == "worker":
            Path("/proc/self/oom_score_adj").write_text("1000")
            _lower_limit(resource.RLIMIT_FSIZE, MAX_FILE_BYTES)
        if self._sandbox is Sandbox.NAMESPACES:
            # Outside a user namespace, this limit would count everything that the user runs.
            _lower_limit(resource.RLIMIT_NPROC, MAX_THREADS)
        elif self._sandbox is Sandbox.LANDLOCK:
            landlock.restrict(view)
        linux.drop_privileges()


def _lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))
