"""Everything that is shown of stored results."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rich.console import Console

from sweeper.analyze.results import Results
from sweeper.report import html, terminal
from sweeper.report.text import printable
from sweeper.report.view import View


def summarize(results: Results, out: Path, console: Console, view: View = View()) -> None:  # noqa: B008
    drawing: AbstractContextManager[Iterable[Path]] = nullcontext(())
    if view.formats:
        from sweeper.report import plots  # matplotlib is slow to import

        drawing = plots.drawing(results, out / "plots", view)
    with drawing as files:
        terminal.show(results, console)
        content = html.content(results)
        drawn = list(files)
    html.write(content, drawn, out / "report.html")
    names = ["report.html", *(path.name for path in sorted(out.glob("*.parquet")))]
    console.print(f"\nFiles are in {printable(out)}", soft_wrap=True)
    console.print("  " + ", ".join(names + [f"plots/{path.name}" for path in drawn]))
