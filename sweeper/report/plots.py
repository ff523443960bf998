"""Draws a report's plots. A figure never mixes devices or timers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing import get_context
from multiprocessing.context import ForkProcess
from pathlib import Path

from matplotlib.figure import Figure

from sweeper.analyze.points import distinct, grouped, swept_keys
from sweeper.analyze.results import Results
from sweeper.files import slug
from sweeper.records import Row
from sweeper.report import curves, insides, layout, roofline, style
from sweeper.report.text import printable

FORMATS = ("png", "svg")
KINDS = ("throughput", "roofline", "breakdown", "operators", "scopes")
Draw = Callable[[list[layout.Panel], layout.Layout, style.Looks, str, str], Figure]


def draw_all(results: Results, folder: Path) -> list[Path]:
    """Returns the PNG files."""
    for stale in (path for kind in KINDS for path in folder.glob(f"{kind}*") if path.suffix[1:] in FORMATS):
        stale.unlink()
    timed = [row for row in results.rows if row["status"] == "ok"]
    looks, paths = style.Looks(timed), []
    devices = grouped(timed, ["device_name"])
    saving: list[ForkProcess] = []
    with style.styled():
        for (device,), rows in devices.items():
            for name, figure in _figures(results, rows, looks):
                stem = folder / (name + (f"_{slug(device)}" if len(devices) > 1 else ""))
                # Rendering takes a second a figure. A fork gets the figure without pickling it.
                saving.append(get_context("fork").Process(target=style.save, args=(figure, stem, FORMATS)))
                saving[-1].start()
                if len(saving) >= (most := min(os.cpu_count() or 1, 8)):
                    saving[-most].join()
                paths.append(Path(f"{stem}.png"))
    for process, path in zip(saving, paths, strict=True):
        process.join()
        if process.exitcode:
            raise OSError(f"could not draw {path}")
    return paths


def _figures(results: Results, rows: list[Row], looks: style.Looks) -> Iterator[tuple[str, Figure]]:
    for (timer,), group in grouped(rows, ["timer"]).items():
        rate = curves.THROUGHPUT if all(row["tokens"] for row in group) else curves.CALL_RATE
        yield from _pages(partial(curves.draw, rate), group, looks, f"throughput_{timer}")
        yield from _pages(
            roofline.draw, [row for row in group if roofline.has_point(row)], looks, f"roofline_{timer}"
        )
        if shown := _slowest(results, group, ["phase"], insides.MOST_BARS):
            yield f"breakdown_{timer}", insides.breakdown(results, shown, *_heading(shown, timer))
    shown = _slowest(results, rows, [], layout.MOST_PANELS)
    if shown and (figure := insides.operator_roofline(results, shown, *_heading(shown, "profiled times"))):
        yield "operators", figure
    cases = [same[0] for same in grouped(rows, ["case_id"]).values()]
    if scoped := [
        row for row in sorted(cases, key=lambda row: row["run_id"]) if results.details("scopes", row)
    ]:
        yield "scopes", insides.scopes(results, scoped, *_heading(scoped, "Proton's cycle counts"))


def _slowest(results: Results, rows: list[Row], also: list[str], most: int) -> list[Row]:
    """Every row if they fit. Else each method at one point: its largest, in the first dtype."""
    if not also or len(rows) > most:
        series = grouped((row for row in rows if not row["compile"]), [*also, "model", "method"]).values()
        first = [[row for row in each if row["dtype"] == each[0]["dtype"]] for each in series]
        rows = [max(each, key=lambda row: (row["tokens"] or 0, row["min_bytes"] or 0)) for each in first]
    rows = [same[0] for same in grouped(rows, ["phase", "model", "method", *swept_keys(rows)]).values()]
    return [row for row in rows[:most] if insides.has_times(results, row)]


def _heading(rows: Sequence[Row], source: str, *more: str) -> tuple[str, str]:
    source = f"timer {source} ({style.TIMER_NAMES[source]})" if source in style.TIMER_NAMES else source
    parts = printable(rows[0]["device_name"]), source, layout.fixed_label(rows), *more
    return ", ".join(distinct(rows, "model")), "\u00a0\u00a0·  ".join(filter(None, parts))


def _pages(draw: Draw, rows: list[Row], looks: style.Looks, stem: str) -> Iterator[tuple[str, Figure]]:
    if rows:
        chosen, heading = layout.choose(rows), _heading(rows, rows[0]["timer"], "medians with 95% intervals")
        for number, page in enumerate(chosen.pages, 1):
            yield stem if number == 1 else f"{stem}_{number}", draw(page, chosen, looks, *heading)
