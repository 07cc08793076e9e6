"""Why an entry was not accepted. The cause decides the verdict, here and nowhere else."""

from typing import Any

from msgspec import Struct
from typing_extensions import Self

from kernelcup.model.python import StrEnum
from kernelcup.model.run import Accuracy, Location, Mismatch, Verdict
from kernelcup.model.task import Case


class Cause(StrEnum):
    """The words are part of a run's JSON: add new ones, and change none."""

    verdict: Verdict

    def __new__(cls, word: str, verdict: Verdict) -> Self:
        cause = str.__new__(cls, word)
        cause._value_, cause.verdict = word, verdict
        return cause

    WRONG_VALUES = "wrong_values", Verdict.WRONG_ANSWER
    DIFFERENT_FUNCTION = "different_function", Verdict.WRONG_ANSWER
    CHANGED_INPUT = "changed_input", Verdict.WRONG_ANSWER
    WRONG_SHAPE = "wrong_shape", Verdict.WRONG_ANSWER
    WRONG_DTYPE = "wrong_dtype", Verdict.WRONG_ANSWER
    WRONG_DEVICE = "wrong_device", Verdict.WRONG_ANSWER
    WRONG_STRUCTURE = "wrong_structure", Verdict.WRONG_ANSWER

    UNREADABLE = "unreadable", Verdict.COMPILE_ERROR
    IMPORT_FAILED = "import_failed", Verdict.COMPILE_ERROR
    BUILD_FAILED = "build_failed", Verdict.COMPILE_ERROR
    NO_ENTRY_POINT = "no_entry_point", Verdict.COMPILE_ERROR

    EXCEPTION = "exception", Verdict.RUNTIME_ERROR
    CRASH = "crash", Verdict.RUNTIME_ERROR
    TOO_MANY_PROCESSES = "too_many_processes", Verdict.RUNTIME_ERROR
    TOO_MUCH_OUTPUT = "too_much_output", Verdict.RUNTIME_ERROR
    OUT_OF_BOUNDS = "out_of_bounds", Verdict.RUNTIME_ERROR

    RUN_TIMEOUT = "run_timeout", Verdict.TIMEOUT
    BUILD_TIMEOUT = "build_timeout", Verdict.TIMEOUT

    GPU_MEMORY = "gpu_memory", Verdict.OUT_OF_MEMORY
    HOST_MEMORY = "host_memory", Verdict.OUT_OF_MEMORY

    FORGED_MESSAGE = "forged_message", Verdict.VIOLATION
    IMPOSSIBLE_TIME = "impossible_time", Verdict.VIOLATION

    MISSING_HARDWARE = "missing_hardware", Verdict.UNSUPPORTED
    MISSING_SOFTWARE = "missing_software", Verdict.UNSUPPORTED
    INTERPRETER_GAP = "interpreter_gap", Verdict.UNSUPPORTED
    CASE_TOO_LARGE = "case_too_large", Verdict.UNSUPPORTED
    NO_SANDBOX = "no_sandbox", Verdict.UNSUPPORTED
    UNSUPPORTED_TASK = "unsupported_task", Verdict.UNSUPPORTED
    DECLINED = "declined", Verdict.UNSUPPORTED

    UNKNOWN_TASK = "unknown_task", Verdict.TASK_ERROR
    TASK_FAILED = "task_failed", Verdict.TASK_ERROR
    TASK_TIMEOUT = "task_timeout", Verdict.TASK_ERROR
    BROKEN_REFERENCE = "broken_reference", Verdict.TASK_ERROR

    CONSTANT_ANSWER = "constant_answer", Verdict.TASK_ERROR
    JUDGE_FAILED = "judge_failed", Verdict.JUDGE_ERROR
    MACHINE_FAILED = "machine_failed", Verdict.JUDGE_ERROR


class Failure(Struct, frozen=True):
    cause: Cause
    message: str
    """This is written for people, as `cause` is for code."""
    case: Case | None = None
    headline: str | None = None
    """The telling line, where that is not the message's first."""
    location: Location | None = None
    mismatch: Mismatch | None = None
    accuracy: Accuracy = Accuracy()

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict

    def __str__(self) -> str:
        return f"In {self.case}: {self.message}" if self.case else self.message


class Rejection(Exception):
    """Carries a failure out of the inner loops."""

    def __init__(self, cause: Cause, message: str, **details: Any) -> None:
        super().__init__(message)
        self.failure = Failure(cause, message, **details)
