"""Serving a contest, and judging its final."""

import logging
import sys
from pathlib import Path

import click
import msgspec

from kernelcup.api import Judge
from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.contest.finals import Final, has_result
from kernelcup.contest.reading import every_task, read_contest
from kernelcup.contest.rules import Contest, in_words
from kernelcup.contest.service import Service
from kernelcup.model.errors import InputError
from kernelcup.report import text
from kernelcup.report.boards import show_copies, show_failures, show_standings
from kernelcup.report.terminal import Terminal, progress_bar
from kernelcup.results.contests import Phase
from kernelcup.results.database import private_files
from kernelcup.results.store import Store
from kernelcup.sandbox.view import is_readable

DEFAULT_PORT = 8000
DEFAULT_PLACES = 512
NO_JUDGEMENT = 3


@command
@click.argument("path", metavar="[CONTEST.yml]", type=flags.PATH, required=False)
@click.option("--host", default="127.0.0.1", help="The address to listen on. By default, this machine alone.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    metavar="N",
    help=f"By default, {DEFAULT_PORT}. 0 takes a free one.",
)
@click.option("--evaluate", is_flag=True, help="Judge callers' own references, for training, and no contest.")
@click.option(
    "--queue",
    "places",
    type=click.IntRange(1),
    metavar="N",
    help=f"With --evaluate, how many entries may wait. By default, {DEFAULT_PLACES}.",
)
@flags.hosting
def serve(
    call: Invocation, path: Path | None, host: str, port: int, evaluate: bool, places: int | None
) -> None:
    """Take entries over HTTP, judge them on every GPU, and show the boards in a browser.

    Without a contest's file it offers every task that it finds, with no deadline.
    """
    try:
        from kernelcup.server import hosting
    except ModuleNotFoundError as error:
        raise InputError(f"`serve` needs {error.name}: install kernelcup with its `server` extra.") from None
    if evaluate and path:
        raise click.UsageError(
            "--evaluate runs any caller's code, so it cannot share a server with a contest."
        )
    if places and not evaluate:
        raise click.UsageError("--queue goes with --evaluate. A contest's limits are in its file.")
    limits = call.options().limits
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("kernelcup").setLevel(logging.INFO)
    if evaluate:
        from kernelcup.cli.evaluating import serve_evaluations

        serve_evaluations(call, host, port, places or DEFAULT_PLACES, limits)
        return
    contest = read_contest(path, call.collections) if path else every_task(call.collections)
    with (
        hosting.listen(host, port) as listener,
        Store(call.store_path, writing=True) as store,
        hosting.sole_server(call.store_path),
        _judge(call, contest) as judge,
    ):
        store.read_beside_writes()
        service = Service(contest, store, judge, limits)
        _announce(Terminal(), service, hosting.address_of(listener))
        hosting.run(service, listener)


def _announce(terminal: Terminal, service: Service, address: str) -> None:
    contest, devices = service.contest, " and ".join(service.capacity.devices)
    phase = service.scoreboard.results().phase
    terminal.line(f"Serving {contest.name} at {address}", "bold")
    terminal.line(f"{text.counted(len(contest.tasks), 'task')} on {devices}; {phase}. Ctrl-C stops it.")
    for event, time in msgspec.structs.asdict(contest.schedule).items():
        if time:
            terminal.line(f"The {event} is at {in_words(time)}.")
    for folder in dict.fromkeys(path.resolve().parent for path in (service.store.path, contest.file) if path):
        if is_readable(folder):
            terminal.line(
                f"Entries can read {folder}. The store and the contest's file are hidden from them, but "
                "no backup or editor's copy is. Move them elsewhere.",
                "yellow",
            )
    for notice in service.scoreboard.notices():
        terminal.line(notice, "yellow")
    if phase is Phase.FINAL:
        terminal.line("It takes no more entries. A new round needs another `name` or a later `start`.")
    if not service.roster.members():
        terminal.line("Nobody has a token yet: `kernelcup invite NAME` makes one.", "yellow")


@command
@click.argument("path", metavar="CONTEST.yml", type=flags.PATH)
@click.option("--publish", is_flag=True, help="Make these the contest's results, hidden cases and all.")
@click.option("--again", is_flag=True, help="Judge even the entries that an earlier preview has judged.")
@flags.hosting
@flags.json
def finals(call: Invocation, path: Path, publish: bool, again: bool) -> None:
    """Judge each team's chosen entry, by default its best, afresh and with the hidden cases.

    Shows what would change. Entrants see nothing of it until --publish, which keeps the preview's times.
    """
    output, contest = call.output(inputs=[path]), read_contest(path, call.collections)
    limits, runs = call.options().limits, []
    final = Final(contest, call.existing_store())
    if publish:
        final.check_publishable()
    with progress_bar("Starting") as show, _judge(call, contest) as judge:
        for run in final.judge(judge, limits, again):
            runs.append(run)
            show(f"{run.author} on {run.task}: {run.verdict}", len(runs), len(final.finalists))
    is_whole = all(map(has_result, runs))
    if is_published := publish and is_whole:
        final.publish(runs)
    public = final.scoreboard.results(live=True)
    after, before = final.results(runs).standings, public.standings
    usual = {board.device for board in public.scoring.values()}
    copies = final.scoreboard.copies(contest.given_digests)
    show_failures(output.terminal, runs, final.finalists)
    show_standings(output.terminal, after, before)
    if not any(run.ranked for run in runs):
        output.terminal.line("No entry passed the final.", "bold yellow")
    show_copies(output.terminal, copies)
    if others := {run.environment.device for run in runs} - usual:
        devices = f"{' and '.join(sorted(usual))}, and this final on {' and '.join(sorted(others))}"
        output.terminal.line(f"The contest was judged on {devices}.", "yellow")
    outcome = "Published." if is_published else "Nothing was published: --publish does that."
    unjudged = (
        "Not every entry was timed or rejected, so nothing can be published. Run it again, or withdraw those."
    )
    output.terminal.line(outcome if is_whole else unjudged, "bold")
    details = {"published": is_published, "before": before.rows, "identical": copies, "runs": runs}
    output.json(msgspec.to_builtins(after) | details)
    sys.exit(0 if is_whole else NO_JUDGEMENT)


def _judge(call: Invocation, contest: Contest) -> Judge:
    private = [*private_files(call.store_path), *([contest.file] if contest.file else [])]
    judge = Judge(device=call.device, scheduler=call.scheduler, private=private)
    if len(models := judge.capacity.devices) > 1 and contest.file:
        judge.close()
        raise InputError(
            f"Times on {' and '.join(models)} cannot be ranked together. "
            "Choose one model with --device or CUDA_VISIBLE_DEVICES."
        )
    return judge
