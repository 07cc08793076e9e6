"""A FlashInfer Trace solution, in today's spelling, an older one or SOL-ExecBench's, as an entry."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kernelcup.formats.json_files import read_json, refuse_surrogates
from kernelcup.formats.text import MAX_SOURCE_FILES, checked_files, read_own_files, valid_unicode
from kernelcup.model.entry import Binding, CompileOptions, Entry, Files, stays_inside
from kernelcup.model.errors import InputError

PYTHON_LANGUAGES = ("python", "triton", "tilelang", "pytorch", "cute_dsl", "cutile", "cudnn_frontend")
COMPILED_LANGUAGES = ("cpp", "cuda", "cuda_cpp", "cutlass", "cudnn", "cublas")


class SourceFile(Struct):
    path: str
    content: str | None = None
    """SOL-ExecBench may leave the content in a file beside the solution."""


class SolCompileOptions(CompileOptions, frozen=True):
    cuda_cflags: tuple[str, ...] = ("-O3", "--use_fast_math")
    ld_flags: tuple[str, ...] = ("-lcuda",)


class Spec(Struct):
    entry_point: str
    language: str = ""
    languages: list[str] = []
    """Only SOL-ExecBench spells it this way, so a solution that does gets SOL-ExecBench's defaults."""
    destination_passing_style: bool | None = None
    binding: Literal["torch", "tvm-ffi"] | None = None
    compile_options: SolCompileOptions | None = None


class Solution(Struct):
    name: str
    definition: str
    spec: Spec
    sources: Annotated[list[SourceFile], Meta(max_length=MAX_SOURCE_FILES)]
    author: str | None = None


def read_solution(path: Path) -> Entry:
    solution = read_json(path, Solution)
    beside = {
        source.path: path.parent / source.path
        for source in solution.sources
        if solution.spec.languages and not source.content and stays_inside(source.path)
    }
    texts = read_own_files(beside, path.parent)
    for source in solution.sources:
        source.content = texts.get(source.path, source.content)
    return entry_from_solution(solution, str(path))


def entry_from_solution(solution: Solution, origin: str) -> Entry:
    for source in solution.sources:
        if source.content is None and stays_inside(source.path):
            raise InputError(f"{origin}: the source '{source.path}' has no `content`.")
    files = checked_files([(source.path, source.content or "") for source in solution.sources], origin)
    binding = _binding(solution.spec, files, origin)
    main, _, function = solution.spec.entry_point.rpartition("::")
    if binding == "python":
        main = str(PurePosixPath(main)) if main else _file_defining(function, files)
        if main not in files:
            raise InputError(f"{origin}: no source holds the entry point '{solution.spec.entry_point}'.")
    is_sol, passes_destinations = bool(solution.spec.languages), solution.spec.destination_passing_style
    # Only old FlashInfer files leave this to the signature, and a tvm-ffi function cannot allocate outputs.
    if passes_destinations is None and (is_sol or binding == "tvm-ffi"):
        passes_destinations = True
    return Entry(
        name=valid_unicode(solution.name),
        files=files,
        binding=binding,
        main=main if binding == "python" else "",
        function=valid_unicode(function),
        destination_passing=passes_destinations,
        no_grad=not is_sol,
        compile_options=_compile_options(solution.spec, origin) if is_sol and binding == "torch" else None,
        task_hint=valid_unicode(solution.definition),
        author=solution.author and valid_unicode(solution.author),
    )


def _binding(spec: Spec, files: Files, origin: str) -> Binding:
    languages = {language.strip().lower() for language in spec.languages or [spec.language]}
    if languages.issubset(PYTHON_LANGUAGES):
        return "python"
    if not languages.issubset(COMPILED_LANGUAGES):
        raise InputError(
            f"{origin}: unknown language '{' with '.join(sorted(languages))}'. It must be among "
            f"{', '.join(PYTHON_LANGUAGES)}, or among {', '.join(COMPILED_LANGUAGES)}."
        )
    uses_torch = spec.languages or any("PYBIND11_MODULE" in text for text in files.values())
    return spec.binding or ("torch" if uses_torch else "tvm-ffi")


def _compile_options(spec: Spec, origin: str) -> CompileOptions:
    # Their default flags for nvcc hold only where the solution has `compile_options`.
    flags = spec.compile_options or SolCompileOptions(cuda_cflags=())
    refuse_surrogates(flags, origin)
    return CompileOptions(flags.cflags, flags.cuda_cflags, flags.ld_flags)


def _file_defining(function: str, files: Files) -> str:
    definition = re.compile(rf"^(def +{re.escape(function)}\b|{re.escape(function)} *=)", re.M)
    main_first = sorted(files, key=lambda name: name != "main.py")
    return next((name for name in main_first if definition.search(files[name])), "main.py")
