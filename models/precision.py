"""Products that stay in true fp32 while TF32 is allowed elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


@torch.compiler.assume_constant_result  # Dynamo guards on this setting by itself
def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def exact(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` without TF32, in backward too."""
    return _without_tf32(a, b) if a.is_cuda and tf32_allowed() else a @ b


class _Exact(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        torch.backends.cuda.matmul.allow_tf32 = False
        try:
            return a @ b
        finally:
            torch.backends.cuda.matmul.allow_tf32 = True

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (a, b), grad = ctx.saved_tensors, grads[0]
        if b.dim() == 2:  # one product over all rows, not one for each batch entry
            return exact(grad, b.mH), exact(a.flatten(0, -2).mH, grad.flatten(0, -2))
        return exact(grad, b.mH).sum_to_size(a.shape), exact(a.mH, grad).sum_to_size(b.shape)


_without_tf32 = torch.compiler.disable(_Exact.apply)
