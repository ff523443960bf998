"""The four timers. Each gives a function that takes samples, and columns that describe it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from sweeper.errors import one_line
from sweeper.measure.graphs import capture, require_capturable
from sweeper.measure.sampling import Take
from sweeper.measure.step import Step
from sweeper.measure.tensors import tensors, total_bytes
from sweeper.records import Row
from sweeper.workload import Skip

COLD_TURNOVER = 3  # times the L2 size
REPLAY_MS = 3.0  # long enough to dwarf the few µs that starting a graph takes
ROTATION_BYTES = 2**31
HEAD_START_CYCLES = 1_000_000


def make(name: str, step: Step, device: torch.device, warn: Callable[[str], None]) -> tuple[Take, Row]:
    if name == "wall":
        return wall(step, device), {"calls_per_sample": 1}
    if device.type != "cuda":
        raise Skip(f"the {name} timer needs a CUDA device")
    if name == "events":
        return events(step), {"calls_per_sample": 1}
    single, outputs = require_capturable(step)
    calls = math.ceil(REPLAY_MS / min(replays(single, 1)(2)))
    footprint = total_bytes(step.resident() + tensors(outputs))
    del outputs
    if name == "graph":
        graph = single if calls == 1 else capture([step] * calls, keep_outputs=False)[0]
        return replays(graph, calls), {"calls_per_sample": calls}
    return _cold(step, single, calls, footprint, device, warn)


def wall(call: Callable[[], Any], device: torch.device) -> Take:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def take(count: int) -> list[float]:
        samples = []
        wait()
        for _ in range(count):
            start = time.perf_counter_ns()
            call()
            wait()
            samples.append((time.perf_counter_ns() - start) / 1e6)
        return samples

    return take


def events(
    call: Callable[[], Any], before: Callable[[], Any] | None = None, head_start: bool = False
) -> Take:
    """Calls are queued back to back, so a sample is the slower of the host and the device."""

    def take(count: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        stream = torch.cuda.current_stream()
        if head_start:  # keeps the device busy while the host queues the first sample
            torch.cuda._sleep(HEAD_START_CYCLES)
        for start, end in pairs:
            if before is not None:
                before()
            start.record(stream)
            call()
            end.record(stream)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairs]

    return take


def replays(graph: torch.cuda.CUDAGraph, calls: int, before: Callable[[], Any] | None = None) -> Take:
    whole = events(graph.replay, before, head_start=True)
    return lambda count: [sample / calls for sample in whole(count)]


def _cold(
    step: Step,
    single: torch.cuda.CUDAGraph,
    calls: int,
    footprint: int,
    device: torch.device,
    warn: Callable[[str], None],
) -> tuple[Take, Row]:
    """Each call of a replay has its own inputs, weights and outputs, and L2 is flushed between replays.

    So no copy is ever found in the cache, however few there are: the count only has to make a replay
    long. The flush reads, because writing would leave dirty lines for the timed calls to evict.
    """
    l2 = torch.cuda.get_device_properties(device).L2_cache_size
    flush = torch.empty(COLD_TURNOVER * l2 // 4, device=device).normal_()
    room = min(ROTATION_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    steps = [step]
    try:
        steps += [step.replica() for _ in range(min(calls, room // max(footprint, 1)) - 1)]
    except (TypeError, RuntimeError) as error:
        warn(f"the module cannot be copied, so each sample includes starting a graph ({one_line(error)})")
    graph, outputs = (single, None) if len(steps) == 1 else capture(steps, keep_outputs=True)
    take = replays(graph, len(steps), before=flush.sum)
    take.keep_alive = steps, outputs  # type: ignore[attr-defined]  # the graph holds only their addresses
    turnover = (len(steps) * footprint + flush.nbytes) / l2
    return take, {"calls_per_sample": len(steps), "cold_copies": len(steps), "cold_turnover": turnover}
