"""One draw of a task's inputs, with the reference's answers to it at several precisions."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kernelcup.correctness.answers import (
    Parts,
    copied,
    gap,
    is_finite,
    is_integral,
    paired,
    parts_of,
    quantised_size,
    sampled,
    size_of,
    with_parts,
)
from kernelcup.correctness.dispatching import Interception
from kernelcup.correctness.masks import error_below, unmasked
from kernelcup.correctness.match import Match, Reference, ToleranceCheck
from kernelcup.correctness.probes import UnfitProbe, measurements_among
from kernelcup.diagnosis.tracebacks import is_out_of_memory
from kernelcup.model.task import Params
from kernelcup.tensors.inputs import flatten_inputs, restore_inputs
from kernelcup.tensors.memory import total_bytes
from kernelcup.tensors.randomness import set_seed

# A cast to fp8 or below is part of a problem's meaning, and stays.
NARROW = (torch.float16, torch.bfloat16, torch.float32)
# In fp64 the inputs and the answer take up to four times their room, beside the usual copies of both.
MOST_SHARE_OF_MEMORY = 1 / 16
# On a probe, any kernel may err by this share of the answer's size, as TF32 or a fast tanh does.
LEAST_ALLOWANCE = 1e-3
# One rounding moves most answers by 1% of their size, and a saturated softmax by 30% or more.
ILL_CONDITIONED = 1 / 10
# Half of all roundings move the two largest inputs of a softmax alike, and so show nothing.
SHAKES = 12
RANDOM_FILLS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)

Setting = contextlib.AbstractContextManager[Any]
Change = Callable[[Any], Any]


class Draw(NamedTuple):
    params: Params
    seed: int
    poisoned: bool = False
    """Whether the buffers that the generator leaves empty are filled with poison."""
    probe: str | None = None


class JudgedTask(Protocol):
    """What the rules need of a task."""

    device: torch.device
    tolerance: ToleranceCheck | None
    """It is None if the task's checker is more than a tolerance."""
    reuses_memory: bool
    """Whether the reference has been seen to give two answers in the same buffer."""
    steady_on: set[str | None]
    """The probes, and None for the usual inputs, on which this run's reference has repeated an answer."""

    def generate(self, draw: Draw) -> Any: ...

    def check(self, data: Any, output: object) -> Match: ...

    def spare_reference(self) -> Reference:
        """A reference whose calls leave no trace in the one that entries are compared with."""


class Question:
    """Each answer is computed when it is first needed, so a right entry seldom pays for more than one."""

    def __init__(
        self, subject: JudgedTask, draw: Draw, is_put_to_an_entry: bool = True, is_first: bool = False
    ) -> None:
        """`is_first` says that neither the entry nor the reference has been called in this run."""
        self.is_first = is_first
        self.subject, self.draw, self._is_put_to_an_entry = subject, draw, is_put_to_an_entry
        self.data = subject.generate(draw)

    @cached_property
    def expected(self) -> Any:
        tolerance = self.subject.tolerance
        if tolerance is None:
            # The task's own checker may be about to change the inputs, or may have done so.
            return self.ask_again()
        reference = tolerance.reference if self._is_put_to_an_entry else self.subject.spare_reference()
        return self._kept(reference(self.data))

    @cached_property
    def parts(self) -> Parts:
        return parts_of(self.expected)

    @cached_property
    def is_fit(self) -> bool:
        """Whether the answer to a probe is finite, but for a mask. Raises `UnfitProbe` if there is none."""
        try:
            return all(is_finite(part) or self._is_only_masked(name) for name, part in self.parts.items())
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise UnfitProbe(self.draw.probe) from None

    def _is_only_masked(self, name: str) -> bool:
        """Infinities that the task's own inputs give at the same places are a mask, and no overflow."""
        part = self.parts[name]
        if part.itemsize == 1 or part.isnan().any():
            return False
        return torch.equal(part.isinf(), self._usual().parts[name].isinf())

    def _usual(self) -> "Question":
        return Question(self.subject, self.draw._replace(probe=None), is_put_to_an_entry=False)

    def arranged(self, answer: Any) -> Any:
        return self.subject.tolerance.arrange(self.data, answer) if self.subject.tolerance else answer

    def ask_again(self, *within: Setting, change: Change = lambda data: data) -> Any:
        """The inputs are drawn again, since a reference may overwrite them."""
        reference, data = self.subject.spare_reference(), change(self.subject.generate(self.draw))
        with contextlib.ExitStack() as settings:
            for setting in within:
                settings.enter_context(setting)
            answer = reference(data)
        return self._kept(answer)

    def _kept(self, answer: Any) -> Any:
        return self.arranged(copied(answer) if self.subject.reuses_memory else answer)

    @cached_property
    def without_tf32(self) -> Parts:
        """It is empty where TF32 makes no difference."""
        answer = self._attempt(_no_tf32()) if self.subject.device.type == "cuda" else {}
        return answer if any(gap(self.parts[name], part).rms for name, part in answer.items()) else {}

    @cached_property
    def in_fp64(self) -> Parts:
        """It is rounded to the expected dtypes, and empty where the reference cannot run in fp64 or fit."""
        nbytes = sum(tensor.nbytes for tensor in [*flatten_inputs(self.data)[1], *self.parts.values()])
        fits = nbytes <= MOST_SHARE_OF_MEMORY * total_bytes(self.subject.device)
        return self._attempt_in_fp64() if fits else {}

    @cached_property
    def credible_fp64(self) -> Parts:
        """A reference's own kernel may take fp64 for another dtype, and err more than any rounding would."""
        for name, part in self.in_fp64.items():
            if part.dtype in NARROW and not _magnitude(part - self.parts[name]) <= _magnitude(part) / 2:
                if not self.draw.probe:
                    return {}
                # Rounding alone can spoil the answer to a probe, as it does attention's gradient in bf16.
                return self.in_fp64 if self._usual().credible_fp64 else {}
        return self.in_fp64

    def exact_answers(self) -> Iterator[Parts]:
        """The cheaper one comes first."""
        if self.without_tf32:
            yield self.without_tf32
        if self.credible_fp64:
            yield self.credible_fp64

    @property
    def most_exact(self) -> Parts:
        return self.in_fp64 or self.without_tf32 or self.parts

    def rounding(self, name: str) -> float:
        """The RMS error that a part may have if it is computed as well as the reference computes it."""
        part = self.parts[name]
        return max(3 * gap(part, self.most_exact[name]).rms, _epsilon(part) * size_of(part))

    def least_allowance(self, name: str, below: float = math.inf) -> float:
        part = unmasked(self.parts[name], self.parts[name], below)
        inputs = [tensor for tensor in flatten_inputs(self.data)[1] if tensor.dtype in NARROW]
        if inputs and (steps := quantised_size(part)):
            # An error of this share of a step carries as large a share of the elements to the next one.
            return math.sqrt(max(LEAST_ALLOWANCE, *map(_epsilon, inputs)) * steps)
        epsilon = 0.0 if is_integral(part) else max(map(_epsilon, [part, *inputs]))
        return max(LEAST_ALLOWANCE, 2 * epsilon) * size_of(part)

    def allowance(self, name: str, exact: Parts, below: float = math.inf) -> float:
        """The RMS error within which a part is still the same function, however coarsely it is computed."""
        errors = (error_below(below, some[name], exact[name]) for some in (self.parts, self._in_bf16) if some)
        return max([self.least_allowance(name, below), *(2 * e for e in errors if math.isfinite(e))])

    def is_ill_conditioned(self, name: str) -> bool:
        """Whether one rounding of the inputs to bf16 moves a part so far that sound kernels differ on it."""
        part = self.parts[name]
        shakes = (partial(_shaken, seed, torch.finfo(torch.bfloat16).eps) for seed in range(SHAKES))
        answers = filter(None, (self._attempt(change=shake) for shake in shakes))
        return any(gap(answer[name], part).rms >= ILL_CONDITIONED * size_of(part) for answer in answers)

    def nudged(self, seed: int, share: float) -> Parts:
        """The answer if each input moves up or down by this share. Narrow inputs can do so only in fp64."""
        shake = partial(_shaken, seed, share)
        return self._attempt_in_fp64(shake) if self.credible_fp64 else self._attempt(change=shake)

    @cached_property
    def _in_bf16(self) -> Parts:
        return self._attempt(torch.autocast(self.subject.device.type, torch.bfloat16))

    def _attempt_in_fp64(self, change: Change = lambda data: data) -> Parts:
        return self._attempt(_WideOperands(), _InFp64(), change=lambda data: change(_widened_inputs(data)))

    def _attempt(self, *within: Setting, change: Change = lambda data: data) -> Parts:
        """A reference owes no answer at another precision, so an error only means that it has none."""
        expected = self.expected
        try:
            drift = self._drift
            parts = {
                name: (part - drift[name] if name in drift else part).to(right.dtype)
                for name, part, right in paired(self.ask_again(*within, change=change), expected)
            }
        except Exception:
            return {}
        return parts if parts.keys() == self.parts.keys() else {}

    @cached_property
    def _drift(self) -> Parts:
        """How far the state that this call has left moves every further answer. That is no rounding."""
        tolerance, probe = self.subject.tolerance, self.draw.probe
        may_keep_state = self._is_put_to_an_entry and probe not in self.subject.steady_on
        if not (may_keep_state and tolerance and tolerance.spare_reference):
            return {}
        again = self.ask_again()
        if tolerance.compare(self.data, sampled(again), sampled(self.expected)).passed:
            self.subject.steady_on.add(probe)
            return {}
        floats = (pair for pair in paired(again, self.expected) if not is_integral(pair[-1]))
        return {name: (later - right).nan_to_num(0.0) for name, later, right in floats}

    def answer_with(self, parts: Parts) -> Any:
        return with_parts(self.expected, parts)


@contextlib.contextmanager
def _no_tf32() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
    with contextlib.ExitStack() as restoring:
        for backend in backends:
            restoring.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = False
        yield


def _epsilon(part: torch.Tensor) -> float:
    return 0.0 if is_integral(part) else torch.finfo(part.dtype).eps


def _magnitude(part: torch.Tensor) -> float:
    return float(part.float().nan_to_num(0.0, 0.0, 0.0).norm(p=1))


def _shaken(seed: int, share: float, data: Any) -> Any:
    set_seed(seed)
    # A module's parameters move too, since its inputs may be only indices.
    for tensor in measurements_among(flatten_inputs(data)[1]):
        tensor.mul_(torch.randn_like(tensor).sign_().mul_(share).add_(1))
    return data


def _widened_inputs(data: Any) -> Any:
    pickled, tensors = flatten_inputs(data)
    return restore_inputs(pickled, _widened([tensor.detach() for tensor in tensors]))


def _widened(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.dtype in NARROW else t, value)


class _WideOperands(TorchFunctionMode):
    """Layers such as a convolution compare their weights' dtype with the input's before they dispatch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The first argument and `out` may be written to, and a widened copy would lose that.
        kwargs = {key: value if key == "out" else _widened(value) for key, value in (kwargs or {}).items()}
        return func(*args[:1], *_widened(args[1:]), **kwargs)


class _InFp64(Interception):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.view.dtype and args[0].dtype is torch.float64:
            raise NotImplementedError("the reference works on the bits of its floats")
        # A layer that the call creates would get other weights from the same seed in fp64.
        if func in RANDOM_FILLS and args[0].dtype is torch.float64:
            return args[0].copy_(func(args[0].float(), *args[1:], **kwargs))
        # A widened copy would not share the memory that a view or an in-place operator must.
        is_pure = not func.is_view and not func._schema.is_mutable
        if is_pure:
            args, kwargs = _widened((args, kwargs))
        if kwargs.get("dtype") in NARROW:
            kwargs["dtype"] = torch.float64
        result = func(*args, **kwargs)
        return _widened(result) if is_pure else result
