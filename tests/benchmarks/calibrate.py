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
# `clone` of a contiguous tensor is a cudaMemcpy, so the copy is also made by a kernel.
COPIES = {"memcpy": torch.clone, "copy_kernel": lambda x: x * 1}


def build(case, megabytes):
    if case.method != "elementwise" and megabytes != SIZES_MB[-1]:
        raise sweeper.Skip("measured once")
    shape = (8192, 8192) if case.method == "product" else (megabytes * 2**19,)
    x = torch.randn(shape, dtype=case.dtype, device=case.device)
    if case.method == "product":
        return sweeper.Workload(torch.mm, (x, torch.randn_like(x).T), lambda a, b: a.double() @ b.double())
    if case.method in COPIES:
        return sweeper.Workload(COPIES[case.method], (x,), lambda x: x.float())
    return sweeper.Workload(torch.neg, (x,), lambda x: -x.float())


def measured(out, words):
    words += " --config-dir=conf model=calibration device=cuda phase=forward profile.enabled=false"
    command = [sys.executable, "-m", "sweeper", *words.split(), f"out={out}"]
    subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.DEVNULL)
    return sweeper.load(out).query("status == 'ok'")


def profiled_us(megabytes, trace):
    """The kernel's own time, over buffers that turn L2 over at least ten times."""
    count = max(2, 10 * torch.cuda.get_device_properties().L2_cache_size // (2 * megabytes * 2**20))
    pairs = [torch.randn(2, megabytes * 2**19, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for source, target in pairs * 8:
            torch.neg(source, out=target)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    return statistics.median([event["dur"] for event in events if event.get("cat") == "kernel"][count:])


def main(folder):
    measured(folder, f"timer=graph_cold method=elementwise model.megabytes={','.join(map(str, SIZES_MB))}")
    large = "method=memcpy,copy_kernel,product"
    rows = measured(folder, f"timer=graph_cold,events {large} model.megabytes={SIZES_MB[-1]}")
    elementwise = rows[rows.method == "elementwise"].sort_values("model.megabytes")
    print(f"{rows.device_name.iloc[0]}\n  MB  graph_cold µs  profiler µs  difference")
    for size, ms in zip(SIZES_MB, elementwise.median_ms, strict=True):
        ours, theirs = 1e3 * ms, profiled_us(size, folder / "trace.json")
        print(f"{size:4} {ours:14.2f} {theirs:12.2f} {ours - theirs:+8.2f} µs {ours / theirs - 1:+.1%}")
    for _, row in rows[rows.method != "elementwise"].iterrows():
        rate, roof = ("tflops", "tflops_bf16") if row.method == "product" else ("gb_per_s", "gb_per_s")
        peak, sheet = row[f"peak_{roof}"], row[f"datasheet_{roof}"]
        print(f"{row.method}, {row.timer}: {row[rate]:.0f} {rate}, {row.roof_pct:.1f}% of {peak:.0f}", end="")
        print(f", which is {peak / sheet:.1%} of the datasheet's {sheet:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
