"""Where the folders that entries write to are kept, and how they are removed."""

import contextlib
import os
import shutil
from pathlib import Path

CACHE_VARIABLES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUTE_DSL_CACHE_DIR": "cute",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
    "XDG_CACHE_HOME": "other",
}


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNELCUP_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "kernelcup"


def remove_tree(folder: Path) -> None:
    """Removes a folder, whatever permissions an entry left on it. Links are never followed."""
    with contextlib.suppress(OSError, RecursionError):
        folder.chmod(0o700)
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
