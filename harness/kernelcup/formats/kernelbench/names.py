"""KernelBench's settings, and the names of its problems and samples."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

SETTINGS_FILE = "kernelbench.json"
PROBLEM_MODULE = "kernelbench_problem"
# This key of a sample's metadata tells the run that it belongs to, since every run has the same file names.
RUN_FOLDER = "run_folder"

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 1e-2}

_TASK_NAME = re.compile(r"level(\d{1,9})_((\d{1,9})_[^@]*)@?(.*)")
_SAMPLE_NAME = re.compile(r"(?:.*/)?level_(\d{1,9})_problem_(\d{1,9})_sample_(\d{1,9})_kernel\.py")


class Settings(Struct, frozen=True, kw_only=True):
    """The defaults are those of KernelBench's own evaluator, but for `extra_inputs`."""

    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    tolerance: Annotated[float, Meta(gt=0, lt=1)] = 0.0
    """The absolute and the relative tolerance. Zero stands for the precision's own."""
    mode: Literal["train", "eval"] = "train"
    tf32: Literal["convolutions", "on", "off"] = "convolutions"
    extra_inputs: Literal["on", "off"] = "on"
    """Whether probes are used. KernelBench's own evaluator has none."""
    baseline: Literal["eager", "compile"] = "eager"

    def __post_init__(self) -> None:
        force_setattr(self, "tolerance", self.tolerance or TOLERANCES[self.precision])

    def __str__(self) -> str:
        """Spells the settings that differ from their defaults."""
        usual = Settings(tolerance=TOLERANCES[self.precision])
        changed = [key for key in self.__struct_fields__ if getattr(self, key) != getattr(usual, key)]
        return ",".join(f"{key}={getattr(self, key)}" for key in changed)


class ProblemName(NamedTuple):
    level: int
    number: int
    file: str
    settings: str

    @property
    def group(self) -> str:
        """The name of the problems that are scored together: one level, with one choice of settings."""
        return with_settings(f"level{self.level}", self.settings)


class SampleName(NamedTuple):
    level: int
    problem: int
    number: int


def with_settings(name: str, settings: object) -> str:
    return f"{name}@{settings}" if str(settings) else name


def problem_alias(level: int, number: int) -> str:
    """Names a problem in the way that a sample's file name does."""
    return f"level_{level}_problem_{number}"


def parse_problem(task_name: str) -> ProblemName | None:
    match = _TASK_NAME.fullmatch(task_name)
    return ProblemName(int(match[1]), int(match[3]), f"{match[2]}.py", match[4]) if match else None


def parse_sample(entry_name: str) -> SampleName | None:
    match = _SAMPLE_NAME.fullmatch(entry_name)
    return SampleName(*map(int, match.groups())) if match else None


def task_hint_in(entry_name: str) -> str | None:
    sample = parse_sample(entry_name)
    return problem_alias(sample.level, sample.problem) if sample else None


def in_order_of_problem(paths: Iterable[Path]) -> list[Path]:
    """Puts a run's samples first, by problem, so that each judge stays warm, and drops its results."""
    parsed = [(parse_sample(path.name), path) for path in sorted(paths)]
    samples = [path for _, path in sorted((sample, path) for sample, path in parsed if sample)]
    others = (path for sample, path in parsed if not sample)
    return samples + [path for path in others if not (samples and path.name.endswith("_results.json"))]
