"""The Triton path as PyTorch operators. Triton is optional, so each imports its kernel when called."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fused(
    h: Tensor,
    alpha: Tensor,
    templates: Tensor,
    coefficients: Tensor | None,
    gate_basis: Tensor | None,
    bias: Tensor,
    chunk: int,
) -> Tensor:
    """The mix, product, gate and bias in one kernel."""
    operands = h, alpha, templates, coefficients, gate_basis, bias
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    return _remix(*operands, chunk, training and gate_basis is not None)[0]


@torch.library.custom_op("sweeper::remix", mutates_args=())
def _remix(
    h: Tensor,
    alpha: Tensor,
    templates: Tensor,
    coefficients: Tensor | None,
    gate_basis: Tensor | None,
    bias: Tensor,
    chunk: int,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    from sweeper.kernels.remixed import remixed_training

    y, ungated = remixed_training(h, alpha, templates, coefficients, gate_basis, bias, chunk, keep)
    return y, h.new_empty(0) if ungated is None else ungated


@_remix.register_fake
def _(h: Tensor, alpha: Tensor, templates: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = *h.shape[:2], templates.shape[1]
    return h.new_empty(shape), h.new_empty(shape if rest[-1] else 0)


@torch.library.custom_op("sweeper::remix_backward", mutates_args=())
def _remix_gradients(
    grad: Tensor,
    ungated: Tensor,
    h: Tensor,
    alpha: Tensor,
    templates: Tensor,
    coefficients: Tensor | None,
    gate_basis: Tensor | None,
    chunk: int,
) -> list[Tensor]:
    from sweeper.kernels.remixed import remixed_backward

    return remixed_backward(grad, ungated, h, alpha, templates, coefficients, gate_basis, chunk)


@_remix_gradients.register_fake
def _(grad: Tensor, ungated: Tensor, h: Tensor, alpha: Tensor, templates: Tensor, *rest: Any) -> list[Tensor]:
    wide, (coefficients, basis) = h.new_empty(0, dtype=torch.float32), rest[:2]
    grads = [h.new_empty(h.shape), wide.new_empty(alpha.shape), h.new_empty(templates.shape)]
    of_gate = [] if basis is None else [h.new_empty(coefficients.shape), wide.new_empty(basis.shape)]
    return [*grads, wide.new_empty(grad.shape[2]), *of_gate]


def _save_remix(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)  # or the saved product would get a gradient of zeros
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.chunk = inputs[6]


def _remix_backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    d_h, d_alpha, d_templates, d_bias, *of_gate = _remix_gradients(grad, *ctx.saved_tensors, ctx.chunk)
    return d_h, d_alpha, d_templates, *(of_gate or (None, None)), d_bias, None, None


_remix.register_autograd(_remix_backward, setup_context=_save_remix)


@torch.library.custom_op("sweeper::layer_norm", mutates_args=())
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    from sweeper.kernels import remixed

    return remixed.layer_norm(x, weight, bias, eps)


@layer_norm.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("sweeper::layer_norm_backward", mutates_args=())
def _norm_gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from sweeper.kernels import remixed

    return remixed.layer_norm_backward(grad, x, weight, eps)


@_norm_gradients.register_fake
def _(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(2, x.shape[-1], dtype=torch.float32)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[3]


def _norm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    d_x, rest = _norm_gradients(grad, *ctx.saved_tensors, ctx.eps)
    return d_x, rest[0], rest[1], None


layer_norm.register_autograd(_norm_backward, setup_context=_save_norm)


class ProjectionAndRouters(torch.autograd.Function):
    """x Wᵀ and x[:, ::chunk]. Autograd would pad the second's gradient to x's size, and add all of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.chunk = chunk
        return F.linear(x, weight), x[:, ::chunk].to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (grad, of_routers), d_x = ctx.saved_tensors, grads, None
        if ctx.needs_input_grad[0]:
            d_x = grad @ weight
            d_x[:, :: ctx.chunk].add_(of_routers)
        return d_x, grad.flatten(0, 1).T @ x.flatten(0, 1) if ctx.needs_input_grad[1] else None, None
