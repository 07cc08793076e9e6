"""A task's version, which is a digest of its code and settings without their comments and layout."""

import ast

from kernelcup.model.entry import Files, digest_of
from kernelcup.model.python import ignoring_warnings

VERSION_CHARACTERS = 12
# Where the checker is ours and not the task's, this is part of the version. It rises when verdicts change.
RULES_REVISION = 3


def version_of(files: Files, *settings: object) -> str:
    try:
        digest = digest_of([{name: _without_layout(name, text) for name, text in files.items()}, settings])
    except (RecursionError, ValueError):
        # Python runs a sum of a thousand terms, or a number of a million digits, and cannot print it.
        digest = digest_of([files, settings])
    return digest[:VERSION_CHARACTERS]


def parse_python(text: str) -> ast.Module | None:
    """Gives None for a syntax error, which is left for the process that imports the file to report."""
    tree = parse_or_explain(text)
    return None if isinstance(tree, str) else tree


def parse_or_explain(text: str) -> ast.Module | str:
    try:
        with ignoring_warnings():
            return ast.parse(text)
    except SyntaxError as error:
        return f"In line {error.lineno}: {error.msg}" if error.lineno else error.msg
    except (ValueError, RecursionError, MemoryError) as error:
        return str(error) or "It is nested too deeply"


def _without_layout(name: str, text: str) -> object:
    tree = parse_python(text) if name.endswith(".py") else None
    return _canonical(tree) if tree else text


def _canonical(node: object) -> object:
    """Spells a tree alike in every version of Python. `ast.dump` shows the empty fields that each adds."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _canonical(value) for name, value in ast.iter_fields(node)}
        return [
            type(node).__name__,
            {name: value for name, value in fields.items() if value not in (None, [])},
        ]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
