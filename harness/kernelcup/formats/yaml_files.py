"""YAML files, with errors that name the file and the line."""

import contextlib
import math
import re
import reprlib
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from kernelcup.formats.json_files import FENCE_HINT, Schema
from kernelcup.formats.text import MAX_SOURCE_BYTES, PLAIN_SPACES, read_text
from kernelcup.model.errors import InputError, suggestion
from kernelcup.model.task import MAX_CASES

MAX_YAML_BYTES = 256 << 10
MAX_YAML_NODES = 100_000
MAX_YAML_DEPTH = 32

# 1:30 is 90 to GPU MODE, and a comma or a space may group thousands, begin the decimals or part a list.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d*(:[0-5]?\d)+|-?[1-9]\d{0,2}([, '’]\d{3})+(\.\d+)?|-?0,\d+")


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, MAX_YAML_BYTES).translate(PLAIN_SPACES)
        try:
            self._root, self.content = _load(text)
        except YAMLError as error:
            raise _explained(path, text, error) from None

    def error(self, message: str, *keys: str | int) -> InputError:
        """Makes an error that names the line of the value to which the keys lead."""
        node, line = self._root, 1
        for key in keys:
            if isinstance(node, MappingNode):
                children = {name.value: (name, value) for name, value in node.value}
            else:
                items = node.value if isinstance(node, SequenceNode) else []
                children = {n: (item, item) for n, item in enumerate(items)}
            if key not in children:
                break
            marked, node = children[key]
            line = marked.start_mark.line + 1
        return InputError(f"{self.path}:{line}: {message}")

    def refuse_unknown_keys(self, given: object, schema: type[msgspec.Struct], *keys: str | int) -> None:
        for key in given if isinstance(given, dict) else ():
            if key not in (known := schema.__struct_fields__):
                raise self.error(f"unknown key `{key}`.{suggestion(str(key), known)}", *keys, key)

    def convert(self, schema: type[Schema]) -> Schema:
        """A key with nothing after it counts as left out."""
        given = self.content
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if value is not None}
        try:
            return msgspec.convert(given, schema, strict=False)
        except msgspec.ValidationError as error:
            problem, _, location = str(error).partition(" - at ")
            keys = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", location)]
            raise self.error(f"{f'in `{keys[0]}`: ' if keys else ''}{problem}.", *keys) from None


def lenient(value: Any) -> Any:
    """Reads quoted numbers and booleans as they were meant. The text "False" would count as true."""
    if isinstance(value, list):
        return [lenient(item) for item in value]
    if isinstance(value, dict):
        return {str(key): lenient(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(value)):
                return number
    return {"true": True, "false": False}.get(value.strip().lower(), value)


def parse_value(text: str) -> Any:
    """Reads a value that was typed on the command line as it would be read in task.yml."""
    try:
        return lenient(_load(text)[1])
    except YAMLError:
        return text


class _Refusal(MarkedYAMLError):
    """The document is valid YAML, and we do not take it."""

    def __init__(self, problem: str, node: Node) -> None:
        super().__init__(problem=problem, problem_mark=node.start_mark)


class _Composer(Composer):
    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        # The rest of a far longer list would take seconds to read.
        if index == MAX_CASES and isinstance(node, MappingNode):
            raise _Refusal(f"the list is over the limit of {MAX_CASES:,} cases", node)
        if isinstance(node, ScalarNode) and not node.style:
            mark, is_key = node.start_mark, index is None
            # Within braces or brackets, the comma of 1,024 has already cut the number in two.
            head = re.search(r"\d+,\Z", mark.buffer[max(mark.pointer - 20, 0) : mark.pointer])
            is_tail = head and re.fullmatch(r"\d+" if is_key else r"0\d\d", node.value)
            if is_tail or _AMBIGUOUS_NUMBER.fullmatch(node.value):
                typed = reprlib.repr(head[0] + node.value if head and is_tail else node.value)
                raise _Refusal(f"{typed} is ambiguous. Write a plain number, or quote text", node)
        return node


class _Constructor(SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        # GPU MODE reads the same files as YAML 1.1, in which these words are booleans.
        if (
            isinstance(node, ScalarNode)
            and not node.style
            and node.value.lower() in ("yes", "no", "on", "off")
        ):
            return self.construct_yaml_bool(node)
        try:
            # A date stays text, since JSON has no dates.
            return node.value if node.tag.endswith("timestamp") else super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _Refusal(f"{reprlib.repr(node.value)} is no {node.tag.split(':')[-1]}", node) from None


def _load(text: str) -> tuple[Node | None, Any]:
    reader = YAML(typ="safe", pure=True)
    reader.Composer, reader.Constructor, reader.max_depth = _Composer, _Constructor, MAX_YAML_DEPTH + 1
    reader.composer.warn_double_anchors = False
    if (root := reader.compose(text)) is None:
        return None, None
    _check_nodes(root)
    return root, reader.constructor.construct_document(root)


def _check_nodes(root: Node) -> None:
    """Counts as if every alias were written out, since a few lines of them can expand to gigabytes."""
    pending, nodes, characters = [(root, 0)], 0, 0
    while pending:
        node, depth = pending.pop()
        nodes += 1
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        elif depth == MAX_YAML_DEPTH:
            raise MaxDepthExceededError(problem_mark=node.start_mark)
        elif isinstance(node, SequenceNode):
            pending += ((item, depth + 1) for item in node.value)
        else:
            pending += ((value, depth + 1) for _, value in node.value)
            for key in (key for key, _ in node.value if not isinstance(key, ScalarNode)):
                raise _Refusal("a key must be a word, not a list or a mapping", key)
        if nodes > MAX_YAML_NODES or characters > MAX_SOURCE_BYTES:
            limit = f"{MAX_YAML_NODES:,} values or {MAX_SOURCE_BYTES >> 20} MiB of text"
            raise _Refusal(f"the file expands to over {limit}, which is the limit", node)


def _explained(path: Path, text: str, error: YAMLError) -> InputError:
    if not isinstance(error, MarkedYAMLError) or (mark := error.problem_mark) is None:
        return InputError(f"{path} is not valid YAML: {error}")
    place, line = f"{path}:{mark.line + 1}", [*text.split("\n"), ""][mark.line]
    if isinstance(error, _Refusal):
        return InputError(f"{place}: {error.problem}.")
    if isinstance(error, MaxDepthExceededError):
        return InputError(f"{place}: the file is nested over {MAX_YAML_DEPTH} levels deep.")
    if "\t" in line[: mark.column + 1]:
        return InputError(f"{place}: YAML does not allow a tab here. Use spaces.")
    hint = FENCE_HINT if "```" in line or text.lstrip().startswith("```") else ""
    return InputError(f"{place}: not valid YAML: {error.problem[:200]}.{hint}")
