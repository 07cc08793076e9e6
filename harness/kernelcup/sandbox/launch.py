"""What the fork server's child does. It becomes three processes, each the parent of the next:

the cleaner, which stays outside the sandbox; the guard, inside it; and the child that was asked for.
"""

import contextlib
import os
import resource
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from kernelcup.cuda.replay import main as replayer
from kernelcup.judge import main as judge
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.protocol.processes import Ended, Spawn
from kernelcup.sandbox import landlock, linux, namespaces
from kernelcup.sandbox.folders import CACHE_VARIABLES, remove_tree
from kernelcup.sandbox.guard import Guard
from kernelcup.sandbox.strength import Sandbox
from kernelcup.sandbox.view import View, plan_view
from kernelcup.worker import main as worker

MAX_FILE_BYTES = 16 << 30
MAX_THREADS = 4096


def fork(body: Callable[[], None]) -> int:
    """The child skips exit handlers: they are its parent's, or an entry's that may never return."""
    if child := os.fork():
        return child
    try:
        body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Launch:
    def __init__(self, spawn: Spawn, sandbox: Sandbox, connection: int, lifeline: int) -> None:
        self._spawn, self._sandbox = spawn, sandbox
        self._connection, self._lifeline = connection, lifeline

    def run(self) -> None:
        """Holds the lifeline to the last, so that its closing tells the runner that nothing is left."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        scratch = Path(tempfile.mkdtemp(prefix="kernelcup-")).resolve()
        try:
            view = plan_view(scratch, self._spawn)
            if self._sandbox is Sandbox.NAMESPACES:
                namespaces.detach()
            guard = fork(lambda: self._guard(view))
            os.close(self._connection)
            os.waitpid(guard, 0)
        finally:
            remove_tree(scratch)

    def _guard(self, view: View) -> None:
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        # Without a handler, the first process of a namespace is deaf to a signal from within it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._sandbox is Sandbox.NAMESPACES:
            namespaces.isolate(view)
        reading, writing = os.pipe()
        child = fork(lambda: self._child(view, writing))
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        os.close(writing)
        os.close(self._connection)
        lifeline = socket.socket(fileno=self._lifeline)
        ended = Guard(child, reading, lifeline, self._spawn.memory_limit_bytes).watch()
        with contextlib.suppress(ChannelClosed):
            Channel(lifeline, Ended).send(ended)

    def _child(self, view: View, output: int) -> None:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.closerange(3, self._connection)
        os.closerange(self._connection + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        # An entry that signals its whole process group reaches nothing of ours.
        os.setsid()
        self._confine(view)
        home = Path(self._spawn.home or view.scratch / "cache")
        os.environ.update({variable: str(home / name) for variable, name in CACHE_VARIABLES.items()})
        os.environ.update(HOME=str(view.scratch), TMPDIR=str(view.scratch), **self._spawn.variables)
        tempfile.tempdir = None
        (view.scratch / "task").mkdir()
        os.chdir(view.scratch / "task")
        connection = socket.socket(fileno=self._connection)
        if self._spawn.role == "judge":
            # Keeps the seed from other processes of the same user, whatever the sandbox.
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
            judge.serve(connection)
        elif self._spawn.role == "replayer":
            linux.prctl(linux.PR_SET_DUMPABLE, 0)
            replayer.serve(connection)
        else:
            worker.serve(connection, home)

    def _confine(self, view: View) -> None:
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
