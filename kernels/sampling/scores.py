"""The first stage: the product, reduced to one score for each group of tokens."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from sweeper.kernels.sampling.noise import gumbels
from sweeper.kernels.sampling.pick import first_largest
from sweeper.kernels.scopes import enter_scope, exit_scope

LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _log(mass: tl.tensor) -> tl.tensor:
    """One instruction in place of 25, and within 1e-6 for a sum of a few numbers up to 1."""
    return tl.log(mass) if _INTERPRETED else libdevice.fast_logf(mass)


@triton.jit
def _score(logits: tl.tensor, scale: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The log-sum-exp, or without a scale the largest logit."""
    top = tl.max(logits, AXIS)
    if scale is not None:
        mass = tl.exp2((logits - tl.expand_dims(top, AXIS)) * (scale * LOG2_E))
        top = top * scale + _log(tl.sum(mass, AXIS))
    return top


@triton.jit
def _release_dead_barriers(STAGES: tl.constexpr) -> tl.tensor:
    """Returns 0, through which the loading warps come to run this before their first load.

    In Triton 3.6 and 3.7, the Hopper pass initialises barriers that it never uses, at the start of shared
    memory, and then puts a buffer there without invalidating them. When the card switches to another
    process, their cached state is written over the buffer.
    """
    zero = 0
    for stage in tl.static_range(STAGES):
        zero += tl.inline_asm_elementwise(
            "{.reg .b32 at; mov.u32 at, global_smem; add.u32 at, at, $1; mbarrier.inval.shared.b64 [at];"
            " fence.proxy.async; mov.u32 $0, 0;}",
            "=r,r",
            [tl.full((), 8 * stage, tl.int32)],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return zero


@triton.jit
def _logits(
    weight: tl.tensor,
    hidden: tl.tensor,
    tile: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    BV: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    token, row = tile * BV + tl.arange(0, BV), first_row + tl.arange(0, BH)
    total = tl.zeros((BH, BV), tl.float32)
    for start in range(0, D, BD):
        if TMA:
            h, w = hidden.load([first_row, start]), weight.load([tile * BV, start])
        else:
            k = (start + tl.arange(0, BD))[None, :]
            h = tl.load(hidden + row.to(tl.int64)[:, None] * D + k, (row < rows)[:, None] & (k < D), 0.0)
            w = tl.load(weight + token.to(tl.int64)[:, None] * D + k, (token < V)[:, None] & (k < D), 0.0)
        total = tl.dot(h, w.T, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["rows"])
def sample_winners(
    weight: tl.tensor,
    hidden: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    BV: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """One draw for each of at most BH rows. So little noise hides behind the loads, and nothing is redone."""
    row, scale = tl.arange(0, BH)[:, None], 1 / tl.load(temperature).to(tl.float32)
    best, choice = tl.full((BH, BV), -float("inf"), tl.float32), tl.zeros((BH, BV), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(V, BV), tl.num_programs(0)):
        token = tile * BV + tl.arange(0, BV)[None, :]
        enter_scope("sampling")
        quartets = tl.arange(0, BH // 4)[:, None]
        a, b, c, d = gumbels(
            tl.load(key), tl.broadcast_to(token, (BH // 4, BV)), quartets, tl.cast(0, tl.int32), 2
        )
        noise = tl.join(tl.join(a, b), tl.join(c, d)).permute(0, 2, 3, 1).reshape(BH, BV)
        exit_scope("sampling")
        enter_scope("product")
        total = _logits(weight, hidden, tile, 0, rows, V, D, PRECISION, BV, BH, BD, TMA)
        exit_scope("product")
        if logits is not None:
            tl.store(logits + row.to(tl.int64) * V + token, total, (row < rows) & (token < V))
        score = tl.where(token < V, total * scale + noise, -float("inf"))
        choice, best = tl.where(score > best, token, choice), tl.maximum(best, score)
    at = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(scores + at, tl.max(best, 1, keep_dims=True), row < rows)
    tl.store(winners + at, first_largest(best, choice, V - 1)[:, None], row < rows)


@triton.jit(do_not_specialize=["rows"])
def sample_tiles(
    weight: tl.tensor,
    hidden: tl.tensor,
    temperature: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    BV: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    TMA: tl.constexpr,
    FIRST_TILE: tl.constexpr = 0,
) -> None:
    """Tokens lie along a tile's columns, where a group's sum needs few shuffles. No temperature is greedy."""
    GROUPS: tl.constexpr = (V + GROUP - 1) // GROUP
    row_tiles = tl.cdiv(rows, BH)
    scale = None if temperature is None else 1 / tl.load(temperature).to(tl.float32)
    for work in range(
        FIRST_TILE * row_tiles + tl.program_id(0), tl.cdiv(V, BV) * row_tiles, tl.num_programs(0)
    ):
        # Programs that run together share a tile of W, so it leaves DRAM once.
        tile, first_row = work // row_tiles, work % row_tiles * BH
        token, row = tile * BV + tl.arange(0, BV), first_row + tl.arange(0, BH)
        enter_scope("product")
        total = _logits(weight, hidden, tile, first_row, rows, V, D, PRECISION, BV, BH, BD, TMA)
        exit_scope("product")

        enter_scope("sampling")
        wide, exists = row.to(tl.int64)[:, None], (row < rows)[:, None]
        if logits is not None:
            tl.store(logits + wide * V + token[None, :], total, exists & (token < V)[None, :])
        if V % GROUP:
            total = tl.where((token < V)[None, :], total, -float("inf"))
        group = (tile * (BV // GROUP) + tl.arange(0, BV // GROUP))[None, :]
        score = _score(tl.reshape(total, (BH, BV // GROUP, GROUP)), scale, 2)
        tl.store(scores + wide * GROUPS + group, score, exists & (group < GROUPS))
        exit_scope("sampling")


@triton.jit(do_not_specialize=["rows"])
def sample_tiles_specialized(
    weight: tl.tensor,
    hidden: tl.tensor,
    temperature: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    BV: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
    depth: tl.tensor,
) -> None:
    """One warp group loads and two compute. The pass cannot split a reshape, so a group is a whole tile."""
    tl.static_assert(GROUP == BV)
    TILES: tl.constexpr = (V + BV - 1) // BV
    row_tiles = tl.cdiv(rows, BH)
    # Made here, not on the host: the pass halves the rows' box, and would leave a host's box whole.
    hiddens = tl.make_tensor_descriptor(hidden, [rows + _release_dead_barriers(STAGES), D], [D, 1], [BH, BD])
    weights = tl.make_tensor_descriptor(weight, [V, D], [D, 1], [BV, BD])
    scale = None if temperature is None else 1 / tl.load(temperature).to(tl.float32)
    for work in tl.range(tl.program_id(0), TILES * row_tiles, tl.num_programs(0), warp_specialize=True):
        tile, first_row = work // row_tiles, work % row_tiles * BH
        total = tl.zeros((BH, BV), tl.float32)
        for start in range(0, depth, BD):  # D, as a value, so that the loop is never folded away
            h, w = hiddens.load([first_row, start]), weights.load([tile * BV, start])
            total = tl.dot(h, w.T, total, input_precision=PRECISION)

        # Not from `first_row`: the pass adds the second group's offset to that and to the range as well.
        row = (work - tile * row_tiles) * BH + tl.arange(0, BH)
        token, wide = (tile * BV + tl.arange(0, BV))[None, :], row.to(tl.int64)
        if logits is not None:
            tl.store(logits + wide[:, None] * V + token, total, (token < V) & (row < rows)[:, None])
        score = _score(tl.where(token < V, total, -float("inf")), scale, 1)
        tl.store(scores + wide * TILES + tile, score, row < rows)
