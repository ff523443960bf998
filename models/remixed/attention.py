"""Causal attention with an optional window, without a T × T score matrix. Tensors are [b, T, heads, e]."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Token t sees s where 0 ≤ t − s ≤ window."""
    length, width = q.shape[1], q.shape[3]
    if q.dtype == torch.float64:
        return dense(q, k, v, window)
    if q.is_cuda and width % 8:  # the fused kernels need aligned heads; zeros change no score
        q, k, v = (F.pad(t, (0, -width % 8)) for t in (q, k, v))
        return _fused(q, k, v, window, width**-0.5)[..., :width]
    return _fused(q, k, v, None if window is None or window >= length - 1 else window, width**-0.5)


def _fused(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    if window is None:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2)
    if (
        q.is_cuda
        and q.dtype != torch.float32
        and q.shape[3] <= 256
        and torch.cuda.get_device_capability() >= (8, 0)
    ):
        # scaled_dot_product_attention calls this same kernel, but has no argument for its window.
        length = q.shape[1]
        return torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, length, length, 0.0, True, False,
            scale=scale, window_size_left=window, window_size_right=0,
        )[0]  # fmt: skip
    return banded(q, k, v, window, scale)


def banded(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> Tensor:
    """Blocks of `window` queries, each against its own block of keys and the one before."""
    batch, length = q.shape[:2]
    head = _fused(q[:, :window], k[:, :window], v[:, :window], None, scale)
    if length <= window:
        return head
    q, k, v = (F.pad(t, (0, 0, 0, 0, 0, -length % window)).unflatten(1, (-1, window)) for t in (q, k, v))
    k, v = (torch.cat([t[:, :-1], t[:, 1:]], 2) for t in (k, v))
    q, k, v = (t.flatten(0, 1).transpose(1, 2) for t in (q[:, 1:], k, v))
    rest = F.scaled_dot_product_attention(
        q, k, v, _visible(2 * window, window, q.device)[window:], scale=scale
    )
    return torch.cat([head, rest.transpose(1, 2).reshape(batch, -1, *head.shape[2:])], 1)[:, :length]


def dense(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """The definition, which the float64 reference uses."""
    scores = torch.einsum("bthe,bshe->bhts", q, k) * q.shape[3] ** -0.5
    visible = _visible(q.shape[1], q.shape[1] if window is None else window, q.device)
    return torch.einsum("bhts,bshe->bthe", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def _visible(length: int, window: int, device: torch.device) -> Tensor:
    position = torch.arange(length, device=device)
    distance = position[:, None] - position
    return (distance >= 0) & (distance <= window)
