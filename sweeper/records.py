"""The stored tables' columns, and the plain records that cross the process boundary."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from sweeper.workload import ARITHMETIC

SCHEMA_VERSION = 1
PHASES = ("forward", "forward_backward")
TIMERS = ("wall", "events", "graph", "graph_cold")
FORMATS = ("png", "svg", "pdf")
SOFTWARE_KEYS = ("torch_version", "triton_version", "python_version", "cuda_version")
PATH_SUFFIXES = ("_dir", "_path", "_file")  # of keys whose values are paths
SHAPE_KEYS = ("batch_size", "seq_len", "d_model")

Row = dict[str, Any]


def _columns(*groups: tuple[str, str]) -> dict[str, str]:
    return {name: kind for kind, names in groups for name in names.split()}


def _per_type(pattern: str) -> str:
    return " ".join(pattern.format(kind) for kind in ARITHMETIC)


_JOIN = ("str", "run_id case_id")

# Results also get a `model.<name>` column per parameter and a `metric.<name>` column per metric,
# and a `dcgm.<field>` column per extra DCGM field.
TABLES: dict[str, dict[str, str]] = {
    "results": _columns(
        _JOIN,
        ("str", "model method dtype"),
        ("int", "batch_size seq_len d_model"),
        ("str", "phase timer"),
        ("bool", "compile"),
        ("str", "status error warnings"),
        ("float", "median_ms mean_ms min_ms p20_ms p80_ms ci_low_ms ci_high_ms"),
        ("floats", "samples_ms"),
        ("int", "n_samples calls_per_sample tokens"),
        ("float", "tokens_per_s"),
        ("bool", "noisy drifting"),
        ("int", "cold_copies"),
        ("float", "cold_turnover hidden_bytes"),
        ("float", f"flops {_per_type('flops_{}')} bytes min_bytes"),
        ("str", "cost_source"),
        ("float", "tflops gb_per_s floor_ms roof_ms roof_pct"),
        ("str", "bound"),
        ("bool", "above_roof"),
        ("str", "checked"),
        ("float", "rel_error grad_rel_error tolerance"),
        ("float", "peak_allocated_mib peak_reserved_mib launches kernel_ms tensor_core_pct compile_s"),
        ("float", "host_ms idle_ms longest_gap_ms host_syncs allocated_bytes freed_bytes cost_coverage_pct"),
        ("float", "sm_active_pct tensor_active_pct dram_active_pct power_w energy_per_token_j"),
        ("float", "sm_clock_mhz memory_clock_mhz ncu_dram_bytes ncu_tensor_core_pct"),
        ("str", "activity_source throttle_reasons"),
        ("bool", "throttled shared_device"),
        ("int", "graph_breaks"),
        ("str", "graph_break_reasons"),
        ("str", "device device_name device_uuid"),
        ("int", "cache_bytes cpu_threads"),
        ("float", "peak_gb_per_s copy_gb_per_s read_gb_per_s launch_us graph_launch_us"),
        ("float", f"{_per_type('peak_tflops_{}')} {_per_type('sustained_tflops_{}')}"),
        ("float", f"datasheet_gb_per_s {_per_type('datasheet_tflops_{}')}"),
        ("str", "sweeper_version python_version torch_version triton_version cuda_version"),
        ("str", "git_commit command job_dir request_id sweep_id sources baseline"),
        ("int", "seed process"),
        ("float", "timed_from timed_until"),
    ),
    "kernels": _columns(
        _JOIN,
        ("str", "name kind"),
        ("float", "calls time_ms share_pct"),
        ("str", "tensor_core tensor_core_basis"),
        ("float", "ncu_dram_bytes ncu_tensor_instructions"),
    ),
    "ops": _columns(
        _JOIN,
        ("str", "op shapes module direction"),
        ("int", "calls"),
        ("float", f"flops {_per_type('flops_{}')} bytes time_ms floor_ms recoverable_ms"),
        ("str", "bound"),
        ("strs", "kernels"),
        ("floats", "kernel_ms"),
        ("float", "launches ncu_dram_bytes ncu_tensor_instructions"),
    ),
    "targets": _columns(
        _JOIN,
        ("str", "timer"),
        ("int", "rank"),
        ("str", "kind name detail modules direction"),
        ("int", "calls"),
        ("float", "time_ms floor_ms bytes_saved launches_saved recoverable_ms recoverable_pct speedup"),
    ),
    "lines": _columns(
        _JOIN, ("str", "file"), ("int", "line"), ("str", "source"), ("float", "host_ms share_pct")
    ),
    "scopes": _columns(
        _JOIN,
        ("str", "kernel scope"),
        ("int", "warp programs"),
        ("float", "calls mean_cycles cycles share_pct"),
    ),
    "modules": _columns(
        _JOIN,
        ("str", "kind module module_type"),
        ("int", "depth"),
        ("float", "calls inclusive_ms self_ms inclusive_pct self_pct"),
    ),
}


def digest(value: Any, length: int = 16) -> str:
    """A name for plain data that is the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
