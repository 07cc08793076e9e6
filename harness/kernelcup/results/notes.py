"""What a reader of a run should know besides its verdict."""

from collections import defaultdict
from collections.abc import Iterator

from kernelcup.model.entry import Entry
from kernelcup.model.run import Environment
from kernelcup.model.statistics import USUAL_SAMPLES
from kernelcup.model.task import Task
from kernelcup.protocol.jobs import EntryResult
from kernelcup.sandbox.weakness import cause_of_weakness

STAND_INS = {
    "interpreter": "Triton kernels ran in Triton's interpreter: checked, and not timed or ranked.",
    "emulation": "The FP4 torch._scaled_mm was emulated on this device: checked, and not timed or ranked.",
}


def notes_on(
    task: Task, entry: Entry, result: EntryResult, environment: Environment, on_gpu: bool
) -> Iterator[str]:
    yield from task.notes
    replaced = [("test", task.tests, task.cpu_tests), ("benchmark", task.benchmarks, task.cpu_benchmarks)]
    missed = [
        f"{count} {kind}{'s' * (count > 1)}"
        for kind, cases, small in replaced
        if small is not None and (count := sum(case not in small for case in cases))
    ]
    if not on_gpu and missed:
        yield f"No GPU was used, so small cases ran. These are not covered: {' and '.join(missed)} for a GPU."
    elif not on_gpu:
        yield "No GPU was used: nothing here says how the entry behaves on one."
    if result.stand_in:
        yield STAND_INS[result.stand_in]
    if result.skipped_tuning:
        yield (
            "Triton's autotuning was skipped: only the first configuration ran. On a GPU every trial runs "
            "too, and spoils a buffer that the kernel adds into unless `reset_to_zero` names it."
        )
    if entry.task_hint and entry.task_hint.casefold() not in map(str.casefold, [task.name, *task.aliases]):
        yield f"The entry names the task '{entry.task_hint}', and was judged on {task.name}."
    if on_gpu and entry.gpu_hints and not any(gpu.upper() in environment.device for gpu in entry.gpu_hints):
        yield f"The entry asks for {' or '.join(entry.gpu_hints)}, and ran on {environment.device}."
    yield from result.notes
    if probes := {case.timed_on for case in result.benchmarks if case.timed_on}:
        yield (
            "The task's own inputs hardly move its answer, so the entry and the baseline were timed on the "
            f"probe {' and '.join(f'`{probe}`' for probe in sorted(probes))}."
        )
    yield from _on_timing(result, environment)
    if environment.missing_protections:
        missing, cause = ", ".join(environment.missing_protections), cause_of_weakness()
        yield f"This machine could not confine the entry's {missing} (see --require-sandbox): {cause}."


def _on_timing(result: EntryResult, environment: Environment) -> Iterator[str]:
    numbers_by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for number, case in enumerate(result.benchmarks, start=1):
        if case.not_replayed:
            numbers_by_reason[case.not_replayed].append(str(number))
    for reason, numbers in numbers_by_reason.items():
        which = f"benchmark{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        yield f"The judge's clock timed {which} as whole calls, with the host's time. {reason}"
    counts = [len(case.samples_us) for case in result.benchmarks if case.stopped == "budget"]
    if counts and min(counts) < USUAL_SAMPLES:
        yield f"The generator, the reference or the entry is slow, so a case got {min(counts)} samples."
    if environment.other_processes:
        yield f"Other processes on the GPU: {environment.other_processes}. They may have slowed this run."
    if environment.throttling:
        yield f"The GPU slowed its clocks at times: {', '.join(environment.throttling)}."
