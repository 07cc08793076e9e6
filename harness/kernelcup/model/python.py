"""What Python 3.11 has and 3.10 lacks."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime
from enum import Enum
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib

    parse_iso_time = datetime.fromisoformat
else:
    import tomli as tomllib
    from backports.datetime_fromisoformat import datetime_fromisoformat

    # Python 3.10's own parser refuses most of ISO 8601, even a closing Z.
    parse_iso_time: Callable[[str], datetime] = datetime_fromisoformat

__all__ = ["StrEnum", "ignoring_warnings", "parse_iso_time", "python_command", "tomllib"]


class StrEnum(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


@contextlib.contextmanager
def ignoring_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def python_command(program: str, *arguments: str) -> list[str]:
    """Like `python -P -c`, which imports nothing from the working folder. It finds this very kernelcup."""
    ours = str(Path(__file__).parents[2])
    preamble = f"import sys; sys.path[:] = [*{{{ours!r}}} - set(sys.path), *filter(None, sys.path)]"
    return [sys.executable, "-c", f"{preamble}\n{program}", *arguments]
