"""Turns what an entry raised into a message for its author."""

import re
import traceback
from pathlib import Path

import torch

from kernelcup.checking.diagnosis import causes, is_out_of_memory, missing_hardware, own_traceback
from kernelcup.protocol.calls import MAX_MESSAGE_CHARACTERS, Cause, Failed
from kernelcup.tensors.outputs import BadOutput

CONTEXT_LINES = 3

_COMPILER_ERROR = re.compile(r"(:\d+|\(\d+\)|line \d+)[:;] (fatal |catastrophic )?error|^\w+ fatal|ld: ")
_MISSING_CUDA_HEADER = re.compile(r"\b(cu[\w/]*\.h|driver_types\.h): No such file")
_MANGLED = re.compile(r"\b_Z\w+")
_PASTED = re.compile(r"\s*(```|~~~)|\s*(python|triton|cuda|copy( code)?|[\w./-]+\.py:?)\s*$", re.I)


class Refusal(Exception):
    """A failure that needs no traceback."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def explain(error: BaseException, folder: Path, on_gpu: bool, loading: bool) -> Failed:
    cause, message = _classify(error, folder, on_gpu, loading)
    message = _MANGLED.sub(lambda name: torch._C._demangle(name[0]), message).replace(f"{folder}/", "")
    if len(message) > MAX_MESSAGE_CHARACTERS:
        half = MAX_MESSAGE_CHARACTERS // 2 - 5
        message = f"{message[:half]}\n...\n{message[-half:]}"
    return Failed(cause, message.encode(errors="replace").decode())


def _classify(error: BaseException, folder: Path, on_gpu: bool, loading: bool) -> tuple[Cause, str]:
    if isinstance(error, Refusal):
        return error.cause, str(error)
    if isinstance(error, BadOutput):
        return "output", str(error)
    if _raised_in(error, "torch/utils/cpp_extension.py") or _raised_in(error, "tvm_ffi/cpp/"):
        return _failed_extension(error, folder, on_gpu)
    message = own_traceback(error, folder)
    if is_out_of_memory(error):
        return "memory", message
    if hardware := missing_hardware(error, folder, on_gpu):
        return "hardware", f"The entry needs {hardware}.\n{message}"
    if isinstance(error, SystemExit):
        message = f"The entry called sys.exit({error.code!r}).\n{message}"
    if loading:
        return "build", message + _pasting_hint(error, folder)
    return "build" if _raised_in(error, "triton/compiler/") else "exception", message


def _failed_extension(error: BaseException, folder: Path, on_gpu: bool) -> tuple[Cause, str]:
    # In a verbose build torch leaves the compiler's words on the process error that it chains.
    log = "\n".join(str(cause) for cause in causes(error))
    lines = log.splitlines()
    first = next((number for number, line in enumerate(lines) if _COMPILER_ERROR.search(line)), None)
    if first is None:
        message = own_traceback(error, folder)
    else:
        message = "The build failed:\n" + "\n".join(lines[first : first + CONTEXT_LINES])
    if on_gpu and re.search(r"CUDA_HOME environment|nvcc: (not found|No such file)", log):
        return "hardware", "The entry needs nvcc, which was not found. Put it on PATH or set CUDA_HOME."
    if on_gpu or first is None:
        hardware = missing_hardware(error, folder, on_gpu) if not isinstance(error, ImportError) else None
    else:
        hardware = "a CUDA GPU" if _MISSING_CUDA_HEADER.search(lines[first]) else None
    return ("hardware", f"The entry needs {hardware}.\n{message}") if hardware else ("build", message)


def _raised_in(error: BaseException, library_path: str) -> bool:
    frames = (frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__))
    return any(library_path in frame.filename for frame in frames)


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
