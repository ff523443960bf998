import csv
import json
import subprocess
import sys

import pandas as pd
import pytest
from helpers import environment, sweeper
from synthetic import grid, run, store


def test_exports_need_no_torch_and_hold_the_filtered_rows(tmp_path):
    rows = grid(["a", "=b,é"], lambda m, p: (m + 1) * p["seq_len"], dtype=["bf16", "fp32"], seq_len=[8, 16])
    store(tmp_path, [*rows, run("a", status="oom", error="-1 bytes", seq_len=32)])
    words = f"report {tmp_path} --formats png --where dtype=bf16 baseline=a --stats median_ms,speedup".split()
    words += [f"--export={tmp_path}/rows.{suffix}" for suffix in ("csv", "json", "md")] + [
        f"--wide={tmp_path}/wide.csv"
    ]
    code = f"import sys; sys.modules['torch'] = None; from sweeper.cli import main; sys.exit(main({words}))"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)
    with (tmp_path / "wide.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [
            ["seq_len", "a (median_ms)", "a (speedup)", "'=b,é (median_ms)", "'=b,é (speedup)"],
            ["8", "8.0", "1.0", "16.0", "0.5"],
            ["16", "16.0", "1.0", "32.0", "0.5"],
            ["32", "", "", "", ""],
        ]
    long, records = pd.read_csv(tmp_path / "rows.csv"), json.loads((tmp_path / "rows.json").read_text())
    assert set(long.method) == {"a", "'=b,é"} and long.error[4] == "'-1 bytes"
    assert [record["method"] for record in records] == ["a", "=b,é"] * 2 + ["a"] and records[4][
        "median_ms"
    ] is None
    assert "| =b,é | 16 | ok | 32 |" in (tmp_path / "rows.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--where seq_lne=1", "did you mean 'seq_len'"),
        ("--where seq_len=7", "no row is left"),
        ("--x d_model", "not swept"),
        ("--export rows.xlsx", "end its name with"),
        ("--wide w.csv --stats median", "did you mean 'median_ms'"),
    ],
)
def test_refusals(tmp_path, words, message):
    done = sweeper(
        "report", store(tmp_path, grid("a", lambda *_: 1, seq_len=[1, 2])), *words.split(), cwd=tmp_path
    )
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "report.html").exists()
