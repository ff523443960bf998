import torch
import triton
import triton.language as tl
import triton.profiler.language as pl


@triton.jit
def double_kernel(source, target, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pl.enter_scope("read")
    x = tl.load(source + at, at < size)
    pl.exit_scope("read")
    pl.enter_scope("write")
    tl.store(target + at, 2 * x, at < size)
    pl.exit_scope("write")


def double(x):
    y = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


@triton.jit
def stray_kernel(target):
    tl.store(target + (1 << 40), 1.0)


def stray(x):
    y = x.sin()
    stray_kernel[(1,)](y)
    return y
