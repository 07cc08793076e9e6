"""Serves the runner's orders for one task."""

import gc
import socket
import traceback

import torch

from kernelcup.correctness.answers import SAMPLED_ELEMENTS, gap, size_of
from kernelcup.correctness.exact import Draw
from kernelcup.correctness.match import Tolerance, match_tensors
from kernelcup.correctness.probes import USUAL_PROBES, UnfitProbe, apply_probe
from kernelcup.cuda.abilities import require_usable_gpu
from kernelcup.cuda.programs import L2Flush
from kernelcup.judge.audit import Auditor
from kernelcup.judge.job import JobRun, Resources
from kernelcup.judge.problem import JudgeOutOfMemory, Problem
from kernelcup.model.failure import Cause, Rejection
from kernelcup.model.task import Params, describe_params
from kernelcup.protocol import jobs
from kernelcup.protocol.calls import Arguments
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.memory import open_memory
from kernelcup.tensors.packing import pack


def serve(connection: socket.socket) -> None:
    channel: Channel[jobs.Request] = Channel(connection, jobs.Request)
    try:
        resources = _open(channel)
        while True:
            request = channel.receive()
            answer = _carry_out(request, resources, channel.take_descriptors())
            # A rejection's traceback can hold a call's tensors, and through them its shared memory.
            gc.collect()
            resources.memory.release_cached()
            channel.send(answer)
    except ChannelClosed:
        pass
    except Rejection as rejection:
        channel.send(jobs.Stopped(rejection.failure.cause, rejection.failure.message))
    except UnfitProbe as unfit:
        # An assertion that failed on the GPU has ended this context, so a new judge must take over.
        channel.send(jobs.Finished(unfit_probe=str(unfit)))
    except JudgeOutOfMemory:
        channel.send(jobs.Stopped(Cause.CASE_TOO_LARGE, "The task ran out of memory here."))
    except Exception:
        channel.send(jobs.Stopped(Cause.JUDGE_FAILED, traceback.format_exc()))


def _open(channel: Channel[jobs.Request]) -> Resources:
    request = channel.receive()
    assert isinstance(request, jobs.Start)
    if request.on_gpu:
        require_usable_gpu()
    memory = open_memory(request.on_gpu)
    flush_cache = L2Flush() if request.on_gpu else lambda: None
    if request.on_gpu:
        _load_usual_kernels(memory.device)
    channel.send(jobs.Done())
    request = channel.receive()
    assert isinstance(request, jobs.Open)
    resources = Resources(Problem(request.task, memory.device), memory, channel, flush_cache)
    channel.send(jobs.Done())
    return resources


def _load_usual_kernels(device: torch.device) -> None:
    """A kernel's first use takes up to 50 ms, and a judge is often started before anyone waits for it."""
    values = torch.rand(2 * SAMPLED_ELEMENTS, device=device)
    for probe in USUAL_PROBES:
        apply_probe(probe, values, seed=0)
    gap(values, torch.where(values.isnan(), values, values.lerp(values, 0.5)))
    match_tensors(values, values, Tolerance(0.0, size_of(values)))


def _carry_out(request: jobs.Request, resources: Resources, descriptors: list[int]) -> jobs.Answer:
    if isinstance(request, jobs.Job):
        return JobRun(resources, request, descriptors).run()
    if isinstance(request, jobs.Outline):
        return jobs.Outlined([_outline(resources.problem, params) for params in request.cases])
    assert isinstance(request, jobs.Audit)
    audit = Auditor(resources.problem, request.seed)
    for done, params in enumerate(request.cases):
        resources.runner.send(jobs.Progress("testing", done, len(request.cases), describe_params(params)))
        audit.examine(params)
    return audit.conclusion()


def _outline(problem: Problem, params: Params) -> Arguments:
    pickled, tensors = flatten_inputs(problem.generate(Draw(params, seed=0)))
    return Arguments(pickled, pack(tensors, problem.device).layout)
