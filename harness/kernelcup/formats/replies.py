"""The code in a model's reply, which has reasoning, prose, drafts and examples around it."""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterator

from kernelcup.formats.imports import names_bound_in, syntax_nodes
from kernelcup.formats.task_versions import parse_python
from kernelcup.formats.text import clean_text
from kernelcup.model.errors import InputError

MAX_REPLY_CHARACTERS = 1 << 20
# Only this many blocks on each side of the answer are searched for the names that it lacks.
MOST_JOINED_BLOCKS = 16
PYTHON_LABELS = ("python", "python3", "py", "triton")
ENTRY_NAMES = {"ModelNew", "custom_kernel", "run"}

_REASONING_START = re.compile(r"\s*<(think|thinking|reasoning)>")
_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|<\|channel\|>final<\|message\|>")
# A tokenizer's special tokens and a prompt's tags, which often touch a fence.
_MARKERS = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>|</?(answer|code)>|</s>|<eos>|<end_of_turn>")
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`])[ \t]{0,8}(```[\w+]{0,20})[ \t]*$", re.M)
_FENCE = re.compile(r"^([ \t]*)(`{3,}|~{3,}(?!~))([^`\n]*)$\n?", re.M)
# KernelGYM lets a problem's class have any name, and a solution's then ends in `New` too.
_ENTRY_POINT = re.compile(r"^(class +\w+New\b|def +(ModelNew|custom_kernel|run)\b|ModelNew *=)", re.M)
_CODE_START = re.compile(r"^(import \w|from [\w.]+ import |class \w+[(:]|def \w+\(|@\w)", re.M)
_STATEMENT = re.compile(r"^[ \t]*((import|from|class|def|return)\b|[\w.]+([,:] *[\w.]+)* *=)", re.M)
# No statement begins as a sentence, a list, a table or a tag does.
_PROSE = re.compile(r"^([A-Z][a-z]*([,:.!]? +[\w`*]|['’][a-z]|[:.!]$)|\d+\. |[-*`<>|]|[^\0-\x7f])", re.M)


def code_in(reply: str) -> str:
    """Raises `InputError` for a reply that has none. A reply that is all code is left as it is."""
    if len(reply) > MAX_REPLY_CHARACTERS:
        raise InputError(f"The reply is over the limit of {MAX_REPLY_CHARACTERS:,} characters.")
    reply = clean_text(reply, "The reply")
    # Such code may have fences of its own, in a docstring.
    if (_CODE_START.search(reply) or _ENTRY_POINT.search(reply)) and parse_python(reply):
        return reply
    *reasoning, answer = _REASONING_END.split(reply)
    if not reasoning and _REASONING_START.match(reply):
        raise InputError("The reply ends within its reasoning, before it gives an answer.")
    blocks = list(_python_blocks(_FENCE_AFTER_TEXT.sub(r"\n\1", _MARKERS.sub("\n", answer))))
    if not blocks:
        raise InputError("The reply has no Python code. Give the whole solution in one fenced block.")
    return _with_what_it_needs(blocks, max(range(len(blocks)), key=lambda at: (_likelihood(blocks[at]), at)))


def _python_blocks(answer: str) -> Iterator[str]:
    """Code may lie on either side of a fence, since the prompt may have opened the first one."""
    start, indent, opening, label = 0, "", "", ""
    for fence in [*_FENCE.finditer(answer), None]:
        if fence and not fence[2].startswith(opening):
            continue
        text = answer[start : fence.start() if fence else None]
        if indent and text.startswith(indent):
            # The lines of a string may be indented less than the code around them.
            text = "\n".join(line.removeprefix(indent) for line in text.split("\n"))
        text = textwrap.dedent(text)
        if opening and (fence or label):
            # A solution that holds CUDA in a string is often labelled as CUDA.
            if text.strip() and (label in ("", *PYTHON_LABELS) or _ENTRY_POINT.search(text)):
                yield text if fence else _without_closing_prose(text)
        elif first := _CODE_START.search(text):
            yield text if parse_python(text) else _without_closing_prose(text[first.start() :])
        if fence:
            start, label = fence.end(), fence[3].strip().lower()
            indent, opening = fence.group(1, 2) if not opening or label in PYTHON_LABELS else ("", "")


def _without_closing_prose(text: str) -> str:
    """It cuts only at prose that no statement follows, so that an error in the code stays to be reported."""
    last = max((statement.end() for statement in _STATEMENT.finditer(text)), default=len(text))
    prose = _PROSE.search(text, last)
    return text[: prose.start()] if prose and not parse_python(text) else text


def _likelihood(block: str) -> tuple[int, bool]:
    """Ranks a block by its entry point. An example or a benchmark often has a function called `run` too."""
    found = _ENTRY_POINT.findall(block)
    ranks = [2 if "ModelNew" in words or name == "custom_kernel" else 1 for words, name in found]
    return max(ranks, default=0), not (ranks and "..." in block and _is_outline(block))


def _is_outline(block: str) -> bool:
    """Whether `...` stands for a part of its entry point."""
    return any(
        isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant) and line.value.value is ...
        for entry in syntax_nodes(block)
        if isinstance(entry, ast.FunctionDef | ast.ClassDef) and entry.name in ENTRY_NAMES
        for part in (entry, *entry.body)
        if isinstance(part, ast.FunctionDef | ast.ClassDef)
        for line in part.body
    )


def _with_what_it_needs(blocks: list[str], answer: int) -> str:
    """Some replies give the kernel in one block, and the model that calls it in another."""
    if len(blocks) == 1 or (tree := parse_python(blocks[answer])) is None:
        return blocks[answer]
    earlier, later = range(answer)[::-1], range(answer + 1, len(blocks))
    others = {
        at: (other, _offered_names(other))
        for at in (*earlier[:MOST_JOINED_BLOCKS], *later[:MOST_JOINED_BLOCKS])
        # A later block that names the entry point only shows it in use.
        if (other := parse_python(blocks[at])) and (at < answer or not _used_names(other) & ENTRY_NAMES)
    }
    # `Model` is the problem's own, and a block that defines it only quotes the problem.
    joined, used, known = [answer], _used_names(tree), _local_names(tree) | {"Model"}
    while offering := [at for at, (_, names) in others.items() if names & (used - known)]:
        tree, _ = others.pop(offering[0])
        joined, used, known = [*joined, offering[0]], used | _used_names(tree), known | _local_names(tree)
    return "\n".join(blocks[at] for at in sorted(joined))


def _used_names(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _local_names(tree: ast.Module) -> set[str]:
    return names_bound_in(tree) | {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


def _offered_names(tree: ast.Module) -> set[str]:
    """A wrapper may be called `sum`, but a variable of that name is not what another block means by it."""
    names = set()
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        else:
            names |= {name for name in names_bound_in(node) if not hasattr(builtins, name)}
    return names
