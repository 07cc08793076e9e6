"""The functions of a running program, as a task and an entry."""

import contextlib
import inspect
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy
import torch

from kernelcup.formats.functions import loading
from kernelcup.formats.functions.cases import INPUTS_MODULE, REFERENCE_MODULE, Operator, combinations
from kernelcup.formats.functions.parameters import TensorMark, counterparts, with_statistics
from kernelcup.formats.functions.pickling import Function, Parcel
from kernelcup.formats.functions.tasks import function_task
from kernelcup.model.entry import Entry
from kernelcup.model.errors import InputError
from kernelcup.model.task import Params, Task

Cases = Mapping[str, Any] | Sequence[Mapping[str, Any]]

ENTRY_MODULE = "_function"

# The modules that go by value are one setting of cloudpickle for the whole process.
_pickling = threading.Lock()


def task_and_entry(
    mine: Function, reference: Function, inputs: Function, cases: Cases, **settings: Any
) -> tuple[Task, Entry]:
    """`settings` are the other fields of an `Operator`."""
    for role, function in (("mine", mine), ("reference", reference), ("inputs", inputs)):
        if not callable(function):
            needed = "a function that draws new arguments" if role == "inputs" else "a function or a module"
            raise InputError(f"`{role}` must be {needed}, and has the type {type(function).__name__}.")
    labelled, values = _labelled(combinations(cases))
    _require_fitting(inputs, labelled)
    try:
        described = msgspec.convert(settings | {"cases": labelled}, Operator)
    except msgspec.ValidationError as error:
        raise InputError(f"The settings cannot be used: {error}.") from None
    tf32 = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    with _pickling, contextlib.ExitStack() as registrations:
        own, right, drawing = (Parcel(function, registrations) for function in (mine, reference, inputs))
        own_parameters = right_parameters = None
        alone = []
        # A class is built for each case, and its parameters are matched then.
        if not (inspect.isclass(mine) or inspect.isclass(reference)):
            wanted = with_statistics(right.parameters, right.buffers)
            marks = {name: TensorMark.of(tensor) for name, tensor in wanted.items()}
            own_parameters = counterparts(marks, own.parameters, own.buffers)
            right_parameters = {name: wanted[name] for name in own_parameters}
            alone = [name for name in wanted if name not in own_parameters]
        entry = own.entry(ENTRY_MODULE, loading.subject, own_parameters, tf32)
        baseline = right.entry(REFERENCE_MODULE, loading.subject, right_parameters, tf32)
        drawn = drawing.entry(INPUTS_MODULE, loading.with_values, values)
    task = function_task(baseline, drawn, described)
    if alone:
        note = (
            f"The function has no parameter like the reference's {', '.join(alone)}, by name or by value. So "
            "each side keeps its own values, and no gradient of them is checked."
        )
        task = msgspec.structs.replace(task, notes=(note,))
    return task, entry


def _labelled(cases: list[Params]) -> tuple[list[Params], dict[tuple[str, str], Any]]:
    """A run shows its cases as plain data. The second result has the values that those stand for."""
    values: dict[tuple[str, str], Any] = {}

    def labelled(key: str, value: Any) -> Any:
        value = value.item() if isinstance(value, numpy.generic) else value
        label = _label(value)
        while not _is_same(values.setdefault((key, repr(label)), value), value):
            label = f"{label}'"
        return label

    return [{key: labelled(key, value) for key, value in case.items()} for case in cases], values


def _label(value: Any) -> Any:
    if type(value) in (bool, int, float, str) or value is None:
        return value
    if isinstance(value, tuple | list) and all(type(size) is int for size in value):
        return list(value)
    return re.sub(r"\Atorch\.| at 0x\w+", "", getattr(value, "__name__", None) or str(value))


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, int | float | str | tuple | list) and repr(one) == repr(other))


def _require_fitting(inputs: Function, cases: list[Params]) -> None:
    signature = inspect.signature(inputs)
    given = {name: None for name in ("seed", "device") if name in signature.parameters}
    for case in cases:
        try:
            signature.bind(**case, **given)
        except TypeError as error:
            raise InputError(
                f"`inputs` cannot be called with the keys {list(case)} of a case: {error}."
            ) from None
