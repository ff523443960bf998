"""The state-space system: its parameters and its bilinear discretisation."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sweeper.models.precision import exact


class System(NamedTuple):
    log_alpha: Tensor  # [N/2]
    omega: Tensor  # [N/2]
    P: Tensor  # [N, r]
    B: Tensor  # [N, d]
    C: Tensor  # [d, N]
    D: Tensor  # [d]
    log_dt: Tensor  # []


def ternarize(P: Tensor) -> Tensor:
    """Each column rounded to {−s, 0, s}. The gradient passes straight through."""
    value = P.detach()
    scale = value.abs().mean(0)
    levels = (value / scale.clamp_min(torch.finfo(P.dtype).tiny)).round().clamp(-1, 1)
    return scale * levels + (P - value)


def rotation_blocks(real: Tensor, imaginary: Tensor) -> Tensor:
    """[[diag real, −diag imaginary], [diag imaginary, diag real]]: the real form of a complex diagonal."""
    a, b = torch.diag(real), torch.diag(imaginary)
    return torch.cat([torch.cat([a, -b], 1), torch.cat([b, a], 1)])


def solve_small(matrix: Tensor, right: Tensor) -> Tensor:
    """matrix⁻¹ right for Woodbury's r × r systems, batched.

    Their Hermitian part is positive definite, so halving needs no pivots. torch.linalg may hand batches
    to MAGMA, which synchronises and cannot be captured in a CUDA graph.
    """
    half = matrix.shape[-1] // 2
    if half == 0:
        return right / matrix
    lower = matrix[..., half:, :half]
    top = solve_small(
        matrix[..., :half, :half], torch.cat([matrix[..., :half, half:], right[..., :half, :]], -1)
    )
    width = matrix.shape[-1] - half
    rest = torch.cat([matrix[..., half:, half:], right[..., half:, :]], -1) - exact(lower, top)
    bottom = solve_small(rest[..., :width], rest[..., width:])
    return torch.cat([top[..., width:] - exact(top[..., :width], bottom), bottom], -2)


def discretize(system: System) -> tuple[Tensor, Tensor]:
    """Ā [N, N] and B̄ [N, d]. With M = (I − ΔA/2)⁻¹, by Woodbury: Ā = 2M − I and B̄ = ΔMB."""
    P, dt = system.P, system.log_dt.exp()
    half = dt / 2
    real, imaginary = 1 + half * system.log_alpha.exp(), half * system.omega
    norm = real.square() + imaginary.square()
    R = rotation_blocks(real / norm, imaginary / norm)  # (I − ΔΛ/2)⁻¹
    left, right = exact(R, P), half * exact(P.T, R)
    small = torch.eye(P.shape[1], dtype=P.dtype, device=P.device) + exact(right, P)
    M = R - exact(left, solve_small(small, right))
    return 2 * M - torch.eye(len(M), dtype=M.dtype, device=M.device), dt * exact(M, system.B)
