"""The first stage with warp specialisation: one warp group loads, two compute.

Triton's Hopper pass splits a tile's rows between the computing groups, and can split neither a scan nor
a reduced axis. So here the hidden states are the rows, and the winner in a tile comes from Gumbel noise.
"""

import triton
import triton.language as tl

from sweeper.kernels.sampling.noise import gumbel


@triton.jit(do_not_specialize=["rows", "samples"])
def sample_tiles_specialized(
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
    depth: tl.tensor,
) -> None:
    TILES: tl.constexpr = (V + BV - 1) // BV
    row_tiles = tl.cdiv(rows, BH)
    # Made here, not on the host: the pass halves the rows' box, and would leave a host's box whole.
    weights = tl.make_tensor_descriptor(weight, [V, D], [D, 1], [BV, BD])
    hiddens = tl.make_tensor_descriptor(hidden, [rows, D], [D, 1], [BH, BD])
    if key is not None:
        seed, scale = tl.load(key), 1 / tl.load(temperature).to(tl.float32)
    for work in tl.range(tl.program_id(0), TILES * row_tiles, tl.num_programs(0), warp_specialize=True):
        tile, first_row = work // row_tiles, work % row_tiles * BH
        total = tl.zeros((BH, BV), tl.float32)
        for start in range(0, depth, BD):  # D, as a value, so that the loop is never folded away
            h, w = hiddens.load([first_row, start]), weights.load([tile * BV, start])
            total = tl.dot(h, w.T, total, input_precision=PRECISION)

        # Not from `first_row`: the pass adds the second group's offset to that and to the range as well.
        row = (work - tile * row_tiles) * BH + tl.arange(0, BH)
        token = (tile * BV + tl.arange(0, BV))[None, :]
        wide = row.to(tl.int64)
        if logits is not None:
            tl.store(logits + wide[:, None] * V + token, total, (token < V) & (row < rows)[:, None])
        total = tl.where(token < V, total, -float("inf"))
        top = tl.max(total, 1)
        if key is None:
            tl.store(scores + wide * TILES + tile, top, row < rows)
            tl.store(
                winners + wide * TILES + tile,
                tl.min(tl.where(total == top[:, None], token, V - 1), 1),
                row < rows,
            )
        else:
            total = (total - top[:, None]) * scale
            tl.store(scores + wide * TILES + tile, top * scale + tl.log(tl.sum(tl.exp(total), 1)), row < rows)
            for sample in range(samples):
                noisy = total + gumbel(seed, token, row[:, None], sample, 0)
                winner = tl.min(tl.where(noisy == tl.max(noisy, 1)[:, None], token, V - 1), 1)
                tl.store(winners + (wide * samples + sample) * TILES + tile, winner, row < rows)
