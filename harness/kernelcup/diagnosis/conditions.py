"""Reads the condition under which code raised on purpose, to see whether it was a question about the GPU."""

import ast
import linecache
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from kernelcup.diagnosis.gpu_packages import absent_gpu_package

# Attributes and functions whose answer says which GPU there is, and those that say whether there is one.
WHICH_GPU = re.compile(r".*\b(get_device_(capability|properties|name)|get_current_target|device_count)")
ANY_GPU = re.compile(
    rf"{WHICH_GPU.pattern}|.*\b(is_cuda|is_cpu|get_device|is_available|is_built|is_bf16_supported"
    r"|current_accelerator|version\.cuda|CUDA_HOME)"
)
ASSERTING = ("torch._check", "torch._assert")
EXITING = ("sys.exit", "exit", "quit")
# What keeps an answer about the GPU one: its parts, and these functions of it.
PARTS = ("type", "index", "major", "minor", "name", "arch")
PASSING_ON = ("all", "any", "bool", "int", "str", "tuple")


def is_raised_on_purpose(error: BaseException, folder: Path) -> bool:
    places = _own_places(error, folder)
    return bool(places) and places[-1].raises_on_purpose(error)


def gave_up_over_the_gpu(error: BaseException, folder: Path, on_gpu: bool) -> bool:
    places = _own_places(error, folder)
    if not places:
        return False
    place, caller = places[-1], places[-2] if len(places) > 1 else None
    if place.raises_on_purpose(error):
        return any(_Question(place, caller, on_gpu).is_in(test) for test in place.conditions())
    # `torch.version.cuda.split(".")`: the answer was None.
    if isinstance(error, AttributeError) and error.obj is None and place.statement and not on_gpu:
        reads = (node for node in ast.walk(place.statement) if isinstance(node, ast.Attribute))
        used = (node.value for node in reads if node.attr == error.name)
        return any(_Question(place, caller, on_gpu).is_in(node) for node in used)
    return False


def _own_places(error: BaseException, folder: Path) -> list["_Place"]:
    """The last two: where it was raised, and where that was called."""
    steps = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in steps if frame.f_code.co_filename.startswith(f"{folder}/")]
    return [_Place(*step) for step in own[-2:]]


class _Place:
    """A line that was running, with the statements around it, from the module inwards."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self.frame, self.line = frame, line
        try:
            self.module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        except (SyntaxError, RecursionError):
            self.module = ast.Module([], [])
        statements = (node for node in ast.walk(self.module) if isinstance(node, ast.stmt))
        self.around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
        self.statement = self.around[-1] if self.around else None
        functions = (node for node in reversed(self.around) if isinstance(node, ast.FunctionDef))
        self.function = next(functions, None)

    def raises_on_purpose(self, error: BaseException) -> bool:
        match self.statement:
            case ast.Assert():
                return isinstance(error, AssertionError)
            case ast.Expr(ast.Call(function)):
                return ast.unparse(function) in ASSERTING + EXITING
        return isinstance(self.statement, ast.Raise)

    def conditions(self) -> Iterator[ast.AST]:
        """What decided that the statement would raise."""
        match self.statement:
            case ast.Assert(test) if not isinstance(test, ast.Constant):
                yield test
                return
            case ast.Expr(ast.Call(function, [test, *_])) if ast.unparse(function) in ASSERTING:
                yield test
                return
        parent = self.around[-2] if len(self.around) > 1 else self.module
        if isinstance(parent, ast.If):
            yield parent.test
            return
        # Branches that were not taken, and would have returned.
        earlier = (node for node in getattr(parent, "body", []) if node.lineno < self.line)
        yield from (n.test for n in earlier if isinstance(n, ast.If) and isinstance(n.body[-1], ast.Return))


class _Question:
    """Follows a condition back through the names that carry its answer."""

    def __init__(self, place: _Place, caller: _Place | None, on_gpu: bool) -> None:
        self._place, self._caller, self._on_gpu = place, caller, on_gpu
        self._asking = WHICH_GPU if on_gpu else ANY_GPU
        self._followed: set[str] = set()

    def is_in(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name | ast.Attribute) and self._asking.fullmatch(ast.unparse(node)):
            return True
        match node:
            case ast.Name(name):
                return self._is_device(name) or self._is_behind(name)
            case ast.Attribute(_, "device"):
                return not self._on_gpu
            case ast.Attribute(ast.Name("self"), _):
                return self._is_behind(ast.unparse(node))
            case ast.Attribute(value, name):
                return (name in PARTS or hasattr(str, name)) and self.is_in(value)
            case ast.Compare(ast.Attribute(_, "device"), _, [ast.Attribute(_, "device")]):
                return False
            case ast.Call(keywords=keywords) if any(keyword.arg == "cuda_sources" for keyword in keywords):
                return not self._on_gpu
            case ast.Call(function, arguments):
                is_passed_on = ast.unparse(function) in PASSING_ON
                return any(map(self.is_in, arguments if is_passed_on else [function]))
            case ast.Subscript(value) | ast.GeneratorExp(value) | ast.ListComp(value):
                return self.is_in(value)
            case ast.Assign(value=value) | ast.Expr(value):
                return self.is_in(value)
            case ast.Import(names):
                return any(absent_gpu_package(alias.name) for alias in names)
            case ast.ImportFrom(module):
                return bool(absent_gpu_package(module or ""))
            case ast.BoolOp() | ast.UnaryOp() | ast.BinOp() | ast.Compare() | ast.IfExp() | ast.Tuple():
                return any(map(self.is_in, ast.iter_child_nodes(node)))
        return False

    def _is_device(self, name: str) -> bool:
        frame = self._place.frame
        return not self._on_gpu and type(frame.f_locals.get(name, frame.f_globals.get(name))) is torch.device

    def _is_behind(self, name: str) -> bool:
        if name in self._followed:
            return False
        self._followed.add(name)
        if any(map(self.is_in, _origins(name, self._place.module))):
            return True
        # As in `require(x.is_cuda, "...")`.
        parameters = [p.arg for p in self._place.function.args.args] if self._place.function else []
        call = getattr(self._caller and self._caller.statement, "value", None)
        if not self._caller or name not in parameters or not isinstance(call, ast.Call):
            return False
        given = call.args[parameters.index(name) :][:1]
        return any(map(_Question(self._caller, None, self._on_gpu).is_in, given))


def _origins(name: str, module: ast.Module) -> Iterator[ast.AST]:
    """What gives the name its value: an assignment, a function's results, or a `try` that may have failed."""
    for node in ast.walk(module):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _assigns(node, name):
            yield node.value
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            yield from (part.value for part in ast.walk(node) if isinstance(part, ast.Return) and part.value)
        elif isinstance(node, ast.Try) and any(_assigns(handler, name) for handler in node.handlers):
            yield from node.body


def _assigns(node: ast.AST, name: str) -> bool:
    targets = (part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store))
    return name in map(ast.unparse, targets)
