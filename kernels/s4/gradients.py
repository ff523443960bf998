"""The gradients of the chunk operators: one product over all chunks.

With g a chunk's output gradient, x its input, s the state before it and λ the gradient of the state after
it, Σ [g; λ] [x; s]ᵀ holds the gradients of the Toeplitz matrix, `from_state`, `to_state` and `carry`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.s4.chunks import chunk_rows
from sweeper.kernels.support import arithmetic, block, cdiv, dot_precision
from sweeper.workload import declare

BK = tl.constexpr(32)
PROGRAMS = 264  # rows are split between programs until there are about this many


class OperatorGradients(NamedTuple):
    inward: Tensor  # [N, Q·d]: of Ā^q B̄
    from_state: Tensor  # [Q·d, N]
    taps: Tensor  # [Q·d, d]: of C Ā^k B̄
    carry: Tensor  # [N, N]


@triton.jit
def _columns(
    source: tl.tensor,
    m: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    KIND: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    Q: tl.constexpr,
) -> tl.tensor:
    """Of chunks m: their numbers, the state before them, or the gradient of the state after them."""
    start, size, j = chunk_rows(m, rows, length, D, Q, False)
    if KIND != "chunk":
        left = tl.cdiv(length, Q) - 1 - j  # state gradients are stored from the last chunk to the first
        place = j if KIND == "before" else left
        start, size = (m - j + place - 1).to(tl.int64) * N, tl.where((m < rows) & (place > 0), N, 0)
    return tl.load(source + start[:, None] + column[None, :], column[None, :] < size[:, None], 0.0)


@triton.jit
def _outer_tile(
    sources: tl.tensor,
    out: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    span: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    Q: tl.constexpr,
    PRECISION: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    left, right, narrow = sources
    begin, end, rows, length = span
    a, b = i * BT + tl.arange(0, BT), j * BT + tl.arange(0, BT)
    total = tl.zeros((BT, BT), tl.float32)
    for first in range(begin, end, BK):
        m = first + tl.arange(0, BK)
        x = _columns(left, m, a, rows, length, LEFT, N, D, Q).to(narrow.dtype.element_ty)
        y = _columns(right, m, b, rows, length, RIGHT, N, D, Q).to(narrow.dtype.element_ty)
        total = tl.dot(x.T, y, total, input_precision=PRECISION)
    inside = (a < (Q * D if LEFT == "chunk" else N))[:, None] & (b < (Q * D if RIGHT == "chunk" else N))[
        None, :
    ]
    tl.store(out + a[:, None] * (Q * D + N) + b[None, :], total, inside)


@triton.jit(do_not_specialize=["rows", "length", "each"])
def s4_outer(
    grad: tl.tensor,
    after: tl.tensor,
    u: tl.tensor,
    before: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    each: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    Q: tl.constexpr,
    PRECISION: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """A tile of Σ [g; λ] [x; s]ᵀ over `each` chunks. Without atomics, so that results repeat exactly."""
    W: tl.constexpr = Q * D
    WIDE: tl.constexpr = (W + BT - 1) // BT
    j, i, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    span = part * each, tl.minimum(part * each + each, rows), rows, length
    upper = sums + part.to(tl.int64) * (W + N) * (W + N)
    lower, k, l = upper + W * (W + N), i - WIDE, j - WIDE
    if i < WIDE:
        if j >= WIDE:
            _outer_tile((grad, before, u), upper + W, i, l, span, "chunk", "before", N, D, Q, PRECISION, BT)
        elif j * BT // D <= (i * BT + BT - 1) // D:  # or these inputs come after all these outputs
            _outer_tile((grad, u, u), upper, i, j, span, "chunk", "chunk", N, D, Q, PRECISION, BT)
    elif j < WIDE:
        _outer_tile((after, u, u), lower, k, j, span, "after", "chunk", N, D, Q, PRECISION, BT)
    else:
        _outer_tile((after, before, u), lower + W, k, l, span, "after", "before", N, D, Q, PRECISION, BT)


@triton.jit(do_not_specialize=["parts"])
def s4_fold(
    sums: tl.tensor,
    folded: tl.tensor,
    parts: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    Q: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the partial sums, and each diagonal of Toeplitz blocks. The second program id is the gradient."""
    W: tl.constexpr = Q * D
    which, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    blocks = tl.full((BLOCK,), 1, tl.int32)
    if which == 0:  # `to_state` has the blocks of `inward` in reverse
        source, size, target = (W + at // W) * (W + N) + (Q - 1 - at % W // D) * D + at % D, N * W, 0
    elif which == 1:
        source, size, target = at // N * (W + N) + W + at % N, W * N, N * W
    elif which == 2:
        source, size, target = at // D * (W + N) + at % D, W * D, 2 * N * W
        blocks = Q - at // (D * D)
    else:
        source, size, target = (W + at // N) * (W + N) + W + at % N, N * N, 2 * N * W + W * D
    total, first = tl.zeros((BLOCK,), tl.float32), sums + source
    for _ in range(parts):
        for step in tl.static_range(Q):
            total += tl.load(first + step * D * (W + N + 1), (at < size) & (step < blocks), 0.0)
        first += (W + N) * (W + N)
    tl.store(folded + target + at, total, at < size)


def operator_gradients(grad: Tensor, after: Tensor, u: Tensor, before: Tensor, Q: int) -> OperatorGradients:
    (batch, chunks, N), (_, length, d), kind = before.shape, u.shape, arithmetic(u.dtype)
    W, rows = Q * d, batch * chunks
    if (W + N) ** 2 >= 2**31:
        raise ValueError(f"the backward kernels take chunks and states of under 46,341 numbers; got {W + N}")
    BT = block(max(W, N), 128 if rows > 1024 and kind in ("bf16", "fp16") else 64)
    tiles = cdiv(W, BT) + cdiv(N, BT)
    each = cdiv(cdiv(rows, cdiv(PROGRAMS, tiles * tiles)), 128) * 128
    sums = before.new_empty(cdiv(rows, each), W + N, W + N)
    entries = (W + N) ** 2 - W * (W - d) // 2
    size = 2 * (u.nbytes + before.nbytes) + 4 * len(sums) * entries
    with declare("s4_outer", {kind: 2 * rows * entries}, (grad, after, u, before), (sums,), size):
        s4_outer[tiles, tiles, len(sums)](
            grad, after, u, before, sums, rows, length, each, N, d, Q, dot_precision(u.dtype), BT,
            num_warps=8 if BT == 128 else 4, num_stages=3,
        )  # fmt: skip
    shapes = (N, W), (W, N), (W, d), (N, N)
    sizes = [a * b for a, b in shapes]
    folded = before.new_empty(sum(sizes))
    with declare(
        "s4_fold", {"fp32": len(sums) * entries}, (sums,), (folded,), 4 * len(sums) * entries + folded.nbytes
    ):
        s4_fold[cdiv(max(sizes), 512), 4](sums, folded, len(sums), N, d, Q, 512)
    return OperatorGradients(
        *(part.view(shape) for part, shape in zip(folded.split(sizes), shapes, strict=True))
    )
