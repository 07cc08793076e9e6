"""Lists what one call does, for a profile. The entry could forge this, so no score rests on it."""

import json
from collections.abc import Callable
from typing import Any

import torch

from kernelcup.model.profile import Activity, Launch
from kernelcup.protocol.calls import MAX_ACTIVITIES

MAX_NAME_CHARACTERS = 300
# The GPU spins for some 50 ms while the call is launched, so the gaps between its kernels are not the host's.
HEAD_START_CYCLES = 100_000_000
HEAD_START_KERNEL = "spin_kernel"


def trace_on_gpu(work: Callable[[], Any]) -> tuple[Any, list[Activity]]:
    # The first use of torch.profiler.profile would spend seconds importing the compiler.
    with_launches = torch._C._profiler._ExperimentalConfig(expose_kineto_event_metadata=True)
    with torch.autograd.profiler.profile(
        use_device="cuda", use_cpu=False, use_kineto=True, experimental_config=with_launches
    ) as profile:
        torch.cuda._sleep(HEAD_START_CYCLES)
        result = work()
    activities = [
        Activity(e.name()[:MAX_NAME_CHARACTERS], e.start_ns(), e.end_ns(), e.device_resource_id(), _launch(e))
        for e in profile.kineto_results.events()
        if e.device_type().name == "CUDA" and not e.is_user_annotation()
    ]
    head_start = next((activity for activity in activities if HEAD_START_KERNEL in activity.name), None)
    return result, [activity for activity in activities if activity is not head_start][:MAX_ACTIVITIES]


def trace_on_cpu(work: Callable[[], Any]) -> tuple[Any, list[Activity]]:
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        result = work()
    outermost = [event for event in profile.function_events if event.cpu_parent is None]
    return result, [
        Activity(event.name, round(1000 * event.time_range.start), round(1000 * event.time_range.end), 0)
        for event in outermost[:MAX_ACTIVITIES]
    ]


def _launch(event: Any) -> Launch | None:
    """Kineto keeps a launch as the members of a JSON object, and has none for a copy or a fill."""
    try:
        given = json.loads(f"{{{event.metadata_json()}}}")
        return Launch(
            tuple(given["grid"]), tuple(given["block"]), given["registers per thread"], given["shared memory"]
        )
    except (KeyError, ValueError):
        return None
