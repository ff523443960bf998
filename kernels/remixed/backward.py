"""The gradients of `remixed_product`. That of h is the same product with the templates transposed."""

from __future__ import annotations

from collections import Counter

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.remixed.launch import solve
from sweeper.kernels.remixed.sums import summed
from sweeper.kernels.remixed.tiles import Problem
from sweeper.kernels.support import aligned, arithmetic, block, cdiv, dot_precision, on_device
from sweeper.workload import declare

SLAB_BYTES = 144 * 2**20  # larger slabs are faster, and raise the peak memory


@triton.jit(do_not_specialize=["rows"])
def remix_gate_backward(
    grad: tl.tensor,
    ungated: tl.tensor,
    coefficients: tl.tensor,
    gate_basis: tl.tensor,
    d_ungated: tl.tensor,
    d_coefficients: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    O: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    BO: tl.constexpr,
) -> None:
    """For BT tokens. Their `parts` add up to the gradients of the gate's basis and, last, the bias."""
    program = tl.program_id(0).to(tl.int64)
    t, r = program * BT + tl.arange(0, BT)[:, None], tl.arange(0, BR)
    own = t * RANK + r[None, :], (t < rows) & (r < RANK)[None, :]
    c, total = tl.load(coefficients + own[0], own[1], 0.0), tl.zeros((BT, BR), tl.float32)
    parts += program * (RANK + 1) * O
    for start in range(0, O, BO):
        o = start + tl.arange(0, BO)[None, :]
        ok, in_basis = (t < rows) & (o < O), (r < RANK)[:, None] & (o < O)
        g, z = tl.load(grad + t * O + o, ok, 0.0).to(tl.float32), tl.load(ungated + t * O + o, ok, 0.0)
        basis = tl.load(gate_basis + r[:, None] * O + o, in_basis, 0.0)
        gate = 2 * tl.sigmoid(2 * tl.dot(c, basis, input_precision=PRECISION))  # 1 + tanh
        tl.store(d_ungated + t * O + o, g * gate, ok)
        inner = (g * gate * (2 - gate) * z).to(c.dtype)
        total = tl.dot(inner, basis.T, total, input_precision=PRECISION)
        tl.store(parts + r[:, None] * O + o, tl.dot(c.T, inner, input_precision=PRECISION), in_basis)
        tl.store(parts + RANK * O + o, tl.sum(g, 0, keep_dims=True), o < O)
    tl.store(d_coefficients + own[0], total, own[1])


@triton.jit(do_not_specialize=["chunks"])
def remix_unmix(
    d_mixed: tl.tensor,
    alpha: tl.tensor,
    templates: tl.tensor,
    d_templates: tl.tensor,
    parts: tl.tensor,
    chunks: tl.tensor,
    size: tl.tensor,
    pitch: tl.tensor,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    BK: tl.constexpr,
    BJ: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    """From BS entries of every mixed weight's gradient: those of the templates, and a part of alpha's."""
    s, k = tl.program_id(0) * BS + tl.arange(0, BS)[None, :], tl.arange(0, BK)
    own = k[:, None] * pitch + s, (k < K)[:, None] & (s < size)
    template, total = tl.load(templates + own[0], own[1], 0.0), tl.zeros((BK, BS), tl.float32)
    parts += tl.program_id(0).to(tl.int64) * chunks * K
    for start in range(0, chunks, BJ):
        j = (start + tl.arange(0, BJ)[:, None]).to(tl.int64)
        at, ok = j * K + k[None, :], (j < chunks) & (k < K)[None, :]
        d = tl.load(d_mixed + j * size + s, (j < chunks) & (s < size), 0.0)
        total = tl.dot(tl.load(alpha + at, ok, 0.0).T, d, total, input_precision=PRECISION)
        tl.store(parts + at, tl.dot(d, template.T, input_precision=PRECISION), ok)
    tl.store(d_templates + own[0], total, own[1])


def _gate_gradients(grad: Tensor, ungated: Tensor, coefficients: Tensor, basis: Tensor) -> list[Tensor]:
    """Of the ungated product, the coefficients, the basis and the bias."""
    (rank, O), rows, kind = basis.shape, grad.shape[0] * grad.shape[1], arithmetic(grad.dtype)
    tile, stages = (64, 3) if grad.element_size() == 2 and rank <= 32 else (32, 2)
    reads = grad, ungated, coefficients.to(grad.dtype).contiguous(), basis.to(grad.dtype).contiguous()
    parts = grad.new_empty(cdiv(rows, tile), rank + 1, O, dtype=torch.float32)
    writes = torch.empty_like(grad), torch.empty_like(reads[2]), parts
    flops = Counter(fp32=10 * rows * O)
    flops[kind] += 6 * rows * O * rank
    with declare("remix_gate_backward", flops, reads, writes):
        remix_gate_backward[(len(parts),)](
            *reads, *writes, rows, O, rank, dot_precision(grad.dtype), block(rank, 1 << 30), tile, tile,
            num_stages=stages,
        )  # fmt: skip
    total = summed(parts)
    return [*writes[:2], total[:-1], total[-1].clone()]


def _mix_gradients(grad: Tensor, h: Tensor, alpha: Tensor, templates: Tensor, chunk: int) -> list[Tensor]:
    """Of alpha and the templates. The mixed weights' gradients exist for a slab of outputs at a time."""
    (K, O, M), short = templates.shape, -h.shape[1] % chunk
    grad, h = ((F.pad(t, (0, 0, 0, short)) if short else t).view(-1, chunk, t.shape[2]) for t in (grad, h))
    chunks, shares = len(h), alpha.to(h.dtype).contiguous()
    outputs = max(1, SLAB_BYTES // (chunks * M * h.element_size()))
    outputs = outputs // 64 * 64 or outputs
    BJ, BS, stages = (64, 256, 3) if h.element_size() == 2 and K <= 32 else (64, 32, 2)
    d_alpha, d_templates = [], torch.empty_like(templates)
    for first in range(0, O, outputs):
        slab = slice(first, first + outputs)
        d_mixed = torch.bmm(grad[:, :, slab].mT, h)
        size = d_mixed[0].numel()
        parts = h.new_empty(cdiv(size, BS), *alpha.shape, dtype=torch.float32)
        reads, writes = (d_mixed, shares, templates[:, slab]), (d_templates[:, slab], parts)
        with declare("remix_unmix", {arithmetic(h.dtype): 4 * K * chunks * size}, reads, writes):
            remix_unmix[(len(parts),)](
                *reads, *writes, chunks, size, O * M, K, dot_precision(h.dtype), block(K, 1 << 30), BJ, BS,
                num_stages=stages,
            )  # fmt: skip
        d_alpha.append(summed(parts))
        del d_mixed, reads  # before the next slab is allocated
    return [summed(torch.stack(d_alpha)), d_templates]


def remixed_backward(
    grad: Tensor,
    ungated: Tensor | None,
    h: Tensor,
    alpha: Tensor,
    templates: Tensor,
    coefficients: Tensor | None,
    gate_basis: Tensor | None,
    chunk: int,
) -> list[Tensor]:
    """The gradients of h, alpha, the templates and the bias, then of the gate's operands if it has any."""
    grad, h, templates = (aligned(tensor.to(h.dtype)) for tensor in (grad, h, templates))
    with on_device(grad, h, alpha, templates):
        if ungated is None or coefficients is None or gate_basis is None:
            of_gate, d_bias = [], grad.sum((0, 1), dtype=torch.float32)
        else:
            grad, *of_gate, d_bias = _gate_gradients(grad, ungated, coefficients, gate_basis)
        if grad.numel() == 0:
            return [*map(torch.zeros_like, (h, alpha, templates)), d_bias, *of_gate]
        of_mix, d_h = _mix_gradients(grad, h, alpha, templates, chunk), torch.empty_like(h)
        solve(Problem(grad, aligned(alpha.float()), templates, None, None, None, d_h, None, chunk, True))
    return [d_h, *of_mix, d_bias, *of_gate]
