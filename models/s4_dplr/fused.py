"""The Triton path as PyTorch operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sweeper.models._eager import needs_gradient, needs_operator


def fused(u: Tensor, parameters: list[Tensor], ternary: bool) -> Tensor:
    if needs_operator(tensors := (u, *parameters)):
        return _forward(u, parameters, ternary)[0]
    if needs_gradient(tensors):
        return _S4.apply(ternary, *tensors)
    from sweeper.kernels.s4 import s4_forward  # Triton is optional

    return s4_forward(*tensors, ternary=ternary)  # type: ignore[misc, arg-type]


class _S4(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ternary: bool, u: Tensor, *parameters: Tensor) -> Tensor:
        from sweeper.kernels.s4 import s4_training

        output = s4_training(u, parameters, ternary)
        _save(ctx, (u, parameters, ternary), output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        d_u, d_parameters, _ = _backward(ctx, grads[0])
        return None, d_u, *d_parameters


@torch.library.custom_op("sweeper::s4_dplr", mutates_args=())
def _forward(
    u: Tensor, parameters: list[Tensor], ternary: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from sweeper.kernels.s4 import s4_training

    return s4_training(u, parameters, ternary)  # type: ignore[return-value]


@_forward.register_fake
def _(u: Tensor, parameters: list[Tensor], ternary: bool) -> tuple[Tensor, ...]:
    from sweeper.kernels.s4.operators import chunk_length

    (N, d), wide = parameters[3].shape, parameters[3].new_empty
    Q = chunk_length(int(d))
    states = u.new_empty(u.shape[0], (u.shape[1] + Q - 1) // Q, N)
    operators = (u.new_empty(shape) for shape in ((N, Q * d), (Q * d, N), (d, 2 * Q * d)))
    return (
        u.new_empty(u.shape),
        states,
        *operators,
        wide(Q.bit_length(), N, N),
        wide(N, Q * d),
        wide(Q * d, N),
    )


@torch.library.custom_op("sweeper::s4_dplr_backward", mutates_args=())
def _gradients(
    grad: Tensor, u: Tensor, parameters: list[Tensor], ternary: bool, saved: list[Tensor]
) -> list[Tensor]:
    from sweeper.kernels.s4 import s4_backward

    return s4_backward(grad, u, parameters, ternary, saved)


@_gradients.register_fake
def _(grad: Tensor, u: Tensor, parameters: list[Tensor], ternary: bool, saved: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (u, *parameters)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    u, parameters, ctx.ternary = inputs
    ctx.set_materialize_grads(False)  # or each saved tensor would get a gradient of zeros
    ctx.save_for_backward(u, *parameters, *output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    from sweeper.kernels.s4 import s4_backward

    u, *rest = ctx.saved_tensors
    # Where a graph of the backward pass is asked for, the operator says that it has none.
    is_plain = not torch.is_grad_enabled() and not needs_operator((grad, u))
    grads = (s4_backward if is_plain else _gradients)(grad, u, rest[:7], ctx.ternary, rest[7:])
    return grads[0], grads[1:], None


_forward.register_autograd(_backward, setup_context=_save)
