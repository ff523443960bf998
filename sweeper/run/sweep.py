"""The driver: plan, let Hydra's multirun do the jobs that are missing, then report."""

from __future__ import annotations

import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from sweeper.errors import Refused, one_line
from sweeper.files import output_folder
from sweeper.plan.grid import Grid, plan, search_path
from sweeper.plan.overrides import literal
from sweeper.records import Row, digest
from sweeper.report.progress import showing_progress
from sweeper.report.text import point_label, printable
from sweeper.report.view import View
from sweeper.run import children, machine, multirun
from sweeper.run.lease import Lease
from sweeper.run.ledger import ledger_of
from sweeper.store import Store

Tell = Callable[[Row], None]
LOCAL_LAUNCHERS = ("basic", "joblib", "local")


def run(words: Sequence[str], config_dirs: Sequence[Path], console: Console, tell: Tell | None = None) -> int:
    """Returns the exit status. `tell` is given the folder, or a dry run's cases."""
    tell = tell or (lambda _: None)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    children.start()
    grid = plan(words, config_dirs)
    _vet(grid)
    if grid.dry_run:
        tell({"cases": _list_cases(grid, console)})
        return 0
    # A cluster's login node need not have the device.
    requests = {job.device for job in grid.jobs} if grid.launcher in LOCAL_LAUNCHERS else set()
    devices = {request: machine.devices(request) for request in requests}
    if grid.launcher != "basic":
        children.stop()
    out = output_folder(grid.out)
    store, lease = Store(out), Lease(out, [str(folder) for folder in config_dirs], devices)
    for path, moved in store.set_aside_damaged():
        lost = "its rows will be measured again" if "results" in path.name or path.suffix == ".json" else ""
        console.print(f"{path} is damaged and is now {moved}; {lost or 'kept rows lack these details'}.")
    jobs, runs, statuses = _missing(grid, lease, console)
    try:
        try:
            if jobs:
                shared = [f"out={literal(str(out))}"]
                overrides = [*search_path(grid.configs.saved_in(out)), *grid.overrides, *shared]
                with showing_progress(lease, runs, console):
                    statuses |= multirun.launch(grid.launcher, overrides, [j + shared for j in jobs], lease)
        finally:
            children.stop()
            store.merge()

        from sweeper.analyze import speedup
        from sweeper.analyze.results import Results
        from sweeper.report.summary import summarize

        measured = grid.baseline in speedup.names(store.table("results", ["model", "method"]).to_pylist())
        if grid.baseline and not measured:
            console.print(f"baseline={printable(grid.baseline)} has no rows here, so it is not used.")
        results = Results([out], baseline=grid.baseline if measured else None)
        summarize(results, out, console, View(formats=grid.formats))
    except KeyboardInterrupt:
        console.print(f"Interrupted. Finished rows are in {out}; add out={out} to resume.")
        return 130
    except Refused:
        raise
    except Exception as error:
        if grid.launcher == "basic" and not isinstance(error, OSError):
            raise
        print(f"sweeper: stopped by {one_line(error)}", file=sys.stderr)
        print(f"Finished rows are in {out}; add out={out} to resume.", file=sys.stderr)
        return 1
    tell({"out": str(out)})
    return 0 if "ok" in statuses and statuses <= {"ok", "skipped"} else 1


def _vet(grid: Grid) -> None:
    """A model that crashes or hangs as it is imported is not refused here: its rows will say so."""
    models = [
        {"name": job.model, "target": job.target, "validator": job.validator, "params": job.params}
        for job in grid.jobs
    ]
    distinct = list({digest(model): model for model in models}.values())
    children.ask("vet", {"models": distinct}, max(job.timeout_s for job in grid.jobs))


def _list_cases(grid: Grid, console: Console) -> list[Row]:
    every = (job.case(method, phase) for job in grid.jobs for method in job.methods for phase in job.phases)
    cases = list({digest(case): case for case in every}.values())
    for case in cases:
        print(point_label(case, list(case)), file=console.file)
    processes = sum(len(job.methods) for job, _ in grid.launches())
    console.print(f"{len(cases):,} cases in {processes:,} processes. Nothing was measured.")
    return cases


def _missing(grid: Grid, lease: Lease, console: Console) -> tuple[list[list[str]], int, set[str]]:
    """The overrides of the jobs that have work left, their count of runs, and the kept rows' statuses."""
    if not lease.devices:
        launches = list(grid.launches())
        return [words for _, words in launches], sum(len(job.methods) for job, _ in launches), set()
    ledger = ledger_of(lease.out, lease.sweep_id)
    ledger.refresh()
    jobs, runs = [], 0
    statuses: Counter[str | None] = Counter()
    stale: Counter[str | None] = Counter()
    for job, words in grid.launches():
        devices, before = lease.devices[job.device], runs
        for method in job.methods:
            found = ledger.statuses(job, method, devices)
            statuses.update(found.values())
            stale.update(ledger.why_stale(job, method, key, devices[0]) for key in found if not found[key])
            runs += None in found.values()
        jobs += [words] * (runs > before)
    if kept := statuses.total() - statuses[None]:
        console.print(f"Resuming: {kept} of {statuses.total()} rows are already in {lease.out} and are kept.")
    for reason, count in stale.items():
        if reason:
            console.print(f"{count} stale rows are measured again: {printable(reason)}.")
    return jobs, runs, {status for status in statuses if status}
