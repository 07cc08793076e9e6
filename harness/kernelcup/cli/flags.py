"""Flags that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kernelcup.formats.text import valid_unicode

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
MAX_SEED = 10**16 - 1


class Amount(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # NaN is inside every range.
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("it is not a number.", param, ctx)
        return number


def text(typed: str) -> str:
    return valid_unicode(typed).strip()


def _url(typed: str) -> str:
    # An unset shell variable must not turn a submission into a local run.
    if not typed.strip():
        raise click.BadParameter("it is empty.")
    return text(typed)


POSITIVE = Amount(0, 999_999, min_open=True)
WORDS = click.types.FuncParamType(text)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def mode(*choices: str) -> Callable[[Command], Command]:
    kind = click.Choice(choices, case_sensitive=False)
    return click.option("--mode", type=kind, default="leaderboard", help="By default, leaderboard.")


collections = click.option(
    "--tasks",
    "collections",
    type=PATH,
    multiple=True,
    envvar="KERNELCUP_TASKS",
    metavar="FOLDER",
    help="A folder of problems or a dataset, in which to look names up.",
)
task = _together(
    click.option("--task", metavar="NAME|PATH", help="By default, the one that the entry names."), collections
)
task_filter = click.option("--task", type=WORDS, metavar="NAME", help="Only this task.")
author = click.option("--author", type=WORDS, metavar="NAME", help="By default, git's user.")
device = click.option(
    "--device", default="auto", metavar="auto|cpu|cuda[:N]", help="By default, a GPU if any."
)
json = click.option("--json", "json_path", type=PATH, metavar="FILE|-", help="Write the result as JSON too.")
store = click.option(
    "--store",
    "store_path",
    type=PATH,
    default="kernelcup.db",
    envvar="KERNELCUP_STORE",
    metavar="FILE",
    help="Where runs are kept. By default, kernelcup.db.",
)
alterations = _together(
    click.option(
        "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change every case. Not ranked."
    ),
    click.option("--seed", type=click.IntRange(0, MAX_SEED), metavar="N", help="Repeat a run. Not ranked."),
    click.option("--test", type=int, metavar="N", help="Only the Nth test. Not ranked."),
    click.option("--case", type=int, metavar="N", help="Only the Nth benchmark. Not ranked."),
    click.option("--env", "variables", multiple=True, metavar="KEY=VALUE", help="For the entry. Not ranked."),
)
workbench = _together(
    click.option("--watch", is_flag=True, help="Judge again at each save. Not ranked."),
    click.option("--dump", type=PATH, metavar="FOLDER", help="Save the tensors of a call that fails."),
    click.option("--debug", is_flag=True, help="Run the tests under Python's debugger. Unsandboxed."),
    click.option("--wrap", metavar="COMMAND", help="Run one case under a tool such as ncu. Unsandboxed."),
)
server = click.option(
    "--server", type=_url, metavar="URL", help="Ask this server. Your token is $KERNELCUP_TOKEN."
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Judge on a Dask cluster, not on this machine."
)
limits = _together(
    click.option("--timeout", "timeout_s", type=POSITIVE, metavar="SECONDS", help="For running an entry."),
    click.option(
        "--build-timeout",
        "build_timeout_s",
        type=POSITIVE,
        default=600,
        metavar="SECONDS",
        help="For building.",
    ),
    click.option(
        "--memory-limit", "memory_limit_gb", type=POSITIVE, metavar="GB", help="Of the host's memory."
    ),
)
judging = _together(
    device,
    limits,
    click.option("--require-sandbox", is_flag=True, help="Refuse to judge unless every protection works."),
)
weak_sandbox = click.option(
    "--allow-weak-sandbox", is_flag=True, help="Judge even where an entry cannot be fully confined."
)
hosting = _together(collections, device, scheduler, limits, weak_sandbox, store)
