"""The S4 DPLR backward pass: the forward pass transposed, from the last chunk to the first."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from sweeper.kernels.s4.chunks import scanned
from sweeper.kernels.s4.gradients import operator_gradients
from sweeper.kernels.s4.operators import Doubling, Operators
from sweeper.kernels.s4.parameters import parameter_gradients
from sweeper.kernels.s4.tiles import small_precision
from sweeper.kernels.s4.undouble import undouble
from sweeper.kernels.support import on_device


def s4_backward(
    grad: Tensor, u: Tensor, parameters: Sequence[Tensor], ternary: bool, saved: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of u and of each parameter. `saved` is what `s4_training` returned after y."""
    states, to_state, from_state, taps, *rest = saved
    made, (log_alpha, omega, P, B, _, D, log_dt) = Doubling(*rest), (t.contiguous() for t in parameters)
    grad, u, d = grad.to(u.dtype).contiguous(), u.contiguous(), len(D)
    precision = small_precision(u.dtype)
    d_u, d_states = scanned(grad, Operators(to_state, from_state, taps, made.powers[-1]), transposed=True)
    with on_device(grad, u, states):
        of_operators = operator_gradients(grad, d_states, u, states, len(from_state) // d)
        d_A, d_C = undouble(made, of_operators, precision)
        bars, d_bars = (made.powers[0], made.inward[:, :d]), (d_A, of_operators.inward[:, :d])
        *first, d_log_dt = parameter_gradients(
            (log_alpha, omega, P, B, log_dt), ternary, bars, d_bars, precision
        )
    return [d_u, *first, d_C.clone(), of_operators.taps.diagonal().clone(), d_log_dt]
