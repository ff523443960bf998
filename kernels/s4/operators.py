"""The chunk operators, built from Ā and B̄ by repeated doubling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.s4.discretize import discretize
from sweeper.kernels.s4.tiles import multiply, product
from sweeper.kernels.support import cdiv, on_device
from sweeper.workload import declare

# Small tiles: these products are a few µs each, and only many programs fill the card.
BM, BN = 16, 32


class Operators(NamedTuple):
    """Rows run along the summed axis, which is how wgmma takes 32-bit operands."""

    to_state: Tensor  # [N, Q·d]: Ā^(Q−1−q) B̄
    from_state: Tensor  # [Q·d, N]: C Ā^(q+1)
    taps: Tensor  # [d, 2·Q·d]: C Ā^k B̄ for k from Q − 1 down to 0, then zeros
    carry: Tensor  # [N, N], fp32: Ā^Q


class Doubling(NamedTuple):
    """What the operators were made from, in fp32."""

    powers: Tensor  # [log₂ Q + 1, N, N]: Ā, Ā², ..., Ā^Q
    inward: Tensor  # [N, Q·d]: Ā^q B̄
    outward: Tensor  # [Q·d, N]: C Ā^q


def chunk_length(d: int) -> int:
    """Keeps Q·d near 1024: the Toeplitz product grows with it, and the scan with 1/Q."""
    return 64 if d <= 16 else 32 if d <= 32 else 16 if d <= 128 else 8


@triton.jit
def s4_double(
    power: tl.tensor,
    squared: tl.tensor,
    inward: tl.tensor,
    outward: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """With power = Ā^k: extends k blocks of Ā^q B̄ and of C Ā^q to 2k, and squares the power."""
    tile = tl.program_id(0)
    of_inward, of_outward = tl.cdiv(N, BM) * tl.cdiv(count, BN), tl.cdiv(count, BM) * tl.cdiv(N, BN)
    if tile < of_inward:
        multiply(power, N, inward, count, inward + count, tile, WIDTH, N, BM, BN)
    elif tile < of_inward + of_outward:
        multiply(outward, count, power, N, outward + count * N, tile - of_inward, N, N, BM, BN)
    else:
        multiply(power, N, power, N, squared, tile - of_inward - of_outward, N, N, BM, BN)


@triton.jit
def s4_operators(
    A: tl.tensor,
    inward: tl.tensor,
    outward: tl.tensor,
    skip: tl.tensor,
    to_state: tl.tensor,
    from_state: tl.tensor,
    taps: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    Q: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Lays the operators out for the two large products, in their dtype."""
    tile, each = tl.program_id(0), tl.cdiv(Q * D, BM) * tl.cdiv(N, BN)
    if tile < each:
        multiply(outward, Q * D, A, N, from_state, tile, N, N, BM, BN)
        m = tile // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
        n = tile % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
        ok = (m < Q * D)[:, None] & (n < N)[None, :]
        flipped = (Q - 1 - m // D) * D + m % D
        block = tl.load(inward + n[None, :] * (Q * D) + m[:, None], ok)
        tl.store(to_state + n[None, :] * (Q * D) + flipped[:, None], block, ok)
    else:
        m = (tile - each) // tl.cdiv(D, BN) * BM + tl.arange(0, BM)
        i = (tile - each) % tl.cdiv(D, BN) * BN + tl.arange(0, BN)
        tap = product(outward + m * N, m < Q * D, inward + i, i < D, Q * D, N, "ieee")
        tap += tl.where(m[:, None] == i[None, :], tl.load(skip + i, i < D, 0.0)[None, :], 0.0)
        at = taps + (m % D * (2 * Q * D) + (Q - 1 - m // D) * D)[:, None] + i[None, :]
        inside = (m < Q * D)[:, None] & (i < D)[None, :]
        tl.store(at, tap, inside)
        tl.store(at + Q * D, 0.0, inside)


def prepare(
    log_alpha: Tensor,
    omega: Tensor,
    P: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    log_dt: Tensor,
    ternary: bool,
    dtype: torch.dtype,
) -> Operators:
    return doubled((log_alpha, omega, P, B, C, D, log_dt), ternary, dtype)[0]


def doubled(given: Sequence[Tensor], ternary: bool, dtype: torch.dtype) -> tuple[Operators, Doubling]:
    log_alpha, omega, P, B, C, D, log_dt = (tensor.contiguous() for tensor in given)
    N, d = B.shape
    shapes = [(N // 2,), (N // 2,), (N, P.shape[-1]), (N, d), (d, N), (d,), ()]
    if N % 2 or any(t.shape != s or t.dtype != torch.float32 for t, s in zip(given, shapes, strict=True)):
        raise ValueError(
            f"expected fp32 parameters of shapes {shapes}, got {[tuple(t.shape) for t in given]}"
        )
    Q, across = chunk_length(d), cdiv(N, BN)
    with on_device(*given):
        inward, outward = B.new_empty(N, Q * d), B.new_empty(Q * d, N)
        powers = B.new_empty(Q.bit_length(), N, N)
        A, *_, carry = each = powers.unbind()
        discretize(log_alpha, omega, P, B, C, log_dt, ternary, A, inward[:, :d], outward[:d])
        for level, (power, squared) in enumerate(itertools.pairwise(each)):
            count = d << level
            flops = {"fp32": 2 * (2 * count + N) * N * N}
            size, both = 8 * N * (N + 2 * count), (inward, outward)
            with declare("s4_double", flops, (power, *both), (squared, *both), size):
                grid = (cdiv(N, BM) * (cdiv(count, BN) + across) + cdiv(count, BM) * across,)
                s4_double[grid](power, squared, inward, outward, count, Q * d, N, BM, BN)
        made = [B.new_empty(shape, dtype=dtype) for shape in ((N, Q * d), (Q * d, N), (d, 2 * Q * d))]
        with declare("s4_operators", {"fp32": 2 * Q * d * N * (N + d)}, (A, inward, outward, D), made):
            grid = (cdiv(Q * d, BM) * (across + cdiv(d, BN)),)
            s4_operators[grid](A, inward, outward, D, *made, N, d, Q, BM, BN)
    return Operators(made[0], made[1], made[2], carry), Doubling(powers, inward, outward)
