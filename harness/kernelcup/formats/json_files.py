"""JSON, JSON Lines and arrays of JSON objects, with errors that name the file and the line."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kernelcup.formats.text import MAX_SOURCE_BYTES, read_text
from kernelcup.model.errors import InputError

Schema = TypeVar("Schema")

# Escaping can double a source's size.
MAX_JSON_BYTES = 4 * MAX_SOURCE_BYTES
FENCE_HINT = " It looks like a Markdown fence left around pasted text."

# No line of JSON Lines, whole or cut short, looks like the first of an indented document.
_OPENS_DOCUMENT = re.compile(r'\[\s*(\{.*[^\]])?|\[\s*\{|\{(\s*"\w+"\s*:\s*[\[{])?')


def read_json(path: Path, schema: type[Schema], is_input: bool = True) -> Schema:
    return convert(parse_json(read_text(path, MAX_JSON_BYTES, is_input), str(path)), schema, str(path))


def parse_json(text: str, origin: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{origin}:{line}: not valid JSON: {error.msg}.{_hint(text, error.pos)}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{origin}:{first_line}: not valid JSON: {error}.") from None


def _hint(text: str, position: int) -> str:
    """Names the slips of hand-edited JSON, of which the parser says only what it expected."""
    before, rest = text[:position].rstrip(), text[position:]
    if not text.strip():
        return " The file is empty."
    if "```" in rest[:5]:
        return FENCE_HINT
    if rest.startswith(("#", "//", "/*")):
        return " JSON has no comments."
    if before.endswith(",") and rest.startswith(("}", "]")):
        return " JSON allows no comma after the last item."
    return "" if rest[:1].isascii() else f" It found a {unicodedata.name(rest[0], 'stray sign').lower()}."


def refuse_surrogates(value: object, origin: str) -> None:
    """JSON's escapes can spell half of a character, which can be neither stored nor sent."""
    try:
        msgspec.json.encode(value)
    except UnicodeError:
        raise InputError(f"{origin} holds a lone surrogate, which is half of a character.") from None


def convert(value: object, schema: type[Schema], origin: str) -> Schema:
    try:
        return msgspec.convert(value, schema, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{origin}: {error}.") from None


def scan_records(path: Path, document_limit_bytes: int = MAX_JSON_BYTES) -> Iterator[tuple[Any, str]]:
    """Yields each value with its line, and with its index if it stands in an array: `7` or `1[3]`.

    A line that cannot be read gives its `InputError` as the value. The file may be of any length, or a pipe.
    """
    for number, text in _values_as_text(path, document_limit_bytes):
        try:
            value = text if isinstance(text, InputError) else parse_json(text, str(path), number)
        except InputError as error:
            value = error
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            yield from ((item, f"{number}[{index}]") for index, item in enumerate(value))
        else:
            yield value, str(number)


def read_records(path: Path, document_limit_bytes: int = MAX_JSON_BYTES) -> Iterator[tuple[Any, str]]:
    """Yields each value with its file and place, and raises at the first that cannot be read."""
    for value, place in scan_records(path, document_limit_bytes):
        if isinstance(value, InputError):
            raise value
        yield value, f"{path}:{place}"


def _values_as_text(path: Path, document_limit_bytes: int) -> Iterator[tuple[int, str | InputError]]:
    """Yields each line that is not blank, or all of a file that holds one value on several lines."""
    limit, is_first = f"is over the limit of {MAX_JSON_BYTES >> 20} MiB", True
    try:
        with path.open("rb") as stream:
            lines = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")
            for number, line in enumerate(iter(lambda: lines.readline(MAX_JSON_BYTES + 1), ""), start=1):
                if not (text := line.strip("\ufeff\0\x1a \t\n")):
                    continue
                if len(line) > MAX_JSON_BYTES:
                    yield number, InputError(f"{path}:{number} {limit} a line.")
                    while line and not line.endswith("\n"):
                        line = lines.readline(MAX_JSON_BYTES)
                elif is_first and (
                    _OPENS_DOCUMENT.fullmatch(text) or (path.suffix, text[-1]) == (".json", ",")
                ):
                    text += "\n" + lines.read(document_limit_bytes)
                    too_long = InputError(f"{path} {limit} a value. Use JSON Lines.")
                    yield number, too_long if lines.read(1) else text
                    return
                else:
                    yield number, text
                is_first = False
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
