"""Source code as HTML, in colour."""

import functools

import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer, PythonLexer

from kernelcup.model.entry import COMPILED_SUFFIXES, HEADER_SUFFIXES
from kernelcup.report import text

# Colouring takes a millisecond or two for each thousand characters, so a longer file stays plain.
COLOURED_CHARACTERS = 40_000


def source_html(name: str, source: str, in_colour: bool = True) -> Markup:
    is_code = name.endswith((".py", *COMPILED_SUFFIXES, *HEADER_SUFFIXES))
    if in_colour and is_code and len(source) <= COLOURED_CHARACTERS:
        return _coloured(source, name.endswith(".py"))
    return escape(text.printable(source))


@functools.lru_cache(256)
def _coloured(source: str, is_python: bool) -> Markup:
    lexer = (PythonLexer if is_python else CudaLexer)(stripnl=False)
    return Markup(pygments.highlight(text.printable(source), lexer, HtmlFormatter(nowrap=True)))
