"""Markdown in which users' text stays text."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from sweeper.report.text import printable

# An underscore between letters is never emphasis. Entities also stop GitHub's maths.
_ACTIVE = re.compile(r"[\\`*\[\]<>|$&~#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w/]+[:/])")


def escaped(text: str) -> str:
    return _ACTIVE.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> str:
    lines = [map(escaped, heads), ("--:" if head in right else "---" for head in heads)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [*lines, *(map(escaped, row) for row in rows)])
