"""A FlashInfer Trace or SOL-ExecBench definition, with its workloads, as a task."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kernelcup.formats.flashinfer.schema import CustomInput, Definition, StoredInput, Workload
from kernelcup.formats.json_files import convert, read_json, read_records, refuse_surrogates
from kernelcup.formats.task_versions import RULES_REVISION, version_of
from kernelcup.formats.text import INPUTS, check_size, clean_text, valid_unicode
from kernelcup.model.entry import Entry, digest_of, stays_inside
from kernelcup.model.errors import InputError
from kernelcup.model.task import UTILS_SHIM, Params, Task

LFS_POINTER = b"version https://git-lfs"
SOL_DEFINITION, SOL_WORKLOADS = "definition.json", "workload.jsonl"
# FlashInfer chooses these rules by how a definition's name begins.
RULES = {
    "dsa_sparse_attention": ("sparse_attention", "SparseAttentionProblem"),
    "dsa_topk_indexer": ("sparse_attention", "TopkIndexerProblem"),
    "": ("checker", "DefinedProblem"),
}
SOL_RULE = ("solexec", "SolProblem")

REFERENCE_SHIM = """import definition_reference
from definition_reference import run
from kernelcup.formats.flashinfer.{0} import {1}

_problem = {1}(definition_reference)
generate_input, ref_kernel = _problem.generate_input, _problem.ref_kernel
check_implementation, allocate_outputs = _problem.check_implementation, _problem.allocate_outputs
output_names = _problem.output_names
"""


class Heading(Struct):
    """These keys tell a definition from other JSON."""

    name: str
    axes: object
    reference: str


def name_of_definition(path: Path) -> str | None:
    with contextlib.suppress(InputError):
        return valid_unicode(read_json(path, Heading, is_input=False).name)
    return None


def read_definition(path: Path) -> Task:
    definition = _read_checked(path)
    dataset = next(
        (folder.parent for folder in path.absolute().parents if folder.name == "definitions"), None
    )
    if workloads := _sol_workloads(definition, path.with_name(SOL_WORKLOADS)):
        rule = SOL_RULE
        stored = {name: _sol_file(name, path.parent) for name in _stored_names(workloads, path)}
    else:
        workloads, root = _workloads(definition, path, dataset), dataset or path.parent
        rule = next(rule for start, rule in RULES.items() if definition.name.startswith(start))
        stored = {name: (root / name).resolve() for name in _stored_names(workloads, path)}
    cases: list[Params] = [{**load.axes, "workload": msgspec.to_builtins(load)} for load in workloads]

    code = {"definition_reference.py": clean_text(definition.reference, str(path))}
    check_size(code, f"The reference in {path}")
    contents = {name: _digest_of_file(file) for name, file in stored.items()}
    locations = {name: str(file) for name, file in stored.items()}
    return Task(
        name=definition.name,
        version=version_of(
            code, _signature(definition, rule == SOL_RULE), definition.kind, cases, contents, RULES_REVISION
        ),
        description=definition.description or "",
        files={
            **code,
            "reference.py": REFERENCE_SHIM.format(*rule),
            "utils.py": UTILS_SHIM,
            "definition.json": msgspec.json.encode(definition).decode(),
            "stored.json": json.dumps(locations),
        },
        tests=cases,
        benchmarks=cases,
        ranking_by="geom",
        baseline=Entry(
            name="reference",
            files=code,
            main="definition_reference.py",
            function="run",
            no_grad=rule != SOL_RULE,
        ),
        data_folders=tuple(sorted({str(file.parent) for file in stored.values()})),
        unsupported=_unsupported(definition),
        notes=_notes(definition, workloads),
    )


def _read_checked(path: Path) -> Definition:
    definition = read_json(path, Definition)
    refuse_surrogates(definition, str(path))
    for name, tensor in (definition.inputs | definition.outputs).items():
        for axis in set(tensor.shape or ()) - definition.axes.keys():
            if not axis.isdecimal():
                raise InputError(f"{path}: `{name}` has the axis `{axis}`, which `axes` does not declare.")
    return definition


def _signature(definition: Definition, is_sol: bool) -> list[object]:
    tensors = [
        [(name, {"dtype": spec.dtype, "shape": spec.shape}) for name, spec in specs.items()]
        for specs in (definition.inputs, definition.outputs)
    ]
    signature: list[object] = [
        *tensors,
        {name: {"value": axis.value} for name, axis in definition.axes.items()},
    ]
    expressions = {name: axis.expression for name, axis in definition.axes.items() if axis.expression}
    # In SOL-ExecBench an input's description helps to choose how it is drawn.
    drawing = [[spec.description for spec in definition.inputs.values()], definition.custom_inputs_entrypoint]
    return signature + ([expressions] if expressions else []) + (drawing if is_sol else [])


def _sol_workloads(definition: Definition, file: Path) -> list[Workload]:
    """SOL-ExecBench's workloads stand alone, whereas FlashInfer's name their definition."""
    return [
        _workload(record | {"tolerance": record.get("tolerance") or {}}, definition, origin)
        for record, origin in _objects([file] if file.is_file() else [])
        if "definition" not in record
    ]


def _workloads(definition: Definition, path: Path, dataset: Path | None) -> list[Workload]:
    """Looks in the dataset's `workloads`, and then in its traces, where older datasets keep them."""
    folders = [dataset / "workloads", dataset / "traces"] if dataset else []
    for pattern in ("*.jsonl", "*.json"):
        for found in [*(folder.rglob(pattern) for folder in folders), path.parent.glob(pattern)]:
            files = sorted(found)
            # A dataset names these files after their definitions, which saves reading all the others.
            named = [file for file in files if file.name.split(".")[0] == definition.name]
            if workloads := _read_workloads(definition, named) or _read_workloads(definition, files):
                return workloads
    where = f"{dataset}/workloads" if dataset else f"a .jsonl or .json file in {path.parent}"
    raise InputError(f"{path}: found no workloads for '{definition.name}' in {where}.")


def _read_workloads(definition: Definition, files: list[Path]) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for record, origin in _objects(files):
        # A solution names its definition too.
        if record.get("definition") == definition.name and "spec" not in record:
            if isinstance(given := record.get("workload"), dict):
                given.pop("tolerance", None)
            workload = _workload(given, definition, origin)
            workloads.setdefault(workload.uuid, workload)
    return list(workloads.values())


def _objects(files: list[Path]) -> Iterator[tuple[dict[str, Any], str]]:
    for file in files:
        for value, origin in read_records(file):
            if isinstance(value, dict):
                # Earlier results may lie among the files that are searched for workloads.
                if "axes" in value or "workload" in value:
                    INPUTS.add(file)
                yield value, origin


def _workload(given: Any, definition: Definition, origin: str) -> Workload:
    if isinstance(given, dict) and isinstance(inputs := given.get("inputs"), dict):
        for spec in filter(lambda value: isinstance(value, dict), inputs.values()):
            spec.setdefault("type", "random")
    workload = convert(given, Workload, origin)
    refuse_surrogates(workload, origin)
    try:
        definition.sizes(workload.axes)
    except ValueError as error:
        raise InputError(f"{origin}: {error}.") from None
    is_custom = [given == CustomInput() for given in workload.inputs.values()]
    can_make = workload.tolerance is not msgspec.UNSET and definition.custom_inputs_entrypoint
    if any(is_custom) and not (all(is_custom) and can_make):
        raise InputError(
            f"{origin}: custom inputs need a SOL-ExecBench problem with a `custom_inputs_entrypoint`, "
            "and cannot be mixed with others."
        )
    workload.uuid = workload.uuid or digest_of(msgspec.to_builtins(workload))
    return workload


def _stored_names(workloads: list[Workload], path: Path) -> list[str]:
    names = {
        given.path for load in workloads for given in load.inputs.values() if isinstance(given, StoredInput)
    }
    for name in names:
        if not stays_inside(name):
            raise InputError(f"{path}: a workload's path '{name}' leaves the dataset.")
    return sorted(names)


def _sol_file(name: str, folder: Path) -> Path:
    """SOL-ExecBench's paths begin with folders of its checkout, which are dropped until a file is found."""
    roots, parts = [folder, Path(os.environ.get("FLASHINFER_TRACE_DIR") or folder)], Path(name).parts
    for path in (Path(root, *parts[start:]) for root in roots for start in range(len(parts))):
        if path.is_file():
            return path.resolve()
    raise InputError(f"A workload needs {name}, which is neither in {folder} nor in $FLASHINFER_TRACE_DIR.")


def _digest_of_file(path: Path) -> str:
    INPUTS.add(path)
    try:
        with path.open("rb") as stream:
            if stream.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in the dataset.")
            digest = hashlib.sha256()
            while piece := stream.read(1 << 20):
                digest.update(piece)
            return digest.hexdigest()
    except OSError as error:
        raise InputError(f"A workload needs {path}, which cannot be read: {error.strerror}.") from None


def _unsupported(definition: Definition) -> str | None:
    if definition.kind == "sampling":
        return "A sampling operator's output is random, and needs a statistical check that kernelcup lacks."
    return None


def _notes(definition: Definition, workloads: list[Workload]) -> tuple[str, ...]:
    tensors = [name for name, tensor in definition.inputs.items() if tensor.shape is not None]
    if fixed := sum(not any(map(workload.draws, tensors)) for workload in workloads):
        return (
            f"All inputs are fixed in {fixed} of the workloads, so a replayed answer cannot be ruled out.",
        )
    return ()
