"""A step's operators, each joined to its module, its kernels and its time."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sweeper.analyze import targets
from sweeper.analyze.join import join
from sweeper.analyze.ops import Launch, Op
from sweeper.measure import profile
from sweeper.measure.marks import marking
from sweeper.measure.recorder import Recorder
from sweeper.measure.tensors import tensors
from sweeper.records import Row


@dataclass
class Recording:
    recorder: Recorder
    outputs: list[Tensor]
    ops: list[Op]

    def launches(self) -> list[Launch]:
        return sorted((launch for op in self.ops for launch in op.kernels), key=lambda launch: launch.start)

    def allocations(self) -> Row:
        made = sum(self.recorder.born.values())
        return {"allocated_bytes": made, "freed_bytes": self.recorder.freed_bytes}

    def candidates(self, ceilings: Row) -> list[Row]:
        alive = self.recorder.alive()
        temporaries = {key: shape for key, shape in self.recorder.described.items() if key not in alive}
        return targets.candidates(self.ops, temporaries, ceilings)


def record_ops(
    step: Callable[[], Any],
    module: nn.Module | None,
    device: torch.device,
    dtype: str,
    timed: bool,
    depth: int = 0,
    repeats: int = 1,
) -> Recording:
    """With `timed`, under the profiler; an operator's time is then its median over the repeats."""
    recorders: list[Recorder] = []
    outputs: list[Tensor] = []

    def recorded() -> None:
        outputs.clear()
        recorders.append(Recorder(dtype, annotate=timed))
        with recorders[-1].recording():
            outputs.extend(tensors(step()))

    if not timed:
        recorded()
        return Recording(recorders[0], outputs, recorders[0].ops)
    with marking(module, depth) as marks:
        trace = profile.record(marks.whole(recorded), device, repeats, warm_up=marks.whole(step))
    every = [op for recorder in recorders for op in recorder.ops]
    unseen = join(every, trace, marks.tree() if module is not None else None, device.type == "cuda")
    last = recorders[-1].ops
    if len({tuple(op.name for op in recorder.ops) for recorder in recorders}) == 1:
        for same in zip(*(recorder.ops for recorder in recorders), strict=True):
            same[-1].time_ms = statistics.median(op.time_ms or 0 for op in same)
    return Recording(recorders[-1], outputs, last + unseen)
