"""The gate's findings: for the terminal, a pull request's summary, test reporters and GitHub."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from kernelcup.gate.checks import Check
from kernelcup.report import text
from kernelcup.report.terminal import Grid, Terminal

STYLES = {
    "passed": "green",
    "failed": "bold red",
    "unverified": "yellow",
    "uncovered": "yellow",
    "deleted": "dim",
}
HEADLINES = {0: "The gate passed", 1: "The gate failed", 3: "The gate could not verify everything"}
FINDINGS = {
    "not_timed": "right but not timed",
    "never_ran": "never ran here",
    "not_judged": "could not be judged",
    "uncovered": "with changed kernels that never ran",
}


def headline(checks: Sequence[Check], exit_code: int) -> str:
    counts = Counter(check.gap or check.status for check in checks)
    found = ", ".join(f"{count} {FINDINGS.get(kind, kind)}" for kind, count in counts.items())
    advice = " See --allow-unverified." if exit_code == 3 and "not_judged" not in counts else ""
    return f"{HEADLINES[exit_code]}: {found or 'no entry or task changed'}.{advice}"


def show_checks(terminal: Terminal, checks: Sequence[Check], exit_code: int) -> None:
    for check in checks:
        terminal.line(f"{check.status:<10}  {check.path}: {check.summary}", STYLES[check.status])
        terminal.block(check.details)
    terminal.line(headline(checks, exit_code), "bold red" if exit_code else "bold green")


def checks_as_markdown(checks: Sequence[Check], exit_code: int) -> str:
    parts = [f"### {headline(checks, exit_code)}"]
    if checks:
        rows = [
            [c.path, c.status, c.summary, text.duration(c.run.score_us if c.run else None)] for c in checks
        ]
        parts.append(Grid(["path", "status", "finding", ">score"], rows).markdown())
    for check in (check for check in checks if check.details):
        parts += [f"#### {text.markdown(check.path)}", text.markdown_block(check.details)]
    return "\n\n".join(parts) + "\n"


def checks_as_junit(checks: Sequence[Check], allow_unverified: bool) -> str:
    def tag_of(check: Check) -> str | None:
        if check.is_in_the_way(allow_unverified):
            return "error"
        return {"passed": None, "failed": "failure"}.get(check.status, "skipped")

    counts = Counter(map(tag_of, checks))
    totals = {"failures": counts["failure"], "errors": counts["error"], "skipped": counts["skipped"]}
    attributes = {name: str(count) for name, count in ({"tests": len(checks)} | totals).items()}
    suites = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(suites, "testsuite", attributes, name="kernelcup")
    for check in checks:
        folder, _, name = text.one_line(check.path).rpartition("/")
        seconds = f"{check.run.duration_s if check.run else 0:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname=folder, name=name, time=seconds)
        summary, details = text.one_line(check.summary), text.printable(check.details)
        if tag := tag_of(check):
            ElementTree.SubElement(case, tag, message=summary).text = details
        elif details:
            ElementTree.SubElement(case, "system-out").text = details
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=False) + "\n"


def annotations(checks: Sequence[Check]) -> Iterator[str]:
    for check in checks:
        if level := {"failed": "error", "unverified": "warning", "uncovered": "warning"}.get(check.status):
            properties = {**_location(check), "title": check.summary}
            listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items())
            yield f"::{level} {listed}::{_escaped(check.details or check.summary)}"


def _location(check: Check) -> dict[str, str]:
    if check.run is None:
        return {"file": check.path}
    if (place := check.run.location) is None:
        return {"file": check.run.entry.main if check.run.entry.module else check.path}
    if check.run.entry.module:
        return {"file": place.file, "line": str(place.line)}
    is_lone_file = check.path.endswith(f"/{place.file}")
    return {"file": check.path if is_lone_file else f"{check.path}/{place.file}", "line": str(place.line)}


def _escaped(value: str, more: str = "") -> str:
    return re.sub(f"[%\n{more}]", lambda found: f"%{ord(found[0]):02X}", text.printable(value))
