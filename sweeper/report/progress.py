"""Progress of a running sweep: a bar on a terminal, and a line for each finished method."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from sweeper.report.text import printable
from sweeper.run.journal import Reader

POLL_S = 0.5  # seldom, as the driver shares the host with the timings


@contextmanager
def showing_progress(out: Path, total: int, console: Console) -> Iterator[None]:
    reader, stop, started = Reader(out), threading.Event(), time.monotonic()
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]} {task.description}", markup=False),
    )
    bar = Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    task, done = bar.add_task("", total=total, left="rows"), set()

    def show() -> None:
        for entry in reader.read():
            label = printable(entry["label"])
            if entry["event"] == "start":
                bar.update(task, description=label, refresh=True)
                continue
            done.update(entry["statuses"])
            seconds = (time.monotonic() - started) / len(done) * max(total - len(done), 0)
            left = f"about {timedelta(seconds=round(seconds))} left"
            outcome = ", ".join(f"{n} {status}" for status, n in Counter(entry["statuses"].values()).items())
            console.print(f"[{len(done)}/{total}] {label}: {outcome}; {left}")
            bar.update(task, completed=len(done), left=f"rows, {left}:", refresh=True)

    def watch() -> None:
        while not stop.wait(POLL_S):
            show()

    thread = threading.Thread(target=watch, daemon=True)
    with bar:
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            show()
