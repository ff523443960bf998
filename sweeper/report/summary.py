"""Everything that is shown of stored results."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from sweeper.analyze.points import collapse
from sweeper.records import Row
from sweeper.report import plots, terminal
from sweeper.report.text import printable
from sweeper.store import Store


def read(folders: Sequence[Path]) -> list[Row]:
    rows = []
    for folder in folders:
        table = Store(folder).table("results").drop_columns(["samples_ms"])
        rows += [row | {"folder": str(folder)} for row in table.to_pylist()]
    return collapse(rows)


def summarize(rows: Sequence[Row], out: Path, console: Console) -> None:
    terminal.show(rows, console)
    drawn = plots.draw_all(rows, out / "plots")
    console.print(f"\nFiles are in {printable(out)}", soft_wrap=True)
    names = [path.name for path in sorted(out.glob("*.parquet"))] + [f"plots/{path.name}" for path in drawn]
    console.print("  " + ", ".join(names))
