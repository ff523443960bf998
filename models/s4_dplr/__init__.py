"""A multi-input, multi-output S4 layer (Gu, Goel and Ré, 2021) with a ternary low-rank factor.

Shape letters: b batch, L length, d width, N states, r rank, F frequencies, Q steps in a chunk.
"""

from sweeper.models.s4_dplr.layer import S4DPLR

__all__ = ["S4DPLR"]
