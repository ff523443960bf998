"""S4 DPLR as a sweeper workload."""

import torch

from sweeper.models.s4_dplr.layer import S4DPLR
from sweeper.models.support import skip_without_triton
from sweeper.workload import Case, Workload

CHECKED_STATES = 2**24  # the float64 reference holds a few times this many numbers


def build(case: Case, hidden_dim: int, rank: int, ternary: bool, inference: bool) -> Workload:
    skip_without_triton(case)
    layer = S4DPLR(case.d_model, hidden_dim, rank, ternary, inference).to(case.device)
    u = torch.randn(case.batch_size, case.seq_len, case.d_model, dtype=case.dtype, device=case.device)
    return Workload(
        fn=layer,
        inputs=(u,),
        kwargs={"method": case.method},
        reference=lambda u, method: layer.reference(u),
        check_rows=max(1, CHECKED_STATES // (case.seq_len * max(hidden_dim, case.d_model))),
        metrics=lambda: {"cached_grids": len(layer.grids)},
    )
