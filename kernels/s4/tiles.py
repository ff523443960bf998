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
    left: tl.tensor,
    rows: tl.tensor,
    right: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    PITCH: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Stores a tile of left [rows, N] times right [N, columns], in true fp32.

    Rows of `right` and `out` are PITCH apart. A transposed `right` would be several times slower here.
    """
    m = tile // tl.cdiv(columns, BN) * BM + tl.arange(0, BM)
    n = tile % tl.cdiv(columns, BN) * BN + tl.arange(0, BN)
    total = product(left + m * N, m < rows, right + n, n < columns, PITCH, N, "ieee")
    tl.store(out + m[:, None] * PITCH + n[None, :], total, (m < rows)[:, None] & (n < columns)[None, :])
