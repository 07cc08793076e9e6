"""The flags that commands share, and what they stand for: a store, a server, a judge and its options."""

import contextlib
import functools
import inspect
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernelcup.cli.output import Output
from kernelcup.formats.text import valid_unicode
from kernelcup.formats.yaml_files import parse_value
from kernelcup.model.errors import InputError
from kernelcup.model.options import Options
from kernelcup.model.task import Task
from kernelcup.report.terminal import judging_progress
from kernelcup.results.store import DEFAULT_PATH, Store
from kernelcup.sandbox.weakness import missing_protections

if TYPE_CHECKING:
    from kernelcup.api import Judge
    from kernelcup.client.connection import Server


class Invocation(contextlib.ExitStack):
    """One run of a command. The stores and the connection that it opens are closed when the command ends."""

    def __init__(self, flags: dict[str, Any]) -> None:
        super().__init__()
        self.collections: tuple[Path, ...] = flags.pop("collections", ())
        self.device: str = flags.pop("device", "auto")
        self.scheduler: str | None = flags.pop("scheduler", None)
        self.server: str | None = flags.pop("server", None)
        self.store_path: Path = flags.pop("store_path", Path(DEFAULT_PATH))
        self.json_path: Path | None = flags.pop("json_path", None)
        self._settings = flags

    def output(self, *other_paths: Path | None, inputs: Sequence[Path] = ()) -> Output:
        return Output(self.json_path, *other_paths, inputs=inputs)

    def store(self, writing: bool = False) -> Store:
        return self.enter_context(Store(self.store_path, writing))

    def existing_store(self, writing: bool = True) -> Store:
        """A mistyped path must neither make an empty store nor pass for one."""
        if not self.store_path.exists():
            raise InputError(f"There is no store {self.store_path}.")
        return self.store(writing)

    def connect(self) -> "Server":
        # This is imported here, so that a local command does not wait for an HTTP library.
        from kernelcup.client.connection import Server

        assert self.server
        return self.enter_context(Server(self.server))

    @contextlib.contextmanager
    def judge(self, task: Task | None = None) -> Iterator["Judge"]:
        """Gives a judge that shows its progress."""
        # The client package lacks a judge's libraries.
        from kernelcup.api import Judge

        with (
            judging_progress() as show,
            Judge(task, device=self.device, store=self.store_path, on_progress=show) as judge,
        ):
            yield judge

    def options(self, command: str | None = None) -> Options:
        """A command that takes --allow-weak-sandbox requires the full sandbox unless it is given."""
        settings = dict(self._settings)
        overrides = _pairs(settings.pop("overrides", ()), "--set")
        if "seed" in overrides:
            raise InputError("Every call gets a seed of its own. To repeat a run, use --seed.")
        settings["overrides"] = {key: parse_value(value) for key, value in overrides.items()}
        settings["variables"] = _pairs(settings.get("variables", ()), "--env")
        if not settings.pop("allow_weak_sandbox", True) and not settings.get("require_sandbox"):
            # A cluster's machines each refuse a run that they cannot confine.
            if not self.scheduler and (missing := missing_protections()):
                raise InputError(
                    f"This machine cannot confine an entry's {', '.join(missing)}: the full sandbox takes "
                    "user namespaces (see `doctor`). If you trust every entrant, give --allow-weak-sandbox."
                )
            settings["require_sandbox"] = True
        return Options(command=command, **settings)


def invoked(function: Callable[..., None]) -> Callable[..., None]:
    """The function takes an `Invocation` first, which gets every flag that the function does not name."""
    names = inspect.signature(function).parameters

    @functools.wraps(function)
    def invoke(**flags: Any) -> None:
        own = {name: flags.pop(name) for name in names if name in flags}
        with Invocation(flags) as call:
            function(call, **own)

    return invoke


def command(function: Callable[..., None]) -> click.Command:
    return click.command(invoked(function))


def typed_command() -> str:
    """Gives the command as it was typed, without its seed."""
    words = sys.argv[1:]
    kept = [
        w for w, before in zip(words, ["", *words], strict=False) if "--seed" not in (before, w.split("=")[0])
    ]
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    return valid_unicode(shlex.join(program + kept))


def _pairs(words: Sequence[str], flag: str) -> dict[str, str]:
    pairs = {}
    for word in map(valid_unicode, words):
        key, sign, value = word.partition("=")
        if not key.strip() or not sign:
            raise InputError(f"{flag} takes KEY=VALUE, not '{word}'.")
        pairs[key.strip()] = value
    return pairs
