"""A folder with a task.yml, as a task. GPU MODE's problems have our keys and a few more."""

import ast
import contextlib
import os
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kernelcup.formats.entries import entry_from_source, is_ignored, read_entry
from kernelcup.formats.task_versions import parse_python, version_of
from kernelcup.formats.text import read_files
from kernelcup.formats.yaml_files import YamlFile, lenient
from kernelcup.model.entry import Entry, Files, stays_inside
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.run import Mode
from kernelcup.model.task import DEFAULT_TIMEOUT_S, UTILS_SHIM, Params, RankingBy, Task

TASK_FILE = "task.yml"
CASE_LISTS = ("tests", "benchmarks", "cpu_tests", "cpu_benchmarks")

Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class ListedFile(Struct):
    name: str
    source: str


class TaskFile(Struct):
    tests: list[Params] | None = None
    benchmarks: list[Params] | None = None
    cpu_tests: list[Params] | None = None
    cpu_benchmarks: list[Params] | None = None
    description: str = ""
    ranking_by: RankingBy = "last"
    probes: bool = False
    test_timeout: Seconds = DEFAULT_TIMEOUT_S
    benchmark_timeout: Seconds = DEFAULT_TIMEOUT_S
    ranked_timeout: Seconds = DEFAULT_TIMEOUT_S
    files: list[ListedFile] | None = None
    lang: str = "py"
    config: dict[str, Any] = {}
    multi_gpu: bool = False
    templates: Any = None
    gpus: Any = None
    libraries: Any = None
    seed: Any = None


class ListedProblem(Struct):
    directory: str
    name: str


class Competition(Struct):
    """GPU MODE's list of the problem folders beside it, with the names of their boards."""

    problems: list[ListedProblem]


def board_names(folder: Path) -> dict[Path, str]:
    names: dict[Path, str] = {}
    for path in sorted(folder.glob("*.yaml")):
        # Any other YAML file may lie there too.
        with contextlib.suppress(InputError):
            for problem in YamlFile(path).convert(Competition).problems:
                names.setdefault((folder / problem.directory).resolve(), problem.name)
    return names


def read_task_folder(folder: Path, name: str, within: Path = Path("/")) -> Task:
    """The task may list only files that lie `within` that folder."""
    document = YamlFile(folder / TASK_FILE)
    spec = _read_spec(document)
    files = read_files(_sources(folder, spec, document, within), folder)
    if "reference.py" not in files:
        raise InputError(f"{folder} has no reference.py.")
    reference = parse_python(files["reference.py"])
    cases = {kind: _cases(kind, getattr(spec, kind), reference, document) for kind in CASE_LISTS}
    return Task(
        name=name,
        version=version_of(files, cases, spec.ranking_by, *["probes"] * spec.probes),
        description=spec.description,
        files={"utils.py": UTILS_SHIM} | files,
        tests=cases["tests"] or [],
        benchmarks=cases["benchmarks"] or [],
        cpu_tests=cases["cpu_tests"],
        cpu_benchmarks=cases["cpu_benchmarks"],
        ranking_by=spec.ranking_by,
        probes=spec.probes,
        timeouts_s={
            Mode.TEST: spec.test_timeout,
            Mode.BENCHMARK: spec.benchmark_timeout,
            Mode.PROFILE: spec.benchmark_timeout,
            Mode.LEADERBOARD: spec.ranked_timeout,
        },
        baseline=_beside(folder, "baseline.py") or _reference_as_entry(files),
        starter=_beside(folder, "starter.py"),
        unsupported=_unsupported(spec, files),
    )


def _read_spec(document: YamlFile) -> TaskFile:
    if not isinstance(document.content, dict):
        raise document.error("expected keys such as `tests:` and `benchmarks:`.")
    document.refuse_unknown_keys(document.content, TaskFile)
    if isinstance(ranking_by := document.content.get("ranking_by"), str):
        document.content["ranking_by"] = ranking_by.strip().lower()
    spec = document.convert(TaskFile)
    if not spec.tests and not spec.benchmarks:
        raise document.error("the task has no `tests` and no `benchmarks`.")
    return spec


def _sources(folder: Path, spec: TaskFile, document: YamlFile, within: Path) -> dict[str, Path]:
    if spec.files is None:
        scripts = (path for path in sorted(folder.glob("*.py")) if not is_ignored(path.name))
        return {path.name: path for path in scripts if path.name not in ("baseline.py", "submission.py")}
    sources = {}
    for index, listed in enumerate(spec.files):
        # The entry comes separately, and their evaluator is what we replace.
        if listed.source == "@SUBMISSION@" or listed.name == spec.config.get("main"):
            continue
        if not stays_inside(listed.name):
            raise document.error(f"the name '{listed.name}' leaves the task's folder.", "files", index)
        path = folder / listed.source
        # Unlike pathlib, this does not raise for a name that is too long.
        if not os.path.isfile(path) or not path.resolve().is_relative_to(within):  # noqa: PTH113
            raise document.error(f"there is no file '{listed.source}'.", "files", index)
        sources[listed.name] = path
    return sources


def _cases(
    kind: str, listed: list[Params] | None, reference: ast.Module | None, document: YamlFile
) -> list[Params] | None:
    if listed is None:
        return None
    accepted = _generator_parameters(reference)
    cases = []
    for index, case in enumerate(listed):
        # Every call gets a new, secret seed.
        params = {key: lenient(value) for key, value in case.items() if key != "seed"}
        for key in params.keys() - (accepted or params).keys():
            message = f"generate_input has no parameter `{key}`.{suggestion(key, accepted)}"
            raise document.error(message, kind, index, key)
        for key, value in params.items():
            # A word such as `auto` may be meant, whatever the annotation says, but `4k` or `1,5` is not.
            if accepted.get(key) in ("int", "float") and isinstance(value, str) and re.match(r"\W?\d", value):
                message = f"generate_input takes a number for `{key}`, and '{value}' is not a plain one."
                raise document.error(message, kind, index, key)
        if not _is_plain(params):
            message = "a case may hold text, booleans, lists, finite numbers and integers of up to 64 bits."
            raise document.error(message, kind, index)
        cases.append(params)
    return cases


def _is_plain(params: Params) -> bool:
    """Tells whether the values come back the same from the store's JSON and from the judge's messages."""
    try:
        return all(codec.decode(codec.encode(params)) == params for codec in (msgspec.json, msgspec.msgpack))
    except (OverflowError, ValueError, TypeError):
        return False


def _generator_parameters(reference: ast.Module | None) -> dict[str, str | None]:
    """Gives each parameter's annotation, or nothing where any parameter may be accepted."""
    for node in reference.body if reference else []:
        if isinstance(node, ast.FunctionDef) and node.name == "generate_input" and not node.args.kwarg:
            parameters = node.args.args + node.args.kwonlyargs
            return {p.arg: getattr(p.annotation, "id", None) for p in parameters}
    return {}


def _beside(folder: Path, name: str) -> Entry | None:
    folder = folder.resolve()
    places = (folder / name, folder.parent.parent / "reference" / folder.name / name)
    return next((read_entry(path) for path in places if path.is_file()), None)


def _reference_as_entry(files: Files) -> Entry | None:
    if "ref_kernel" in files["reference.py"]:
        return entry_from_source("from reference import ref_kernel as custom_kernel\n", "reference")
    return None


def _unsupported(spec: TaskFile, files: Files) -> str | None:
    if spec.multi_gpu:
        return "The task needs several GPUs, and kernelcup judges on one."
    if spec.lang != "py":
        return f"The task is in the language '{spec.lang}', and kernelcup judges only 'py' tasks."
    if "main" in spec.config and "check_implementation" not in files["reference.py"]:
        return "The task has no `check_implementation`: it relies on an evaluator of its own."
    return None
