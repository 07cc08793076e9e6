"""KernelGYM's messages, as of its commit 3a84417, and what they mean in runs."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from kernelcup.formats.submissions import read_source
from kernelcup.model.reward import lacks_own_kernels
from kernelcup.model.run import Mode, Run, Verdict
from kernelcup.model.submission import Reference, Submission, now

Status = Literal["pending", "processing", "completed", "failed", "timeout"]
Id = Annotated[str, Meta(min_length=1, max_length=100)]
Code = Annotated[str, Meta(max_length=100_000)]

MOST_BATCH_TASKS = 100
NOT_TIMED = -1.0
COMPILED_BACKENDS = re.compile(r"(torch[_-])?compile", re.I)
# KernelGYM calls an entry completed once it has run, whether it was right or not.
OUTCOMES: dict[Verdict, tuple[Status, str | None]] = {
    Verdict.ACCEPTED: ("completed", None),
    Verdict.WRONG_ANSWER: ("completed", "CORRECTNESS_ERROR"),
    Verdict.VIOLATION: ("completed", "CORRECTNESS_ERROR"),
    Verdict.RUNTIME_ERROR: ("completed", "RUNTIME_ERROR"),
    Verdict.OUT_OF_MEMORY: ("completed", "RESOURCE_ERROR"),
    Verdict.COMPILE_ERROR: ("failed", "COMPILATION_ERROR"),
    Verdict.TIMEOUT: ("timeout", "TIMEOUT_ERROR"),
    Verdict.UNSUPPORTED: ("failed", "RESOURCE_ERROR"),
    Verdict.TASK_ERROR: ("failed", "VALIDATION_ERROR"),
    Verdict.JUDGE_ERROR: ("failed", "SYSTEM_ERROR"),
}


class GymTask(Struct, frozen=True, kw_only=True):
    """Other fields, such as the numbers of trials, are accepted and have no effect."""

    task_id: Id
    reference_code: Code
    kernel_code: Code
    entry_point: Annotated[str, Meta(pattern=r"\A[^\W\d]\w{0,99}\Z")] = "Model"
    workflow: Literal["kernelbench"] | None = None
    timeout: Annotated[float, Meta(gt=0)] = 300.0
    force_refresh: bool = False
    reference_backend: str | None = None
    measure_performance: bool | None = None
    run_performance: bool | None = None
    enable_triton_detection: bool | None = None
    run_triton_detection: bool | None = None

    @property
    def finds_decoys(self) -> bool:
        return _is_on(self.run_triton_detection, self.enable_triton_detection)

    @property
    def mode(self) -> Mode:
        """On a GPU it takes a timed run to find a decoy."""
        is_timed = self.finds_decoys or _is_on(self.run_performance, self.measure_performance)
        return Mode.QUICK if is_timed else Mode.TEST

    def submission(self) -> Submission:
        """The classes may have other names than KernelBench's, and then get those too."""
        name, settings = self.entry_point, ""
        if COMPILED_BACKENDS.fullmatch(self.reference_backend or ""):
            settings = "baseline=compile"
        if name == "Model":
            return read_source(self.kernel_code, Reference(self.reference_code, settings))
        sent = read_source(self.kernel_code, Reference(f"{self.reference_code}\nModel = {name}\n", settings))
        files = {file: f"{code}\nModelNew = {name}New\n" for file, code in sent.entry.files.items()}
        return replace(sent, entry=replace(sent.entry, files=files))


class Batch(Struct, frozen=True):
    batch_id: str
    tasks: Annotated[list[GymTask], Meta(min_length=1, max_length=MOST_BATCH_TASKS)]


class Answer(Struct, frozen=True):
    """The defaults are those of a task that got no run."""

    task_id: str
    submitted_at: str
    status: Status = "failed"
    compiled: bool = False
    correctness: bool = False
    decoy_kernel: bool = False
    reference_runtime: float = NOT_TIMED
    kernel_runtime: float = NOT_TIMED
    """Both runtimes are in milliseconds."""
    speedup: float = 0.0
    metadata: dict[str, Any] = field(default_factory=lambda: {"reward": None})
    error_message: str | None = None
    error_code: str | None = "SYSTEM_ERROR"
    completed_at: str = field(default_factory=now)
    processing_time: float = 0.0

    @property
    def is_judgement(self) -> bool:
        return self.metadata.get("reward") is not None


def answer_from(run: Run, request: GymTask, submitted_at: str) -> Answer:
    status, error_code = OUTCOMES[run.verdict]
    own = {key: getattr(run, key) for key in ("reward", "feedback", "verdict", "cause", "as_published")}
    return Answer(
        task_id=request.task_id,
        status=status,
        compiled=status != "failed" and run.cause != "build_timeout",
        correctness=run.verdict is Verdict.ACCEPTED,
        decoy_kernel=request.finds_decoys and run.verdict is Verdict.ACCEPTED and lacks_own_kernels(run),
        reference_runtime=run.score_us * run.speedup / 1000 if run.score_us and run.speedup else NOT_TIMED,
        kernel_runtime=run.score_us / 1000 if run.score_us else NOT_TIMED,
        speedup=run.speedup or 0.0,
        metadata={"hardware": run.environment.device, **own, **_coverage(run)},
        error_message=run.feedback if error_code else None,
        error_code=error_code,
        submitted_at=submitted_at,
        processing_time=run.duration_s,
    )


def _coverage(run: Run) -> dict[str, float]:
    """KernelGYM's client rewards the share of the kernels, or of their time, that is the entry's."""
    kernels = [kernel for case in run.benchmarks for kernel in case.kernels]
    total_us, is_hollow = sum(kernel.time_us for kernel in kernels), lacks_own_kernels(run)
    return {
        "num_total_kernels": len(kernels),
        "num_custom_kernels": 0 if is_hollow else sum(kernel.is_own for kernel in kernels),
        "total_kernel_run_time_in_profiling_us": total_us,
        "custom_kernel_cuda_time_in_profiling_us": total_us * (run.own_kernel_share or 0.0),
    }


def _is_on(overriding: bool | None, usual: bool | None) -> bool:
    return usual is not False if overriding is None else overriding
