"""Decides the cause of what an entry or a task raised, and words it for its author."""

import errno
import re
import socket
import tempfile
import traceback
from pathlib import Path

import torch
from msgspec.structs import replace
from triton.compiler.errors import CompilationError

from kernelcup.diagnosis.requirements import A_GPU, ANOTHER_GPU, WRONG_ARCHITECTURE, Need, unmet_need
from kernelcup.diagnosis.tracebacks import (
    causes,
    headline_of,
    is_out_of_memory,
    location_of,
    own_traceback,
)
from kernelcup.model.failure import Cause, Failure, Rejection
from kernelcup.model.run import Location
from kernelcup.protocol.calls import MAX_HEADLINE_CHARACTERS, MAX_MESSAGE_CHARACTERS, Failed
from kernelcup.tensors.outputs import BadOutput

CONTEXT_LINES = 3

_COMPILER_ERROR = re.compile(r"(:\d+|\(\d+\)|line \d+)[:;] (fatal |catastrophic )?error|^\w+ fatal|ld: ")
_COMPILER_PLACE = re.compile(r"(.+?)[:(](\d{1,9})")
_NOT_FOUND = re.compile(r"error: (\S+): No such file|cannot open source file \"(\S+)\"|cannot find (-l\w+)")
_CUDA_TOOLKIT = re.compile(
    r"cuda(_(runtime(_api)?|fp\d+|bf16|pipeline|cmake_macros))?\.h|cu(blas(Lt|_v2)?|sparse|fft|solverDn|rand\w*)\.h"
    r"|(driver_types|nvrtc|mma|cooperative_groups)\.h|(cub|thrust|cuda|crt|nv|c10/cuda/impl)/.*"
    r"|-l(cuda|cudart|cublas(Lt)?|nvrtc|c10_cuda|torch_cuda)"
)
_LIBRARIES = {
    re.compile(r"(cutlass|cute)/.*"): "CUTLASS: set CUTLASS_PATH",
    re.compile(r"cudnn\w*\.h|-lcudnn"): "cuDNN",
}
_ARCHITECTURE_FLAG = re.compile(r"(?:arch|architecture|code)[= ](?:sm|compute)_(\d+[af]?)")
_NO_TOOLKIT = re.compile(r"^CUDA_HOME environment|nvcc: (not found|No such file)", re.M)
_ABSOLUTE_PATH = re.compile(r"(?<![\w.])/[^\s'\":,]+")
_MANGLED = re.compile(r"\b_Z\w+")
_PASTED = re.compile(r"\s*(```|~~~)|\s*(python|triton|cuda|copy( code)?|[\w./-]+\.py:?)\s*$", re.I)


def explain(error: BaseException, folder: Path, on_gpu: bool, loading: bool) -> Failed:
    def tidy(text: str) -> str:
        text = _MANGLED.sub(lambda name: torch._C._demangle(name[0]), text).replace(f"{folder}/", "")
        return text.encode(errors="replace").decode()

    failure = _classify(error, folder, on_gpu, loading)
    if len(message := tidy(failure.message)) > MAX_MESSAGE_CHARACTERS:
        half = MAX_MESSAGE_CHARACTERS // 2 - 5
        message = f"{message[:half]}\n...\n{message[-half:]}"
    headline = failure.headline and tidy(failure.headline)[:MAX_HEADLINE_CHARACTERS]
    return Failed(failure.cause, message, headline, failure.location)


def explain_launch(error: str, folder: Path) -> Failed:
    failure = Failure(Cause.EXCEPTION, f"A CUDA call failed, and the entry did not check it: {error}.")
    if WRONG_ARCHITECTURE.search(error):
        failure = _needing(ANOTHER_GPU, failure, folder)
    return Failed(failure.cause, failure.message)


def is_built_for_newer_gpus(folder: Path) -> bool:
    """Then none of the entry's kernels ran. CUB hides that by clearing the error of a failed launch."""
    major, minor = torch.cuda.get_device_capability()
    built = [int(name.rstrip("af")) for name in _built_architectures(folder)]
    return bool(built) and min(built) > 10 * major + minor


def _built_architectures(folder: Path) -> set[str]:
    scripts = (path.read_text(errors="replace") for path in folder.parent.rglob("build.ninja"))
    return {name for script in scripts for name in _ARCHITECTURE_FLAG.findall(script)}


def explain_task_error(error: BaseException, doing: str, folder: Path, on_gpu: bool) -> Rejection:
    if isinstance(error, ModuleNotFoundError):
        return Rejection(
            Cause.MISSING_SOFTWARE, f"The task needs the package `{error.name}`, which is not installed."
        )
    details = own_traceback(error, folder)
    if need := unmet_need(error, folder, on_gpu):
        return Rejection(need.cause, f"The task needs {need.wanted}.\n{details}")
    return Rejection(Cause.TASK_FAILED, f"{doing} raised an error.\n{details}")


def _classify(error: BaseException, folder: Path, on_gpu: bool, loading: bool) -> Failure:
    if isinstance(error, Rejection):
        return replace(error.failure, location=error.failure.location or location_of(error, folder))
    if isinstance(error, BadOutput):
        return Failure(Cause.WRONG_STRUCTURE, str(error))
    raised = Failure(
        Cause.EXCEPTION,
        own_traceback(error, folder),
        headline=headline_of(error),
        location=location_of(error, folder),
    )
    if _raised_in(error, "torch/utils/cpp_extension.py") or _raised_in(error, "tvm_ffi/cpp/"):
        return _failed_extension(error, replace(raised, cause=Cause.BUILD_FAILED), folder, on_gpu)
    if is_out_of_memory(error):
        is_on_gpu = on_gpu and not isinstance(error, MemoryError)
        return replace(raised, cause=Cause.GPU_MEMORY if is_on_gpu else Cause.HOST_MEMORY)
    if need := unmet_need(error, folder, on_gpu):
        return _needing(need, raised, folder)
    if isinstance(error, CompilationError):
        raised = _failed_triton_kernel(error, raised, folder)
    hint = _left_behind_hint(error, folder) or _sandbox_hint(error, folder)
    raised = replace(raised, message=raised.message + hint)
    if isinstance(error, SystemExit):
        raised = replace(raised, message=f"The entry called sys.exit({error.code!r}).\n{raised.message}")
    if loading:
        return replace(
            raised, cause=Cause.IMPORT_FAILED, message=raised.message + _pasting_hint(error, folder)
        )
    is_triton_build = _raised_in(error, "triton/compiler/")
    return replace(raised, cause=Cause.BUILD_FAILED) if is_triton_build else raised


def _failed_extension(error: BaseException, failure: Failure, folder: Path, on_gpu: bool) -> Failure:
    # In a verbose build torch leaves the compiler's words on the process error that it chains.
    log = "\n".join(str(cause) for cause in causes(error))
    lines = log.splitlines()
    first = next((number for number, line in enumerate(lines) if _COMPILER_ERROR.search(line)), None)
    if first is not None:
        message = "The build failed:\n" + "\n".join(lines[first : first + CONTEXT_LINES])
        location = _compiler_location(lines[first], folder) or failure.location
        failure = replace(failure, message=message, headline=lines[first], location=location)
    else:
        failure = replace(failure, message=failure.message + _left_behind_hint(error, folder))
    if _NO_TOOLKIT.search(log) and on_gpu:
        message = "The entry needs nvcc, which was not found. Put it on PATH or set CUDA_HOME."
        return Failure(Cause.MISSING_SOFTWARE, message)
    if first is not None:
        need = _need_behind(lines[first], on_gpu)
    elif not on_gpu and (_NO_TOOLKIT.search(log) or _raised_in(error, "_get_cuda_arch_flags")):
        need = A_GPU
    else:
        need = unmet_need(error, folder, on_gpu)
    return _needing(need, failure, folder) if need else failure


def _need_behind(compiler_error: str, on_gpu: bool) -> Need | None:
    if not (found := _NOT_FOUND.search(compiler_error)):
        return ANOTHER_GPU if WRONG_ARCHITECTURE.search(compiler_error) else None
    name = found[found.lastindex or 0]
    for pattern, library in _LIBRARIES.items():
        if pattern.fullmatch(name):
            return Need(Cause.MISSING_SOFTWARE, library)
    return A_GPU if not on_gpu and _CUDA_TOOLKIT.fullmatch(name) else None


def _failed_triton_kernel(error: BaseException, failure: Failure, folder: Path) -> Failure:
    """Triton counts lines from the kernel's `def`, and begins its message with them."""
    for step in (cause for cause in causes(error) if isinstance(cause, CompilationError)):
        if step.error_message:
            failure = replace(failure, headline=step.error_message.partition("\n")[0])
        for path in folder.rglob("*.py") if step.src else []:
            before, found, _ = path.read_text().partition(step.src.rstrip())
            if found:
                line = before.count("\n") + getattr(step.node, "lineno", 1)
                failure = replace(failure, location=Location(str(path.relative_to(folder)), line))
    return failure


def _compiler_location(line: str, folder: Path) -> Location | None:
    place = _COMPILER_PLACE.match(line.removeprefix(f"{folder}/")) if line.startswith(f"{folder}/") else None
    return Location(place[1], int(place[2])) if place else None


def _needing(need: Need, failure: Failure, folder: Path) -> Failure:
    detail = ""
    if need is ANOTHER_GPU and torch.cuda.is_initialized():
        built = ", ".join(f"sm_{name}" for name in sorted(_built_architectures(folder)))
        detail = " This one is sm_{}{}".format(*torch.cuda.get_device_capability())
        detail += f", and the entry was built for {built}." if built else "."
    message = f"The entry needs {need.wanted}.{detail}\n{failure.message}"
    return Failure(need.cause, message, location=failure.location)


def _raised_in(error: BaseException, file_or_function: str) -> bool:
    frames = (frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__))
    return any(file_or_function in frame.filename or file_or_function == frame.name for frame in frames)


def _sandbox_hint(error: BaseException, folder: Path) -> str:
    """From inside, what the sandbox withholds looks like a file or a network that is not there."""
    *_, root = causes(error)
    reason = getattr(root, "reason", root)
    if isinstance(reason, socket.gaierror) or getattr(reason, "errno", None) == errno.ENETUNREACH:
        return "\nAn entry's sandbox has no network."
    if not isinstance(root, OSError) and not _raised_in(error, "torch/serialization.py"):
        return ""
    for path in map(Path, _ABSOLUTE_PATH.findall(str(root))):
        if not path.is_relative_to(folder.parent) and not path.is_relative_to(tempfile.gettempdir()):
            return (
                f"\n{path} is outside the entry's sandbox. An entry can write only in its working folder and "
                "in $TMPDIR, and can read little but installed software."
            )
    return ""


def _left_behind_hint(error: BaseException, folder: Path) -> str:
    """An entry of one file comes without the files that lay beside it, which its author may not expect."""
    if isinstance(error, ImportError) and error.name:
        missing = error.name.removeprefix("submission.")
        # `from . import helper` fails in the entry's own module.
        missing = "it" if missing == "submission" else f"`{missing}`" if error.path is None else ""
    else:
        path = Path(str(error.filename)) if isinstance(error, FileNotFoundError) else Path("/")
        missing = f"`{path.name}`" if not path.is_absolute() or path.is_relative_to(folder) else ""
    if not missing or sum(path.suffix != ".pyc" for path in folder.rglob("*.*")) > 1:
        return ""
    return (
        f"\nThe entry is one file, and the files beside it were not taken. If {missing} is among them, give "
        "--sub the folder that holds both, or FILE.py:FUNCTION, which brings what the file imports."
    )


def _pasting_hint(error: BaseException, folder: Path) -> str:
    if isinstance(error, SyntaxError):
        name, number, line = error.filename, error.lineno, error.text
    elif isinstance(error, NameError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        name, number, line = frame.filename, frame.lineno, frame.line
    else:
        return ""
    if not _PASTED.match(line or ""):
        return ""
    return f"\n{name}:{number} looks like a Markdown fence or a label left around pasted code. Remove it."
