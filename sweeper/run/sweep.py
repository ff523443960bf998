"""The driver: plan, let Hydra's multirun do the jobs, then report."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import hydra
from rich.console import Console

from sweeper.analyze.results import Results
from sweeper.files import output_folder
from sweeper.plan.grid import Grid, plan
from sweeper.plan.overrides import literal
from sweeper.records import digest
from sweeper.report.progress import showing_progress
from sweeper.run import children, task


def run(words: Sequence[str], config_dirs: Sequence[Path], console: Console) -> int:
    """Returns the exit status."""
    children.start()
    grid = plan(words, config_dirs)
    _vet(grid)
    wanted = {r: job for job in grid.jobs for m in job.methods for r in task.requests(job, m).values()}
    out = output_folder(grid.out)
    stored = task.folder(out)
    missing = [request for request, job in wanted.items() if stored.lacks(request, job.retry)]
    if kept := len(wanted) - len(missing):
        console.print(
            f"Resuming: {kept} of {len(wanted)} rows are already in {out} and are kept as they are."
        )
    interrupted = False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with showing_progress(out, len(missing), console):
            if missing:
                _multirun([*grid.overrides, f"out={literal(str(out))}"])
    except KeyboardInterrupt:
        interrupted = True
    finally:
        children.stop()
        stored.store.merge()
    if interrupted:
        console.print(f"Interrupted. Finished rows are in {out}; add out={out} to resume.")
        return 130

    from sweeper.report.summary import summarize  # pandas and matplotlib are slow to import

    summarize(Results([out]), out, console)
    latest = task.latest_statuses(stored.store)
    statuses = {latest.get(request) for request in wanted}
    return 0 if "ok" in statuses and statuses <= {"ok", "skipped"} else 1


def _vet(grid: Grid) -> None:
    """A model that crashes or hangs as it is imported is not refused here: its rows will say so."""
    models = [
        {"name": job.model, "target": job.target, "validator": job.validator, "params": job.params}
        for job in grid.jobs
    ]
    distinct = list({digest(model): model for model in models}.values())
    children.ask("vet", {"models": distinct}, max(job.timeout_s for job in grid.jobs))


def _multirun(overrides: list[str]) -> None:
    main = hydra.main("pkg://sweeper.conf", "config", version_base="1.3")(task.run_job)
    # Hydra reads sys.argv, and without this variable turns every error into exit status 1.
    with (
        patch.object(sys, "argv", ["sweeper", "--multirun", *overrides]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        main()
