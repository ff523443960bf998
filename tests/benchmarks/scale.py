"""Time and memory of large reports and large grids. Needs no GPU: `make scale`."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS))


def megabytes(pid):
    """Proportional set size, so that pages shared between forks count once."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        return int(next(line for line in lines if line.startswith("Pss:")).split()[1]) / 1024
    return 0


def family(pid):
    with suppress(OSError):
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return [pid, *(each for child in children.split() for each in family(child))]
    return []


def watched(*words, every):
    """The command's start, and readings of the time, its own memory and that of all its processes."""
    start, readings = time.time(), []
    command = [sys.executable, "-m", "sweeper", *map(str, words)]
    with subprocess.Popen(command, cwd=TESTS / "user", stdout=subprocess.DEVNULL) as process:
        while True:
            with suppress(subprocess.TimeoutExpired):
                if process.wait(every):
                    sys.exit(f"{command} failed")
                return start, readings
            readings.append((time.time(), megabytes(process.pid), sum(map(megabytes, family(process.pid)))))


def make_sweep(folder, count):
    import synthetic

    axes = {
        "dtype": ["bf16", "fp32"],
        "phase": ["forward", "forward_backward"],
        "d_model": [64, 128, 256, 512, 1024],
    }
    axes |= {"seq_len": range(256, 6401, 256), "batch_size": range(1, count // 5000 + 1)}
    rows = synthetic.grid("abcde", lambda m, p: (1 + m) + p["seq_len"] * p["d_model"] / 1e5 / (1 + m), **axes)
    both = [row | {"timer": "wall", "request_id": row["request_id"] + "w"} for row in rows] + rows
    synthetic.store_with_details(folder, both)


def report(folder, count):
    maker = multiprocessing.Process(target=make_sweep, args=(folder, count))
    maker.start()
    maker.join()
    start, readings = watched("report", folder, every=0.25)
    size, peak = (folder / "report.html").stat().st_size / 1e6, max(reading[2] for reading in readings)
    print(f"{count:,} rows: {time.time() - start:.1f} s, {peak:,.0f} MB at most, a page of {size:.0f} MB")


def grid(folder, count):
    words = "--config-dir=conf model=softmax method=torch phase=forward device=cpu batch_size=1 d_model=8"
    words += f" seq_len=range(1,{count + 1}) timing.warmup=1 timing.repeats=3 out={folder}"
    start, readings = watched(*words.split(), every=1)
    total = time.time() - start

    import sweeper

    timed = sweeper.load(folder).timed_from.sort_values().tolist()
    first = min(path.stat().st_mtime for path in folder.glob("jobs/*/config.yaml")) - start
    during = [reading for reading in readings if reading[0] < timed[-1]]
    figures = {
        "first job, s": first,
        "each job, s": (timed[-1] - timed[0]) / (count - 1),
        "each of the last 50, s": (timed[-1] - timed[-51]) / 50,
        "driver, MB": max(reading[1] for reading in during),
        "all processes, MB": max(reading[2] for reading in during),
        "whole command, s": total,
    }
    print(f"{count:,} jobs: {json.dumps({key: round(value, 2) for key, value in figures.items()})}")


if __name__ == "__main__":
    for count in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            {"report": report, "grid": grid}[sys.argv[1]](Path(folder) / "out", int(count))
