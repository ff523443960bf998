"""The mix, product, gate and bias for any card, dtype and size."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from sweeper.kernels.remixed.tiles import BO, Problem, token_tile, work_item
from sweeper.kernels.support import block, cdiv, dot_precision

GROUP = tl.constexpr(4)  # their accumulators take half of a thread's registers
FEW_TEMPLATES = 8  # can be mixed in 16 bits, and fit shared memory twice over


@triton.jit(do_not_specialize=["tiles", "length"])
def remix(
    h: tl.tensor,
    alpha: tl.tensor,
    templates: tl.tensor,
    coefficients: tl.tensor,
    gate_basis: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    ungated: tl.tensor,
    tiles: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    O: tl.constexpr,
    M: tl.constexpr,
    RANK: tl.constexpr,
    CHUNK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PANEL: tl.constexpr,
    PRECISION: tl.constexpr,
    NARROW: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """Computes yᵀ = W hᵀ for GROUP tiles of tokens: only wgmma's left operand can come from registers."""
    first, o = work_item(tl.program_id(0), tiles, O, GROUP, PANEL)
    o, t = o + tl.arange(0, BO)[:, None], tl.arange(0, BT)[None, :]
    places = [token_tile(first + g, tiles, length, CHUNK, BT) for g in (0, 1, 2, 3)]
    # As 1 × 1 tensors: with scalars, the compiler sends each mixed tile through shared memory.
    weights = [alpha + place[2].to(tl.int64) * K + tl.zeros((1, 1), tl.int32) for place in places]
    mixing: tl.constexpr = h.dtype.element_ty if NARROW else tl.float32
    totals = [tl.zeros((BO, BT), tl.float32) for place in places]
    for start in range(0, M, BM):
        m = start + tl.arange(0, BM)
        at = templates + (m[None, :] * O + o if TRANSPOSED else o * M + m[None, :])
        for k in tl.static_range(K):
            template = tl.load(at + k * O * M, (o < O) & (m < M)[None, :], 0.0).to(mixing)
            shares = [tl.load(weight + k).to(mixing) for weight in weights]
            if k == 0:
                mixed = [template * share for share in shares]
            else:
                mixed = [tl.fma(template, shares[g], mixed[g]) for g in (0, 1, 2, 3)]
        xs = [tl.load(h + (p[0] + t) * M + m[:, None], (t < p[1]) & (m < M)[:, None], 0.0) for p in places]
        totals = [
            tl.dot(mixed[g].to(xs[g].dtype), xs[g], totals[g], input_precision=PRECISION)
            for g in (0, 1, 2, 3)
        ]

    r = tl.arange(0, BR)
    for g in tl.static_range(GROUP):
        rows, exists, total = places[g][0] + t, t < places[g][1], totals[g]
        if ungated is not None:
            tl.store(ungated + rows * O + o, total, exists & (o < O))
        if RANK > 0:
            basis = tl.load(gate_basis + o * RANK + r[None, :], (r < RANK)[None, :] & (o < O), 0.0)
            c = tl.load(coefficients + rows * RANK + r[:, None], exists & (r < RANK)[:, None], 0.0)
            total *= 2 * tl.sigmoid(2 * tl.dot(basis, c, input_precision=PRECISION))  # 1 + tanh
        if bias is not None:
            total += tl.load(bias + o, o < O)
        tl.store(y + rows * O + o, total, exists & (o < O))


def launch(problem: Problem) -> None:
    (K, O, _, rank), h = problem.sizes, problem.h
    few = K <= FEW_TEMPLATES
    depth, warps, stages = (16, 8, 2) if h.dtype == torch.float32 else (32, 4, 3)
    remix[(cdiv(problem.tiles, GROUP.value) * cdiv(O, BO.value),)](
        *problem[:8], problem.tiles, h.shape[1], *problem.sizes, problem.chunk, problem.transposed,
        problem.panel, dot_precision(h.dtype), few, block(rank, 1 << 30), block(problem.chunk, 64), depth,
        num_warps=warps, num_stages=stages if few else 1,
    )  # fmt: skip
