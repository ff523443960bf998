"""Checked timings, rooflines and profiles for GPU kernels. Importing this does not import torch."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.workload import Case, Cost, Skip, Workload, declare

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from os import PathLike

    import pandas as pd
    from torch import nn

    from sweeper.measure.activity import Telemetry
    from sweeper.report.step_report import StepReport

__version__ = "0.1.0"
__all__ = ["Case", "Cost", "Skip", "Workload", "declare", "load", "profile", "sweep", "telemetry"]


def load(folder: str | PathLike[str], table: str = "results") -> pd.DataFrame:
    """One table of a sweep, finished or not: results, kernels, ops, targets, modules, lines or scopes."""
    from sweeper.store import Store

    return Store(folder).frame(table)


def sweep(
    overrides: Sequence[str] = (), config_dir: str | PathLike[str] | None = None, quiet: bool = False
) -> pd.DataFrame:
    """Runs `python -m sweeper` with these overrides and returns the folder's results, failed rows included.

    `attrs` holds the folder as `out` and the exit status as `status`. A refusal raises ValueError.
    """
    from sweeper.run import detached

    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list, such as {overrides.split()}")
    return detached.sweep(
        [*overrides, *([] if config_dir is None else [f"--config-dir={config_dir}"])], quiet
    )


def profile(
    step: Callable[[], Any],
    warmup: int = 3,
    active: int = 5,
    trace_path: str | PathLike[str] | None = None,
    with_stack: bool = False,
    module: nn.Module | None = None,
) -> StepReport:
    """Kernels, Tensor Core share and targets of a function of no arguments, such as a training step.

    It is called up to `warmup + 2 * active + 7` times. With `module`, time is also given by submodule.
    """
    from sweeper.measure.standalone import profile_step

    path = None if trace_path is None else Path(trace_path).expanduser()
    return profile_step(step, warmup, active, path, with_stack, module)


def telemetry(
    device: int | str = 0, seconds: float = 1.0, dcgm_fields: Sequence[int] = (1002, 1004, 1005)
) -> Telemetry:
    """A card's activity over the next `seconds`, by index or UUID. It opens no CUDA context."""
    from sweeper.measure import activity, card
    from sweeper.plan.values import number

    if isinstance(device, str) and device.removeprefix("cuda:").isdigit():
        device = int(device.removeprefix("cuda:"))
    return activity.read(card.Card.find(device), number("seconds", seconds), dcgm_fields, time.sleep)
