"""The interpreter accepts code that the compiler rejects, so every kernel is also compiled."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import environment

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
WITH_PRODUCTS = {
    "s4": {"s4_operators", "s4_states", "s4_chain", "s4_scan", "s4_outputs", "s4_outer"}
    | {f"s4_{step}_backward" for step in ("operators", "double", "step", "solve")},
    "remixed": {"remix", "remix_gate_backward", "remix_unmix"},
    "sampling": {"sample_tiles", "sample_winners"},
}


@pytest.mark.parametrize("name", WITH_PRODUCTS)
@pytest.mark.parametrize(("capability", "dtypes"), [(90, ["bf16", "tf32", "fp32"]), (80, ["fp16"])])
def test_compiles_with_tensor_cores_only_where_allowed(name, capability, dtypes):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability), name, *dtypes]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = json.loads(done.stdout.splitlines()[-1])
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES[capability]
    assert not any(kernel["reads_clock"] for kernel in kernels)  # scopes cost nothing when off
    for dtype in dtypes:
        with_mma = {
            kernel["name"].removesuffix("_specialized")
            for kernel in kernels
            if kernel["dtype"] == dtype and kernel["mma"]
        }
        unused = {"tf32": {"s4_chain"}, "bf16": {"s4_scan"}}.get(dtype, set())
        assert with_mma == (set() if dtype == "fp32" else WITH_PRODUCTS[name] - unused)
    specialized = any(kernel["name"].endswith("_specialized") for kernel in kernels)
    assert specialized == (capability == 90 and name != "s4")
