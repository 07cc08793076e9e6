"""A reference and a function that draws its inputs, as a task. Making one runs none of their code."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelcup.formats.functions.cases import (
    CODE_FOLDER,
    HINTS,
    INPUTS_MODULE,
    REFERENCE_MODULE,
    SETTINGS_FILE,
    Operator,
    tests_and_benchmarks,
)
from kernelcup.formats.functions.libraries import read_library
from kernelcup.formats.task_versions import version_of
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.task import ADAPTER_MODULE, Task

Content = TypeVar("Content", str, bytes)

REFERENCE_SHIM = """from kernelcup.formats.functions.checker import FunctionProblem

problem = FunctionProblem(__file__)
generate_input, ref_kernel = problem.generate_input, problem.ref_kernel
check_implementation, check_inputs = problem.check_implementation, problem.check_inputs
"""
ADAPTER_SHIM = (
    "from kernelcup.formats.functions.calls import FunctionAdapter\n\nadapter = FunctionAdapter()\n"
)


def read_function_task(
    tree: Path, reference: str, inputs: str, operator: Operator, root: str = ".", include: Sequence[str] = ()
) -> Task:
    """Each name is "module:function". A module lies in `root`, or at the top of `tree`, or is installed."""
    baseline = loaded_by_name(_read_named(tree, reference, root, include), REFERENCE_MODULE)
    drawing = loaded_by_name(_read_named(tree, inputs, root, include), INPUTS_MODULE)
    return function_task(baseline, drawing, operator)


def function_task(reference: Entry, inputs: Entry, operator: Operator) -> Task:
    """The two entries' modules are `REFERENCE_MODULE` and `INPUTS_MODULE`, and each defines `function`."""
    tests, benchmarks = tests_and_benchmarks(operator)
    files = merged(reference.files, inputs.files) | {SETTINGS_FILE: msgspec.json.encode(operator).decode()}
    assets = merged(reference.assets, inputs.assets)
    code = assets | {path: text.encode() for path, text in files.items()}
    return Task(
        name=reference.name,
        version=version_of(files, [*map(_assets_digest, (reference, inputs))]),
        files={"reference.py": REFERENCE_SHIM, f"{ADAPTER_MODULE}.py": ADAPTER_SHIM},
        assets={f"{CODE_FOLDER}/{path}": content for path, content in code.items()},
        tests=tests,
        benchmarks=benchmarks,
        hints=HINTS,
        probes="probes" not in operator.skip,
        ranking_by="geom",
        baseline=reference,
        judges_every_case=True,
        times_loops=True,
    )


def loaded_by_name(library: Entry, module: str) -> Entry:
    """A library's function, behind a module of that name which defines it as `function`."""
    arguments = (
        library.module,
        library.function or "custom_kernel",
        str(library.import_root) if library.files else None,
        *library.further_roots,
    )
    return loader_entry(library.name, module, f"imported(__file__, *{arguments!r})", [library])


def loader_entry(name: str, module: str, call: str, parts: Sequence[Entry]) -> Entry:
    """`call` is to one of the functions of `loading`, and gives the function from the files of `parts`."""
    loader = f"from kernelcup.formats.functions import loading\n\nfunction = loading.{call}\n"
    return Entry(
        name=name,
        files=merged({f"{module}.py": loader}, *(part.files for part in parts)),
        assets=merged(*(part.assets for part in parts)),
        main=f"{module}.py",
        module=module,
        function="function",
    )


def merged(*parts: Mapping[str, Content]) -> dict[str, Content]:
    whole: dict[str, Content] = {}
    for path, content in (pair for part in parts for pair in part.items()):
        if whole.setdefault(path, content) != content:
            raise InputError(f"Two different files are both called {path}. Rename one of them.")
    return whole


def _assets_digest(entry: Entry) -> str:
    return msgspec.structs.replace(entry, files={}).digest


def _read_named(tree: Path, name: str, root: str, include: Sequence[str]) -> Entry:
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), function]):
        raise InputError(f"'{name}' does not have the form module:function.")
    path = Path(*module.split("."))
    for folder in (root, "."):
        if any((tree / folder / file).is_file() for file in (f"{path}.py", path / "__init__.py")):
            return read_library(tree, folder, module, function, include)
    if importlib.util.find_spec(path.parts[0]) is None:
        raise InputError(f"There is no module {module} in the folder '{root}', and none is installed.")
    return Entry(name=name, files={}, module=module, function=function)
