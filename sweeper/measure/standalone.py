"""`sweeper.profile`: the profile and the targets of any function, in the caller's own process."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sweeper.analyze import kernels, ops, targets
from sweeper.measure import ceilings, host, profile, timers
from sweeper.measure import device as devices
from sweeper.measure.marks import module_times
from sweeper.measure.recording import record_ops
from sweeper.plan.values import whole
from sweeper.records import Row
from sweeper.report.step_report import StepReport

MODULE_DEPTH = 3


def profile_step(
    step: Callable[[], Any],
    warmup: int,
    active: int,
    trace_path: Path | None,
    with_stack: bool,
    module: nn.Module | None,
) -> StepReport:
    warmup, active = whole("warmup", warmup, 0), whole("active", active)
    if trace_path is not None:
        trace_path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(warmup):
        step()
    before = _current_device()
    samples = timers.wall(step, before)(1)
    device = _current_device()
    # A first call that opened CUDA was not waited for.
    samples = samples if device == before else []
    samples += timers.wall(step, device)(active - len(samples))
    row: Row = {"timer": "wall", "median_ms": statistics.median(samples)}
    if device.type == "cuda":
        row |= host.host_and_allocations(step, 1)
    tables = {"lines": host.by_line(step, device, 1)} if with_stack else {}
    trace = profile.record(step, device, active, trace_path, with_stack)
    if not trace.device:  # CUDA is open, but this step does not use it
        device = torch.device("cpu")
    on_cuda = device.type == "cuda"
    tables["kernels"] = kernels.kernel_table(trace, on_cuda, profile.triton_kernels())
    row |= kernels.totals(tables["kernels"]) | (kernels.gaps_and_syncs(trace) if on_cuda else {})
    row |= _machine(device)
    if trace.is_compiled:  # recording it would leave the caller's function running eagerly
        found = targets.of_kernels(tables["kernels"], row)
    else:
        if module is not None:
            tables["modules"] = module_times(step, module, device, MODULE_DEPTH, 1)
        recording = record_ops(step, module, device, "fp32", True, MODULE_DEPTH)
        tables["ops"], found = ops.op_table(recording.ops, row), recording.candidates(row)
        row |= ops.total(recording.ops) | {"cost_coverage_pct": ops.coverage_pct(recording.ops)}
    return StepReport(row, tables | {"targets": targets.rank(found, row)})


def _current_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_initialized()
        else torch.device("cpu")
    )


def _machine(device: torch.device) -> Row:
    description = devices.describe(device)
    # Measuring the roofs draws random numbers and needs no autocast; the caller's state stays as it was.
    with (
        torch.random.fork_rng([device.index] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
    ):
        return description | ceilings.load(device, description)
