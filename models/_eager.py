"""Plain eager calls go round `torch.library.custom_op`, which costs the host more than the launches in it.

The compiler, dispatch modes, transforms and tensor subclasses still get the operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def needs_operator(args: Sequence[Any]) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    tensors = (value for value in args if isinstance(value, Tensor))
    return any(type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta for tensor in tensors)


def needs_gradient(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in args
    )
