"""The S4 DPLR forward pass. models/s4_dplr/recurrence.py has the same steps in PyTorch.

The sequence is cut into chunks of Q steps, each a row of Q·d numbers. One product turns each chunk into
its effect on the state, a log-depth scan carries states between chunks, and a second product gives the
outputs from the chunk and the state before it.
"""

from torch import Tensor

from sweeper.kernels.s4.chunks import apply
from sweeper.kernels.s4.operators import Operators, prepare

__all__ = ["Operators", "apply", "prepare", "s4_forward"]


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
    return apply(u, prepare(log_alpha, omega, P, B, C, D, log_dt, ternary, u.dtype))
