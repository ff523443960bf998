"""Hydra's override syntax, read and written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from sweeper.errors import Refused

_PATH_KEY = re.compile(r"out|.*_(dir|path|file)")
_PATH_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)")\s*(?:,|$)|([^,]*)(?:,|$)""")
_PLAIN = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_KEYWORDS = ("true", "false", "null", "inf", "nan")


@dataclass(frozen=True)
class Setting:
    """One `key=value` of the command line, with each of its values as Hydra text."""

    prefix: str  # "", "+", "++" or "~"
    key: str
    texts: tuple[str, ...]
    values: tuple[Any, ...]

    def text(self, index: int | None = None) -> str:
        chosen = self.texts if index is None else self.texts[index : index + 1]
        bare = self.prefix == "~" and self.values == (None,)
        return f"{self.prefix}{self.key}" + ("" if bare else f"={','.join(chosen)}")


def literal(value: Any) -> str:
    """Text that Hydra reads back as exactly this value."""
    if isinstance(value, str):
        if _PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS:
            return value
        escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
        return QuotedString(escaped, Quote.single).with_quotes()
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(literal, value)) + "]"
    return "null" if value is None else str(value).lower()


def split_paths(text: str) -> list[str]:
    """Paths as typed. A comma separates them unless it is quoted."""
    return [m[m.lastindex or 0] for m in _PATH_ITEM.finditer(text) if m[0]]


def parse(word: str) -> Setting:
    name, equals, text = word.partition("=")
    key = name.lstrip("+~")
    prefix = name[: len(name) - len(key)]
    if not equals and prefix != "~":
        raise Refused(f"cannot read {word!r}: write key=value, with no space after a comma")
    if equals and not text:
        raise Refused(f"{key} has no value")
    if equals and _PATH_KEY.fullmatch(key):
        paths = [None if path == "null" else path for path in split_paths(text)]
        word = f"{name}={','.join(map(literal, paths))}"
    try:
        override = OverridesParser.create().parse_overrides([word])[0]
        choices = _choices(override)
    except HydraException as error:
        raise Refused(f"cannot read {word!r}: {str(error).splitlines()[0]}") from error
    return Setting(prefix, key, tuple(choices), tuple(choices.values()))


def _choices(override: Override) -> dict[str, Any]:
    if not override.is_sweep_override():
        return {override.get_value_element_as_str(): override.value()}
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise Refused(f"{override.input_line}: give a list of values or range(...)")
    values = map(Override._convert_value, override.sweep_iterator())
    choices = dict(zip(override.sweep_string_iterator(), values, strict=True))
    if not choices:
        raise Refused(f"{override.input_line} has no values")
    return choices
