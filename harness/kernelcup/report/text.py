"""Numbers as people read them, and other people's text made harmless."""

import re

from kernelcup.model.submission import NAME_CHARACTERS

SHORT_ID = 8

# This matches control characters, those that reorder a line, and those that XML forbids.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def name(text: str) -> str:
    """Cuts a name to fit a column."""
    text = text.strip()
    return text if len(text) <= NAME_CHARACTERS else f"{text[: NAME_CHARACTERS - 1]}…"


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def markdown_block(text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}text\n{printable(text)}\n{fence}"


def spreadsheet(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    text = one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def duration(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    return f"{time_us:,.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f} µs"


def memory(nbytes: int | None) -> str:
    if nbytes is None:
        return "-"
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next((f"{nbytes / size:,.1f} {unit}" for unit, size in units if nbytes >= size), f"{nbytes} B")


def error(uncertainty_us: float | None, time_us: float | None) -> str:
    return f"±{uncertainty_us / time_us:.1%}" if time_us and uncertainty_us is not None else "-"


def gap(fraction: float) -> str:
    return f"+{fraction:.1%}" if fraction else "-"


def points(amount: float) -> str:
    return f"{amount:.3f}"


def times(factor: float | None) -> str:
    return "-" if factor is None else f"{factor:.2f}×"


def share(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.{1 if fraction < 0.1 else 0}%}"


def date(created: str) -> str:
    return created[:16].replace("T", " ")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
