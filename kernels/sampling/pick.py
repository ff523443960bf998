"""The second stage: a group by its score, then a token inside it, both by the Gumbel-max trick."""

import triton
import triton.language as tl

from sweeper.kernels.sampling.noise import gumbels


@triton.jit
def _scores_at(scores: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """A group without a score is never drawn."""
    score = tl.load(scores + group, group < GROUPS, -float("inf"))
    return tl.where(score == score, score, -float("inf"))


@triton.jit
def _best_group(scores: tl.tensor, GROUPS: tl.constexpr, BG: tl.constexpr) -> tl.tensor:
    best, choice = tl.full((BG,), -float("inf"), tl.float32), tl.zeros((BG,), tl.int32)
    for start in tl.range(0, GROUPS, BG, loop_unroll_factor=8):
        group = start + tl.arange(0, BG)
        score = _scores_at(scores, group, GROUPS)
        choice, best = tl.where(score > best, group, choice), tl.maximum(best, score)
    return first_largest(best, choice, GROUPS - 1)


@triton.jit
def _drawn_group(
    scores: tl.tensor,
    key: tl.tensor,
    row: tl.tensor,
    sample: tl.tensor,
    GROUPS: tl.constexpr,
    BG: tl.constexpr,
) -> tl.tensor:
    """A lane holds every BG-th group. Drawing a lane, then a group in it, needs little noise."""
    lane = tl.arange(0, BG)
    top, mass = tl.full((BG,), -3e38, tl.float32), tl.zeros((BG,), tl.float32)  # finite, to be subtracted
    for start in tl.range(0, GROUPS, BG, loop_unroll_factor=8):
        score = _scores_at(scores, start + lane, GROUPS)
        higher = tl.maximum(top, score)
        top, mass = higher, mass * tl.exp(top - higher) + tl.exp(score - higher)
    of_lanes = top + tl.log(tl.maximum(mass, 1.0)) + gumbels(key, lane, row, sample, 1)[0]
    EACH: tl.constexpr = triton.next_power_of_2((GROUPS + BG - 1) // BG)
    group = first_largest(of_lanes, lane, BG - 1) + BG * tl.arange(0, EACH)
    of_groups = _scores_at(scores, group, GROUPS) + gumbels(key, group, row, sample, 1)[1]
    return first_largest(of_groups, group, GROUPS - 1)


@triton.jit(do_not_specialize=["samples"])
def sample_pick(
    weight: tl.tensor,
    hidden: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    scores: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    samples: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    BG: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """One program for each row and sample. No key is greedy."""
    GROUPS: tl.constexpr = (V + GROUP - 1) // GROUP
    draw = tl.program_id(0)
    row, sample = (draw // samples).to(tl.int64), draw % samples
    if key is None:
        group = _best_group(scores + row * GROUPS, GROUPS, BG)
    else:
        group = _drawn_group(scores + row * GROUPS, tl.load(key), row, sample, GROUPS, BG)
    token = group * GROUP + tl.arange(0, GROUP)

    if logits is not None:
        logit = tl.load(logits + row * V + token, token < V)
    else:  # computing one group again is far cheaper than drawing inside every group
        partial, inside = tl.zeros((GROUP, BD), tl.float32), (token < V)[:, None]
        for first in tl.range(0, D, BD, loop_unroll_factor=4):
            k = tl.broadcast_to((first + tl.arange(0, BD))[None, :], (GROUP, BD))
            w = tl.load(weight + token.to(tl.int64)[:, None] * D + k, inside & (k < D), 0.0)
            partial += w.to(tl.float32) * tl.load(hidden + row * D + k, k < D, 0.0).to(tl.float32)
        logit = tl.sum(partial, 1)
    logit = tl.where(token < V, logit, -float("inf"))
    if key is not None:
        logit = (logit - tl.max(logit)) / tl.load(temperature).to(tl.float32)
        logit += gumbels(tl.load(key), token, row, sample, 0)[0]
    tl.store(tokens + draw, first_largest(logit, token, V - 1))


@triton.jit
def sample_best(
    scores: tl.tensor,
    winners: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The best of a row's `count` winners, where the first stage has drawn already."""
    at, ok = tl.program_id(0) * count + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < count
    found = tl.load(scores + at, ok, -float("inf")), tl.load(winners + at, ok, V)
    tl.store(tokens + tl.program_id(0), first_largest(found[0], found[1], V - 1))


@triton.jit
def first_largest(values: tl.tensor, indices: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Along the last axis. Never past LAST, even among NaNs."""
    return tl.min(tl.where(values == tl.max(values, -1, keep_dims=True), tl.minimum(indices, LAST), LAST), -1)
