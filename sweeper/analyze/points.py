"""From stored rows to the points of a grid, and the winner at each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.records import SHAPE_KEYS, Row


def grouped(rows: Iterable[Row], keys: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    """Rows by their values of `keys`, in the values' order."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    return dict(sorted(groups.items(), key=lambda group: [_order(value) for value in group[0]]))


def _order(value: Any) -> tuple[int, Any]:
    return (0, 0) if value is None else (2, value) if isinstance(value, str) else (1, value)


def distinct(rows: Iterable[Row], key: str) -> list[Any]:
    return sorted({row.get(key) for row in rows} - {None}, key=_order)


def collapse(rows: Sequence[Row]) -> list[Row]:
    """One row per case, timer and device. A retry replaces its request; other repeats are pooled."""
    latest = {(row["folder"], row["request_id"]): row for row in sorted(rows, key=lambda row: row["run_id"])}
    repeats = grouped(latest.values(), ("device_name", "case_id", "timer")).values()
    return sorted(map(_pooled, repeats), key=lambda row: row["run_id"])


def _pooled(runs: list[Row]) -> Row:
    wrong = [run for run in runs if run["status"] == "incorrect"]
    timed = sorted((run for run in runs if run["status"] == "ok"), key=lambda run: run["median_ms"])
    if wrong or not timed:
        return (wrong or runs)[-1]
    return timed[(len(timed) - 1) // 2] | {
        "ci_low_ms": min(run["ci_low_ms"] for run in timed),
        "ci_high_ms": max(run["ci_high_ms"] for run in timed),
    }


def case_keys(rows: Sequence[Row]) -> list[str]:
    """The columns that tell points apart, besides model and method."""
    params = sorted({key for row in rows for key in row if key.startswith("model.")})
    return ["dtype", *SHAPE_KEYS, *params, "compile", "phase"]


def swept_keys(rows: Sequence[Row]) -> list[str]:
    """A model's own parameter is swept only if it varies within that model."""
    models = grouped(rows, ["model"]).values()

    def varies(key: str) -> bool:
        if key.startswith("model."):
            return any(len({row.get(key) for row in own}) > 1 for own in models)
        return len(distinct(rows, key)) > 1

    return [key for key in case_keys(rows) if varies(key)]


@dataclass(frozen=True)
class Contest:
    """The methods of one model at one point, on one device, by one timer."""

    rows: list[Row]

    @property
    def ranked(self) -> list[Row]:
        return sorted((row for row in self.rows if row["status"] == "ok"), key=lambda row: row["median_ms"])

    @property
    def winners(self) -> list[Row]:
        """The fastest, and those whose intervals overlap its own."""
        ranked = self.ranked
        return [row for row in ranked if row["ci_low_ms"] <= ranked[0]["ci_high_ms"]]


def contests(rows: Sequence[Row]) -> list[Contest]:
    """Compiled and eager forms of a method compete with each other."""
    keys = ["device_name", "timer", "model", *(key for key in swept_keys(rows) if key != "compile")]
    return [Contest(group) for group in grouped(rows, keys).values()]
