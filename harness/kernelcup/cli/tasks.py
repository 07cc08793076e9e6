"""Writing and checking tasks."""

import re
import sys
from pathlib import Path

import click

from kernelcup.cli import flags
from kernelcup.cli.invocation import Invocation, command
from kernelcup.cli.output import write
from kernelcup.formats.catalog import bundled_tasks, find_task, list_tasks
from kernelcup.formats.entries import is_ignored
from kernelcup.model.errors import InputError
from kernelcup.model.run import Verdict
from kernelcup.report import text
from kernelcup.report.terminal import Terminal

SCAFFOLD = Path(__file__).parent / "scaffold"


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write tasks/NAME, a small working task, and reference/NAME, with its baseline and a starter."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name) or is_ignored(name):
        raise InputError(f"'{name}' cannot name a task. Use up to 64 letters, digits, '_', '-' and '.'.")
    targets = {path: Path(path.parent.name, name, path.stem) for path in sorted(SCAFFOLD.glob("*/*.in"))}
    for folder in (target.parent for target in targets.values() if target.parent.exists()):
        raise InputError(f"{folder} exists already, and was left as it is.")
    namesakes = [
        found.path for found in list_tasks(bundled_tasks()) if found.name.casefold() == name.casefold()
    ]
    terminal = Terminal()
    for template, target in targets.items():
        write(target, template.read_text().replace("$name", name))
        terminal.line(f"Wrote {target}")
    for hidden in namesakes:
        terminal.line(
            f"From this folder, '{name}' now means the new task, and hides the bundled task {hidden}.",
            "yellow",
        )
    terminal.line(
        f"Edit them, prove the task with `check-task {name}`, then judge reference/{name}/baseline.py."
    )


@command
@click.argument("name", metavar="NAME|PATH")
@flags.collections
@flags.device
@flags.json
def check_task(call: Invocation, name: str) -> None:
    """Prove that a task follows its seed, tells right answers from wrong, and accepts its own entries."""
    task, output = find_task(name, call.collections), call.output()
    with call.judge(task) as judge:
        answer = judge.check_task()
    if failure := answer.failure:
        output.terminal.line(f"{task.name}: {failure.verdict}", "bold red")
        output.terminal.block(str(failure))
        output.json({"task": task.name, "sound": False, "message": str(failure), "findings": []})
        sys.exit(1 if failure.verdict is Verdict.TASK_ERROR else failure.verdict.exit_code)
    flaws = answer.flaws
    for check in dict.fromkeys(finding.check for finding in answer.findings):
        findings = [finding for finding in answer.findings if finding.check == check]
        if failures := [str(finding) for finding in findings if not finding.passed]:
            output.terminal.line(f"FAILED  {check}", "red")
            output.terminal.block("\n".join(failures))
        else:
            used = [finding.tolerance_used for finding in findings if finding.tolerance_used is not None]
            share = f", which takes {text.share(max(used))} of it" if used else ""
            output.terminal.line(f"ok      {check}{share}")
    for note in answer.notes:
        output.terminal.line(f"Note: {note}", "yellow")
    cases = text.counted(len({str(finding.params) for finding in answer.findings}), "case")
    verdict = f"{task.name} is {'not ' if flaws else ''}sound, on {cases} and {answer.device}."
    output.terminal.line(verdict, "bold red" if flaws else "bold green")
    found = {"findings": answer.findings, "notes": answer.notes}
    output.json({"task": task.name, "sound": not flaws, "message": verdict, **found})
    sys.exit(1 if flaws else 0)
