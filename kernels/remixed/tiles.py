"""How both mixing kernels cut up their work."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.support import block, cdiv

PANEL_BYTES = 10 * 2**20
BO = tl.constexpr(64)  # outputs in a tile


class Problem(NamedTuple):
    """Contiguous, and in h's dtype except for the fp32 alpha and bias."""

    h: Tensor  # [b, T, M]
    alpha: Tensor  # [b, chunks, K]
    templates: Tensor  # [K, O, M], or `transposed` [K, M, O]
    coefficients: Tensor | None  # [b, T, R]
    gate_basis: Tensor | None  # [O, R]
    bias: Tensor | None  # [O]
    y: Tensor  # [b, T, O]
    ungated: Tensor | None  # [b, T, O]: the product alone, for the backward pass
    chunk: int
    transposed: bool = False

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """K, O, M and R."""
        rank = 0 if self.gate_basis is None else self.gate_basis.shape[1]
        return len(self.templates), self.y.shape[2], self.h.shape[2], rank

    @property
    def tiles(self) -> int:
        return self.alpha.shape[0] * self.alpha.shape[1] * cdiv(self.chunk, block(self.chunk, 64))

    @property
    def panel(self) -> int:
        """How many tiles of outputs have templates that stay in L2 together."""
        K, _, M, _ = self.sizes
        return max(1, PANEL_BYTES // (K * BO.value * M * self.h.element_size()))


@triton.jit
def work_item(
    work: tl.tensor, tiles: tl.tensor, O: tl.constexpr, GROUP: tl.constexpr, PANEL: tl.constexpr
) -> tuple:
    """Its first tile of tokens and its first output. All tokens pass one panel before the next."""
    each = (tiles + GROUP - 1) // GROUP * PANEL
    panel, within = work // each, work % each
    width = min(PANEL, (O + BO - 1) // BO - panel * PANEL)
    return within // width * GROUP, (panel * PANEL + within % width) * BO


@triton.jit
def token_tile(
    tile: tl.tensor, tiles: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr, BT: tl.constexpr
) -> tuple:
    """Its first row, how many rows it has, and its chunk. A tile never straddles two chunks."""
    chunks, each = (length + CHUNK - 1) // CHUNK, (CHUNK + BT - 1) // BT
    chunk, within = min(tile, tiles - 1) // each, tile % each * BT
    t = chunk % chunks * CHUNK + within
    count = min(CHUNK - within, length - t) * (tile < tiles).to(tl.int32)
    return (chunk // chunks).to(tl.int64) * length + t, count, chunk
