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
    return any(place.raises_on_purpose(error) for place in _own_places(error, folder, -1))


def gave_up_over_the_gpu(error: BaseException, folder: Path, on_gpu: bool) -> bool:
    callers = _own_places(error, folder, -2)
    return any(
        _Question(place, callers, on_gpu).is_in(node)
        for place in _own_places(error, folder, -1)
        for node in place.suspects(error, on_gpu)
    )


def _own_places(error: BaseException, folder: Path, index: int) -> list["_Place"]:
    """Lists the statements on the line where it was raised (-1), or from where that was called (-2)."""
    steps = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in steps if frame.f_code.co_filename.startswith(f"{folder}/")]
    if len(own) < -index:
        return []
    frame, line = own[index]
    try:
        module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, RecursionError):
        return []
    statements = (node for node in ast.walk(module) if isinstance(node, ast.stmt))
    running = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    # Semicolons put several statements on one line, and a traceback's line may be any of them.
    nests = [[outer for outer in running if node in ast.walk(outer)] for node in running]
    innermost = (nest for nest in nests if not any(nest[-1] in other[:-1] for other in nests))
    return [_Place(frame, module, nest) for nest in innermost]


class _Place:
    """A statement that may have been running, with the statements around it, from the module inwards."""

    def __init__(self, frame: FrameType, module: ast.Module, around: list[ast.stmt]) -> None:
        self.frame, self.module, self.around, self.statement = frame, module, around, around[-1]
        self.function = next((node for node in reversed(around) if isinstance(node, ast.FunctionDef)), None)

    def suspects(self, error: BaseException, on_gpu: bool) -> Iterator[ast.AST]:
        """Yields the expressions whose value made this statement raise the error."""
        if self.raises_on_purpose(error):
            yield from self.conditions()
        # In `torch.version.cuda.split(".")`, the answer was None.
        elif isinstance(error, AttributeError) and error.obj is None and not on_gpu:
            reads = (node for node in ast.walk(self.statement) if isinstance(node, ast.Attribute))
            yield from (node.value for node in reads if node.attr == error.name)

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
        earlier = (node for node in getattr(parent, "body", []) if node.lineno < self.statement.lineno)
        yield from (n.test for n in earlier if isinstance(n, ast.If) and isinstance(n.body[-1], ast.Return))


class _Question:
    """Follows a condition back through the names that carry its answer."""

    def __init__(self, place: _Place, callers: list[_Place], on_gpu: bool) -> None:
        self._place, self._callers, self._on_gpu = place, callers, on_gpu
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
        return name in parameters and any(
            _Question(caller, [], self._on_gpu).is_in(argument)
            for caller in self._callers
            if isinstance(call := getattr(caller.statement, "value", None), ast.Call)
            for argument in call.args[parameters.index(name) :][:1]
        )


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
