"""Remixed linear's steps 3 to 5 in one kernel. models/remixed/layer.py has them in PyTorch.

Template tiles are mixed in registers and go straight into the product, so no mixed weight reaches
memory. Loading templates is what bounds it, so each load serves several chunks.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.support import arithmetic, block, cdiv, dot_precision, on_device
from sweeper.workload import declare

GROUP = tl.constexpr(4)
PANEL_BYTES = 10 * 2**20


@triton.jit
def _tokens(
    tile: tl.tensor, tiles: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr, BT: tl.constexpr
) -> tuple:
    """A tile's rows, which of them exist, and its chunk. A tile never straddles two chunks."""
    chunks, each = tl.cdiv(length, CHUNK), (CHUNK + BT - 1) // BT
    chunk = tl.minimum(tile, tiles - 1) // each
    within = tile % each * BT + tl.arange(0, BT)
    t = chunk % chunks * CHUNK + within
    return (
        (chunk // chunks).to(tl.int64) * length + t,
        (within < CHUNK) & (t < tl.where(tile < tiles, length, 0)),
        chunk,
    )


@triton.jit(do_not_specialize=["tiles", "length"])
def remix(
    h: tl.tensor,
    alpha: tl.tensor,
    templates: tl.tensor,
    coefficients: tl.tensor,
    gate_basis: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tiles: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    O: tl.constexpr,
    M: tl.constexpr,
    RANK: tl.constexpr,
    BR: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    BT: tl.constexpr,
    BO: tl.constexpr,
    BM: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    """Computes yᵀ = W hᵀ for GROUP tiles of tokens: only wgmma's left operand can come from registers."""
    # All tokens pass one panel of templates before the next, so that the panel stays in L2.
    each = tl.cdiv(tiles, GROUP) * PANEL
    panel, within = tl.program_id(0) // each, tl.program_id(0) % each
    width = tl.minimum(PANEL, tl.cdiv(O, BO) - panel * PANEL)
    first = within // width * GROUP
    o = (panel * PANEL + within % width) * BO + tl.arange(0, BO)
    places = [_tokens(first + g, tiles, length, CHUNK, BT) for g in (0, 1, 2, 3)]
    totals = [tl.zeros((BO, BT), tl.float32) for g in (0, 1, 2, 3)]
    for start in range(0, M, BM):
        m = start + tl.arange(0, BM)
        ok = (o < O)[:, None] & (m < M)[None, :]
        mixed = [tl.zeros((BO, BM), tl.float32) for g in (0, 1, 2, 3)]
        for k in tl.static_range(K):
            template = tl.load(templates + k * O * M + o[:, None] * M + m[None, :], ok, 0.0).to(tl.float32)
            mixed = [mixed[g] + tl.load(alpha + places[g][2] * K + k) * template for g in (0, 1, 2, 3)]
        xs = [
            tl.load(h + p[0][None, :] * M + m[:, None], p[1][None, :] & (m < M)[:, None], 0.0) for p in places
        ]
        totals = [
            tl.dot(mixed[g].to(xs[g].dtype), xs[g], totals[g], input_precision=PRECISION)
            for g in (0, 1, 2, 3)
        ]

    r = tl.arange(0, BR)
    for g in tl.static_range(GROUP):
        rows, exists, total = places[g][0], places[g][1], totals[g]
        if RANK > 0:
            basis = tl.load(
                gate_basis + r[None, :] * O + o[:, None], (r < RANK)[None, :] & (o < O)[:, None], 0.0
            )
            c = tl.load(
                coefficients + rows[None, :] * RANK + r[:, None], exists[None, :] & (r < RANK)[:, None], 0.0
            )
            total *= 2 * tl.sigmoid(2 * tl.dot(basis, c, input_precision=PRECISION))  # 1 + tanh
        total += tl.load(bias + o, o < O)[:, None]
        tl.store(y + rows[None, :] * O + o[:, None], total, exists[None, :] & (o < O)[:, None])


def _tiling(outputs: int, dtype: torch.dtype) -> dict[str, int]:
    """Four 64-token accumulators take 128 registers a thread, and the mixed tiles most of the rest."""
    if dtype == torch.float32:
        return {"BO": block(outputs, 64), "BM": 16, "num_warps": 8, "num_stages": 2}
    # A third stage of all the templates fits Hopper's shared memory only.
    hopper = (
        not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch == 90
    )
    warps = 8 if outputs > 64 else 4
    return {"BO": block(outputs, 128), "BM": 32, "num_warps": warps, "num_stages": 3 if hopper else 2}


def remixed_product(
    h: Tensor,
    alpha: Tensor,
    templates: Tensor,
    coefficients: Tensor | None,
    gate_basis: Tensor | None,
    bias: Tensor,
    chunk: int,
) -> Tensor:
    """(Σ_k alpha_k templates_k) h ⊙ (1 + tanh(coefficients gate_basis)) + bias, without autograd.

    h is [b, T, M], alpha [b, chunks, K], templates [K, O, M], coefficients [b, T, R], gate_basis [R, O].
    """
    (batch, length, M), (K, O, _) = h.shape, templates.shape
    rank, chunks = 0 if gate_basis is None else len(gate_basis), cdiv(length, chunk)
    expected = [(alpha, (batch, chunks, K)), (templates, (K, O, M)), (bias, (O,))]
    expected += [(coefficients, (batch, length, rank)), (gate_basis, (rank, O))] if rank else []  # type: ignore[list-item]
    for tensor, shape in expected:
        if tensor is None or tensor.shape != shape:
            raise ValueError(
                f"expected a tensor of shape {shape}, got {tensor if tensor is None else tensor.shape}"
            )
    if K * O * M >= 2**31:
        raise ValueError("the kernel takes fewer than 2**31 template entries")
    h, alpha, bias = h.contiguous(), alpha.float().contiguous(), bias.float().contiguous()
    operands = [t if t is None else t.to(h.dtype).contiguous() for t in (templates, coefficients, gate_basis)]
    y = h.new_empty(batch, length, O)
    if y.numel() == 0:
        return y
    BT, tiling = block(chunk, 64), _tiling(O, h.dtype)
    tiles = batch * chunks * cdiv(chunk, BT)
    flops = {"fp32": 2 * tiles * K * O * M + y.numel() * (7 if rank else 1)}
    flops[arithmetic(h.dtype)] = flops.get(arithmetic(h.dtype), 0) + 2 * y.numel() * (M + rank)
    reads = h, alpha, *operands, bias
    panel = max(1, PANEL_BYTES // (K * tiling["BO"] * M * h.element_size()))
    given = [t for t in reads if t is not None]
    moved = sum(t.nbytes for t in (*given, y)) + h.nbytes * (cdiv(O, panel * tiling["BO"]) - 1)
    with on_device(*given), declare("remix", flops, reads, (y,), moved):
        remix[(cdiv(tiles, GROUP.value) * cdiv(O, tiling["BO"]),)](
            *reads,
            y,
            tiles,
            length,
            K,
            O,
            M,
            rank,
            block(rank, 1 << 30),
            chunk,
            dot_precision(h.dtype),
            BT,
            PANEL=panel,
            **tiling,
        )
    return y
