"""All of the layer after its two dense projections: the norm, the routing and the mixed product."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from sweeper.kernels._replay import replayed
from sweeper.kernels.remixed._routing import routed, routing_gradients
from sweeper.kernels.remixed.backward import remixed_backward
from sweeper.kernels.remixed.launch import remixed_training
from sweeper.kernels.remixed.norm import layer_norm, layer_norm_backward


class Operands(NamedTuple):
    """The activations and the templates are in one dtype, and the rest in fp32."""

    projected: Tensor  # [b, T, M]
    routers: Tensor  # [b, chunks, I], in any dtype
    gain: Tensor  # [M]
    offset: Tensor  # [M]
    route: Tensor  # [I, K]
    templates: Tensor  # [K, O, M]
    bias: Tensor  # [O]
    coefficients: Tensor | None = None  # [b, T, R]
    G: Tensor | None = None  # [R, O]
    gate_scale: Tensor | None = None  # [1]


def _laid_out(given: Operands) -> Operands:
    routers = given.routers if given.routers.stride(2) == 1 else given.routers.contiguous()
    rest = (tensor if tensor is None else tensor.contiguous() for tensor in given[2:])
    return Operands(given.projected.contiguous(), routers, *rest)  # type: ignore[arg-type]


def forward(given: Operands, eps: float, chunk: int, keep: bool) -> tuple[Tensor, ...]:
    """y, and if asked to `keep` them, what `backward` needs: h, alpha, and the gate's basis and input."""
    return _forward(*_laid_out(given), eps, chunk, keep)


@replayed
def _forward(*args: Any) -> tuple[Tensor, ...]:
    *tensors, eps, chunk, keep = args
    x = Operands(*tensors)
    h = layer_norm(x.projected, x.gain, x.offset, eps)
    alpha, basis, basis_by_output = routed(x.routers, x.route, x.G, x.gate_scale, h.dtype)
    y, ungated = remixed_training(h, alpha, x.templates, x.coefficients, basis_by_output, x.bias, chunk, keep)
    if not keep:
        return (y,)
    return (y, h, alpha) if basis is None or ungated is None else (y, h, alpha, basis, ungated)


def backward(grad: Tensor, given: Operands, kept: list[Tensor], eps: float, chunk: int) -> list[Tensor]:
    """The gradient of each operand that is not None. The gain's and the offset's are two rows of one."""
    x, (h, alpha, *of_gate) = _laid_out(given), kept
    basis, ungated = of_gate or (None, None)
    d_h, d_alpha, d_templates, d_bias, *d_gate = remixed_backward(
        grad, ungated, h, alpha, x.templates, x.coefficients, basis, chunk
    )
    d_projected, d_norm = layer_norm_backward(d_h, x.projected, x.gain, eps)
    d_basis = d_gate.pop() if d_gate else None
    d_routers, d_route, *d_scaled = routing_gradients(
        x.routers, x.route, x.G, x.gate_scale, alpha, d_alpha, d_basis
    )
    return [d_projected, d_routers, d_norm, d_route, d_templates, d_bias, *d_gate, *d_scaled]
