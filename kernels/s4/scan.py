"""Carries states between chunks with a Brent-Kung scan, one launch a level.

Each level uses its own accurately squared power of Ā. Stepping chunk by chunk with one rounded matrix
would compound its error over the modes that barely decay.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.s4.operators import BM as SQUARE_BM
from sweeper.kernels.s4.operators import BN as SQUARE_BN
from sweeper.kernels.s4.tiles import multiply, product
from sweeper.kernels.support import cdiv
from sweeper.workload import declare


@triton.jit(do_not_specialize=["chunks", "first", "stride", "each", "count", "tiles"])
def s4_scan(
    states: tl.tensor,
    power: tl.tensor,
    squared: tl.tensor,
    chunks: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    each: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    SQUARE_BM: tl.constexpr,
    SQUARE_BN: tl.constexpr,
) -> None:
    """states[j] += power · states[j − stride] for j = first + 2·stride·i. Spare programs square the power."""
    tile = tl.program_id(0)
    if tile < tiles:
        m = tile // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
        n = tile % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
        row = (m // each).to(tl.int64) * chunks + first + m % each * 2 * stride
        earlier, columns = states + (row - stride) * N, power + n * (1 if TRANSPOSED else N)
        carried = product(earlier, m < count, columns, n < N, N if TRANSPOSED else 1, N, PRECISION)
        at, ok = states + row[:, None] * N + n[None, :], (m < count)[:, None] & (n < N)[None, :]
        tl.store(at, tl.load(at, ok) + carried, ok)
    else:
        multiply(power, N, power, N, squared, tile - tiles, N, N, SQUARE_BM, SQUARE_BN)


def scan(states: Tensor, carry: Tensor, tensor_cores: bool, transposed: bool = False) -> None:
    """Turns each chunk's own effect, in `states` [b, chunks, N], into the state at its end.

    The last chunk's state is never used, so it is left unfinished.
    """
    batch, chunks, N = states.shape
    needed, powers = chunks - 1, [carry]

    def level(power: Tensor, stride: int, first: int, square: bool) -> None:
        each = cdiv(needed - first, 2 * stride)
        count = batch * each
        if count <= 0:
            return
        squared = torch.empty_like(power) if square else power
        BM, BN = (64, 64) if count > 512 else (16, 32)
        tiles = cdiv(count, BM) * cdiv(N, BN)
        # tf32x3 reaches about fp32's accuracy with three Tensor Core products.
        flops = {"fp32": square * 2 * N**3 + count * N, "tf32": 0}
        flops["tf32" if tensor_cores else "fp32"] += (6 if tensor_cores else 2) * count * N * N
        size = 4 * N * (3 * count + N + square * N)
        with declare("s4_scan", flops, (states, power), (states, squared) if square else (states,), size):
            s4_scan[(tiles + square * cdiv(N, SQUARE_BM) * cdiv(N, SQUARE_BN),)](
                states, power, squared, chunks, first, stride, each, count, tiles,
                N, "tf32x3" if tensor_cores else "ieee", transposed, BM, BN, SQUARE_BM, SQUARE_BN,
            )  # fmt: skip
        if square:
            powers.append(squared)

    strides = [1 << k for k in range(max(needed, 1).bit_length() - 1)]
    for stride in strides:
        level(powers[-1], stride, 2 * stride - 1, square=stride != strides[-1])
    for stride, power in reversed(list(zip(strides, powers, strict=False))):
        level(power, stride, 3 * stride - 1, square=False)
