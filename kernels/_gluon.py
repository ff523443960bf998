"""What the Gluon kernels share: TMA loads into a ring of stages. Gluon may be missing, so import it late."""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6


def descriptor(tensor: Tensor, *box: int) -> TensorDescriptor:
    dtype = gl.bfloat16 if tensor.dtype == torch.bfloat16 else gl.float16
    return TensorDescriptor.from_tensor(
        tensor, list(box), gl.NVMMASharedLayout.get_default_for(list(box), dtype)
    )


@gluon.jit
def open_ring(STAGES: gl.constexpr, READERS: gl.constexpr) -> tuple:
    """For each stage, a barrier that says it is full, and one that says all its readers are done."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    hopper.fence_async_shared()
    return full, empty


@gluon.jit
def close_ring(full: gl.tensor, empty: gl.tensor, STAGES: gl.constexpr) -> None:
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(stage))
        mbarrier.invalidate(empty.index(stage))
