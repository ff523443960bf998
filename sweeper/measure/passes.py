"""One method, measured: build, then check and time every phase, and only then profile and count.

The profiler and dispatch modes can leave a process slower, so nothing is timed after them.
"""

from __future__ import annotations

import copy
import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweeper.analyze import kernels
from sweeper.analyze.modules import module_table
from sweeper.analyze.ops import op_table
from sweeper.errors import one_line
from sweeper.measure import compiling, cost, device, memory, profile, sampling, timers
from sweeper.measure.check import Checker
from sweeper.measure.error import Incorrect
from sweeper.measure.marks import marking
from sweeper.measure.step import Step
from sweeper.plan.job import Job
from sweeper.records import SHAPE_KEYS, Row
from sweeper.workload import Case, Cost, Skip, Workload

Send = Callable[[dict[str, Any]], None]
SLOW_STEP_MS = 300


def failure(error: Exception) -> Row:
    if isinstance(error, Skip | Incorrect):
        return {"status": "skipped" if isinstance(error, Skip) else "incorrect", "error": str(error)}
    traceback.print_exception(error)
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    full = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error) for p in phrases)
    return {"status": "oom" if full else "error", "error": one_line(error)}


class Passes:
    def __init__(
        self, send: Send, job: Job, factory: Callable[..., Any], method: str, oracle: str | None, stem: Path
    ) -> None:
        self.send, self.job, self.factory = send, job, factory
        self.method, self.oracle, self.stem = method, oracle, stem
        self.started = time.monotonic()
        self.device = device.select(job.device)
        self.on_cuda = self.device.type == "cuda"
        self.built_bytes = 0
        self.step_ms: dict[str, float] = {}

    def update(self, columns: Row, phase: str | None = None, timer: str | None = None) -> None:
        """Without a timer, for all the phase's rows; without a phase, for all rows."""
        self.send({"kind": "columns", "phase": phase, "timer": timer, "columns": columns})

    def warn(self, text: str, phase: str | None = None, timer: str | None = None) -> None:
        self.send({"kind": "warning", "phase": phase, "timer": timer, "text": text})

    def stage(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:7.2f} s] {text}")
        self.send({"kind": "stage", "text": text})

    def table(self, name: str, rows: list[Row], phase: str) -> None:
        self.send({"kind": "table", "phase": phase, "name": name, "rows": rows})

    @contextmanager
    def required(self, stage: str, phase: str | None = None, timer: str | None = None) -> Iterator[None]:
        """A failure here becomes the status of the rows concerned."""
        self.stage(stage)
        try:
            yield
        except Exception as error:
            self.update(failure(error), phase, timer)

    @contextmanager
    def optional(self, stage: str, phase: str) -> Iterator[None]:
        """A failure here leaves nulls and a warning, and the timings stand."""
        self.stage(f"{stage} ({phase})")
        try:
            yield
        except Exception as error:
            self.warn(f"no {stage}: {failure(error)['error']}", phase)

    def run(self, wanted: Mapping[str, list[str]]) -> None:
        with device.tf32(self.job.dtype.tf32), self.required("building"):
            if self.job.compile:
                compiling.forbid_silent_fallback()
            if self.job.dtype.tf32 and not self.on_cuda:
                self.warn("a CPU has no TF32, so this ran in fp32")
            workload = self._build(self.method)
            self.built_bytes = torch.cuda.memory_allocated() if self.on_cuda else 0
            self.update(self._sizes(workload))
            steps = {}
            for phase, names in wanted.items():
                with self.required(f"checking {phase}", phase):
                    step = self._checked_step(workload, phase)
                    for name in names:
                        self._time(step, phase, name)
                    if phase in self.step_ms:
                        steps[phase] = step
                        with self.optional("metrics", phase):
                            self._metrics(workload, phase)
            self._explain(workload, steps)

    def _build(self, method: str) -> Workload:
        job = self.job
        random.seed(job.seed)
        np.random.seed(job.seed % 2**32)
        torch.manual_seed(job.seed)
        dtype = getattr(torch, job.dtype.torch_dtype)
        case = Case(method, dtype, self.device, **job.shape, tolerance=job.tolerance)
        with torch.enable_grad():
            workload = self.factory(case, **copy.deepcopy(job.params))
        if not isinstance(workload, Workload):
            raise TypeError(f"{job.target} must return a sweeper.Workload, not {type(workload).__name__}")
        return workload

    def _sizes(self, workload: Workload) -> Row:
        sizes: Row = {}
        for key, value in workload.sizes.items():
            if key in SHAPE_KEYS:
                sizes[key] = None if value is None else int(value)
            else:
                sizes[f"model.{key}"] = _plain(value)
        shape = self.job.shape | sizes
        tokens = (shape["batch_size"] or 1) * (shape["seq_len"] or 1)
        known = shape["batch_size"] or shape["seq_len"]
        return sizes | {"tokens": int(workload.tokens) if workload.tokens else tokens if known else None}

    def _checked_step(self, workload: Workload, phase: str) -> Step:
        step = Step.of(workload, phase, self.job.compile)
        step.enter()
        if step.written:
            self.warn("it overwrites its inputs, so timed calls run on earlier results", phase)
        if self.job.compile:
            self._compile(step.twin(), phase)
        checker = Checker(step, self.job.tolerance, self.job.seed)
        try:
            checker.run(workload, lambda: self._first_method(phase))
        finally:
            self.update(checker.columns, phase)
            for text in checker.warnings:
                self.warn(text, phase)
        step.enter()
        step()
        if self.on_cuda:
            self.update(memory.peak(step, self.built_bytes), phase)
        return step

    def _compile(self, step: Step, phase: str) -> None:
        compiling.reset()
        first, second = timers.wall(step, self.device)(2)
        columns = compiling.graph_breaks()
        self.update(columns | {"compile_s": max(first - second, 0) / 1e3}, phase)
        if columns["graph_breaks"]:
            self.warn(f"{columns['graph_breaks']} graph breaks: {columns['graph_break_reasons']}", phase)
        if not compiling.has_compiled():
            self.warn("torch.compile made no graph, so this ran eagerly", phase)

    def _first_method(self, phase: str) -> Step | None:
        if self.oracle is None:
            return None
        self.stage(f"running {self.oracle} for the check of {phase}")
        try:
            return Step.of(self._build(self.oracle), phase, compile=False)
        except Exception as error:
            self.warn(f"not checked, because {self.oracle} failed: {failure(error)['error']}", phase)
            return None
        finally:
            self.stage(f"checking {phase}")

    def _time(self, step: Step, phase: str, name: str) -> None:
        with self.required(f"timing {phase} with {name}", phase, name):
            take, columns = timers.make(name, step, self.device, lambda text: self.warn(text, phase, name))
            start = time.time()
            samples = sampling.collect(take, self.job.timing)
            columns |= {"timed_from": start, "timed_until": time.time()}
            self.update(columns | {"status": "ok", "samples_ms": samples}, phase, name)
            self.step_ms[phase] = max(statistics.median(samples), self.step_ms.get(phase, 0))

    def _metrics(self, workload: Workload, phase: str) -> None:
        if workload.metrics is not None:
            self.update({f"metric.{key}": _plain(value) for key, value in workload.metrics().items()}, phase)

    def _explain(self, workload: Workload, steps: Mapping[str, Step]) -> None:
        fused = compiling.has_compiled()
        for phase, step in steps.items() if self.job.profile.enabled else ():
            step.enter()
            with self.optional("profile", phase):
                self._profile(step, phase)
            if self.job.profile.modules:
                with self.optional("module times", phase):
                    self._modules(step, phase, fused)
        # Counting comes last: under a dispatch mode, compiled functions fall back to eager.
        for phase, step in steps.items():
            step = step.eager()
            step.enter()
            with self.optional("cost", phase):
                if self.job.compile:
                    step()
                self._count(workload, step, phase, fused)

    def _profile_steps(self, phase: str) -> int:
        return 1 if self.step_ms[phase] > SLOW_STEP_MS else self.job.profile.steps

    def _profile(self, step: Step, phase: str) -> None:
        path = Path(f"{self.stem}.{phase}.trace.json") if self.job.profile.trace else None
        trace = profile.record(step, self.device, self._profile_steps(phase), path)
        table = kernels.kernel_table(trace, self.on_cuda, profile.triton_kernels())
        if not table:
            raise Skip("the profiler saw no kernel or operator")
        self.table("kernels", table, phase)
        self.update(kernels.totals(table), phase)
        Path(f"{self.stem}.{phase}.profile.txt").write_text(kernels.as_text(table) + "\n")

    def _modules(self, step: Step, phase: str, fused: bool) -> None:
        if step.module is None:
            return
        if fused:
            raise Skip("torch.compile fuses across modules")
        with marking(step.module, self.job.profile.module_depth) as marks:
            trace = profile.record(marks.whole(step), self.device, self._profile_steps(phase))
        self.table("modules", module_table(trace, marks.tree(), self.on_cuda), phase)

    def _count(self, workload: Workload, step: Step, phase: str, fused: bool) -> None:
        costs = {"forward": workload.cost} if isinstance(workload.cost, Cost) else workload.cost or {}
        count = cost.count(step, self.device, self._arithmetic(), costs.get(phase), fused)
        self.update(count.columns, phase)
        self.table("ops", op_table(count.ops), phase)
        for text in count.warnings:
            self.warn(text, phase)
        if hidden := count.columns["hidden_bytes"]:
            self.warn(
                f"{hidden:,} bytes of tensors outside the module and inputs stay warm", phase, "graph_cold"
            )

    def _arithmetic(self) -> str:
        dtype = self.job.dtype
        if dtype.tf32 and self.on_cuda:
            return "tf32"
        return {"float64": "fp64", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}[
            dtype.torch_dtype
        ]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.generic | np.ndarray) else value
