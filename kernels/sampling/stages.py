"""The sampler's two kernels."""

import triton
import triton.language as tl

from sweeper.kernels.sampling.noise import gumbel, uniform
from sweeper.kernels.scopes import enter_scope, exit_scope


@triton.jit(do_not_specialize=["rows", "samples"])
def sample_tiles(
    weight: tl.tensor,
    hidden: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    samples: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    BV: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """The vocabulary is the product's row axis: wgmma needs 64 rows, and H may be 1. No key is greedy."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    row_tiles, local = tl.cdiv(rows, BH), tl.arange(0, BV)
    for work in range(tl.program_id(0), TILES * row_tiles, tl.num_programs(0)):
        # Programs that run together share a tile of W, so it leaves DRAM once.
        tile, first_row = work // row_tiles, work % row_tiles * BH
        token, row = tile * BV + local, first_row + tl.arange(0, BH)
        enter_scope("product")
        total = tl.zeros((BV, BH), tl.float32)
        for start in range(0, D, BD):
            if TMA:
                w, h = weight.load([tile * BV, start]), hidden.load([first_row, start])
            else:
                k = (start + tl.arange(0, BD))[None, :]
                w = tl.load(weight + token.to(tl.int64)[:, None] * D + k, (token < V)[:, None] & (k < D), 0.0)
                h = tl.load(hidden + row.to(tl.int64)[:, None] * D + k, (row < rows)[:, None] & (k < D), 0.0)
            total = tl.dot(w, h.T, total, input_precision=PRECISION)
        exit_scope("product")

        enter_scope("sampling")
        if logits is not None:
            at = logits + row.to(tl.int64)[None, :] * V + token[:, None]
            tl.store(at, total, (token < V)[:, None] & (row < rows)[None, :])
        total = tl.where((token < V)[:, None], total, -float("inf"))
        top, slot = tl.max(total, 0), row.to(tl.int64) * TILES + tile
        if key is None:
            tl.store(scores + slot, top, row < rows)
            tl.store(
                winners + slot, tl.min(tl.where(total == top[None, :], token[:, None], V - 1), 0), row < rows
            )
        else:
            scale = 1 / tl.load(temperature).to(tl.float32)
            mass = tl.exp((total - top[None, :]) * scale)
            # Tokens without mass are taken out, or rounding in the scan could let one win.
            below = tl.where(mass > 0, tl.cumsum(mass, 0), 0.0)
            whole = tl.max(below, 0)
            tl.store(scores + slot, top * scale + tl.log(whole), row < rows)
            for sample in range(samples):
                target = uniform(tl.load(key), tile, row, sample, 0) * whole
                winner = tl.min(tl.where(below > target[None, :], token[:, None], V - 1), 0)
                tl.store(winners + (row.to(tl.int64) * samples + sample) * TILES + tile, winner, row < rows)
        exit_scope("sampling")


@triton.jit(do_not_specialize=["samples"])
def sample_pick(
    scores: tl.tensor,
    winners: tl.tensor,
    key: tl.tensor,
    tokens: tl.tensor,
    samples: tl.tensor,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row and sample: the Gumbel-max trick over tiles."""
    draw = tl.program_id(0)
    row, sample = draw // samples, draw % samples
    best, choice = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, TILES, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        score = tl.load(scores + row.to(tl.int64) * TILES + tile, tile < TILES, -float("inf"))
        if key is not None:
            score += gumbel(tl.load(key), tile, row, sample, 1)
        top, index = tl.max(score, 0, return_indices=True)
        choice = tl.where(top > best, start + index, choice)
        best = tl.maximum(best, top)
    source = row if key is None else draw
    tl.store(tokens + draw, tl.load(winners + source.to(tl.int64) * TILES + choice))
