"""Everything that is shown of stored results."""

from __future__ import annotations

from pathlib import Path

from rich.console import Console

from sweeper.analyze.results import Results
from sweeper.report import plots, terminal
from sweeper.report.text import printable


def summarize(results: Results, out: Path, console: Console) -> None:
    terminal.show(results, console)
    drawn = plots.draw_all(results, out / "plots")
    console.print(f"\nFiles are in {printable(out)}", soft_wrap=True)
    names = [path.name for path in sorted(out.glob("*.parquet"))] + [f"plots/{path.name}" for path in drawn]
    console.print("  " + ", ".join(names))
