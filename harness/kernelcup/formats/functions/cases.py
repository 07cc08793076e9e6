"""The cases of a function's check: those that its author gives, and the trials that are made from them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from kernelcup.model.errors import InputError
from kernelcup.model.failure import Cause
from kernelcup.model.task import MAX_CASES, PASS, TRIAL, Params

# The user's files lie apart from the task's, since one of them may well be called reference.py.
CODE_FOLDER = "code"
REFERENCE_MODULE, INPUTS_MODULE = "_reference", "_inputs"
SETTINGS_FILE = "operator.json"
# A smaller integer is more often an axis or a mode than a size, and no tile is this small.
LEAST_SIZE = 8
# The judge hands the seed and the device to `inputs` itself, and adds the other two keys to its cases.
RESERVED_KEYS = ("seed", "device", PASS, TRIAL)

ROWS_APART, TRANSPOSED = "rows apart", "transposed"
RAGGED, TRIMMED, HUGE = "odd size", "odd shapes", "over 2**31 elements"
_STRIDES = (
    "Follow the strides, or call `.contiguous()`. If it takes only contiguous inputs, set `contiguous_only`."
)
_TILES = 'Mask the last tile, or raise an error for such a size. `skip=["ragged"]` leaves this trial out.'
HINTS = {
    Cause.DIFFERENT_FUNCTION.value: 'If it is not meant for such values, set `skip=["probes"]`.',
    ROWS_APART: f"In this trial the inputs have gaps between their rows. {_STRIDES}",
    TRANSPOSED: f"In this trial the inputs' last axis is not contiguous. {_STRIDES}",
    RAGGED: f"In this trial a size is odd, and so no multiple of any tile. {_TILES}",
    TRIMMED: f"In this trial each axis is shorter than given, and so no multiple of any tile. {_TILES}",
    HUGE: (
        "In this trial the inputs are repeated until a tensor has over 2**31 elements. Compute offsets in "
        'int64, or raise an error for such a size. `skip=["huge"]` leaves this trial out.'
    ),
}


class Operator(Struct, frozen=True, kw_only=True):
    """What the author of a function says about it. The lists hold the names of inputs."""

    cases: dict[str, Any] | list[dict[str, Any]] = {}
    backward: bool | list[str] = False
    in_place: bool | list[str] = False
    contiguous_only: bool = False
    skip: list[Literal["ragged", "huge", "probes"]] = []


def combinations(cases: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[Params]:
    """A dict of lists gives every combination, and a list of dicts gives itself."""
    if isinstance(cases, Mapping):
        axes = list(map(_axis, cases.values()))
        count = math.prod(map(len, axes))
        listed = (dict(zip(cases, values, strict=True)) for values in itertools.product(*axes))
    elif isinstance(cases, list | tuple) and all(isinstance(case, Mapping) for case in cases):
        count, listed = len(cases), (dict(case) for case in cases)
    else:
        raise InputError("`cases` must be a dict of lists, or a list of dicts.")
    if not 0 < count <= MAX_CASES:
        raise InputError(f"`cases` comes to {count:,} cases, and there must be from 1 to {MAX_CASES:,}.")
    expanded = list(listed)
    for key in (key for case in expanded for key in case if key in RESERVED_KEYS or not isinstance(key, str)):
        raise InputError(f"A case cannot have the key {key!r}.")
    return expanded


def _axis(values: Any) -> Collection[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return values if isinstance(values, Collection) and not isinstance(values, str | Mapping) else [values]


def tests_and_benchmarks(operator: Operator) -> tuple[list[Params], list[Params]]:
    given = _distinct(combinations(operator.cases))
    passes: list[Params] = [{}, {PASS: "backward"}] if operator.backward else [{}]
    benchmarks = [case | one_pass for case in given for one_pass in passes]
    trials = [trial | passes[-1] for group in _by_code_path(given) for trial in _trials(group, operator)]
    if "huge" not in operator.skip:
        # The forward pass is tried alone too, since it fits on cards where both together do not.
        roomiest = max(given, key=lambda case: (_has_narrow_floats(case), math.prod(_sizes(case))))
        trials += [roomiest | {TRIAL: HUGE} | one_pass for one_pass in passes]
    return _distinct(benchmarks + trials), benchmarks


def _trials(group: list[Params], operator: Operator) -> Iterator[Params]:
    case = min(group, key=_unfitness)
    if not operator.contiguous_only:
        yield from (case | {TRIAL: layout} for layout in (ROWS_APART, TRANSPOSED))
    if "ragged" in operator.skip:
        return
    if not _sizes(case):
        yield case | {TRIAL: TRIMMED}
    for key, value in case.items():
        yield from (case | {key: odd, TRIAL: RAGGED} for odd in _with_an_odd_size(value, _sizes(case)))


def _unfitness(case: Params) -> tuple[int, int, int]:
    """A single row hides strides, and a few hide tails. Otherwise the smallest case is the quickest."""
    sizes = _sizes(case)
    return sum(size < 2 for size in sizes), sum(size < LEAST_SIZE for size in sizes), math.prod(sizes)


def odd_size(size: int, others: Collection[int]) -> int:
    """A smaller size that leaves much of the last tile empty, since one wrong lane hides in the rounding.

    It stays above the smaller ones among `others`, as a row must stay longer than the k of its top k.
    """
    if size < LEAST_SIZE or size % 2:
        return size
    # A third of a power of two is 0101… in binary, and so is far from a multiple of any smaller one too.
    whole_row, largest_tile = 1 << (size - 1).bit_length(), size & -size
    odd = min(2 * whole_row // 3, size - largest_tile // 3 - 1)
    return max([odd, *(min(other + 1, size - 1) for other in others if other < size)]) | 1


def _with_an_odd_size(value: object, others: list[int]) -> Iterator[object]:
    if type(value) is int and (smaller := odd_size(value, others)) != value:
        yield smaller
    elif isinstance(value, list) and _is_size(value):
        for axis, size in enumerate(value):
            yield from ([*value[:axis], odd, *value[axis + 1 :]] for odd in _with_an_odd_size(size, others))


def _by_code_path(cases: list[Params]) -> list[list[Params]]:
    """Cases that differ in more than their sizes, say in a dtype or a flag, may run different kernels."""
    groups: dict[str, list[Params]] = {}
    for case in cases:
        groups.setdefault(repr([pair for pair in case.items() if not _is_size(pair[1])]), []).append(case)
    return list(groups.values())


def _is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, list) and all(type(size) is int for size in value))


def _sizes(case: Params) -> list[int]:
    shapes = (value if isinstance(value, list) else [value] for value in case.values() if _is_size(value))
    return [size for shape in shapes for size in shape]


def _has_narrow_floats(case: Params) -> bool:
    return any(str(value).endswith("float16") for value in case.values())


def _distinct(cases: list[Params]) -> list[Params]:
    return list({repr(case): case for case in cases}.values())
