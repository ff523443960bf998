"""A step's operators, as recorded one by one, and their sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sweeper.records import Row
from sweeper.workload import ARITHMETIC

OP_PREFIX = "sweeper::op::"


@dataclass
class Op:
    name: str
    shapes: str
    flops: dict[str, float] | None
    reads: dict[int, int]  # bytes, by buffer
    writes: dict[int, int]
    kind: str  # simple, product, library, declared or opaque
    declared_bytes: float | None = None
    after_unseen: bool = False  # it reads memory that no recorded operator wrote

    @property
    def has_flops(self) -> bool:
        return self.flops is not None and set(self.flops) <= set(ARITHMETIC)

    @property
    def bytes(self) -> float | None:
        if self.declared_bytes is not None:
            return self.declared_bytes
        if self.kind == "opaque" or not (self.reads or self.writes):
            return None
        return sum(self.reads.values()) + sum(self.writes.values())


def flop_columns(flops: Mapping[str, float] | None) -> Row:
    if flops is None:
        return dict.fromkeys(["flops", *(f"flops_{kind}" for kind in ARITHMETIC)])
    return {"flops": sum(flops.values())} | {f"flops_{kind}": flops.get(kind, 0) for kind in ARITHMETIC}


def total(ops: Sequence[Op]) -> Row:
    """FLOPs and bytes. One unknown operator makes the sum unknown."""
    flops: dict[str, float] = defaultdict(float)
    for op in ops:
        for kind, count in (op.flops or {}).items():
            flops[kind] += count
    sizes = [op.bytes for op in ops]
    moved = None if None in sizes else sum(size or 0 for size in sizes)
    return flop_columns(flops if all(op.has_flops for op in ops) else None) | {"bytes": moved}


def op_table(ops: Sequence[Op]) -> list[Row]:
    groups = defaultdict(list)
    for op in ops:
        groups[op.name, op.shapes].append(op)
    return [
        {"op": name, "shapes": shapes, "calls": len(g)} | total(g) for (name, shapes), g in groups.items()
    ]
