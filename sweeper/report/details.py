"""Terminal tables of what is inside a step."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeper.analyze.points import contests, grouped, swept_keys
from sweeper.analyze.results import Results
from sweeper.report.text import figure, method_label, point_label, printable

MOST_MODULES = 14


def titled(title: str, left: tuple[str, ...] = (), right: tuple[str, ...] = ()) -> Table:
    heading = Text(f"\n{printable(title)}", "bold", no_wrap=True, overflow="ignore")
    table = Table(title=heading, title_justify="left", box=box.HORIZONTALS, padding=(0, 0, 0, 1))
    for head in left:
        table.add_column(head, overflow="fold")
    for head in right:
        table.add_column(head, justify="right", no_wrap=True)
    return table


def show_modules(results: Results, console: Console) -> None:
    """For each model, the winner at its slowest point."""
    keys = swept_keys(results.rows)
    winners = [point.ranked[0] for point in contests(results.rows) if point.ranked]
    for (model,), rows in grouped(winners, ["model"]).items():
        row = max(rows, key=lambda row: row["median_ms"])
        roles = [module for module in results.details("modules", row) if module["kind"] == "role"]
        if len(roles) < 2:
            continue
        largest = sorted(roles, key=lambda module: -module["inclusive_ms"])[:MOST_MODULES]
        title = f"{model} {method_label(row)} by module {point_label(row, keys)}"
        table = titled(title, ("module",), ("calls", "ms", "share", "self ms", "self share"))
        for m in (module for module in roles if module in largest):
            cells = ["  " * m["depth"] + printable(m["module"]), f"{m['calls']:g}"]
            for kind in ("inclusive", "self"):
                cells += [figure(m[f"{kind}_ms"]), f"{m[f'{kind}_pct'] or 0:.1f}%"]
            table.add_row(*map(Text, cells))
        console.print(table)
