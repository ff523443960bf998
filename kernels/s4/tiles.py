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


@triton.jit
def tile_of(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, BM: tl.constexpr, BN: tl.constexpr
) -> tuple:
    """A tile's rows and columns, and which of each exist."""
    m = tile // tl.cdiv(columns, BN) * BM + tl.arange(0, BM)[:, None]
    n = tile % tl.cdiv(columns, BN) * BN + tl.arange(0, BN)[None, :]
    return m, n, m < rows, n < columns


@triton.jit
def loaded(source: tl.tensor, PITCH: tl.constexpr, at: tl.tensor) -> tl.tensor:
    return tl.load(source + at[0] * PITCH + at[1], at[2] & at[3], 0.0)


@triton.jit
def stored(target: tl.tensor, PITCH: tl.constexpr, at: tl.tensor, values: tl.tensor, add: tl.tensor) -> None:
    if add:
        values += loaded(target, PITCH, at)
    tl.store(target + at[0] * PITCH + at[1], values, at[2] & at[3])


@triton.jit
def add_product(
    total: tl.tensor,
    at: tl.tensor,
    left: tl.tensor,
    LEFT_ROW: tl.constexpr,
    LEFT_STEP: tl.constexpr,
    right: tl.tensor,
    RIGHT_STEP: tl.constexpr,
    RIGHT_COLUMN: tl.constexpr,
    depth: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds a tile of left times right. Each comes with its two strides, so either may be transposed."""
    for start in range(0, depth, 64):
        k = start + tl.arange(0, 64)
        a = tl.load(left + at[0] * LEFT_ROW + k[None, :] * LEFT_STEP, at[2] & (k < depth)[None, :], 0.0)
        b = tl.load(right + k[:, None] * RIGHT_STEP + at[1] * RIGHT_COLUMN, at[3] & (k < depth)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


def small_flops(count: int, precision: str) -> dict[str, int]:
    """tf32x3 reaches about fp32's accuracy with three Tensor Core products."""
    return {"tf32": 3 * count} if precision == "tf32x3" else {"fp32": count}
