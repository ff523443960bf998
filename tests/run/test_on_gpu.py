import pytest
from helpers import QUICK, sweep

pytestmark = pytest.mark.gpu


def test_all_four_timers_in_both_phases(tmp_path):
    words = "method=triton", "timer=wall,events,graph,graph_cold", "seq_len=300"
    rows, _ = sweep(tmp_path, *words, *QUICK, device="cuda")
    assert list(rows.status) == ["ok"] * 8
    assert (rows[rows.timer == "graph_cold"].cold_turnover >= 3).all()
    assert (rows.tensor_core_pct > 0).all() and set(rows.cost_source) == {"counted+declared"}
    # The timers' own buffers would make these differ.
    assert rows.groupby("phase").peak_allocated_mib.nunique().eq(1).all()


def test_a_call_that_cannot_be_captured_keeps_its_other_timer(tmp_path):
    rows, _ = sweep(tmp_path, "model=awkward_for_graphs", *QUICK, device="cuda")
    for row in rows.itertuples():
        if row.timer == "graph_cold" and row.method not in ("plain", "closure"):
            assert row.status == "skipped" and "cannot be captured" in row.error, row
        else:
            assert row.status == "ok" and row.flops is not None, row
    cold = rows[(rows.timer == "graph_cold") & (rows.phase == "forward")].set_index("method")
    assert "stay warm" in cold.warnings["closure"] and cold.hidden_bytes["plain"] == 0
    assert cold.peak_allocated_mib["plain"] == 2 * 4 * 512 * 64 * 2 / 2**20
