"""The code in a model's reply, which has reasoning, prose, drafts and examples around it."""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kernelcup.formats.imports import names_bound_by
from kernelcup.formats.task_versions import parse_python
from kernelcup.formats.text import clean_text
from kernelcup.model.errors import InputError

MAX_REPLY_CHARACTERS = 1 << 20
# Before 3.12, Python reads an f-string again for each of its fields, so parsing takes time as this product.
MAX_BRACES_TIMES_CHARACTERS = 1_000_000_000
# Only this many blocks on each side of the answer are searched for the names that it lacks.
MOST_JOINED_BLOCKS = 16
PYTHON_LABELS = ("python", "python3", "py", "triton")
ENTRY_NAMES = {"ModelNew", "custom_kernel", "run"}

_Definition = ast.FunctionDef | ast.ClassDef
_REASONING_START = re.compile(r"\s*<(think|thinking|reasoning)>")
_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|<\|channel\|>final<\|message\|>")
# A tokenizer's special tokens and a prompt's tags, which often touch a fence.
_MARKER = r"(<[|｜][\w▁]{1,40}[|｜]>|</?(answer|code)>|</s>|<eos>|<end_of_turn>)"
_MARKERS = re.compile(rf"(?P<before>(^|(?<=```))[ \t]*)?({_MARKER}[ \t]*)+(?P<after>$|(?=```))?", re.M)
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`])[ \t]{0,8}(```[\w+]{0,20})[ \t]*$", re.M)
_FENCE = re.compile(r"^([ \t]*)(`{3,}|~{3,}(?!~))([^`\n]*)$\n?", re.M)
# KernelGYM lets a problem's class have any name, and a solution's then ends in `New` too.
_ENTRY_POINT = re.compile(r"^(class +\w+New\b|def +(ModelNew|custom_kernel|run)\b|ModelNew *=)", re.M)
_CODE_START = re.compile(r"^(import \w|from [\w.]+ import |class \w+[(:]|def \w+\(|@\w)", re.M)
_STATEMENT = re.compile(r"^[ \t]*((import|from|class|def|return)\b|[\w.]+([,:] *[\w.]+)* *=)", re.M)
# No statement begins as a sentence, a list, a table or a tag does.
_PROSE = re.compile(r"^([A-Z][a-z]*([,:.!]? +[\w`*]|['’][a-z]|[:.!]$)|\d+\. |[-*`<>|]|[^\0-\x7f])", re.M)


@dataclass
class _Block:
    """Parses its text at most once, and only when asked, since a long block takes seconds."""

    text: str
    is_fenced: bool = False

    @cached_property
    def tree(self) -> ast.Module | None:
        return parse_python(self.text)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree)) if self.tree else []

    @cached_property
    def used_names(self) -> set[str]:
        return {node.id for node in self.nodes if isinstance(node, ast.Name)}

    def part(self, start: int, end: int | None = None) -> "_Block":
        text = self.text[start:end]
        return self if text == self.text else _Block(text, self.is_fenced)


def code_in(reply: str) -> str:
    """Raises `InputError` for a reply that has none. A reply that is all code is left as it is."""
    if len(reply) > MAX_REPLY_CHARACTERS:
        raise InputError(f"The reply is over the limit of {MAX_REPLY_CHARACTERS:,} characters.")
    reply = clean_text(reply, "The reply")
    # Such code may have fences of its own, in a docstring.
    has_code = _CODE_START.search(reply) or _ENTRY_POINT.search(reply)
    if has_code and not _has_too_many_braces(reply) and parse_python(reply):
        return reply
    *reasoning, answer = _REASONING_END.split(reply)
    if not reasoning and _REASONING_START.match(reply):
        raise InputError("The reply ends within its reasoning, before it gives an answer.")
    if _has_too_many_braces(answer):
        most = MAX_BRACES_TIMES_CHARACTERS // len(answer)
        raise InputError(
            f"The reply is over the limit of {most:,} opening braces for an answer of its length."
        )
    answer = _MARKERS.sub(_without_markers_at_an_edge, answer)
    blocks = list(_python_blocks(_FENCE_AFTER_TEXT.sub(r"\n\1", answer)))
    if not blocks:
        raise InputError("The reply has no Python code. Give the whole solution in one fenced block.")
    if len(blocks) == 1:
        return blocks[0].text
    return _with_what_it_needs(blocks, max(range(len(blocks)), key=lambda at: (_likelihood(blocks[at]), at)))


def _has_too_many_braces(text: str) -> bool:
    return text.count("{") * len(text) > MAX_BRACES_TIMES_CHARACTERS


def _without_markers_at_an_edge(markers: re.Match[str]) -> str:
    """In the middle of a line they may be part of a string or a comment."""
    return markers[0] if markers["before"] is None and markers["after"] is None else "\n"


def _python_blocks(answer: str) -> Iterator[_Block]:
    """Code may lie on either side of a fence, since the prompt may have opened the first one."""
    start, indent, opening, label = 0, "", "", ""
    for fence in [*_FENCE.finditer(answer), None]:
        if fence and not fence[2].startswith(opening):
            continue
        text = answer[start : fence.start() if fence else None]
        if indent and text.startswith(indent):
            # The lines of a string may be indented less than the code around them.
            text = "\n".join(line.removeprefix(indent) for line in text.split("\n"))
        block = _Block(textwrap.dedent(text), is_fenced=bool(opening and (fence or label)))
        if block.is_fenced:
            # A solution that holds CUDA in a string is often labelled as CUDA.
            if text.strip() and (label in ("", *PYTHON_LABELS) or _ENTRY_POINT.search(block.text)):
                yield block if fence else _without_closing_prose(block)
        elif first := _CODE_START.search(block.text):
            yield _without_closing_prose(block if block.tree else block.part(first.start()))
        if fence:
            start, label = fence.end(), fence[3].strip().lower()
            indent, opening = fence.group(1, 2) if not opening or label in PYTHON_LABELS else ("", "")


def _without_closing_prose(block: _Block) -> _Block:
    """It cuts only at prose that no statement follows, so that an error in the code stays to be reported."""
    last = max((statement.end() for statement in _STATEMENT.finditer(block.text)), default=len(block.text))
    if not (prose := _PROSE.search(block.text, last)):
        return block
    code, rest = block.part(0, prose.start()), block.part(prose.start())
    # The first test spares the usual reply a parse of the whole.
    return code if (code.tree and not rest.tree) or not block.tree else block


def _likelihood(block: _Block) -> tuple[bool, int, bool]:
    """Ranks a block by its entry point. An example or a benchmark often has a function called `run` too."""
    found = _ENTRY_POINT.findall(block.text)
    ranks = [2 if "ModelNew" in words or name == "custom_kernel" else 1 for words, name in found]
    # A sentence may begin as a definition does.
    is_code = block.is_fenced or block.tree is not None
    return is_code, max(ranks, default=0), not (ranks and "..." in block.text and _is_outline(block))


def _is_outline(block: _Block) -> bool:
    """Whether `...` stands for a part of its entry point that a call needs."""
    entries = _definitions(block.tree, ENTRY_NAMES) if block.tree else []
    return any(
        isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant) and line.value.value is ...
        for entry in entries
        for part in (entry, *_definitions(entry, {"__init__", "forward"}))
        for line in part.body
    )


def _definitions(parent: ast.Module | _Definition, names: set[str]) -> list[_Definition]:
    return [node for node in parent.body if isinstance(node, _Definition) and node.name in names]


def _with_what_it_needs(blocks: list[_Block], answer: int) -> str:
    """Some replies give the kernel in one block, and the model that calls it in another."""
    # `Model` is the problem's own, and a block that defines it only quotes the problem.
    joined, used, known = [answer], blocks[answer].used_names, _local_names(blocks[answer]) | {"Model"}
    earlier, later = range(answer)[::-1], range(answer + 1, len(blocks))
    offers = {
        # `import *` may supply any name, so a later variable of that name is likely an example's own.
        at: _offered_names(tree, with_variables=at < answer or "*" not in known)
        for at in (*earlier[:MOST_JOINED_BLOCKS], *later[:MOST_JOINED_BLOCKS])
        # A later block that names the entry point only shows it in use.
        if (tree := blocks[at].tree) and (at < answer or not blocks[at].used_names & ENTRY_NAMES)
    }
    while offering := [at for at, names in offers.items() if (names & used) - known]:
        at = offering[0]
        del offers[at]
        joined, used, known = [*joined, at], used | blocks[at].used_names, known | _local_names(blocks[at])
    return "\n".join(blocks[at].text for at in sorted(joined))


def _local_names(block: _Block) -> set[str]:
    return names_bound_by(block.nodes) | {node.arg for node in block.nodes if isinstance(node, ast.arg)}


def _offered_names(tree: ast.Module, with_variables: bool) -> set[str]:
    """A wrapper may be called `sum`, but a variable of that name is not what another block means by it."""
    statements = [node for node in tree.body if with_variables and not isinstance(node, _Definition)]
    variables = names_bound_by(ast.walk(ast.Module(statements, []))) - vars(builtins).keys()
    return variables | {node.name for node in tree.body if isinstance(node, _Definition)}
