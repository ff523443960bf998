"""Sets the Tensor Core classes and the byte model beside Nsight Compute. Needs a GPU: `make counters`.

It does what `profile.ncu=true` does, but starts ncu once for all the cases.
"""

import sys
import tempfile
from pathlib import Path

import torch

from sweeper.analyze.ops import op_table
from sweeper.analyze.tensor_cores import classify
from sweeper.measure import build, device, ncu, profile, solo
from sweeper.measure.recording import record_ops
from sweeper.measure.step import Step
from sweeper.plan.grid import plan

TRAINING = "dtype=bf16,fp32 phase=forward_backward"
FORWARD = "dtype=bf16,fp32 phase=forward"
WIDE = "batch_size=16 seq_len=2048 d_model=768"
SWEEPS = {
    "classes": [
        f"model=s4_dplr method=direct,triton {TRAINING}",
        f"model=s4_dplr method=transfer,chunked {FORWARD}",
        f"model=remixed_linear,dense_linear,dense_gpt {TRAINING}",
        f"model=remixed_gpt,lm_head_sampling {FORWARD}",
    ],
    "bytes": [
        "model=s4_dplr method=direct shape=long phase=forward",
        f"model=remixed_linear,dense_linear model.out_ratio=4 {WIDE} phase=forward",
        f"model=dense_gpt model.n_head=6 model.vocab_size=32768 {WIDE} phase=forward",
        "model=lm_head_sampling model.vocab_size=151936 d_model=4096 batch_size=256 phase=forward",
    ],
}


def measure(sweeps):
    cases = [
        (job, m, job.phases[0])
        for words in sweeps
        for job in plan(words.split(), []).jobs
        for m in job.methods
    ]
    recorded, launches, by_ptx = [], [], []
    for job, method, phase in cases:
        card = device.select("cuda")
        with device.tf32(job.dtype.tf32):
            step = Step.of(build.build(job, method, card), phase, compile=False)
            step.enter()
            recording = record_ops(step, step.module, card, build.arithmetic(job, card), timed=True)
        recorded.append(recording.ops)
        launches.append(recording.launches())
        by_ptx.append(profile.triton_kernels())
        del step, recording
        forget_triton_kernels()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        counted = ncu.counters([solo.request(*case) for case in cases], Path(folder) / "ncu.csv")
    ncu.attach(counted, [launch for each in launches for launch in each])
    labels = [f"{job.model} {method} {job.dtype.name} {phase}" for job, method, phase in cases]
    return zip(labels, recorded, launches, by_ptx, strict=True)


def forget_triton_kernels():
    """In a sweep each case has its own process, and so sees only its own dtype's variants."""
    for kernel in profile.compiled_triton_kernels():
        kernel.src.fn.device_caches.clear()
        kernel.name = "(earlier case)"


def classes(measured):
    for label, _, launches, by_ptx in measured:
        wrong = [
            launch
            for launch in launches
            if classify(launch.name, launch.kind, by_ptx)[0]
            != ("yes" if launch.ncu_tensor_instructions else "no")
        ]
        share = 1 - sum(launch.time_ms for launch in wrong) / sum(launch.time_ms for launch in launches)
        print(f"{share:7.2%} of device time agrees  {label}")
        for name, count in {launch.name: launch.ncu_tensor_instructions for launch in wrong}.items():
            print(f"        {count:.0f} instructions: {name[:150]}")


def modelled_bytes(measured):
    least = 4 * torch.cuda.get_device_properties().L2_cache_size
    for label, ops, _, _ in measured:
        print(label)
        for op in op_table(ops, {}):
            counted = op["ncu_dram_bytes"]
            if counted and max(counted, op["bytes"]) > least * op["calls"]:
                gap, each = op["bytes"] / counted - 1, counted / op["calls"] / 1e6
                print(f"  {gap:+5.0%} of {each:6.0f} MB  {op['op']} {op['shapes']}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    print(torch.cuda.get_device_name())
    for name in sys.argv[1:]:
        {"classes": classes, "bytes": modelled_bytes}[name](measure(SWEEPS[name]))
