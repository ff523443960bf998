"""One tile of a small fp32 product, for the kernels that build and apply powers of Ā."""

import triton
import triton.language as tl


@triton.jit
def product(
    left: tl.tensor,
    left_ok: tl.tensor,
    right: tl.tensor,
    right_ok: tl.tensor,
    right_step: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`left` points at rows of N adjacent numbers; `right` at columns of N numbers, `right_step` apart."""
    STEP: tl.constexpr = 64 if N > 32 else 32
    total = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for start in range(0, N, STEP):
        k = start + tl.arange(0, STEP)
        a = tl.load(left[:, None] + k[None, :], left_ok[:, None] & (k < N)[None, :], 0.0)
        b = tl.load(right[None, :] + k[:, None] * right_step, right_ok[None, :] & (k < N)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def multiply(
    rows: tl.tensor,
    count: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    TRANSPOSED: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Stores a tile of rows [count, N] times matrix [N, N] or its transpose, in true fp32."""
    m = tile // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
    n = tile % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    if TRANSPOSED:
        total = product(rows + m * N, m < count, matrix + n * N, n < N, 1, N, "ieee")
    else:
        total = product(rows + m * N, m < count, matrix + n, n < N, N, N, "ieee")
    tl.store(out + m[:, None] * N + n[None, :], total, (m < count)[:, None] & (n < N)[None, :])
