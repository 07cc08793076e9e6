"""A submission, held as text so that it can be stored and sent anywhere."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

Files = dict[str, str]
Binding = Literal["python", "torch", "tvm-ffi"]

COMPILED_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inc", ".inl", ".ptx")
# Of a file that lies in an entry's build folder for as long as an extension is being built.
UNFINISHED_SUFFIX = ".unfinished"

# Python takes any such comment on the first two lines for the file's encoding (PEP 263).
_DECLARED_ENCODING = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+", re.A)


class CompileOptions(Struct, frozen=True):
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ld_flags: tuple[str, ...] = ()


class Entry(Struct, frozen=True, kw_only=True):
    name: str
    files: Files
    binding: Binding = "python"
    main: str = ""
    """The Python file to import."""
    module: str | None = None
    """For a library's function, the dotted name by which `main` is imported."""
    further_roots: tuple[str, ...] = ()
    """The other folders in which a library's function finds packages of its own, such as `src`."""
    assets: dict[str, bytes] = {}
    """A library's files that are not code."""
    function: str | None = None
    """Called with the inputs spread out. Without it: `custom_kernel(data)`, else `run(*data)`."""
    destination_passing: bool | None = False
    """Whether outputs are appended to the arguments. With None, the function's signature tells."""
    no_grad: bool = False
    compile_options: CompileOptions | None = None
    task_hint: str | None = None
    gpu_hints: tuple[str, ...] = ()
    author: str | None = None

    @property
    def digest(self) -> str:
        """Equal for entries that run the same code. A lone file's name does not matter."""
        lone_script = self.binding == "python" and len(self.files) == 1
        sources = list(self.files.values()) if lone_script else [self.main, sorted(self.files.items())]
        flags = [astuple(self.compile_options)] if self.compile_options else []
        assets = {name: hashlib.sha256(content).hexdigest() for name, content in self.assets.items()}
        library = [self.module, assets] if self.module else []
        return digest_of([sources, self.binding, self.function, self.destination_passing, *flags, *library])

    @property
    def import_root(self) -> PurePosixPath:
        """The folder in which its own modules are found by name."""
        main = PurePosixPath(self.main or "main.py")
        return main.parents[self.module.count(".") + (main.stem == "__init__") if self.module else 0]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def stays_inside(name: str) -> bool:
    """Whether a relative path names a file below the folder that it is joined to."""
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name


def lay_out(files: Mapping[str, str | bytes], folder: Path) -> None:
    """Writes the files, leaving alone those that are already right: build tools go by their dates."""
    for name, text in files.items():
        if not stays_inside(name):
            raise ValueError(f"the source path {name!r} leaves its folder")
        if isinstance(text, str) and name.endswith(".py"):
            text = _DECLARED_ENCODING.sub(r"\1utf-8", text)
        path, content = folder / name, text.encode() if isinstance(text, str) else text
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
