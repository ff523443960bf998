"""Samples from softmax(W h / τ) without writing the logits. models/sampling has the PyTorch forms.

A persistent kernel computes one vocabulary tile's logits at a time, and keeps the tile's log-sum-exp
and one token drawn from inside it. A second kernel draws a tile by its log-sum-exp. That is exact, as
P(token) = P(tile) · P(token | tile), and it needs no random number per logit.
"""

from sweeper.kernels.sampling.launch import Tiling, fused_sample, tiling_for

__all__ = ["Tiling", "fused_sample", "tiling_for"]
