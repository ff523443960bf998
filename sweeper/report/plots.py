"""Draws a report's plots. A figure never mixes devices or timers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from sweeper.analyze.points import distinct, grouped
from sweeper.files import slug
from sweeper.records import Row
from sweeper.report import curves, layout, roofline, style
from sweeper.report.text import printable

FORMATS = ("png", "svg")
Draw = Callable[[list[layout.Panel], layout.Layout, style.Looks, str, str], Figure]


def draw_all(rows: Sequence[Row], folder: Path) -> list[Path]:
    """Returns the PNG files."""
    timed = [row for row in rows if row["status"] == "ok"]
    looks, paths = style.Looks(timed), []
    for stale in (path for kind in ("throughput", "roofline") for path in folder.glob(f"{kind}_*")):
        stale.unlink()
    with style.styled():
        for (device, timer), group in grouped(timed, ["device_name", "timer"]).items():
            where = timer + (f"_{slug(device)}" if len(distinct(timed, "device_name")) > 1 else "")
            rate = curves.THROUGHPUT if all(row["tokens"] for row in group) else curves.CALL_RATE
            paths += _pages(partial(curves.draw, rate), group, looks, folder / f"throughput_{where}")
            placed = [row for row in group if roofline.has_point(row)]
            paths += _pages(roofline.draw, placed, looks, folder / f"roofline_{where}")
    return paths


def _pages(draw: Draw, rows: list[Row], looks: style.Looks, stem: Path) -> list[Path]:
    if not rows:
        return []
    chosen, timer = layout.choose(rows), rows[0]["timer"]
    name = ", ".join(distinct(rows, "model"))
    parts = printable(rows[0]["device_name"]), f"timer {timer} ({style.TIMER_NAMES[timer]})", chosen.fixed
    subtitle = "  ·  ".join([*filter(None, parts), "medians with 95% intervals"])
    paths = []
    for number, page in enumerate(chosen.pages, 1):
        target = stem if number == 1 else Path(f"{stem}_{number}")
        style.save(draw(page, chosen, looks, name, subtitle), target, FORMATS)
        paths.append(Path(f"{target}.png"))
    return paths
