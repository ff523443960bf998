"""The recurrence h_t = Ā h_{t−1} + B̄ u_t, y_t = C h_t + D ⊙ u_t, evaluated in the time domain."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sweeper.models.precision import exact
from sweeper.models.s4_dplr.system import System, discretize, rotation_blocks

CHUNK = 16
FEW_ROWS = 1024  # up to here, a product costs little more than its launch


def recurrent(u: Tensor, system: System, operators: tuple[Tensor, Tensor]) -> Tensor:
    A, B = operators
    x = u.to(A.dtype)
    states: list[Tensor] = []
    for drive in exact(x, B.T).unbind(1):
        states.append(drive + exact(states[-1], A.T) if states else drive)
    return (exact(torch.stack(states, 1), system.C.T) + system.D * x).to(u.dtype)


def scan(drives: Tensor, A: Tensor, few_rows: int = 0) -> Tensor:
    """Every h_t = A h_{t−1} + drives_t in log depth: the odd steps form the same recurrence with A²."""
    length = drives.shape[1]
    if length == 1:
        return drives
    if len(drives) * length <= few_rows:
        return _scan_by_doubling(drives, A.T)
    even, odd = (F.pad(drives, (0, 0, 0, 1)) if length % 2 else drives).unflatten(1, (-1, 2)).unbind(2)
    odd = odd + exact(even, A.T)
    if length > 2:
        odd = scan(odd, exact(A, A), few_rows)
        even = even + exact(_delayed(odd), A.T)
    return torch.stack([even, odd], 2).flatten(1, 2)[:, :length]


def _scan_by_doubling(states: Tensor, power: Tensor) -> Tensor:
    """More arithmetic in a third of the launches: one product moves all states and squares the power."""
    for level in range((states.shape[1] - 1).bit_length()):
        rows = states.flatten(0, 1)
        power, moved = exact(torch.cat([power, rows]), power).split([len(power), len(rows)])
        states = states + F.pad(moved.view(states.shape), (0, 0, 1 << level, -(1 << level)))
    return states


def _delayed(states: Tensor) -> Tensor:
    return F.pad(states, (0, 0, 1, -1))


def reference(u: Tensor, system: System) -> Tensor:
    """The definition in float64, with dense solves in place of Woodbury."""
    # On the host, which spares each process the loading of cuSOLVER.
    log_alpha, omega, P, B, C, D, log_dt = (tensor.double().cpu() for tensor in system)
    A, dt = rotation_blocks(-log_alpha.exp(), omega) - P @ P.T, log_dt.exp()
    identity = torch.eye(len(A), dtype=A.dtype)
    solved = torch.linalg.solve(identity - dt / 2 * A, torch.cat([identity + dt / 2 * A, dt * B], 1))
    A, B = solved.to(u.device).split([len(A), B.shape[1]], 1)
    return scan(u.double() @ B.T, A) @ C.to(u.device).T + D.to(u.device) * u.double()


class ChunkOperators(NamedTuple):
    """A chunk's input and output are rows of Q·d numbers. Matrices are [out, in], as F.linear takes them."""

    within: Tensor  # [Q·d, Q·d], block Toeplitz: a chunk's inputs to its outputs
    to_state: Tensor  # [N, Q·d]: its inputs to the state at its end
    from_state: Tensor  # [Q·d, N]: the state before it to its outputs
    carry: Tensor  # [N, N]: Ā^Q


def chunk_operators(system: System, dtype: torch.dtype) -> ChunkOperators:
    A, B = discretize(system)
    N, d = B.shape
    # One batched product a level doubles the rows of (Ā^q B̄)ᵀ and of C Ā^q, and squares the power.
    power, rows = torch.stack([A.T, A]), torch.stack([B.T, system.C])
    while rows.shape[1] < CHUNK * d:
        power, later = exact(torch.cat([power, rows], 1), power).split([N, rows.shape[1]], 1)
        rows = torch.cat([rows, later], 1)
    inward, outward = rows.unbind()
    from_state, taps = exact(outward, torch.cat([A, B], 1)).split([N, d], 1)
    taps = taps.T + F.pad(torch.diag(system.D), (0, (CHUNK - 1) * d))  # [in, lag · out]
    to_state = inward.to(dtype).view(CHUNK, d, N).flip(0).flatten(0, 1).T
    # Step p's rows are the taps, moved right by p steps.
    within = F.pad(taps.to(dtype), ((CHUNK - 1) * d, 0)).unfold(1, CHUNK * d, d).flip(1).permute(2, 1, 0)
    return ChunkOperators(within.flatten(1), to_state, from_state.to(dtype), power[1])


def chunked(u: Tensor, operators: ChunkOperators) -> Tensor:
    """The large products run in u's dtype. States are carried in fp32, as their errors compound."""
    batch, length, d = u.shape
    padded = F.pad(u, (0, 0, 0, -length % CHUNK)) if length % CHUNK else u
    chunks = padded.reshape(-1, CHUNK * d)
    drives = F.linear(chunks, operators.to_state).to(operators.carry.dtype)
    states = scan(drives.unflatten(0, (batch, -1)), operators.carry, FEW_ROWS)
    before = _delayed(states.to(u.dtype)).flatten(0, 1)
    y = F.linear(chunks, operators.within).addmm_(before, operators.from_state.T)
    return y.view(batch, -1, d)[:, :length]
