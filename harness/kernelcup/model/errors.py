"""Errors that are meant for the user."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Wrong usage, or a file that cannot be read. The message names the cause."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, with a leading space, or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    close = close or [name for name in by_folded if word and name.startswith(word.casefold())]
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""
