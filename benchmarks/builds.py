"""The time to build entries as a worker does, beside plain `load_inline`, and whether their kernels differ.

python benchmarks/builds.py ENTRY.py... [--arch 9.0] [--jobs 1]

Each entry must build its extension when it is imported. It takes nvcc and torch for CUDA, and no GPU.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

BUILD = """
import json, os, runpy, sys, time
import torch.utils.cpp_extension
from kernelcup.building.extensions import speed_up_builds

if sys.argv[2] == "light":
    speed_up_builds(is_prebuild=False)
started = time.monotonic()
runpy.run_path(sys.argv[1])
print(json.dumps([time.monotonic() - started, os.times().children_user + os.times().children_system]))
"""


class Build(NamedTuple):
    wall_s: float
    cpu_s: float
    ptx: list[str]


def build(entry: Path, headers: str, arch: str) -> Build:
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "PYTHONPATH": str(Path(__file__).parents[1] / "harness"),
            "TORCH_EXTENSIONS_DIR": folder,
            "TORCH_CUDA_ARCH_LIST": arch,
            "NVCC_APPEND_FLAGS": "--keep",
        }
        command = [sys.executable, "-c", BUILD, str(entry), headers]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{entry} did not build:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        ptx = [without_file_hashes(path.read_text()) for path in sorted(Path(folder).rglob("*.ptx"))]
    wall_s, cpu_s = json.loads(result.stdout.splitlines()[-1])
    return Build(wall_s, cpu_s, ptx)


def without_file_hashes(ptx: str) -> str:
    """nvcc puts them in the names of internal symbols."""
    return re.sub(r"\d*(_INTERNAL_|_GLOBAL__N_)\w*?_cu_[0-9a-f]{8}", r"\1", ptx)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("entries", nargs="+", type=Path)
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--jobs", type=int, default=1, help="builds at once; each takes two cores")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        builds = [
            [pool.submit(build, entry, headers, arguments.arch) for headers in ("plain", "light")]
            for entry in arguments.entries
        ]
        ratios = []
        for entry, futures in zip(arguments.entries, builds, strict=True):
            plain, light = (future.result() for future in futures)
            ratios.append((light.wall_s / plain.wall_s, light.cpu_s / plain.cpu_s))
            code = "no PTX" if not plain.ptx else "the same PTX" if plain.ptx == light.ptx else "OTHER PTX"
            print(
                f"{entry.name}: {light.wall_s:.1f} s for {plain.wall_s:.1f} s; "
                f"of CPU, {light.cpu_s:.1f} s for {plain.cpu_s:.1f} s; {code}",
                flush=True,
            )
    wall, cpu = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean: {wall:.2f} of the time, {cpu:.2f} of the CPU time")


if __name__ == "__main__":
    main()
