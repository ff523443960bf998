"""What explains a timed step. The four stages run in this order, each for every phase before the next."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sweeper.analyze import kernels, scopes, targets
from sweeper.analyze.ops import Launch, Op, coverage_pct, op_table
from sweeper.measure import activity, build, compiling, cost, host, ncu, profile, solo
from sweeper.measure.card import Card
from sweeper.measure.marks import module_times
from sweeper.measure.recording import record_ops
from sweeper.measure.reporter import Reporter
from sweeper.measure.step import Step
from sweeper.plan.job import Job
from sweeper.records import Row
from sweeper.workload import Cost, Skip, Workload

SLOW_STEP_MS = 100
COPY_SHARE_PCT = 10


@dataclass
class Evidence:
    report: Reporter
    job: Job
    method: str
    stem: Path
    machine: Row
    device: torch.device
    workload: Workload
    phase: str
    step: Step
    step_ms: float
    fused: bool = False
    kernel_rows: list[Row] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def steps(self) -> int:
        return 1 if self.step_ms > SLOW_STEP_MS else self.job.profile.steps

    def wants(self, key: str) -> bool:
        return self.job.profile.enabled and getattr(self.job.profile, key)

    def path(self, suffix: str) -> Path:
        return Path(f"{self.stem}.{self.phase}.{suffix}")

    def unprofiled(self) -> None:
        """Readings that the profiler would distort."""
        self.fused = compiling.has_compiled()
        if self.wants("host") and self.on_cuda:
            with self.report.optional("host time", self.phase):
                self.report.update(host.host_and_allocations(self.step, 2 * self.steps - 1), self.phase)
        if self.wants("telemetry"):
            with self.report.optional("telemetry", self.phase):
                self._telemetry()
        if self.wants("stacks"):
            with self.report.optional("source lines", self.phase):
                self.report.table("lines", host.by_line(self.step, self.device, self.steps), self.phase)

    def profiled(self) -> None:
        if self.job.profile.enabled:
            with self.report.optional("profile", self.phase):
                self._profile()
        if self.wants("modules") and self.step.module is not None:
            with self.report.optional("module times", self.phase):
                self._modules()

    def recorded(self) -> None:
        """After the profiles, because under a dispatch mode compiled functions fall back to eager."""
        with self.report.optional("cost", self.phase):
            step = self.step.eager()
            if step is not self.step:
                step()
            timed = (self.wants("targets") or self.wants("ncu")) and not self.fused
            dtype = build.arithmetic(self.job, self.device)
            depth, repeats = self.job.profile.module_depth, 1 if self.on_cuda else self.steps
            recording = record_ops(step, step.module, self.device, dtype, timed, depth, repeats)
            declared = self.workload.cost
            costs = {"forward": declared} if isinstance(declared, Cost) else declared or {}
            count = cost.count(recording, step, self.device, costs.get(self.phase), self.fused)
            self.ops = recording.ops
            if timed:
                self.launches = recording.launches()
            columns = count.columns | {"cost_coverage_pct": coverage_pct(self.ops)}
            if self.wants("host") and not self.on_cuda:
                columns |= recording.allocations()
            self.report.update(columns, self.phase)
            self.report.table("ops", op_table(self.ops, self.machine), self.phase)
            for text in count.warnings:
                self.report.warn(text, self.phase)
            if hidden := count.columns["hidden_bytes"]:
                text = f"{hidden:,} bytes of tensors outside the module and inputs stay warm"
                self.report.warn(text, self.phase, "graph_cold")
            if self.wants("targets"):
                found = (
                    recording.candidates(self.machine)
                    if timed
                    else targets.of_kernels(self.kernel_rows, self.machine)
                )
                self.report.table("candidates", found, self.phase)

    def in_other_processes(self) -> None:
        for key, what, take in (
            ("ncu", "Nsight Compute counters", self._ncu),
            ("scopes", "scopes", self._scopes),
        ):
            if self.wants(key):
                with self.report.optional(what, self.phase):
                    self._require_cuda()
                    torch.cuda.empty_cache()
                    take()

    def _require_cuda(self) -> None:
        if not self.on_cuda:
            raise Skip("it needs a CUDA device")

    def _telemetry(self) -> None:
        self._require_cuda()
        settings = self.job.profile
        card, loop = Card.find(self.machine["device_uuid"]), host.Loop(self.step, self.step_ms)
        loop.run_for(settings.telemetry_s / 2)  # a window's start carries over from the work before it
        reading = activity.read(card, settings.telemetry_s, settings.dcgm_fields, loop.run_for)
        tokens = build.sizes(self.job, self.workload)["tokens"]
        energy = reading.power_w and tokens and reading.power_w * loop.seconds_per_call / tokens
        self.report.update(reading.columns() | {"energy_per_token_j": energy}, self.phase)
        for text in reading.missing:
            self.report.warn(text, self.phase)

    def _profile(self) -> None:
        path = self.path("trace.json") if self.wants("trace") else None
        trace = profile.record(self.step, self.device, self.steps, path, self.wants("stacks"))
        by_ptx = profile.triton_kernels() if self.wants("tensor_cores") else None
        self.fused, self.kernel_rows = trace.is_compiled, kernels.kernel_table(trace, self.on_cuda, by_ptx)
        if not self.kernel_rows:
            raise Skip("the profiler saw no kernel or operator")
        first = [event for event in trace.device if trace.step_of(event.parent or event) == 0]
        self.launches = [Launch(e.name, e.kind, e.start, e.duration / 1e3) for e in first]
        self.report.table("kernels", self.kernel_rows, self.phase)
        gaps = kernels.gaps_and_syncs(trace) if self.on_cuda and self.wants("host") else {}
        self.report.update(kernels.totals(self.kernel_rows) | gaps, self.phase)
        if sum(k["share_pct"] or 0 for k in self.kernel_rows if k["kind"] == "memcpy") > COPY_SHARE_PCT:
            for timer in ("graph", "graph_cold"):
                text = "much of this step is cudaMemcpy, which can be slower in a graph: see timer=events"
                self.report.warn(text, self.phase, timer)
        self.path("profile.txt").write_text(kernels.as_text(self.kernel_rows) + "\n")

    def _modules(self) -> None:
        if self.fused:
            raise Skip("torch.compile fuses across modules")
        depth, steps = self.job.profile.module_depth, 1 if self.on_cuda else self.steps
        table = module_times(self.step, self.step.module, self.device, depth, steps)
        self.report.table("modules", table, self.phase)

    def _ncu(self) -> None:
        counters = ncu.counters([solo.request(self.job, self.method, self.phase)], self.path("ncu.csv"))
        ncu.attach(counters, self.launches)
        self.report.update(ncu.add_to(self.kernel_rows, self.launches), self.phase)
        self.report.table("kernels", self.kernel_rows, self.phase)
        self.report.table("ops", op_table(self.ops, self.machine), self.phase)

    def _scopes(self) -> None:
        if self.fused:
            raise Skip("Proton's instrumentation breaks Inductor's kernels")
        path = self.path("scopes.chrome_trace")
        path.unlink(missing_ok=True)
        output = solo.run(
            [],
            "scopes",
            [solo.request(self.job, self.method, self.phase) | {"stem": str(self.path("scopes"))}],
        )
        text = path.read_text() if path.exists() else ""
        table = scopes.scope_table(json.loads(text)) if text.strip() else []
        if not table:
            raise Skip("no Triton kernel of this step has Proton scopes")
        self.report.table("scopes", table, self.phase)
        if "dropped" in output:
            self.report.warn("early scopes were dropped: raise profile.scope_buffer_bytes", self.phase)
        if self.job.profile.ttgir_dir and "Overriding kernel" not in output:
            self.report.warn("no file in profile.ttgir_dir matches a kernel of this step", self.phase)
