"""Checked timings, rooflines and profiles for GPU kernels. Importing this does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sweeper.workload import Case, Cost, Skip, Workload, declare

if TYPE_CHECKING:
    from os import PathLike

    import pandas as pd

__version__ = "0.1.0"
__all__ = ["Case", "Cost", "Skip", "Workload", "declare", "load"]


def load(folder: str | PathLike[str], table: str = "results") -> pd.DataFrame:
    """One table of a sweep, finished or not: results, kernels, ops or modules."""
    from sweeper.store import Store

    return Store(folder).frame(table)
