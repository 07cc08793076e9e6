"""Entries that arrive over a network. An archive is read in memory, and nothing of it reaches the disk."""

import gzip
import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import IO

from msgspec.structs import replace

from kernelcup.formats.entries import SOURCE_SUFFIXES, entry_from_files, entry_from_source, is_ignored
from kernelcup.formats.flashinfer.solutions import Solution, entry_from_solution
from kernelcup.formats.json_files import convert, parse_json
from kernelcup.formats.text import MAX_SOURCE_BYTES, checked_files, decode, valid_unicode
from kernelcup.model.entry import COMPILED_SUFFIXES, Entry, stays_inside
from kernelcup.model.errors import InputError

MAX_UPLOAD_BYTES = 4 * MAX_SOURCE_BYTES
MAX_MEMBERS = 2000
MAX_NAME_CHARACTERS = 200

ArchivedFile = tuple[str, Callable[[], IO[bytes] | None]]
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def read_upload(
    file_name: str, content: bytes, on_left_out: Callable[[str], object] = lambda path: None
) -> Entry:
    """Reads a source file, a FlashInfer solution, or a folder as a zip or a tar, which may be gzipped.

    `on_left_out` is told of each file in an archive that is neither a source nor hidden.
    """
    name = valid_unicode(PurePosixPath(file_name.replace("\\", "/")).name)[-MAX_NAME_CHARACTERS:]
    name = name or "submission.py"
    if content.startswith((b"PK\3\4", b"PK\5\6")):
        return _unpacked(name, _zip_members(content, name), on_left_out)
    if content.startswith(b"\x1f\x8b") or content[257:263] in (b"ustar\0", b"ustar "):
        return _unpacked(name, _tar_members(content, name), on_left_out)
    if name.lower().endswith(".ipynb"):
        raise InputError(f"{name} is a notebook. Save the entry's code as a Python file, and send that.")
    text = decode(content, name)
    if name.lower().endswith(".json"):
        return entry_from_solution(convert(parse_json(text, name), Solution, name), name)
    if name.endswith(COMPILED_SUFFIXES):
        return entry_from_files({name: text}, name, name)
    return entry_from_source(text, name)


def checked_entry(entry: Entry) -> Entry:
    """Holds an entry to the rules of our own readers, since any client may have made it."""
    name, paths = entry.name[:MAX_NAME_CHARACTERS], [*entry.files, *entry.assets]
    for path in paths:
        _check_path(path, name)
    files = checked_files(list(entry.files.items()), name)
    if not files or (entry.binding == "python" and entry.main not in files):
        raise InputError(f"{name} lacks its main file.")
    if len(paths) > MAX_MEMBERS or sum(map(len, entry.assets.values())) > MAX_SOURCE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_SOURCE_BYTES >> 20} MiB of data files.")
    # No page shows a data file, so one in a source's place would run instead of what everyone reads.
    if any(path.suffix == ".py" or str(path) in files for path in map(PurePosixPath, entry.assets)):
        raise InputError(f"{name} has a source among its data files.")
    return replace(entry, name=name, files=files)


def _check_path(path: str, name: str) -> None:
    if len(path) > MAX_NAME_CHARACTERS:
        raise InputError(f"{name}: a path is over the limit of {MAX_NAME_CHARACTERS} characters.")
    if not stays_inside(path):
        raise InputError(f"{name}: the path '{path}' leaves its folder.")


def _unpacked(name: str, members: Iterator[ArchivedFile], on_left_out: Callable[[str], object]) -> Entry:
    sources, left_bytes = [], MAX_SOURCE_BYTES
    try:
        for count, (path, opened) in enumerate(members, 1):
            if count > MAX_MEMBERS:
                raise InputError(f"{name} is over the limit of {MAX_MEMBERS:,} files.")
            _check_path(path, name)
            place = PurePosixPath(path.replace("\\", "/"))
            if any(map(is_ignored, place.parts)):
                continue
            if not path.endswith(SOURCE_SUFFIXES):
                on_left_out(valid_unicode(path))
            elif file := opened():
                content = file.read(left_bytes + 1)
                if (left_bytes := left_bytes - len(content)) < 0:
                    raise InputError(f"{name} unpacks to over the limit of {MAX_SOURCE_BYTES >> 20} MiB.")
                sources.append((place.parts, decode(content, f"{name}: {path}")))
    except _DAMAGE as error:
        raise InputError(f"{name} cannot be unpacked: {error}.") from None
    # Most tools pack the folder itself, not its contents.
    while len({parts[0] for parts, _ in sources}) == 1 and all(len(parts) > 1 for parts, _ in sources):
        sources = [(parts[1:], text) for parts, text in sources]
    files = checked_files([("/".join(parts), text) for parts, text in sources], name)
    return entry_from_files(files, name, name)


def _zip_members(content: bytes, name: str) -> Iterator[ArchivedFile]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _link(name, member.filename)
            # Only these can be unpacked a bounded piece at a time.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{name} uses an unusual compression. Pack it with Deflate.")
            if not member.filename.endswith("/"):
                yield member.filename, partial(archive.open, member)


def _tar_members(content: bytes, name: str) -> Iterator[ArchivedFile]:
    if content.startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_UPLOAD_BYTES + 1)
        if len(content) > MAX_UPLOAD_BYTES:
            raise InputError(f"{name} unpacks to over the limit of {MAX_UPLOAD_BYTES >> 20} MiB.")
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for member in archive:
            if member.isfile():
                yield member.name, partial(archive.extractfile, member)
            elif not member.isdir():
                raise _link(name, member.name)


def _link(archive: str, path: str) -> InputError:
    return InputError(f"{archive}: '{valid_unicode(path)[:MAX_NAME_CHARACTERS]}' is a link, not a file.")
