"""The code in a model's reply, which has reasoning, prose, drafts and examples around it."""

import ast
import re
import textwrap

from markdown_it import MarkdownIt

from kernelcup.formats.imports import names_bound_in
from kernelcup.formats.task_versions import parse_python
from kernelcup.formats.text import clean_text
from kernelcup.model.errors import InputError

MAX_REPLY_CHARACTERS = 1 << 20
# Only this many blocks before the answer are searched for the names that it lacks.
MOST_JOINED_BLOCKS = 16
PYTHON_LABELS = ("", "python", "python3", "py", "triton")

# Without the rule for indented code, a fence counts at any depth, as inside a list.
_MARKDOWN = MarkdownIt("zero").enable("fence")
_REASONING_START = re.compile(r"\s*<(think|thinking|reasoning)>")
_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|<\|channel\|>final<\|message\|>")
# A tokenizer's special tokens and a prompt's tags, which often touch a fence.
_MARKERS = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>|</?answer>|</s>|<eos>|<end_of_turn>")
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`])[ \t]{0,8}(```[\w+]{0,20})[ \t]*$", re.M)
# KernelGYM lets a problem's class have any name, and a solution's then ends in `New` too.
_ENTRY_POINT = re.compile(r"^(class +\w+New\b|def +(ModelNew|custom_kernel|run)\b|ModelNew *=)", re.M)
_CODE_START = re.compile(r"^(import \w|from [\w.]+ import |class \w+[(:]|def \w+\(|@\w)", re.M)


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
    answer = _MARKERS.sub("\n", answer)
    blocks = _python_blocks(answer)
    if not blocks and (start := _CODE_START.search(answer)):
        return answer[start.start() :]
    if not blocks:
        raise InputError("The reply has no Python code. Give the whole solution in one fenced block.")
    last = max(range(len(blocks)), key=lambda number: (_likelihood(blocks[number]), number))
    return _with_what_it_needs(blocks[last], blocks[:last][-MOST_JOINED_BLOCKS:])


def _likelihood(block: str) -> int:
    """Ranks a block by its entry point. An example or a benchmark often has a function called `run` too."""
    found = _ENTRY_POINT.findall(block)
    return max(
        (2 if "ModelNew" in words or name == "custom_kernel" else 1 for words, name in found), default=0
    )


def _python_blocks(answer: str) -> list[str]:
    tokens = _MARKDOWN.parse(_FENCE_AFTER_TEXT.sub(r"\n\1", answer))
    fenced = [(token.info, textwrap.dedent(token.content)) for token in tokens if token.type == "fence"]
    # A solution that holds CUDA in a string is often labelled as CUDA.
    return [
        code
        for label, code in fenced
        if code.strip() and (label.strip().lower() in PYTHON_LABELS or _ENTRY_POINT.search(code))
    ]


def _with_what_it_needs(code: str, earlier_blocks: list[str]) -> str:
    """Some replies give the kernel in one block, and the model that calls it in a later one."""
    if (tree := parse_python(code)) is None:
        return code
    for block in reversed(earlier_blocks):
        earlier = parse_python(block)
        if earlier and _undefined_names(tree) & _global_names(earlier):
            code, tree = f"{block}\n{code}", ast.Module([*earlier.body, *tree.body], [])
    return code


def _undefined_names(tree: ast.Module) -> set[str]:
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    # `Model` is the problem's own, and a block that defines it only quotes the problem.
    return used - names_bound_in(tree) - parameters - {"Model"}


def _global_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in tree.body:
        names |= {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else names_bound_in(node)
    return names
