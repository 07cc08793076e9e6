"""Did the code fail for want of something that this machine lacks?

Only what happened counts: a library refused it a device, a GPU package was not there, or it asked about the
GPU and gave up. What the code says in its own messages, names and comments counts for nothing.
"""

import platform
import re
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from kernelcup.diagnosis.conditions import gave_up_over_the_gpu, is_raised_on_purpose
from kernelcup.diagnosis.gpu_packages import GPU_PACKAGES, absent_gpu_package, unfit_gpu_package
from kernelcup.diagnosis.tracebacks import causes
from kernelcup.model.entry import COMPILED_SUFFIXES
from kernelcup.model.failure import Cause


class Need(NamedTuple):
    cause: Cause
    wanted: str


A_GPU = Need(Cause.MISSING_HARDWARE, "a CUDA GPU")
ANOTHER_GPU = Need(Cause.MISSING_HARDWARE, "another GPU architecture")

# Code that does nothing but talk to a GPU. Without one, whatever fails in it fails for that reason.
_GPU_MODULES = (
    *("torch.cuda", "torch.accelerator", "torch.backends.cuda", "torch.backends.cudnn"),
    *("triton.runtime.driver", "triton.backends.nvidia.driver", "cuda", "pynvml", *GPU_PACKAGES),
)
_GPU_FUNCTIONS = {"torch._utils.err_fn", "torch._tensor.__cuda_array_interface__"}
# Native code has no frames to go by, so these are the very sentences of torch, the loader and the drivers.
_NATIVE_REFUSAL = re.compile(
    r"Cannot access accelerator device|Cannot (get CUDA generator|initialize CUDA) without ATen_cuda"
    r"|PyTorch is not linked with support for cuda|type torch\.cuda\.\w+ not available|CUDA error: "
    r"|Found no NVIDIA driver|No CUDA GPUs are available|pin_memory=True requires|Need to provide pin_memory"
    r"|Could not run '[^']+' with arguments from the 'CPU' backend"
    r"|\S+ does not have a kernel registered for cpu"
    r"|\"\w+\" not implemented for '(Half|BFloat16|Float8\w+)'|Unsupported dtype Half"
    r"|(module 'torch\._C' has no attribute|cannot import name) '_cuda_[a-z]+[A-Z]"
    r"|lib(cuda(rt)?|cublas(Lt)?|cudnn|cufft|nvrtc|nvidia-ml|c10_cuda|torch_cuda)\.so[.\d]*: cannot open"
    r"|\[Errno 2\] No such file or directory: '([^']*/)?(nvidia-smi|nvcc)'"
)
WRONG_ARCHITECTURE = re.compile(
    r"no kernel image is available|not supported on \.target|requires \.target|Unsupported gpu architecture"
    r"|CUBLAS_STATUS_(NOT_SUPPORTED|ARCH_MISMATCH)|not supported in this architecture"
    r"|invalid device function|expects arch to be|is not supported on sm_"
    r"|requires? .{0,30}(compute capability|sm_?\d\d|Blackwell|Hopper)|invalid device ordinal",
    re.I,
)
# cuTile and TileLang say these words when they find no compiler, or one that does not know the card.
_MISSING_TOOLS = {
    "'tileiras' compiler not found": "cuTile's compiler: pip install 'nvidia-cuda-tileiras>=13.3'",
    "--gpu-name option: Cannot find": "a later nvidia-cuda-tileiras, nvidia-cuda-nvcc and nvidia-nvvm",
    "Failed to automatically detect CUDA installation": "nvcc: put it on PATH, or set CUDA_HOME",
}
_NATIVE_CHECK = re.compile(r'(?:TORCH_CHECK|AT_ASSERTM)\([^;"]*(?:is_cuda\(\)|kCUDA)[^;"]*(?:"(.*?)")?')


def unmet_need(error: BaseException, folder: Path, on_gpu: bool) -> Need | None:
    """`folder` holds the code in question."""
    for link in causes(error, lambda link: _is_report(link, folder)):
        if isinstance(link, ModuleNotFoundError) and (package := absent_gpu_package(link.name or "")):
            return Need(Cause.MISSING_SOFTWARE, f"the package `{package}`, which is not installed")
        if (package := unfit_gpu_package(link, folder)) and not _NATIVE_REFUSAL.match(str(link)):
            setting = f"torch {torch.__version__} and Python {platform.python_version()}"
            wanted = f"another release of `{package}`: the installed one cannot be imported with {setting}"
            return Need(Cause.MISSING_SOFTWARE, wanted)
        if gave_up_over_the_gpu(link, folder, on_gpu):
            return ANOTHER_GPU if on_gpu else A_GPU
        if is_raised_on_purpose(link, folder):
            continue
        for words, tool in _MISSING_TOOLS.items():
            if on_gpu and words in str(link):
                return Need(Cause.MISSING_SOFTWARE, tool)
        if on_gpu and any(WRONG_ARCHITECTURE.search(line) for line in _unquoted_lines(link)):
            return ANOTHER_GPU
        if not on_gpu and _was_refused_a_device(link, folder):
            return A_GPU
    return None


def _is_report(error: BaseException, folder: Path) -> bool:
    """Tells whether it reports the error that was being handled. A slip in an `except` block does not."""
    return is_raised_on_purpose(error, folder) or type(error).__module__.startswith("torch._dynamo")


def _unquoted_lines(error: BaseException) -> list[str]:
    """Triton's compile errors quote the kernel, comments and all, and keep their own words apart."""
    return str(getattr(error, "error_message", error) or "").splitlines()


def _was_refused_a_device(error: BaseException, folder: Path) -> bool:
    if isinstance(error, torch.AcceleratorError) or _NATIVE_REFUSAL.match(str(error)):
        return True
    if isinstance(error, RuntimeError) and _failed_a_native_check(str(error), folder):
        return True
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_filename.startswith(f"{folder}/"):
            break
        module = str(frame.f_globals.get("__name__"))
        if f"{module}.".startswith(tuple(f"{name}." for name in _GPU_MODULES)):
            return True
        if f"{module}.{frame.f_code.co_name}" in _GPU_FUNCTIONS:
            return True
    return False


def _failed_a_native_check(message: str, folder: Path) -> bool:
    """Whether this is the message of a `TORCH_CHECK(x.is_cuda(), ...)` in the code's own C++."""
    sources = (path for path in folder.rglob("*") if path.suffix in (".py", ".h", *COMPILED_SUFFIXES))
    checks = (check for path in sources for check in _NATIVE_CHECK.findall(path.read_text(errors="replace")))
    return any((said or "is_cuda() to be true") in message for said in checks)
