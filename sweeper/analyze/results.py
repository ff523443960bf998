"""The stored tables of one or more sweeps, read for showing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from sweeper.analyze.points import collapse, contests, grouped
from sweeper.analyze.targets import across_grid
from sweeper.records import Row
from sweeper.store import Store


class Results:
    """`rows` has one row per point. The detail tables stay in Arrow until a row's share is asked for."""

    def __init__(self, folders: Sequence[Path]) -> None:
        runs: list[Row] = []
        for folder in folders:
            table = Store(folder).table("results").drop_columns(["samples_ms"])
            runs += [row | {"folder": str(folder)} for row in table.to_pylist()]
        self.rows = collapse(runs)
        self._details: dict[tuple[str, str], tuple[pa.Table, dict[tuple[str, str], list[int]]]] = {}

    def details(self, name: str, row: Row) -> list[Row]:
        """The rows of another table that belong to this result."""
        if (row["folder"], name) not in self._details:
            table = Store(row["folder"]).table(name)
            numbered = table.select(["run_id", "case_id"]).append_column(
                "at", pa.array(range(len(table)), pa.int64())
            )
            groups = numbered.group_by(["run_id", "case_id"], use_threads=False).aggregate([("at", "list")])
            index = {(g["run_id"], g["case_id"]): g["at_list"] for g in groups.to_pylist()}
            self._details[row["folder"], name] = table, index
        table, index = self._details[row["folder"], name]
        places = index.get((row["run_id"], row["case_id"]))
        return table.take(places).to_pylist() if places else []

    def targets(self, row: Row) -> list[Row]:
        return [target for target in self.details("targets", row) if target["timer"] == row["timer"]]

    def targets_by_series(self) -> list[tuple[list[Row], list[Row]]]:
        """For each method, phase, timer and device: its points, and its targets across them."""
        timed = [row for row in self.rows if row["status"] == "ok"]
        series = grouped(timed, ["device_name", "timer", "model", "phase", "method", "compile"]).values()
        ranked = [(rows, across_grid([self.targets(row) for row in rows])) for rows in series]
        return [(rows, found) for rows, found in ranked if found]

    def showcase(self) -> list[Row]:
        """For each model, the winner at its slowest point."""
        winners = [point.ranked[0] for point in contests(self.rows) if point.ranked]
        return [max(rows, key=lambda row: row["median_ms"]) for rows in grouped(winners, ["model"]).values()]

    def slowest_of_each_method(self) -> list[Row]:
        series = grouped((row for row in self.rows if row["status"] == "ok"), ["model", "method", "compile"])
        return [max(rows, key=lambda row: row["median_ms"]) for rows in series.values()]
