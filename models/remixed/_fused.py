"""The layer after its dense projections, as one operator. Triton is optional, so it is imported when called.

`operands` are the fields of `Operands` in kernels/remixed/_layer.py, less the gate's three where it has none.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sweeper.models._eager import needs_gradient, needs_operator


def fused_layer(operands: list[Tensor], eps: float, chunk: int) -> Tensor:
    keep = needs_gradient(operands)
    if needs_operator(operands):
        return _operator(operands, eps, chunk, keep)[0]
    return _Remixed.apply(eps, chunk, *operands) if keep else _forward(operands, eps, chunk, keep)[0]


def _forward(operands: list[Tensor], eps: float, chunk: int, keep: bool) -> list[Tensor]:
    from sweeper.kernels.remixed import _layer

    return list(_layer.forward(_layer.Operands(*operands), eps, chunk, keep))


def _gradients(
    grad: Tensor, operands: list[Tensor], kept: list[Tensor], eps: float, chunk: int
) -> list[Tensor]:
    from sweeper.kernels.remixed import _layer

    return _layer.backward(grad, _layer.Operands(*operands), kept, eps, chunk)


_operator = torch.library.custom_op("sweeper::remixed", _forward, mutates_args=())
_gradients_operator = torch.library.custom_op("sweeper::remixed_backward", _gradients, mutates_args=())


@_operator.register_fake
def _(operands: list[Tensor], eps: float, chunk: int, keep: bool) -> list[Tensor]:
    projected, routers, _, _, route, templates, _, *gate = operands
    y = projected.new_empty(*projected.shape[:2], templates.shape[1])
    kept = [projected.new_empty(projected.shape), route.new_empty(*routers.shape[:2], len(templates))]
    if gate:
        kept += [projected.new_empty(gate[1].shape), torch.empty_like(y)]
    return [y, *kept] if keep else [y]


@_gradients_operator.register_fake
def _(grad: Tensor, operands: list[Tensor], *rest: Any) -> list[Tensor]:
    grads = [tensor.new_empty(tensor.shape) for tensor in operands]
    return [*grads[:2], grads[2].new_empty(2, len(grads[2])), *grads[4:]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    operands, ctx.eps, ctx.chunk, _ = inputs
    ctx.count = len(operands)
    ctx.set_materialize_grads(False)  # or each kept tensor would get a gradient of zeros
    ctx.save_for_backward(*operands, *output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    # Where a graph of the backward pass is asked for, the operator says that it has none.
    call = _gradients_operator if torch.is_grad_enabled() or needs_operator(grads) else _gradients
    d_projected, d_routers, d_norm, *rest = call(
        grads[0], saved[: ctx.count], saved[ctx.count :], ctx.eps, ctx.chunk
    )
    return [d_projected, d_routers, *d_norm.unbind(), *rest], None, None, None


_operator.register_autograd(_backward, setup_context=_save)


class _Remixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, chunk: int, *operands: Tensor) -> Tensor:
        inputs = list(operands), eps, chunk, True
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, list(grads))[0]
