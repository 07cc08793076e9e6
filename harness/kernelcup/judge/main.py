"""Serves the runner's orders for one task."""

import gc
import socket
import traceback

import torch

from kernelcup.judge.audit import audit_case
from kernelcup.judge.problem import JudgeOutOfMemory, Problem
from kernelcup.judge.referee import Referee, Venue
from kernelcup.judge.rejection import Rejection
from kernelcup.judge.seeds import Seeds
from kernelcup.model.run import Verdict
from kernelcup.model.task import Params, describe_params
from kernelcup.protocol import jobs
from kernelcup.protocol.calls import Parcel
from kernelcup.protocol.channel import Channel, ChannelClosed
from kernelcup.tensors.inputs import flatten_inputs
from kernelcup.tensors.memory import open_memory
from kernelcup.tensors.packing import pack
from kernelcup.tensors.seat import Seat


def serve(connection: socket.socket) -> None:
    channel: Channel[jobs.Order] = Channel(connection, jobs.Order)
    try:
        venue = _open(channel)
        while True:
            order = channel.receive()
            connections = [socket.socket(fileno=descriptor) for descriptor in channel.take_descriptors()]
            answer = _carry_out(order, venue, connections)
            # A rejection's traceback can hold a call's tensors, and through them its shared memory.
            gc.collect()
            venue.memory.release_cached()
            channel.send(answer)
    except ChannelClosed:
        pass
    except Rejection as rejection:
        channel.send(jobs.Finished(verdict=rejection.verdict, message=rejection.message))
    except JudgeOutOfMemory:
        channel.send(jobs.Finished(verdict=Verdict.UNSUPPORTED, message="The task ran out of memory here."))
    except Exception:
        channel.send(jobs.Finished(verdict=Verdict.JUDGE_ERROR, message=traceback.format_exc()))


def _open(channel: Channel[jobs.Order]) -> Venue:
    order = channel.receive()
    assert isinstance(order, jobs.Open)
    if order.on_gpu and not torch.cuda.is_available():
        message = (
            f"torch {torch.__version__} cannot use this GPU. Install a CUDA build, or pass --device cpu."
        )
        raise Rejection(Verdict.UNSUPPORTED, message)
    seat = Seat() if order.on_gpu else None
    memory = open_memory(order.on_gpu)
    venue = Venue(Problem(order.task, memory.device), memory, seat, channel.send)
    channel.send(jobs.Opened())
    return venue


def _carry_out(order: jobs.Order, venue: Venue, connections: list[socket.socket]) -> jobs.Answer:
    if isinstance(order, jobs.Job):
        return Referee(venue, order, connections).run()
    if isinstance(order, jobs.Outline):
        return jobs.Outlined([_outline(venue.problem, params) for params in order.cases])
    assert isinstance(order, jobs.Audit)
    findings: list[jobs.Finding] = []
    seeds, bits = Seeds(order.seed), venue.problem.seed_bits(order.cases[0])
    for done, params in enumerate(order.cases):
        venue.report(jobs.Progress("testing", done, len(order.cases), describe_params(params)))
        findings += audit_case(venue.problem, params, seeds.draw(bits=bits), seeds.draw(bits=bits))
    return jobs.Audited(findings)


def _outline(problem: Problem, params: Params) -> Parcel:
    pickled, tensors = flatten_inputs(problem.generate(params, seed=0))
    return Parcel(pickled, pack(tensors, problem.device).layout)
