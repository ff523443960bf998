"""Sets sweeper's cold timer and roofs beside independent readings. Needs a GPU: `make calibrate`."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import sweeper

HERE = Path(__file__).parent
SIZES_MB = (1, 8, 64, 512)


def build(case):
    x = torch.randn(case.seq_len, case.d_model, dtype=case.dtype, device=case.device)
    if case.method == "product":
        return sweeper.Workload(torch.mm, (x, torch.randn_like(x).T))
    return sweeper.Workload({"elementwise": torch.neg, "copy": torch.clone}[case.method], (x,))


def measured(out, *words):
    fixed = "model=calibration", "phase=forward", "timer=graph_cold", "profile.enabled=false", f"out={out}"
    command = [sys.executable, "-m", "sweeper", "--config-dir=conf", "device=cuda", *fixed, *words]
    subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.DEVNULL)
    return sweeper.load(out)


def profiled_us(megabytes, trace):
    """The kernel's own time, over buffers that turn L2 over at least ten times."""
    count = max(2, 10 * torch.cuda.get_device_properties().L2_cache_size // (2 * megabytes * 2**20))
    pairs = [torch.randn(2, megabytes * 2**19, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for source, target in pairs * 8:
            torch.neg(source, out=target)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    times = [
        event["dur"] for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"
    ]
    return statistics.median(times[count:])


def main(folder):
    lengths = ",".join(str(512 * size) for size in SIZES_MB)
    elementwise = measured(folder / "a", "method=elementwise", "d_model=1024", f"seq_len={lengths}")
    copy = measured(folder / "b", "method=copy", "d_model=8192", "seq_len=65536").iloc[0]
    product = measured(folder / "c", "method=product", "d_model=8192", "seq_len=8192").iloc[0]
    print(f"{copy.device_name}, torch {copy.torch_version}\n  MB  graph_cold µs  profiler µs  difference")
    for size, ms in zip(SIZES_MB, elementwise.sort_values("seq_len").median_ms, strict=True):
        ours, theirs = 1e3 * ms, profiled_us(size, folder / "trace.json")
        print(f"{size:4} {ours:14.2f} {theirs:12.2f} {ours - theirs:+8.2f} µs {ours / theirs - 1:+.1%}")
    for name, row, rate, roof in (
        ("copy", copy, "gb_per_s", "gb_per_s"),
        ("product", product, "tflops", "tflops_bf16"),
    ):
        peak, sheet = row[f"peak_{roof}"], row[f"datasheet_{roof}"]
        print(
            f"{name}: {row[rate]:.0f} {rate}, {row.roof_pct:.1f}% of {peak:.0f}, "
            f"which is {peak / sheet:.1%} of {sheet}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
