"""When memory runs out: was the entry greedy, or is the card too small for the case?"""

import gc
import time

import torch

from kernelcup.correctness.exact import Draw
from kernelcup.diagnosis.endings import JUDGE_OUT_OF_MEMORY, out_of_gpu_memory
from kernelcup.judge.problem import JudgeOutOfMemory, Problem
from kernelcup.model.failure import Cause, Failure
from kernelcup.model.task import Case
from kernelcup.tensors.inputs import flatten_inputs

WORKER_EXIT_S = 5.0


def available_bytes() -> int:
    """What the judge could use, counting what it holds."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def assign_blame(problem: Problem, case: Case, available_at_start: int, failure: Failure) -> Failure:
    """Runs the case with the workers dismissed, to see how much memory judging the reference would take."""
    if failure is JUDGE_OUT_OF_MEMORY:
        details = "The judge had none left to check it with."
    elif failure.cause is Cause.GPU_MEMORY:
        details = failure.message
    else:
        return failure
    gc.collect()
    torch.cuda.empty_cache()
    deadline = time.monotonic() + WORKER_EXIT_S
    while available_bytes() < 0.9 * available_at_start and time.monotonic() < deadline:
        time.sleep(0.05)
    needed = _needed_bytes(problem, case)
    is_still_held = available_bytes() < 0.9 * available_at_start
    return out_of_gpu_memory(available_at_start, needed, is_still_held, details)


def _needed_bytes(problem: Problem, case: Case) -> int | None:
    torch.cuda.reset_peak_memory_stats()
    try:
        data = problem.generate(Draw(case.params, seed=0))
        input_bytes = sum(tensor.nbytes for tensor in flatten_inputs(data)[1])
        if problem.has_reference:
            problem.check(data, problem.reference(data))
    except JudgeOutOfMemory:
        return None
    # The judge's peak, as much again for an entry like the reference, and the buffers between them.
    return int(2 * torch.cuda.max_memory_allocated() + input_bytes)
