"""How jobs, in whatever process a launcher puts them, tell the driver what they are doing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

NAME = "journal.jsonl"


def write(out: Path, **entry: Any) -> None:
    with (out / NAME).open("a") as file:
        file.write(json.dumps(entry) + "\n")


class Reader:
    """Reads the entries written after it was made."""

    def __init__(self, out: Path) -> None:
        self.path = out / NAME
        self.path.touch()
        self.start = self.offset = self.path.stat().st_size

    def read(self) -> list[dict[str, Any]]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            lines = file.read().split(b"\n")[:-1]
        self.offset += sum(len(line) + 1 for line in lines)
        entries = []
        for line in lines:
            try:
                entries.append(json.loads(line))
            except ValueError:  # appends from several hosts can interleave
                continue
        return entries
