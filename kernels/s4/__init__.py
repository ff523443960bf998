"""The S4 DPLR kernels. models/s4_dplr/recurrence.py has the forward steps in PyTorch.

The sequence is cut into chunks of Q steps, each a row of Q·d numbers. One product turns each chunk into
its effect on the state, chain.py, _leaps.py or scan.py carries states between chunks, and a second product
gives the outputs from the chunk and the state before it.
"""

from collections.abc import Sequence

from torch import Tensor

from sweeper.kernels._replay import replayed
from sweeper.kernels.s4.backward import s4_backward
from sweeper.kernels.s4.chunks import apply, scanned
from sweeper.kernels.s4.operators import Operators, doubled, prepare

__all__ = ["Operators", "apply", "prepare", "s4_backward", "s4_forward", "s4_training"]


def s4_forward(
    u: Tensor,
    log_alpha: Tensor,
    omega: Tensor,
    P: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    log_dt: Tensor,
    ternary: bool = True,
) -> Tensor:
    """u [b, L, d] to y [b, L, d], without autograd. Parameters are fp32."""
    return _forward(u.contiguous(), ternary, False, log_alpha, omega, P, B, C, D, log_dt)[0]


def s4_training(u: Tensor, parameters: Sequence[Tensor], ternary: bool) -> tuple[Tensor, ...]:
    """`s4_forward`'s y, and then what `s4_backward` needs."""
    return _forward(u.contiguous(), ternary, True, *parameters)


@replayed
def _forward(u: Tensor, ternary: bool, training: bool, *parameters: Tensor) -> tuple[Tensor, ...]:
    operators, made = doubled(parameters, ternary, u.dtype)
    y, states = scanned(u, operators)
    return (y, states, *operators[:3], *made) if training else (y,)
