"""One call of a function, with its backward pass. The worker and the judge make it in the same way."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import _engine_run_backward
from torch.utils._pytree import tree_map_only

from kernelcup.correctness.answers import WHOLE, Named, is_wide_float, items_of, leaves_of, parts_of
from kernelcup.correctness.probes import HoldsParameters
from kernelcup.diagnosis.tracebacks import headline_of, is_out_of_memory
from kernelcup.formats.functions.parameters import (
    TensorMark,
    Tensors,
    counterparts,
    is_statistic,
    with_statistics,
)
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import Params
from kernelcup.tensors.randomness import set_seed

Answer = dict[str, Any]
"""The output, the gradients and the inputs that were written, each under the name that messages use."""

INCOMING = "grad_output"
PARAMETER = "the parameter "


@dataclass(frozen=True)
class Slot:
    """The place of a tensor among the arguments."""

    name: str


class Repetition(NamedTuple):
    """Makes a huge case from a small one, whose answer then tells what the end of the huge one's must be."""

    times: int
    repeated: tuple[str, ...]
    """The tensors that are repeated along their first axis."""
    parts: dict[str, tuple[int | None, int]]
    """For each part of the answer that is compared, the length of one block of it, if it is repeated too,
    and the power of `times` by which it grows: 1 for a sum over the axis, and -1 for a mean's gradient.
    """


@dataclass(frozen=True, eq=False)
class Call(HoldsParameters):
    case: Params
    """The plain values among the case's, from which a class of modules is built."""
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    tensors: Tensors
    """The arguments' tensors, the parameters, and the gradients that come into the backward pass."""
    marks: dict[str, TensorMark] | None = None
    """The reference's parameters as they were built, unless the caller has matched them already."""
    differentiated: tuple[str, ...] = ()
    trainable: tuple[str, ...] = ()
    """These came with `requires_grad`, which they keep for a function that calls autograd itself."""
    written: tuple[str, ...] = ()
    """The reference changes these, so their new contents are part of the answer."""
    overwritable: tuple[str, ...] = ()
    sizes: dict[str, float] = field(default_factory=dict)
    """How large the parts of the answer usually are that have too few elements to show it."""
    returns_dataclasses: bool = False
    is_strided: bool = False
    may_be_refused: bool = False
    repetition: Repetition | None = None

    @property
    def inputs(self) -> Tensors:
        """The tensors that are no parameters."""
        return {name: tensor for name, tensor in self.tensors.items() if not name.startswith(PARAMETER)}

    def without_parameters(self) -> object:
        return self.arguments, self.keywords, self.inputs


class Subject:
    """A function, a module or a class of modules, with the parameters that every call sets anew."""

    def __init__(self, function: Callable[..., Any], parameters: Tensors | None = None) -> None:
        """Without `parameters`, they are all of the module's, and a call's marks give them their names."""
        self._given, self._given_parameters = function, parameters
        self._built_from: Params | None = None
        self._dtype: object = None
        self._unmatched: tuple[Tensors, Tensors] | None = None
        self._floats: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.calls_autograd = self.is_reentrant = False
        self._adopt(function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    @property
    def argument_names(self) -> list[str]:
        function = inspect.unwrap(getattr(self.function, "_orig_mod", self.function))
        try:
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except ValueError:
            return []
        return [
            parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]

    def prepare(self, case: Params, marks: dict[str, TensorMark] | None = None) -> None:
        if isinstance(self._given, type):
            names = inspect.signature(self._given).parameters
            if (settings := {key: case[key] for key in case if key in names}) != self._built_from:
                set_seed(0)
                self._adopt(self._given(**settings))
                self._built_from, self._dtype = settings, None
        if marks and self._unmatched:
            self.parameters = _labelled(counterparts(marks, *self._unmatched))
            self._unmatched = None
        if (dtype := case.get("dtype")) != self._dtype:
            self._dtype = dtype
            for tensor, original in self._floats:
                tensor.data = _cast(original, dtype)

    def adapt_to(self, error: RuntimeError) -> bool:
        """Whether to call again. Both ways cost time, so only a function that needs one gets it."""
        if not self.calls_autograd and "does not require grad" in str(error):
            self.calls_autograd = True
        elif not self.is_reentrant and ".grad()" in str(error):
            self.is_reentrant = True
        else:
            return False
        return True

    def original(self, name: str) -> torch.Tensor:
        """A parameter's values as they were given, in the dtype of the case."""
        is_in_a_module = any(tensor is self.parameters[name] for tensor, _ in self._floats)
        return _cast(self._originals[name], self._dtype if is_in_a_module else None)

    def _adopt(self, function: Callable[..., Any]) -> None:
        owner = getattr(function, "__self__", function)
        module = owner.to(device()) if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        own = self._given_parameters
        self.marks: dict[str, TensorMark] | None = None
        self._unmatched = None
        if own is None:
            self._unmatched = _named(module.named_parameters()), _named(module.named_buffers())
            own = with_statistics(*self._unmatched)
            self.marks = {name: TensorMark.of(tensor) for name, tensor in own.items()}
        self.function, self.parameters = function, _labelled(own)
        self.frozen = [name for name, tensor in self.parameters.items() if not tensor.requires_grad]
        self._originals = {name: tensor.data for name, tensor in self.parameters.items()}
        state = itertools.chain(module.parameters(), module.buffers())
        self._floats = [(tensor, tensor.data) for tensor in state if is_wide_float(tensor.dtype)]


class FunctionAdapter:
    """How the worker calls the function of an entry."""

    names: dict[str, Any] = {}  # noqa: RUF012
    entry_point = "`custom_kernel(*inputs)`"

    def kernel_in(
        self, module: object, function: str | None, seed: int, device: str
    ) -> Callable[[Call], Answer] | None:
        if not callable(found := getattr(module, function or "custom_kernel", None)):
            return None
        subject = as_subject(found)
        # A loop that is timed repeats one call, and should not pay for binding it again.
        bound = weakref.WeakKeyDictionary[Call, Callable[[], Answer]]()

        def kernel(call: Call) -> Answer:
            if call.may_be_refused:
                return _unless_refused(subject, call)
            run = bound.get(call)
            return run() if run else answer_to(subject, call, bound)

        return kernel

    def inputs_without_memory(self) -> object:
        raise NotImplementedError("only the judge can draw the inputs")


def device() -> str:
    """The judge and the worker see a GPU only if the run is on it."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def as_subject(function: Callable[..., Any]) -> Subject:
    return function if isinstance(function, Subject) else Subject(function)


def gradient_name(name: str) -> str:
    return f"the gradient of {name}"


def written_name(name: str) -> str:
    return f"{name} after the call"


def argument_of(name: str) -> str:
    return name.removeprefix(PARAMETER).partition("[")[0]


def answer_to(
    subject: Subject, call: Call, bound: MutableMapping[Call, Callable[[], Answer]] | None = None
) -> Answer:
    """`bound` keeps what repeats the call."""
    run = _bind(subject, call)
    try:
        answer = run()
    except RuntimeError as error:
        if subject.adapt_to(error):
            return answer_to(subject, call, bound)
        raise
    if bound is not None:
        bound[call] = run
    for name, part in answer.items():
        if name != WHOLE and part is not None and part.is_sparse:
            answer[name] = part.to_dense()
    return answer


def _bind(subject: Subject, call: Call) -> Callable[[], Answer]:
    """Does all that comes before the function's own work."""
    subject.prepare(call.case, call.marks)
    tracked = call.differentiated + call.trainable if subject.calls_autograd else call.differentiated
    leaves = {name: _leaf(subject, name, t, name in tracked) for name, t in call.tensors.items()}
    needs_graph = bool(tracked) or subject.calls_autograd
    is_reentrant = subject.is_reentrant
    sources = {gradient_name(name): leaves[name] for name in call.differentiated}
    incoming = {name: tensor for name, tensor in leaves.items() if name.startswith(INCOMING)}
    written = {written_name(name): call.tensors[name] for name in call.written}
    function = _returning_dicts(subject.function) if call.returns_dataclasses else subject.function
    slots = call.arguments, call.keywords
    # Autograd lets nothing write to a leaf.
    writable = {name: leaves[name]._version for name in call.overwritable if name in tracked}

    def filled(aliases: Tensors) -> Any:
        return tree_map_only(Slot, lambda slot: aliases.get(slot.name, leaves[slot.name]), slots)

    fixed = None if writable else filled({})

    def run() -> Answer:
        nonlocal fixed
        with torch.set_grad_enabled(needs_graph):
            aliases = {} if fixed else {name: _Alias.apply(leaves[name]) for name in writable}
            arguments, keywords = fixed or filled(aliases)
            output = function(*arguments, **keywords)
        # Autograd does not see a kernel's own writes, and then a timed loop need not pay for aliases.
        if aliases and all(alias._version == writable[name] for name, alias in aliases.items()):
            fixed = filled({})
        gradients = _gradients(output, incoming, sources, is_reentrant) if incoming else {}
        return {WHOLE: output, **written, **gradients}

    return run


def differentiable_parts(output: object) -> Tensors:
    """Gives the tensors that have a gradient, each named after the gradient that comes into it."""
    leaves = leaves_of(output, INCOMING)
    return {name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad}


def repeated(call: Call, names: tuple[str, ...], times: int) -> Call:
    more = {name: (t := call.tensors[name]).repeat(times, *[1] * (t.dim() - 1)) for name in names}
    return replace(call, tensors=call.tensors | more, repetition=None)


def last_blocks(answer: Answer, repetition: Repetition) -> Answer:
    """What the small case's answer would be, by the end of the huge one's."""
    parts, blocks = parts_of(Named(answer)), dict[str, Any]()
    for name, (length, power) in repetition.parts.items():
        block = parts.get(name)
        if block is not None and length and block.dim():
            block = block[-length:].clone()
        blocks[name] = block if block is None or not power else block * repetition.times**-power
    return blocks


def declined(error: Exception, who: str) -> Rejection:
    reason = "The card has no room." if is_out_of_memory(error) else f"{who} raises {headline_of(error)}"
    return Rejection(Cause.DECLINED, reason)


def without_dataclasses(output: Any) -> Any:
    """Each dataclass becomes a dict of its fields."""
    if (items := items_of(output)) is None and is_dataclass(output):
        items = {member.name: getattr(output, member.name) for member in fields(output)}
    if items is None:
        return output
    items = {key: without_dataclasses(item) for key, item in items.items()}
    return tuple(items.values()) if isinstance(output, tuple | list) else items


def _returning_dicts(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: without_dataclasses(function(*arguments, **keywords))


def _gradients(output: object, incoming: Tensors, sources: Tensors, accumulates: bool) -> Answer:
    """A reentrant checkpoint works only if the gradients are accumulated in `grad`, which may copy them."""
    for source in sources.values() if accumulates else ():
        source.grad = None
    # An output of the wrong shape is reported as that, and not as an error of autograd.
    roots = {
        name: part
        for name, part in differentiable_parts(output).items()
        if name in incoming and part.shape == incoming[name].shape
    }
    if not roots:
        return dict.fromkeys(sources)
    # Waking autograd's own thread would add to the noise, and `torch.autograd.grad` would import SymPy.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = _engine_run_backward(
            tuple(roots.values()),
            grad_tensors=tuple(incoming[name] for name in roots),
            keep_graph=False,
            create_graph=False,
            inputs=() if accumulates else tuple(sources.values()),
            allow_unreachable=True,
            accumulate_grad=accumulates,
        )
    return dict(zip(sources, [s.grad for s in sources.values()] if accumulates else gradients, strict=True))


def _leaf(subject: Subject, name: str, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if not name.startswith(PARAMETER):
        return tensor.detach().requires_grad_(requires_grad)
    parameter = subject.parameters.get(name)
    if parameter is None and is_statistic(name):
        return tensor
    if parameter is None:
        message = (
            f"The reference has {name} of shape {list(tensor.shape)}, and the function has none like it, by "
            "name or by value. If it holds them in another form, pass two modules that have the same weights."
        )
        raise Rejection(Cause.WRONG_STRUCTURE, message)
    if subject.calls_autograd:
        parameter.grad = None
    parameter.data = tensor
    return parameter.requires_grad_(requires_grad)


def _unless_refused(subject: Subject, call: Call) -> Answer:
    """To raise an error on a size that nobody asked for is no bug. To be silently wrong on it is one."""
    try:
        if repetition := call.repetition:
            huge = repeated(call, repetition.repeated, repetition.times)
            return last_blocks(answer_to(subject, huge), repetition)
        return answer_to(subject, call)
    except Rejection:
        raise
    except Exception as error:
        refusal = declined(error, "It")
    finally:
        if torch.cuda.is_initialized():
            # After a fault in a kernel, this raises in the refusal's place.
            torch.cuda.synchronize()
            if call.repetition:
                # The judge needs room again before this worker's next case begins.
                torch.cuda.empty_cache()
    raise refusal


def _named(tensors: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors}


def _labelled(parameters: Tensors) -> Tensors:
    return {PARAMETER + name: tensor for name, tensor in parameters.items()}


def _cast(tensor: torch.Tensor, dtype: Any) -> torch.Tensor:
    return tensor.to(dtype) if is_wide_float(dtype) else tensor


class _Alias(torch.autograd.Function):
    """The same memory, as if an earlier operator had computed it."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]
