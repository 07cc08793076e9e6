"""A KernelBench problem as a task. Reading one runs none of it."""

import ast
import contextlib
import re
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec
from msgspec.structs import replace

from kernelcup.formats.entries import entry_from_source, is_ignored
from kernelcup.formats.imports import names_bound_by
from kernelcup.formats.kernelbench.names import (
    PROBLEM_MODULE,
    SETTINGS_FILE,
    Settings,
    parse_problem,
    problem_alias,
    with_settings,
)
from kernelcup.formats.task_versions import RULES_REVISION, parse_or_explain, version_of
from kernelcup.formats.text import clean_text, read_text, valid_unicode
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.run import Mode
from kernelcup.model.submission import Reference
from kernelcup.model.task import ADAPTER_MODULE, UTILS_SHIM, Task

REQUIRED_NAMES = ("Model", "get_inputs", "get_init_inputs")
# Most of torch.compile's work counts as running, and not as building.
COMPILING_TIMEOUT_S = 900.0
MAX_REFERENCE_CHARACTERS = 1 << 18

REFERENCE_SHIM = """from kernelcup.formats.kernelbench.checker import ModelProblem

problem = ModelProblem(__file__)
generate_input, ref_kernel = problem.generate_input, problem.ref_kernel
check_implementation = problem.check_implementation
begin_run, end_run = problem.begin_run, problem.end_run
explain_weights = problem.explain_weights
"""
BASELINES = {
    "eager": "class ModelNew(Model):\n    pass\n",
    "compile": "import torch\n\n\ndef ModelNew(*a, **k):\n    return torch.compile(Model(*a, **k))\n",
}

_LEVEL = re.compile(r"level\d{1,9}")
_NUMBERED = re.compile(r"\d{1,9}(?=_)")
_WITH_SETTINGS = re.compile(r"(.+?)@(\s*[\w-]+\s*=[^/@]*)")


def split_settings(given: str | Path) -> tuple[str, str]:
    """Splits a name or a path from the `key=value,...` after its `@`."""
    match = _WITH_SETTINGS.fullmatch(str(given))
    return (match[1], match[2]) if match and not Path(given).exists() else (str(given), "")


def problems_in(folder: Path, is_collection: bool) -> list[Path]:
    """Lists a level's numbered files or, in a folder that the user named, all that read like problems."""
    if _LEVEL.fullmatch(folder.resolve().name):
        numbered = [(_NUMBERED.match(path.name), path) for path in folder.glob("*.py")]
        return [path for _, path in sorted((int(number[0]), path) for number, path in numbered if number)]
    return list(filter(_is_problem, sorted(folder.glob("*.py")))) if is_collection else []


def names_of(path: Path) -> tuple[str, ...]:
    """Gives the task's name, and then the others that it answers to."""
    stem, folder = valid_unicode(path.stem), path.parent.resolve().name
    if _LEVEL.fullmatch(folder) and (problem := parse_problem(name := f"{folder}_{stem}")):
        return name, problem_alias(problem.level, problem.number), stem, str(problem.number)
    return (stem,)


def read_problem(path: Path, settings_text: str = "") -> Task:
    return _task(read_text(path), _parse_settings(settings_text), names_of(path), str(path))


def read_reference(reference: Reference) -> Task:
    """A problem that is given as text is named for its version, so that no two share a name."""
    if len(reference.source) > MAX_REFERENCE_CHARACTERS:
        raise InputError(f"The reference is over the limit of {MAX_REFERENCE_CHARACTERS:,} characters.")
    source, settings = clean_text(reference.source, "The reference"), _parse_settings(reference.settings)
    name = f"reference_{version_of({f'{PROBLEM_MODULE}.py': source})}"
    return replace(_task(source, settings, (name,), "The reference"), is_untrusted=True)


def _task(source: str, settings: Settings, names: tuple[str, ...], origin: str) -> Task:
    tree, code = _checked_tree(source, origin), {f"{PROBLEM_MODULE}.py": source}
    return Task(
        name=with_settings(names[0], settings),
        aliases=names,
        version=version_of(code, str(settings), RULES_REVISION),
        description=_description(tree, settings),
        files={
            **code,
            "reference.py": REFERENCE_SHIM,
            f"{ADAPTER_MODULE}.py": "from reference import problem as adapter\n",
            "utils.py": UTILS_SHIM,
            SETTINGS_FILE: msgspec.json.encode(settings).decode(),
        },
        tests=[{}],
        benchmarks=[{}],
        probes=settings.extra_inputs == "on",
        timeouts_s=dict.fromkeys(Mode, COMPILING_TIMEOUT_S) if settings.baseline == "compile" else {},
        baseline=entry_from_source(BASELINES[settings.baseline], "reference"),
        warms_up_baseline=settings.baseline == "eager",
        unsupported=_unsupported(tree),
    )


def _parse_settings(text: str) -> Settings:
    given: dict[str, str] = {}
    for pair in filter(str.strip, text.lower().split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in (keys := Settings.__struct_fields__):
            advice = suggestion(key, keys) or f" There are {', '.join(keys)}."
            raise InputError(f"KernelBench has no setting '{key}'.{advice}")
        try:
            msgspec.convert({key: value}, Settings, strict=False)
        except msgspec.ValidationError:
            choices = " or ".join(get_args(get_type_hints(Settings)[key])) or "a number between 0 and 1"
            raise InputError(f"The setting `{key}` is {choices}, not '{value}'.") from None
        given[key] = value
    return msgspec.convert(given, Settings, strict=False)


def _is_problem(path: Path) -> bool:
    with contextlib.suppress(InputError):
        if path.is_file() and not is_ignored(path.name) and "get_init_inputs" in (source := read_text(path)):
            return bool(_checked_tree(source, str(path)))
    return False


def _checked_tree(source: str, origin: str) -> ast.Module:
    if isinstance(tree := parse_or_explain(source), str):
        raise InputError(f"{origin} is not a KernelBench problem: it is not valid Python. {tree}.")
    defined = names_bound_by(ast.walk(tree))
    if missing := [f"`{name}`" for name in REQUIRED_NAMES if name not in defined]:
        raise InputError(f"{origin} is not a KernelBench problem: it does not define {' or '.join(missing)}.")
    return tree


def _description(tree: ast.Module, settings: Settings) -> str:
    models = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    rule = (
        f"An entry defines `ModelNew`, which must match `Model` in {settings.precision}, "
        f"within atol = rtol = {settings.tolerance:g}."
    )
    return valid_unicode("\n\n".join([*filter(None, map(ast.get_docstring, models)), rule]))


def _unsupported(tree: ast.Module) -> str | None:
    if any(isinstance(node, ast.Attribute) and node.attr == "from_pretrained" for node in ast.walk(tree)):
        return "The problem downloads a model, and a task has no network."
    return None
