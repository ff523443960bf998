"""A sweep's folder of Parquet tables.

Each run is first saved whole as `parts/<run_id>.json`, then merged into the tables and deleted. A
part replaces any rows of its run, so a merge that is cut short can simply be repeated.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sweeper.errors import Refused, one_line, unknown
from sweeper.files import locked, write_atomically
from sweeper.records import SCHEMA_VERSION, TABLES, Row

if TYPE_CHECKING:
    import pandas as pd

VERSION_KEY = b"sweeper.schema_version"
_TYPES = {
    "str": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "strs": pa.list_(pa.string()),
    "floats": pa.list_(pa.float64()),
}


class Store:
    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()

    def exists(self) -> bool:
        return (self.folder / "results.parquet").exists() or any(self.folder.glob("parts/*.json"))

    def save(self, run_id: str, tables: Mapping[str, list[Row]]) -> None:
        part = {"schema_version": SCHEMA_VERSION, "tables": tables}
        with locked(self.folder / ".lock"):
            write_atomically(self.folder / "parts" / f"{run_id}.json", json.dumps(part).encode())

    def merge(self) -> None:
        with locked(self.folder / ".lock"):
            parts = self._parts()
            if not parts:
                return
            for name in TABLES:
                sink = pa.BufferOutputStream()
                pq.write_table(self._table(name, parts), sink, compression="zstd")
                write_atomically(self.folder / f"{name}.parquet", sink.getvalue().to_pybytes())
            for run_id in parts:
                (self.folder / "parts" / f"{run_id}.json").unlink()

    def table(self, name: str) -> pa.Table:
        if name not in TABLES:
            raise unknown("table", name, TABLES)
        if not self.exists():
            raise Refused(f"{self.folder} holds no sweep: it has no results.parquet")
        # Parts are read first: one that vanishes meanwhile is in the tables by then.
        return self._table(name, self._parts())

    def frame(self, name: str) -> pd.DataFrame:
        return self.table(name).to_pandas()

    def _parts(self) -> dict[str, dict[str, list[Row]]]:
        parts = {}
        for path in sorted(self.folder.glob("parts/*.json")):
            try:
                part = json.loads(path.read_bytes())
            except FileNotFoundError:
                continue
            except ValueError as error:
                raise _damaged(path, error) from error
            _require_known_version(path, part["schema_version"])
            parts[path.stem] = part["tables"]
        return parts

    def _table(self, name: str, parts: Mapping[str, Mapping[str, list[Row]]]) -> pa.Table:
        path, rows = self.folder / f"{name}.parquet", []
        if path.exists():
            try:
                stored = pq.ParquetFile(path).read()
            except (pa.ArrowException, OSError) as error:
                raise _damaged(path, error) from error
            version = (stored.schema.metadata or {}).get(VERSION_KEY)
            if version is None:
                raise Refused(f"{path} was not written by sweeper: it has no schema version")
            _require_known_version(path, int(version))
            if not parts:
                return stored
            rows = [row for row in stored.to_pylist() if row["run_id"] not in parts]
        return _to_arrow(name, rows + [row for part in parts.values() for row in part.get(name, [])])


def _damaged(path: Path, error: Exception) -> Refused:
    return Refused(f"{path} is damaged ({one_line(error)}): move it away or restore it")


def _require_known_version(path: Path, version: int) -> None:
    if version > SCHEMA_VERSION:
        raise Refused(f"{path} has schema {version}, newer than this sweeper's {SCHEMA_VERSION}: upgrade")


def _to_arrow(name: str, rows: list[Row]) -> pa.Table:
    columns = {}
    for column, kind in TABLES[name].items():
        values = [row.get(column) for row in rows]
        if kind == "float":  # Arrow refuses integers past 2**53, which FLOP counts reach
            values = [value if value is None else float(value) for value in values]
        columns[column] = pa.array(values, _TYPES[kind], from_pandas=True)
    for column in sorted({key for row in rows for key in row} - set(columns)):
        columns[column] = _free_column([row.get(column) for row in rows])
    return pa.table(columns, metadata={VERSION_KEY: str(SCHEMA_VERSION)})


def _free_column(values: list[Any]) -> pa.Array:
    """A user's parameter or metric: the narrowest type that holds every value, else text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {int}, {float}, {int, float}):
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            pass
    texts = [v if v is None or isinstance(v, str) else json.dumps(v, sort_keys=True) for v in values]
    return pa.array(texts, pa.string())
