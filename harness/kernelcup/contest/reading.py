"""A contest from its file, or from every task that can be found."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from kernelcup.contest.rules import Contest, Quotas
from kernelcup.formats.catalog import default_collections, find_named, find_task, visible_tasks
from kernelcup.formats.gpumode.folders import TASK_FILE
from kernelcup.formats.task_versions import version_of
from kernelcup.formats.yaml_files import YamlFile, lenient
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.submission import moment
from kernelcup.model.task import Params, Task
from kernelcup.results.contests import Schedule

Keys = tuple[str | int, ...]

LARGEST_NUMBER = 1 << 63
# ISO 8601 alone would take `18.30` for 0.3 s past six, and `2027-01-24+01:00` for one o'clock.
_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?", re.I)


class ListedTask(Struct):
    task: str
    hidden_tests: list[Params] | None = None
    hidden_benchmarks: list[Params] | None = None


class ContestFile(Struct):
    tasks: list[str | ListedTask]
    name: str | int | None = None
    start: str | None = None
    freeze: str | None = None
    deadline: str | None = None
    limits: Quotas | None = None
    public_sources: bool = True


def every_task(collections: Sequence[Path]) -> Contest:
    tasks = {}
    for listing in visible_tasks([*collections, *default_collections()]):
        # A task that cannot be read is left out. The `tasks` command says what is wrong with it.
        with contextlib.suppress(InputError):
            tasks[listing.name] = listing.read()
    return Contest(name="kernelcup", tasks=tasks)


def read_contest(path: Path, collections: Sequence[Path] = ()) -> Contest:
    document = YamlFile(path)
    if not isinstance(document.content, dict):
        raise document.error("expected keys such as `name:`, `deadline:` and `tasks:`.")
    document.refuse_unknown_keys(document.content, ContestFile)
    spec = document.convert(ContestFile)
    document.refuse_unknown_keys(document.content.get("limits"), Quotas, "limits")
    if not spec.tasks:
        raise document.error("the contest has no tasks.", "tasks")
    tasks: dict[str, Task] = {}
    final_tasks = {}
    for number, listed in enumerate(spec.tasks):
        document.refuse_unknown_keys(document.content["tasks"][number], ListedTask, "tasks", number)
        listed = ListedTask(listed) if isinstance(listed, str) else listed
        try:
            task = _find(listed.task.strip(), path.parent, collections)
        except InputError as error:
            raise document.error(str(error), "tasks", number) from None
        if task.name.casefold() in map(str.casefold, tasks):
            raise document.error(f"two tasks are named {task.name}.", "tasks", number)
        tasks[task.name] = task
        final_tasks[task.name] = _with_hidden_cases(task, listed, document, ("tasks", number))
    return Contest(
        name=str(spec.name or path.stem).strip(),
        tasks=tasks,
        final_tasks=final_tasks,
        schedule=_schedule(spec, document),
        quotas=spec.limits or Quotas(),
        public_sources=spec.public_sources,
        file=path,
    )


def _find(given: str, folder: Path, collections: Sequence[Path]) -> Task:
    """Looks from the contest's folder, so that the file means the same wherever a command is typed."""
    if "/" in given or (folder / given).is_file() or (folder / given / TASK_FILE).is_file():
        return find_task((folder / given).absolute())
    return find_named(given, [*collections, *filter(Path.is_dir, [folder / "tasks"]), *default_collections()])


def _schedule(spec: ContestFile, document: YamlFile) -> Schedule:
    times: dict[str, datetime] = {}
    for key in Schedule.__struct_fields__:
        if (text := getattr(spec, key)) is not None:
            with contextlib.suppress(ValueError, OverflowError):
                if _TIME.fullmatch(text := " ".join(text.split()).replace(" UTC", "Z")):
                    times[key] = moment(text)
            if key not in times:
                raise document.error(f"`{key}` is not a time like 2027-01-24 18:00+01:00.", key)
    for earlier, later in itertools.pairwise(times):
        if times[later] < times[earlier]:
            raise document.error(f"`{later}` comes before `{earlier}`.", later)
    return Schedule(**times)


def _with_hidden_cases(task: Task, listed: ListedTask, document: YamlFile, keys: Keys) -> Task:
    """The task always gets a version of its own, so that a final's runs never join the public board."""
    tests = _cases(task, listed.hidden_tests or [], document, (*keys, "hidden_tests"))
    benchmarks = _cases(task, listed.hidden_benchmarks or [], document, (*keys, "hidden_benchmarks"))
    return replace(
        task,
        version=version_of({}, "final", task.version, tests, benchmarks),
        tests=task.tests + tests,
        benchmarks=task.benchmarks + benchmarks,
        cpu_tests=None if task.cpu_tests is None else task.cpu_tests + tests,
        cpu_benchmarks=None if task.cpu_benchmarks is None else task.cpu_benchmarks + benchmarks,
    )


def _cases(task: Task, listed: list[Params], document: YamlFile, keys: Keys) -> list[Params]:
    """Checks hidden cases against the public ones, or a mistake would show only after the deadline."""
    public = task.tests + task.benchmarks
    known = {key for params in public for key in params}
    # FlashInfer's cases say how their inputs are drawn, beside their sizes.
    inherited = {key: value for key, value in public[0].items() if key == "workload"}
    cases = []
    for index, case in enumerate(listed):
        params = inherited | {key: lenient(value) for key, value in case.items() if key != "seed"}
        for key in params.keys() - known:
            message = f"no case of {task.name} has a parameter `{key}`.{suggestion(key, known)}"
            raise document.error(message, *keys, index, key)
        for key in known.intersection(*public) - params.keys():
            raise document.error(f"every case of {task.name} needs `{key}`.", *keys, index)
        for key, value in params.items():
            if not _is_number(value) and all(_is_number(other[key]) for other in public if key in other):
                raise document.error(f"`{key}` is a number in every case of {task.name}.", *keys, index, key)
        cases.append(params)
    return cases


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST_NUMBER
