"""The layer as a convolution: H(z) = C (I − z^L Ā^L)(I − zĀ)⁻¹ B̄ on the FFT's grid."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sweeper.models.precision import exact
from sweeper.models.s4_dplr.system import System, discretize, solve_small


def fft_size(length: int) -> int:
    return 1 << (2 * length - 1).bit_length()


class Grid(NamedTuple):
    """Each is [F, 1]."""

    minus: Tensor  # 1 − z
    plus: Tensor  # 1 + z
    wrap: Tensor  # z^L


def make_grid(length: int, dtype: torch.dtype, device: torch.device) -> Grid:
    n = fft_size(length)
    f = torch.arange(n // 2 + 1, device=device)[:, None]

    def root(power: Tensor) -> Tensor:
        angle = power.double() * (-2 * math.pi / n)
        return torch.complex(angle.cos(), angle.sin())

    wide = torch.complex128 if dtype == torch.float64 else torch.complex64
    z = root(f)
    return Grid((1 - z).to(wide), (1 + z).to(wide), root(f * length % n).to(wide))


class Factors(NamedTuple):
    """H = (C − wrap · C_tail) diag(resolvent) B − left right, in Λ's eigenbasis."""

    B: Tensor  # [N, d]
    C: Tensor  # [2d, N]: C above C Ā^L
    resolvent: Tensor  # [F, N]
    left: Tensor  # [F, d, r]
    right: Tensor  # [F, r, d]
    wrap: Tensor  # [F, 1]


def _to_eigenbasis(columns: Tensor) -> Tensor:
    """Vᴴ columns, where Λ = V diag(−α + iω, −α − iω) Vᴴ."""
    top, bottom = (columns * math.sqrt(0.5)).chunk(2)
    return torch.complex(torch.cat([top, top]), torch.cat([bottom, -bottom]))


def _times_power(rows: Tensor, A: Tensor, exponent: int) -> Tensor:
    while True:
        if exponent % 2:
            rows = exact(rows, A)
        if (exponent := exponent // 2) == 0:
            return rows
        A = exact(A, A)


def factors(system: System, length: int, grid: Grid) -> Factors:
    (N, r), d = system.P.shape, len(system.D)
    dt, alpha = system.log_dt.exp(), system.log_alpha.exp()
    tail = _times_power(system.C, discretize(system)[0], length)
    rotated = _to_eigenbasis(torch.cat([system.P, dt * system.B, system.C.T, tail.T], 1))
    P, B, C = rotated[:, :r], rotated[:, r : r + d], rotated[:, r + d :].mH.resolve_conj()
    eigenvalues = torch.complex(-torch.cat([alpha, alpha]), torch.cat([system.omega, -system.omega]))
    step = grid.plus * (dt / 2)
    resolvent = (grid.minus - step * eigenvalues).reciprocal()

    def through(rows: Tensor, columns: Tensor) -> Tensor:
        """rows diag(resolvent) columns, for every frequency."""
        outer = rows.T[:, :, None] * columns[:, None, :]
        return exact(resolvent, outer.reshape(N, -1)).unflatten(1, outer.shape[1:])

    inner = step[:, :, None] * through(P.mH, rotated[:, : r + d])
    small = torch.eye(r, dtype=inner.dtype, device=inner.device) + inner[:, :, :r]
    head, wrapped = through(C, P).chunk(2, 1)
    left = head - grid.wrap[:, :, None] * wrapped
    return Factors(B, C, resolvent, left, solve_small(small, inner[:, :, r:]), grid.wrap)


def transfer_function(H: Factors) -> Tensor:
    """[F, out, in]."""
    N, d = H.B.shape
    outer = (H.C.unflatten(0, (2, d)).mT[..., None] * H.B[:, None, :]).reshape(2 * N, d * d)
    diagonal = exact(torch.cat([H.resolvent, -H.wrap * H.resolvent], 1), outer)
    return diagonal.unflatten(1, (d, d)) - exact(H.left, H.right)


def _spectrum(u: Tensor, dtype: torch.dtype) -> Tensor:
    """[F, b, d], so that each frequency's rows are one matrix."""
    return torch.fft.rfft(u.mT.to(dtype), fft_size(u.shape[1])).permute(2, 0, 1).contiguous()


def _output(Y: Tensor, u: Tensor, D: Tensor) -> Tensor:
    y = torch.fft.irfft(Y.permute(1, 2, 0), fft_size(u.shape[1]))[..., : u.shape[1]]
    return (u * D + y.mT).to(u.dtype)


def direct(u: Tensor, D: Tensor, H: Factors) -> Tensor:
    U = _spectrum(u, D.dtype)
    head, wrapped = exact(exact(U, H.B.T) * H.resolvent[:, None], H.C.T).chunk(2, -1)
    Y = head - H.wrap[:, None] * wrapped - exact(exact(U, H.right.mT), H.left.mT)
    return _output(Y, u, D)


def transfer(u: Tensor, D: Tensor, H: Tensor) -> Tensor:
    return _output(exact(_spectrum(u, D.dtype), H.mT), u, D)
