"""Records every operator of a step: its FLOPs, and which buffers it reads and writes."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sweeper.analyze.ops import OP_PREFIX, Op
from sweeper.measure import flops, traffic
from sweeper.measure.tensors import nbytes, tensors
from sweeper.workload import Cost, listeners

_ALLOCATES = frozenset(
    """empty empty_like empty_strided empty_permuted new_empty new_empty_strided""".split()
)
_METADATA = frozenset("set resize resize_as record_stream is_pinned is_same_size".split())
# These use their first argument for its shape, or overwrite it.
_IGNORES_SELF = frozenset(
    """zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full fill
    zero copy normal uniform exponential random""".split()
)
_GATHERS = frozenset("embedding index index_select gather take _unsafe_index".split())
_SCATTERS = frozenset("index_put _index_put_impl index_add index_copy scatter scatter_add".split())
_numbers = itertools.count()
_LAUNCHERS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


class Recorder(TorchDispatchMode):
    """With `annotate`, each operator also gets a profiler range, which joins it to its kernels."""

    supports_higher_order_operators = True

    def __init__(self, default_type: str, annotate: bool = False) -> None:
        super().__init__()
        self.default_type, self.annotate = default_type, annotate
        self.ops: list[Op] = []
        self.born: dict[int, int] = {}  # the size of each buffer allocated during the step
        self.described: dict[int, str] = {}
        self.unwritten: set[int] = set()
        self.live_bytes = self.peak_bytes = self.freed_bytes = 0
        self._keys: dict[int, int] = {}
        self._next_key = itertools.count()
        self._inside = False

    def buffer(self, tensor: Tensor, new: bool = False) -> int:
        """A number for the tensor's storage. Addresses will not do: the allocator reuses them."""
        storage: Any = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        if id(storage) not in self._keys:
            key = self._keys[id(storage)] = next(self._next_key)
            weakref.finalize(storage, self._free, id(storage))
            if new and storage is not tensor:
                self.born[key], self.described[key] = storage.nbytes(), _shapes([tensor])
                self.live_bytes += storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return self._keys[id(storage)]

    def _free(self, identity: int) -> None:
        size = self.born.get(self._keys.pop(identity), 0)
        self.live_bytes -= size
        self.freed_bytes += size

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            listeners.append(self._declared)
            stack.callback(listeners.pop)
            for module, name in _LAUNCHERS.items():
                if launcher := getattr(sys.modules.get(module), name, None):
                    stack.enter_context(patch.object(launcher, "run", self._watched(launcher.run)))
            with self:
                yield

    def _range(self, number: int) -> AbstractContextManager[Any]:
        if not self.annotate:
            return nullcontext()
        return torch._C._profiler._RecordFunctionFast(f"{OP_PREFIX}{number}")

    def _sizes(self, group: Sequence[Tensor], limit: int | None = None) -> dict[int, int]:
        sizes: dict[int, int] = {}
        for tensor in {id(tensor): tensor for tensor in group}.values():
            key = self.buffer(tensor)
            size = sizes.get(key, 0) + nbytes(tensor)
            whole = tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else size
            sizes[key] = min(size, whole, size if limit is None else limit)
        return sizes

    def alive(self) -> set[int]:
        return set(self._keys.values())

    def _add(self, op: Op) -> None:
        self.unwritten -= op.writes.keys()
        if self.unwritten & op.reads.keys():
            op.after_unseen = True
        self.ops.append(op)

    @contextmanager
    def _kernel(self, op: Op) -> Iterator[None]:
        if self._inside:
            yield
            return
        self._inside = True
        try:
            op.number = next(_numbers)
            with self._range(op.number):
                yield
        finally:
            self._inside = False
        self._add(op)

    def _declared(
        self, name: str, cost: Cost, reads: Sequence[Any], writes: Sequence[Any]
    ) -> AbstractContextManager[None]:
        reads, writes = tensors(list(reads)), tensors(list(writes))
        work = {self.default_type: cost.flops} if isinstance(cost.flops, int | float) else dict(cost.flops)
        op = Op(name, _shapes(reads), work, self._sizes(reads), self._sizes(writes), "declared", cost.bytes)
        if not reads and not writes:
            self.unwritten.clear()  # it did not say what it writes
        return self._kernel(op)

    def _watched(self, run: Any) -> Any:
        def watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            given = tensors((args, kwargs))
            fresh = [t for t in given if self.buffer(t) in self.unwritten]
            reads = [t for t in given if self.buffer(t) not in self.unwritten]
            op = Op(
                kernel.fn.__name__, _shapes(reads), None, self._sizes(reads), self._sizes(fresh), "opaque"
            )
            with self._kernel(op):
                return run(kernel, *args, **kwargs)

        return watched

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside or func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        if _is_composite(func):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        inputs = tensors((args, kwargs))
        before = {self.buffer(tensor) for tensor in inputs}
        first, number = len(self.ops), next(_numbers)
        is_custom = (
            func.namespace != "aten" and getattr(func, "overloadpacket", None) not in flops.flop_registry
        )
        with self._range(number):
            result = self._look_inside(func, inputs, args, kwargs) if is_custom else func(*args, **kwargs)
        outputs = tensors(result)
        created = {self.buffer(tensor, new=True) for tensor in outputs} - before
        if is_custom:
            if not any(op.kind in ("declared", "opaque") for op in self.ops[first:]):
                del self.ops[first:]
                self._add(
                    Op(
                        func.name(),
                        _shapes(inputs),
                        None,
                        self._sizes(inputs),
                        self._sizes(outputs),
                        "opaque",
                    )
                )
            return result
        name = flops.base_name(func)
        if name in _ALLOCATES:
            self.unwritten |= {key for key in created if self.born.get(key)}
        elif name not in _METADATA and torch.Tag.inplace_view not in func.tags:
            self._operator(func, name, args, kwargs, result, created)
            for op in self.ops[first:]:
                op.number = number
        return result

    def _look_inside(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Runs a custom operator's body with recording still on, to see the kernels that it declares."""
        if not hasattr(func, "redispatch") or not inputs:
            return func(*args, **kwargs)
        keys = torch._C.DispatchKey
        backend = keys.CUDA if any(tensor.is_cuda for tensor in inputs) else keys.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs)

    def _operator(self, func: Any, name: str, args: Any, kwargs: Any, result: Any, created: set[int]) -> None:
        schema = func._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        mutated = tensors([named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])
        fresh = [tensor for tensor in tensors(result) if self.buffer(tensor) in created]
        if not fresh and not mutated and (tensors(result) or not tensors(args)):
            return  # a view, or a question about dtypes
        unread = {a.name for a in schema if a.is_out} | ({"self"} if name in _IGNORES_SELF else set())
        inputs = tensors([value for key, value in named.items() if key not in unread])
        reads, writes = self._sizes(inputs), self._sizes(fresh + mutated)
        if name in _GATHERS:
            reads |= self._sizes(inputs[:1], limit=sum(writes.values()))
        elif name in _SCATTERS and mutated:
            writes = self._sizes(mutated, limit=nbytes(inputs[-1]))
            reads |= writes
        work = flops.count(func, args, kwargs, named, result)
        chip = traffic.chip_of(inputs[0].device) if inputs and work is not None else None
        extra = traffic.extra_bytes(name, named, fresh + mutated, chip)
        full_name, kind = f"{func.namespace}::{func.overloadpacket.__name__}", flops.family(func)
        self._add(Op(full_name, _shapes(inputs), work, reads, writes, kind, extra_bytes=extra))


@functools.cache
def _is_composite(func: Any) -> bool:
    """Only made of other operators. Autograd takes these apart, but not inside a custom operator."""
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has("CompositeImplicitAutograd") and not any(
        map(has, ("CPU", "CUDA", "CompositeExplicitAutograd"))
    )


def _shapes(group: Sequence[Tensor]) -> str:
    return ", ".join(
        f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}".replace(" ", "") for t in group[:6]
    )
