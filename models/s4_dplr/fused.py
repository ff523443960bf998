"""The Triton path as a PyTorch operator, with `chunked`'s products for its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sweeper.models.s4_dplr.recurrence import chunk_operators, chunked
from sweeper.models.s4_dplr.system import System, ternarize
from sweeper.models.support import recomputed_gradients


@torch.library.custom_op("sweeper::s4_dplr", mutates_args=())
def fused(u: Tensor, parameters: list[Tensor], ternary: bool) -> Tensor:
    from sweeper.kernels.s4 import s4_forward  # Triton is optional

    return s4_forward(u, *System(*parameters), ternary)


@fused.register_fake
def _(u: Tensor, parameters: list[Tensor], ternary: bool) -> Tensor:
    return u.new_empty(u.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    u, parameters, ctx.ternary = inputs
    ctx.save_for_backward(u, *parameters)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    def plain(u: Tensor, *parameters: Tensor) -> Tensor:
        system = System(*parameters)
        system = system._replace(P=ternarize(system.P)) if ctx.ternary else system
        return chunked(u, chunk_operators(system, u.dtype))

    needed = [tensor.requires_grad for tensor in ctx.saved_tensors]
    grads = recomputed_gradients(plain, ctx.saved_tensors, needed, grad)
    return grads[0], grads[1:], None


fused.register_autograd(_backward, setup_context=_save)
