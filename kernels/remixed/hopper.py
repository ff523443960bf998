"""portable.py's work for 16-bit types on Hopper, in Gluon, the lower level of Triton.

One warp fetches. Two warp groups share its templates and take four chunks each, so a fetch serves eight.
Triton proper cannot give two warp groups the same left operand and different right ones.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sweeper.kernels._gluon import close_ring, descriptor, load, open_ring
from sweeper.kernels.remixed.portable import FEW_TEMPLATES
from sweeper.kernels.remixed.tiles import BO, Problem, token_tile, work_item
from sweeper.kernels.support import cdiv, multiprocessors

GROUP, BT, BM, STAGES = gl.constexpr(8), gl.constexpr(64), gl.constexpr(32), gl.constexpr(3)


@gluon.jit
def _fetch(
    descriptors: gl.tensor,
    shared: gl.tensor,
    tiles: gl.tensor,
    length: gl.tensor,
    K: gl.constexpr,
    O: gl.constexpr,
    M: gl.constexpr,
    RANK: gl.constexpr,
    CHUNK: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    PANEL: gl.constexpr,
) -> None:
    """A box may run on into the next sequence or template. Those results are never stored, or meet zeros."""
    h, templates, coefficients, gate_basis = descriptors
    xs, ws, full, empty = shared
    step = 0
    for work in range(gl.program_id(0), gl.cdiv(tiles, GROUP) * gl.cdiv(O, BO), gl.num_programs(0)):
        first, o = work_item(work, tiles, O, GROUP, PANEL)
        rows = [
            token_tile(first + g, tiles, length, CHUNK, BT)[0].to(gl.int32) for g in (0, 1, 2, 3, 4, 5, 6, 7)
        ]
        for m in range(0, M, BM):
            stage = step % STAGES
            mbarrier.wait(empty.index(stage), step // STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), (K + GROUP) * BT * BM * 2)
            for k in gl.static_range(K):
                at = [k, m, o] if TRANSPOSED else [k, o, m]
                load(templates, at, full.index(stage), ws.index(stage * K + k))
            for g in gl.static_range(GROUP):
                load(h, [rows[g], m], full.index(stage), xs.index(stage * GROUP + g))
            step += 1
        if RANK > 0:  # the gate's product is one more step
            stage = step % STAGES
            mbarrier.wait(empty.index(stage), step // STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), (1 + GROUP) * BT * BM * 2)
            load(gate_basis, [0, o, 0], full.index(stage), ws.index(stage * K))
            for g in gl.static_range(GROUP):
                tile = xs.index(stage * GROUP + g)
                load(coefficients, [rows[g], 0], full.index(stage), tile)
            step += 1


@gluon.jit
def _template(ws: gl.tensor, index: gl.tensor, TRANSPOSED: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    tile = (
        ws.index(index).reshape((BM, BO)).permute((1, 0)) if TRANSPOSED else ws.index(index).reshape((BO, BM))
    )
    return tile.load(gl.DotOperandLayout(0, LAYOUT, 2))


@gluon.jit
def _pair(alpha: gl.tensor, k: gl.constexpr, K: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Two shares in one register. With one each, the main loop spills."""
    bits = [gl.load(alpha + (k + i) % K).to(dtype).to(gl.uint16, bitcast=True).to(gl.uint32) for i in (0, 1)]
    return bits[0] | bits[1] << 16


@gluon.constexpr_function
def _fma_code(dtype: gl.dtype, k: int) -> str:
    share, kind = "ab"[k % 2], "bf16x2" if dtype.is_bf16() else "f16x2"
    last = f"fma.rn.{kind} $0, $1, s, $2;" if k else f"mul.rn.{kind} $0, $1, s;"
    return f"{{.reg .b16 a, b; .reg .b32 s; mov.b32 {{a, b}}, $3; mov.b32 s, {{{share}, {share}}}; {last}}}"


@gluon.jit
def _add_share(mixed: gl.tensor, template: gl.tensor, pair: gl.tensor, k: gl.constexpr) -> gl.tensor:
    """template × share k, plus `mixed` unless k is 0."""
    code: gl.constexpr = _fma_code(template.dtype, k)
    return gl.inline_asm_elementwise(code, "=r,r,r,r,r", [template, mixed, pair], template.dtype, True, 2)


@gluon.jit
def _store(target: gl.tensor, values: gl.tensor, place: gl.tensor, o: gl.tensor, O: gl.constexpr) -> None:
    ROWS: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    o, t = (
        o + gl.arange(0, BO, gl.SliceLayout(1, ROWS))[:, None],
        gl.arange(0, BT, gl.SliceLayout(0, ROWS))[None, :],
    )
    values = gl.convert_layout(values.to(target.dtype.element_ty), ROWS)
    gl.store(target + place[0] * O + (t * O + o), values, (t < place[1]) & (o < O))


@gluon.jit
def _mix(
    pointers: gl.tensor,
    shared: gl.tensor,
    tiles: gl.tensor,
    length: gl.tensor,
    K: gl.constexpr,
    O: gl.constexpr,
    M: gl.constexpr,
    RANK: gl.constexpr,
    CHUNK: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    PANEL: gl.constexpr,
    KEEP: gl.constexpr,
    OWN: gl.constexpr,
) -> None:
    """Takes the four tiles of tokens from OWN on."""
    alpha, bias, y, ungated = pointers
    xs, ws, full, empty = shared
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    step = 0
    for work in range(gl.program_id(0), gl.cdiv(tiles, GROUP) * gl.cdiv(O, BO), gl.num_programs(0)):
        first, o = work_item(work, tiles, O, GROUP, PANEL)
        chunks = [token_tile(first + OWN + g, tiles, length, CHUNK, BT)[2].to(gl.int64) for g in (0, 1, 2, 3)]
        pairs = [[_pair(alpha + j * K, k, K, ws.dtype) for j in chunks] for k in (0, 2, 4, 6)]
        if not TRANSPOSED:
            outputs = o + gl.arange(0, BO, gl.SliceLayout(1, LAYOUT))
            offset = gl.load(bias + outputs, outputs < O)[:, None]
        totals = [gl.zeros((BO, BT), gl.float32, LAYOUT) for j in chunks]
        for _ in range(0, M, BM):
            stage = step % STAGES
            mbarrier.wait(full.index(stage), step // STAGES & 1)
            template = _template(ws, stage * K, TRANSPOSED, LAYOUT)
            mixed = [_add_share(template, template, pair, 0) for pair in pairs[0]]
            for k in gl.static_range(1, K):
                template = _template(ws, stage * K + k, TRANSPOSED, LAYOUT)
                mixed = [_add_share(mixed[g], template, pairs[k // 2][g], k) for g in (0, 1, 2, 3)]
            x = [xs.index(stage * GROUP + OWN + g).permute((1, 0)) for g in (0, 1, 2, 3)]
            sums = [hopper.warpgroup_mma(mixed[g], x[g], totals[g], is_async=True) for g in (0, 1, 2, 3)]
            done = hopper.warpgroup_mma_wait(0, deps=sums + mixed)
            totals = [done[g] for g in (0, 1, 2, 3)]
            mbarrier.arrive(empty.index(stage))
            step += 1

        stage = step % STAGES
        if RANK > 0:
            mbarrier.wait(full.index(stage), step // STAGES & 1)
        for g in gl.static_range(4):
            place, total = token_tile(first + OWN + g, tiles, length, CHUNK, BT), totals[g]
            if KEEP:
                _store(ungated, total, place, o, O)
            if RANK > 0:
                basis, c = ws.index(stage * K).reshape((BO, BM)), xs.index(stage * GROUP + OWN + g)
                gate = hopper.warpgroup_mma(basis, c.permute((1, 0)), gl.zeros_like(total), use_acc=False)
                total += total * gl.inline_asm_elementwise(
                    "tanh.approx.f32 $0, $1;", "=r,r", [gate], gl.float32, True, 1
                )
            _store(y, total if TRANSPOSED else total + offset, place, o, O)
        if RANK > 0:
            mbarrier.arrive(empty.index(stage))
            step += 1


@gluon.jit(do_not_specialize=["tiles", "length"])
def remix_specialized(
    h: gl.tensor,
    templates: gl.tensor,
    coefficients: gl.tensor,
    gate_basis: gl.tensor,
    alpha: gl.tensor,
    bias: gl.tensor,
    y: gl.tensor,
    ungated: gl.tensor,
    tiles: gl.tensor,
    length: gl.tensor,
    K: gl.constexpr,
    O: gl.constexpr,
    M: gl.constexpr,
    RANK: gl.constexpr,
    CHUNK: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    PANEL: gl.constexpr,
    KEEP: gl.constexpr,
) -> None:
    xs = gl.allocate_shared_memory(h.dtype, [STAGES * GROUP, BT, BM], h.layout)
    ws = gl.allocate_shared_memory(h.dtype, [STAGES * K] + templates.block_type.shape, templates.layout)  # noqa: RUF005
    full, empty = open_ring(STAGES, 2)
    descriptors, pointers, shared = (
        (h, templates, coefficients, gate_basis),
        (alpha, bias, y, ungated),
        (xs, ws, full, empty),
    )
    gl.warp_specialize(
        [
            (_mix, (pointers, shared, tiles, length, K, O, M, RANK, CHUNK, TRANSPOSED, PANEL, KEEP, 0)),
            (_mix, (pointers, shared, tiles, length, K, O, M, RANK, CHUNK, TRANSPOSED, PANEL, KEEP, 4)),
            (_fetch, (descriptors, shared, tiles, length, K, O, M, RANK, CHUNK, TRANSPOSED, PANEL)),
        ],
        [4, 1],
        [240, 24],
    )
    close_ring(full, empty, STAGES)


def takes(problem: Problem) -> bool:
    """TMA needs rows of whole 16 bytes, and counts them in 32 bits."""
    K, O, M, rank = problem.sizes
    fits = (
        K <= FEW_TEMPLATES
        and rank <= BM.value
        and problem.chunk > BT.value // 2
        and problem.h.numel() < 2**30 * M
    )
    return fits and problem.h.element_size() == 2 and O % 8 == M % 8 == rank % 8 == 0


def launch(problem: Problem) -> None:
    h, alpha, templates, coefficients, gate_basis, bias, y, ungated, chunk, transposed = problem
    rows = descriptor(h.flatten(0, 1), BT.value, BM.value)
    weights = descriptor(templates, 1, *((BM.value, BO.value) if transposed else (BO.value, BM.value)))
    gate = rows, weights  # what is absent is never read, but each warp group needs something to be passed
    if coefficients is not None and gate_basis is not None:
        gate = (
            descriptor(coefficients.flatten(0, 1), BT.value, BM.value),
            descriptor(gate_basis[None], 1, BO.value, BM.value),
        )
    work = cdiv(problem.tiles, GROUP.value) * cdiv(y.shape[2], BO.value)
    remix_specialized[(min(work, multiprocessors(h.device)),)](
        rows, weights, *gate, alpha, alpha if bias is None else bias, y, y if ungated is None else ungated,
        problem.tiles, h.shape[1], *problem.sizes, chunk, transposed, problem.panel, ungated is not None,
    )  # fmt: skip
