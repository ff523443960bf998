"""The provenance columns: device, ceilings, versions and commit."""

from __future__ import annotations

import subprocess
from functools import cache

import yaml

from sweeper.errors import Refused
from sweeper.plan.grid import CONF
from sweeper.records import Row
from sweeper.run import children

PROBE_TIMEOUT_S = 300


@cache
def machine(device: str, remeasure_ceilings: bool) -> tuple[Row, str | None]:
    """The columns, and a warning if the ceilings could not be measured."""
    values, failure = children.ask("probe", {"request": device, "again": remeasure_ceilings}, PROBE_TIMEOUT_S)
    if not values:
        raise Refused(f"cannot open device={device}: {failure and failure.reason}")
    row = {key: value for part in values for key, value in part.items()}
    warning = f"no ceilings: {failure.reason}" if failure else None
    if row.pop("busy", False):
        warning = "the roofs were measured on a busy host and may be low: run again with ceilings=measure"
    return row | datasheet(row["device_name"]) | {"git_commit": _commit()}, warning


def datasheet(device_name: str) -> Row:
    for path in CONF.glob("hardware/*.yaml"):
        card = yaml.safe_load(path.read_text())
        if device_name in card["device_names"]:
            rates = {f"datasheet_tflops_{kind}": rate for kind, rate in card["tflops"].items()}
            return rates | {"datasheet_gb_per_s": card["gb_per_s"]}
    return {}


def _commit() -> str | None:
    """Of the working directory, where the user's kernels are."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
