"""One call of a launcher, written down so that _replay.py can repeat it on other tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from sweeper.kernels.support import cdiv

BOUNDARY = 512  # bytes: each temporary starts on one, as the allocator's own blocks do
_ALLOCATORS = torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty
_one_recording = threading.Lock()


class _Address(int):
    """All that a launch needs of a descriptor's tensor."""

    def data_ptr(self) -> int:
        return int(self)


class _Launch(NamedTuple):
    kernel: Any  # compiled
    grid: tuple[int, ...]
    values: list[Any]  # every argument, with None for a tensor or a descriptor
    addresses: list[tuple[int, int, int]]  # of each tensor: its argument, its buffer and its offset in bytes
    descriptors: list[tuple[int, Any]]  # which of those arguments are wrapped, and in what


class Plan(NamedTuple):
    """Its buffers are the tensor arguments, then those that are returned, then one for all temporaries."""

    given: list[int]  # which arguments are tensors
    allocations: list[tuple[Sequence[int], Sequence[int], torch.dtype]]  # shape, strides and type
    launches: list[_Launch]
    returned: int  # how many of those, from the first

    def run(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        device = args[0].device
        made = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self.allocations
        ]
        starts = [args[place].data_ptr() for place in self.given] + [tensor.data_ptr() for tensor in made]
        stream = triton.runtime.driver.active.get_current_stream(device.index)
        for kernel, grid, recorded, addresses, descriptors in self.launches:
            values = recorded.copy()
            for place, buffer, offset in addresses:
                values[place] = starts[buffer] + offset
            for place, descriptor in descriptors:
                values[place] = _based_on(descriptor, _Address(values[place]))
            # As in `JITFunction.run`, with no metadata and no hooks.
            kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *values)
        return tuple(made[: self.returned])


def _based_on(descriptor: Any, base: _Address | None) -> Any:
    other = object.__new__(type(descriptor))  # `copy` takes as long as a launch
    vars(other).update(vars(descriptor), base=base)
    return other


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []  # held, so that no address is used twice
        self.launches: list[tuple[Any, tuple[int, ...], list[Any]]] = []
        self.can_repeat = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _ALLOCATORS:
            self.allocated.append(result)
        elif not func.is_view or not all(_lies_in(view, args[0]) for view in _listed(result)):
            self.can_repeat = False  # such as `contiguous`, which may copy
        return result

    def call(self, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        thread = threading.get_ident()

        def noted(function: Any, *values: Any, grid: Any, **named: Any) -> Any:
            kernel = run(function, *values, grid=grid, **named)
            if threading.get_ident() == thread:
                rest = [named.get(each.name, each.default) for each in function.params[len(values) :]]
                self.launches.append((kernel, (*grid, 1, 1)[:3], [*values, *rest]))
            return kernel

        with _one_recording:
            run = JITFunction.run
            with patch.object(JITFunction, "run", noted), self:
                return launcher(*args)


def _listed(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _extent(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def _lies_in(view: Tensor, tensor: Tensor) -> bool:
    return view.data_ptr() in _extent(tensor)


def record(launcher: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Plan | None]:
    """The call's result, and a plan if one can do the same."""
    recorder = _Recorder()
    outputs = recorder.call(launcher, args)
    given = [place for place, value in enumerate(args) if isinstance(value, Tensor)]
    extents = sorted((_extent(args[place]) for place in given), key=lambda extent: extent.start)
    # Where arguments overlap, an address does not tell which of them was meant.
    if not recorder.can_repeat or any(a.stop > b.start for a, b in pairwise(extents)):
        return outputs, None
    try:
        return outputs, _plan(recorder, args, given, outputs)
    except _Unknown:
        return outputs, None


class _Unknown(Exception):
    """A launch has a tensor from elsewhere, or an output is no whole allocation of the call's."""


def _owner(view: Tensor, tensors: Sequence[Tensor]) -> int:
    for index, tensor in enumerate(tensors):
        if _lies_in(view, tensor):
            return index
    raise _Unknown


def _plan(recorder: _Recorder, args: Sequence[Any], given: list[int], outputs: Sequence[Tensor]) -> Plan:
    temporaries = [each for each in recorder.allocated if not any(map(each.is_set_to, outputs))]
    if len(temporaries) + len(outputs) != len(recorder.allocated):
        raise _Unknown

    tensors = [args[place] for place in given] + list(outputs)
    homes = [(buffer, 0) for buffer in range(len(tensors))]
    arena, size = len(tensors), 0
    for tensor in temporaries:
        tensors.append(tensor)
        homes.append((arena, size))
        size += cdiv(tensor.nbytes, BOUNDARY) * BOUNDARY
    allocations: list[Any] = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in outputs]
    if size:
        allocations.append(((size,), (1,), torch.uint8))

    launches = []
    for kernel, grid, values in recorder.launches:
        addresses, descriptors = [], []
        for place, value in enumerate(values):
            view = getattr(value, "base", value)  # a descriptor's tensor
            if isinstance(view, Tensor):
                index = _owner(view, tensors)
                buffer, start = homes[index]
                addresses.append((place, buffer, start + view.data_ptr() - tensors[index].data_ptr()))
                values[place] = None
                if view is not value:
                    descriptors.append((place, _based_on(value, None)))
        launches.append(_Launch(kernel, grid, values, addresses, descriptors))

    return Plan(given, allocations, launches, len(outputs))
