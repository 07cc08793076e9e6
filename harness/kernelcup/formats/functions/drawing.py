"""Draws the calls of a case, after running the reference on it to learn what they must hold."""

import functools
import inspect
import runpy
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch.utils._pytree import keystr, tree_map_with_path

from kernelcup.correctness.answers import (
    FEW_ELEMENTS,
    WHOLE,
    Named,
    gap,
    is_wide_float,
    leaves_of,
    parts_of,
    size_of,
)
from kernelcup.correctness.match import BrokenReference, require_comparable
from kernelcup.correctness.seeding import drawn_twice
from kernelcup.diagnosis.exceptions import explain_task_error
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.formats.functions import calls, cases, trials
from kernelcup.formats.functions.calls import INCOMING, Answer, Call, Slot, answer_to, device
from kernelcup.formats.functions.parameters import VARIANCE, Tensors, is_statistic
from kernelcup.model.errors import suggestion
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import PASS, TRIAL, Params
from kernelcup.tensors.inputs import are_equal
from kernelcup.tensors.randomness import set_seed

OWN_CODE = "`inputs` or the reference"
# A parameter that starts as ones or zeros gets this much noise, or a kernel could ignore it unseen.
PARAMETER_NOISE = 0.25
# The usual size of a part with few elements is taken from this many draws.
DRAWS_FOR_FEW = 4


class DrawingPlan(NamedTuple):
    """What running the reference on a case has shown."""

    fields: dict[str, Any]
    """These are set in each `Call`."""
    incoming: dict[str, tuple[torch.Size, torch.dtype]] = {}  # noqa: RUF012
    kept: tuple[str, ...] = ()
    """`inputs` returns the same memory for these each time, so probes and the reference get a copy."""


class Drawer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        settings = (folder / cases.SETTINGS_FILE).read_bytes()
        self._operator = msgspec.json.decode(settings, type=cases.Operator)
        self._plans: dict[str, DrawingPlan] = {}

    def draw(self, seed: int, **params: Any) -> Call:
        if (key := repr(params)) not in self._plans:
            self._plans[key] = self._plan_or_decline(params)
        return self._call(params, seed, self._plans[key])

    def right_answer(self, call: Call) -> Answer:
        """It works on copies, since it may write to them."""
        answer = answer_to(self._reference, _copied(call))
        if not call.repetition:
            return answer
        return {name: part for name, part in parts_of(Named(answer)).items() if name in call.repetition.parts}

    # The user's code is loaded only once reference.py has been, since it may have a module of that name too.
    @functools.cached_property
    def _reference(self) -> calls.Subject:
        return calls.as_subject(self._load(cases.REFERENCE_MODULE))

    @functools.cached_property
    def _inputs(self) -> Callable[..., Any]:
        return self._load(cases.INPUTS_MODULE)

    def _load(self, module: str) -> Callable[..., Any]:
        return runpy.run_path(str(self._folder / f"{module}.py"))["function"]  # type: ignore[no-any-return]

    def _plan_or_decline(self, params: Params) -> DrawingPlan:
        """Nobody promised that `inputs` and the reference can take a trial."""
        try:
            return self._plan(params)
        except Exception as error:
            if TRIAL in params and not isinstance(error, Rejection):
                raise calls.declined(error, OWN_CODE) from None
            if is_out_of_memory(error) or isinstance(error, Rejection | BrokenReference):
                raise
            raise explain_task_error(error, OWN_CODE, self._folder, device() == "cuda") from None

    def _plan(self, params: Params) -> DrawingPlan:
        if params.get(TRIAL) == cases.HUGE and device() == "cpu":
            raise Rejection(Cause.DECLINED, "It takes a GPU.")
        plan = self._plan_forward(params, self._plan_draws(params))
        if PASS in params:
            plan.fields["differentiated"] = self._with_a_gradient(self._call(params, 0, plan))
        if params.get(TRIAL) == cases.HUGE:
            plan.fields["repetition"] = trials.repetition_for(self._call(params, 0, plan), self.right_answer)
        for seed in range(DRAWS_FOR_FEW):
            # These are not copied, which shows whether the reference can take a trial's strides.
            parts = parts_of(Named(answer_to(self._reference, self._call(params, seed, plan))))
            few = {name: size_of(part) for name, part in parts.items() if part.numel() < FEW_ELEMENTS}
            if not few:
                break
            known = plan.fields.get("sizes", {})
            plan.fields["sizes"] = {name: max(size, known.get(name, 0.0)) for name, size in few.items()}
        return plan

    def _plan_draws(self, params: Params) -> DrawingPlan:
        def draw() -> tuple[Tensors, object]:
            call = self._call(params, 0, DrawingPlan({}))
            return call.tensors, (call.arguments, call.keywords)

        if not (draws := drawn_twice(draw, device())):
            raise BrokenReference(
                "`inputs` gives different values for one seed. If it has a generator of its own, give "
                "it the argument `seed` and seed the generator with that. Leave a buffer empty only with "
                "`torch.empty`"
            )
        (first, _), (second, _) = draws
        return DrawingPlan(
            {}, kept=tuple(name for name in first if first[name].data_ptr() == second[name].data_ptr())
        )

    def _plan_forward(self, params: Params, plan: DrawingPlan) -> DrawingPlan:
        call = self._call(params, 0, plan)
        chosen = _chosen(self._operator.backward, list(call.tensors), "backward")
        floats = (name for name in chosen if is_wide_float(call.tensors[name].dtype))
        differentiated = tuple(name for name in floats if name not in self._reference.frozen)
        copy = replace(_copied(call), differentiated=differentiated, overwritable=tuple(call.tensors))
        versions = {name: tensor._version for name, tensor in copy.tensors.items()}
        returned = answer_to(self._reference, copy)[WHOLE]
        output = calls.without_dataclasses(returned)
        require_comparable(output, "function", "the reference")
        # A module may update its statistics by replacing them, which cannot be seen from here.
        statistics = [name for name in self._reference.parameters if is_statistic(name)]
        # A clamp may write the values that were there, and autograd does not count a kernel's own writes.
        written = tuple(
            name
            for name, tensor in copy.tensors.items()
            if name not in statistics
            and (tensor._version != versions[name] or not are_equal(tensor, call.tensors[name]))
        )
        incoming = {name: (t.shape, t.dtype) for name, t in calls.differentiable_parts(output).items()}
        if PASS in params and not incoming:
            raise BrokenReference("`backward` is set, and no output of the reference has a gradient")
        declared = _chosen(self._operator.in_place, [*call.tensors, INCOMING, *incoming], "in_place")
        fields: dict[str, Any] = {"differentiated": differentiated, "written": written}
        fields["returns_dataclasses"] = any(is_dataclass(leaf) for _, leaf in leaves_of(returned))
        fields["overwritable"] = tuple(dict.fromkeys([*written, *declared, *statistics]))
        return DrawingPlan(fields, incoming if PASS in params else {}, plan.kept)

    def _with_a_gradient(self, call: Call) -> tuple[str, ...]:
        """Leaves out the inputs whose gradient is nothing but rounding errors.

        A bias before a softmax has such a one. It shows by not tripling when the incoming gradient does.
        """
        tripled = {name: 3 * tensor for name, tensor in call.tensors.items() if name.startswith(INCOMING)}
        once = self.right_answer(call)
        thrice = self.right_answer(replace(call, tensors=call.tensors | tripled))
        given = [name for name in map(calls.gradient_name, call.differentiated) if once[name] is not None]
        noise = [n for n in given if size_of(once[n]) < gap(3 * once[n], thrice[n]).rms < torch.inf]
        if given == noise:
            raise BrokenReference("`backward` is set, and the reference gives no input a gradient")
        return tuple(name for name in call.differentiated if calls.gradient_name(name) not in noise)

    def _call(self, params: Params, seed: int, plan: DrawingPlan) -> Call:
        trial, values = params.get(TRIAL), self._values(params)
        plain = {key: value for key, value in values.items() if _is_plain(value)}
        self._reference.prepare(plain)
        names = inspect.signature(self._inputs).parameters
        values |= {key: value for key, value in (("seed", seed), ("device", device())) if key in names}
        set_seed(seed)
        with torch.device(device()):
            call = self._as_call(self._inputs(**values), plain)
            call.tensors.update({name: call.tensors[name].clone() for name in plan.kept})
            call.tensors.update({name: self._parameter(name) for name in self._reference.parameters})
            incoming = {
                name: torch.randn(shape, dtype=dtype) for name, (shape, dtype) in plan.incoming.items()
            }
        call = trials.trimmed(call) if trial == cases.TRIMMED else call
        call = replace(call, tensors=call.tensors | incoming, marks=self._reference.marks, **plan.fields)
        if trial in (cases.ROWS_APART, cases.TRANSPOSED):
            return trials.strided(call, trial)
        return replace(call, may_be_refused=trial is not None)

    def _values(self, params: Params) -> Params:
        """A case travels as plain data, and here its values get back their own types."""
        given = getattr(self._inputs, "values_of_cases", {})
        case = {key: value for key, value in params.items() if key not in (PASS, TRIAL)}
        return {key: given.get((key, repr(value)), _typed(key, value)) for key, value in case.items()}

    def _as_call(self, drawn: Any, case: Params) -> Call:
        tensors: Tensors = {}
        trainable = [name for name in self._reference.parameters if name not in self._reference.frozen]

        def slotted(name: str, argument: Any) -> Any:
            def slot(path: Any, leaf: Any) -> Any:
                if not isinstance(leaf, torch.Tensor):
                    return leaf
                # Unlike `detach`, this gives each slice of one tensor its own count of writes.
                tensors[name + keystr(path)] = leaf.data.to(device())
                if leaf.requires_grad:
                    trainable.append(name + keystr(path))
                return Slot(name + keystr(path))

            return tree_map_with_path(slot, argument)

        if isinstance(drawn, dict):
            keywords = {name: slotted(name, value) for name, value in drawn.items()}
            return Call(case, (), keywords, tensors, trainable=tuple(trainable))
        if drawn is None:
            raise BrokenReference("`inputs` returns nothing")
        drawn = drawn if isinstance(drawn, tuple | list) else [drawn]
        names = self._reference.argument_names[: len(drawn)]
        names += [f"input {number + 1}" for number in range(len(names), len(drawn))]
        arguments = tuple(map(slotted, names, drawn))
        return Call(case, arguments, {}, tensors, trainable=tuple(trainable))

    def _parameter(self, name: str) -> torch.Tensor:
        tensor = self._reference.original(name)
        # A class is matched in the worker, so nothing here knows whether it would get such noise too.
        if is_statistic(name) and self._reference.marks:
            return tensor.clone()
        if is_wide_float(tensor.dtype) and tensor.numel() > 1 and bool(tensor.amin() == tensor.amax()):
            noise = PARAMETER_NOISE * torch.randn_like(tensor)
            return tensor * noise.exp() if VARIANCE in name else tensor + noise
        return tensor.clone()


def _copied(call: Call) -> Call:
    # In a trial of strides, the right answer is the one for contiguous inputs.
    layout = torch.contiguous_format if call.is_strided else torch.preserve_format
    return replace(call, tensors={name: t.clone(memory_format=layout) for name, t in call.tensors.items()})


def _chosen(choice: bool | list[str], names: list[str], option: str) -> list[str]:
    if isinstance(choice, bool):
        return names if choice else []
    known = list(dict.fromkeys(map(calls.argument_of, names)))
    for word in (word for word in choice if word not in known):
        advice = suggestion(word, known) or f" There are {', '.join(known)}."
        raise Rejection(Cause.TASK_FAILED, f"`{option}` names '{word}', which is no tensor.{advice}")
    return [name for name in names if calls.argument_of(name) in choice]


def _typed(key: str, value: Any) -> Any:
    """In a file or a command, a dtype is its name. A short name, such as `half`, counts only for a type."""
    name = value.removeprefix("torch.") if isinstance(value, str) else ""
    dtype = vars(torch).get(name)
    if isinstance(dtype, torch.dtype) and (str(dtype) == f"torch.{name}" or "type" in key):
        return dtype
    return tuple(value) if isinstance(value, list) else value


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | torch.dtype | None)
