"""The Hydra task: one whole job, storing included, so that any launcher can run it."""

from __future__ import annotations

import time
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from sweeper.files import slug
from sweeper.plan import repeat
from sweeper.plan.job import Job, make_job, resolve
from sweeper.records import Row, digest
from sweeper.run import children, journal
from sweeper.run.children import Failure
from sweeper.run.machine import machine
from sweeper.run.rows import Key, Run
from sweeper.store import Store

MERGE_SHARE = 0.1


def _job_folder(model: str, _root_: DictConfig) -> str:
    return make_job(resolve(_root_), model).folder_name


OmegaConf.register_new_resolver("sweeper_job", _job_folder, replace=True)


def latest_statuses(store: Store) -> dict[str, str]:
    if not store.exists():
        return {}
    table = store.table("results").sort_by("run_id")
    return dict(zip(table["request_id"].to_pylist(), table["status"].to_pylist(), strict=True))


class Folder:
    """A store, with the status of each request that it already answers."""

    def __init__(self, out: Path) -> None:
        self.store = Store(out)
        self.next_merge = 0.0
        self.statuses = latest_statuses(self.store)
        self.failed_earlier = {r for r, status in self.statuses.items() if status not in ("ok", "skipped")}

    def lacks(self, request: str, retry: bool) -> bool:
        return request not in self.statuses or (retry and request in self.failed_earlier)

    def save(self, run: Run, ended: bool) -> None:
        tables = run.tables(ended)
        self.store.save(run.run_id, tables)
        self.statuses |= {row["request_id"]: row["status"] for row in tables["results"]}
        self.failed_earlier -= {row["request_id"] for row in tables["results"]}
        # Merging rewrites the tables, so it gets rarer as they grow; and never beside a child's timing.
        if ended and (start := time.monotonic()) >= self.next_merge:
            self.store.merge()
            self.next_merge = start + (time.monotonic() - start) / MERGE_SHARE


folder = cache(Folder)


def requests(job: Job, method: str) -> dict[Key, str]:
    columns, _ = machine(job.device, job.remeasure_ceilings)
    timers = job.timers(columns["device"])
    return {(p, t): job.request_id(method, p, t, columns) for p in job.phases for t in timers}


def run_job(config: DictConfig) -> None:
    hydra = HydraConfig.get()
    plain = resolve(config)
    job = make_job(plain, hydra.runtime.choices["model"])
    job_dir = Path(hydra.runtime.output_dir)
    (job_dir / "config.yaml").write_text(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True), "utf-8")
    config_dirs = [path.removeprefix("file://") for path in hydra.searchpath]
    for method in job.methods:
        _run_method(job, method, Path(config.out), job_dir, config_dirs, list(hydra.overrides.task))


def _run_method(
    job: Job, method: str, out: Path, job_dir: Path, config_dirs: list[str], typed: list[str]
) -> None:
    stored = folder(out)
    columns, warning = machine(job.device, job.remeasure_ceilings)
    shared = columns | {"seed": job.seed, "tolerance": job.tolerance, "job_dir": f"jobs/{job_dir.name}"}
    rows: dict[Key, Row] = {}
    timers: dict[str, list[str]] = {}
    for (phase, timer), request in requests(job, method).items():
        if stored.lacks(request, job.retry):
            command = repeat.command(job, method, phase, timer, config_dirs, typed)
            own = {"timer": timer, "request_id": request, "command": command}
            rows[phase, timer] = job.case(method, phase) | shared | own
            timers.setdefault(phase, []).append(timer)
    if not rows:
        return
    run = Run(job, method, rows)
    for key in rows if warning else ():
        run.warnings[key].append(str(warning))
    label = f"{job.folder_name.rpartition('-')[0]} {method}"
    journal.write(out, event="start", label=label)

    def receive(record: dict[str, Any]) -> None:
        if run.receive(record):
            stored.save(run, ended=False)

    failure: Failure | None = Failure("skipped", f"{job.model} has no method {method!r}")
    if method in job.known_methods:
        stem = job_dir / (method if slug(method) == method else f"{slug(method)}-{digest(method, 6)}")
        arguments: Row = {"job": asdict(job), "method": method, "timers": timers, "stem": str(stem)}
        arguments |= {"oracle": _oracle(job, method, stored), "machine": columns}
        failure = children.run("measure", arguments, job.timeout_s, Path(f"{stem}.log"), receive)
    if failure:
        run.fail(failure)
    stored.save(run, ended=True)
    journal.write(
        out, event="end", label=label, statuses={r["request_id"]: r["status"] for r in rows.values()}
    )


def _oracle(job: Job, method: str, stored: Folder) -> str | None:
    """The first method, unless it is known to fail: it would take the others down with it."""
    first = job.known_methods[0]
    statuses = {stored.statuses.get(request) for request in requests(job, first).values()}
    return None if method == first or statuses - {"ok", "skipped", None} else first
