"""From a job to a workload."""

from __future__ import annotations

import copy
import importlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from hydra.utils import get_object

from sweeper.errors import Refused, one_line
from sweeper.plan.job import Job
from sweeper.records import SHAPE_KEYS, Row
from sweeper.workload import Case, Workload


def locate(target: str) -> Callable[..., Any]:
    importlib.invalidate_caches()  # the fork server may be older than the user's file
    try:
        return get_object(target)
    except Exception as error:
        raise Refused(f"cannot import {target}: {one_line(error.__cause__ or error)}") from error


def build(job: Job, method: str, device: torch.device) -> Workload:
    """Every method gets the same seeds, and so the same inputs and weights."""
    factory = locate(job.target)
    random.seed(job.seed)
    np.random.seed(job.seed % 2**32)
    torch.manual_seed(job.seed)
    case = Case(method, getattr(torch, job.dtype.torch_dtype), device, **job.shape, tolerance=job.tolerance)
    with torch.enable_grad():
        workload = factory(case, **copy.deepcopy(job.params))
    if not isinstance(workload, Workload):
        raise TypeError(f"{job.target} must return a sweeper.Workload, not {type(workload).__name__}")
    return workload


def sizes(job: Job, workload: Workload) -> Row:
    """The columns for the sizes that really run."""
    columns: Row = {}
    for key, value in workload.sizes.items():
        if key in SHAPE_KEYS:
            columns[key] = None if value is None else int(value)
        else:
            columns[f"model.{key}"] = plain(value)
    batch, length = ((job.shape | columns)[key] for key in ("batch_size", "seq_len"))
    tokens = (batch or 1) * (length or 1) if batch or length else None
    return columns | {"tokens": int(workload.tokens) if workload.tokens else tokens}


def arithmetic(job: Job, device: torch.device) -> str:
    """The type of FLOPs that are declared as a plain number."""
    if job.dtype.tf32 and device.type == "cuda":
        return "tf32"
    return {"float64": "fp64", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}[
        job.dtype.torch_dtype
    ]


def plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.generic | np.ndarray) else value
