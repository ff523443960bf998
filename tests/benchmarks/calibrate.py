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


def build(case, megabytes):
    if case.method != "elementwise" and megabytes != SIZES_MB[-1]:
        raise sweeper.Skip("measured once")
    shape = (8192, 8192) if case.method == "product" else (megabytes * 2**19,)
    x = torch.randn(shape, dtype=case.dtype, device=case.device)
    if case.method == "product":
        return sweeper.Workload(torch.mm, (x, torch.randn_like(x).T), lambda a, b: a.double() @ b.double())
    fn, reference = (
        (torch.clone, lambda x: x.float()) if case.method == "copy" else (torch.neg, lambda x: -x.float())
    )
    return sweeper.Workload(fn, (x,), reference)


def measured(out):
    words = (
        "--config-dir=conf model=calibration device=cuda phase=forward timer=graph_cold profile.enabled=false"
    )
    sizes = f"model.megabytes={','.join(map(str, SIZES_MB))}"
    command = [sys.executable, "-m", "sweeper", *words.split(), sizes, f"out={out}"]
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
    times = [
        event["dur"] for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"
    ]
    return statistics.median(times[count:])


def main(folder):
    rows = measured(folder / "out")
    elementwise = rows[rows.method == "elementwise"]
    copy, product = (rows[rows.method == method].iloc[0] for method in ("copy", "product"))
    print(f"{copy.device_name}, torch {copy.torch_version}\n  MB  graph_cold µs  profiler µs  difference")
    for size, ms in zip(SIZES_MB, elementwise.sort_values("model.megabytes").median_ms, strict=True):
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
