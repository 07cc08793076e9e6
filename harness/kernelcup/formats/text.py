"""Text files as people save them, and the limits on an entry's or a task's sources."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from kernelcup.model.entry import Files, stays_inside
from kernelcup.model.errors import InputError

MAX_SOURCE_BYTES = 4 << 20
MAX_SOURCE_FILES = 200
OPENING_BYTES = 512
# Text that was pasted from a page brings spaces that YAML and TOML take for letters, and some cannot be seen.
PLAIN_SPACES = str.maketrans("\u00a0\u2007\u2009\u202f\u3000", " " * 5, "\u200b\u2060\ufeff")


class InputLog:
    """The files that a command has read, so that none of its outputs replaces one."""

    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self.is_kept = False
        """Only the command line keeps the log. In a program that runs for weeks it would only grow."""

    def add(self, path: Path) -> None:
        if self.is_kept:
            self.paths.add(Path(os.path.realpath(path)))


INPUTS = InputLog()


def read_text(path: Path, limit_bytes: int = MAX_SOURCE_BYTES, is_input: bool = True) -> str:
    """A file is not `is_input` if it is read only to see what kind it is."""
    if is_input:
        INPUTS.add(path)
    try:
        with path.open("rb") as stream:
            content = stream.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > limit_bytes:
        raise InputError(f"{path} is over the limit of {limit_bytes // 1024:,} KiB.")
    return decode(content, str(path))


def read_opening(path: Path) -> str:
    """Reads enough of a file to tell its kind, and nothing of a pipe, which can be read only once."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                opening = stream.read(OPENING_BYTES)
                return opening.decode(json.detect_encoding(opening), errors="replace").lstrip()
    return ""


def read_files(paths: Mapping[str, Path], whole: Path) -> Files:
    files = {}
    for name, path in paths.items():
        files[name] = read_text(path)
        check_size(files, str(whole))
    return files


def read_own_files(paths: Mapping[str, Path], folder: Path) -> Files:
    """An entry is stored and shown, so a link must not bring in a file that nobody meant to submit."""
    for path in paths.values():
        if not path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} is a link that leaves the entry's folder.")
    return read_files(paths, folder)


def check_size(files: Files, whole: str) -> None:
    if len(files) > MAX_SOURCE_FILES or sum(map(len, files.values())) > MAX_SOURCE_BYTES:
        raise InputError(
            f"{whole} is over the limit of {MAX_SOURCE_FILES} files or {MAX_SOURCE_BYTES >> 20} MiB."
        )


def checked_files(sources: list[tuple[str, str]], origin: str) -> Files:
    """Holds sources that arrive with their paths to the rules for those that are read from a folder."""
    check_size(dict(sources), origin)
    files: Files = {}
    for name, content in sources:
        if not stays_inside(name):
            raise InputError(f"{origin}: the source path '{name}' leaves its folder.")
        name = str(PurePosixPath(valid_unicode(name).replace("\\", "/")))
        if name in files:
            raise InputError(f"{origin}: the source path '{name}' is given twice.")
        files[name] = clean_text(content, f"{origin}: {name}")
    return files


def decode(content: bytes, origin: str) -> str:
    # An accent in a comment that was saved in Windows-1252 is no reason to refuse an entry.
    return clean_text(content.decode(json.detect_encoding(content), errors="replace"), origin)


def clean_text(text: str, origin: str) -> str:
    """Drops the byte order mark, makes the line ends Unix's, and replaces what UTF-8 cannot hold."""
    # DOS ends a file with Ctrl-Z, and some transfers pad it with zeros.
    text = text.lstrip("\ufeff").rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text or "\0" < text[:1] < "\t":
        raise InputError(f"{origin} is not a text file.")
    return valid_unicode(text)


def valid_unicode(text: str) -> str:
    """File names and arguments can hold bytes that are no characters."""
    return text.encode(errors="replace").decode()
