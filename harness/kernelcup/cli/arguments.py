"""Turns what was typed into what the judge takes."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelcup.formats.catalog import find_hinted, find_task
from kernelcup.formats.text import valid_unicode
from kernelcup.formats.yaml_files import parse_value
from kernelcup.model.errors import InputError
from kernelcup.model.options import Options
from kernelcup.model.task import Task
from kernelcup.results.store import Store
from kernelcup.sandbox.weakness import missing_protections

if TYPE_CHECKING:
    from kernelcup.client.connection import Server


def connect(url: str) -> "Server":
    # This is imported here, so that a local command does not wait for an HTTP library.
    from kernelcup.client.connection import Server

    return Server(url)


def existing_store(path: Path, writing: bool = True) -> Store:
    """A mistyped path must neither make an empty store nor pass for one."""
    if not path.exists():
        raise InputError(f"There is no store {path}.")
    return Store(path, writing)


def choose_task(given: str | None, collections: Sequence[Path], hint: str | None) -> Task:
    return find_hinted(hint, collections) if given is None else find_task(given, collections, hint)


def make_options(overrides: Sequence[str] = (), variables: Sequence[str] = (), **others: Any) -> Options:
    values = {key: parse_value(value) for key, value in _pairs(overrides, "--set").items()}
    if "seed" in values:
        raise InputError("Every call gets a seed of its own. To repeat a run, use --seed.")
    return Options(overrides=values, variables=_pairs(variables, "--env"), **others)


def requires_sandbox(scheduler: str | None, allow_weak_sandbox: bool) -> bool:
    """Refuses a machine that lacks it. A cluster's machines each refuse a run that they cannot confine."""
    if not allow_weak_sandbox and not scheduler and (missing := missing_protections()):
        raise InputError(
            f"This machine cannot confine an entry's {', '.join(missing)}: the full sandbox takes user "
            "namespaces (see `doctor`). If you trust every entrant, give --allow-weak-sandbox."
        )
    return not allow_weak_sandbox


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
