"""The sampler's random numbers."""

import triton
import triton.language as tl


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)  # strictly between 0 and 1
    return -tl.log(tl.maximum(-tl.log(uniform), 5e-8))  # in case the largest one's logarithm rounds to 0


@triton.jit
def gumbels(key: tl.tensor, item: tl.tensor, row: tl.tensor, sample: tl.tensor, STAGE: tl.constexpr) -> tuple:
    """Four for each item. Each index has a word of Philox's counter, so no two draws share a stream."""
    zero = tl.zeros(item.shape, tl.uint32)
    a, b, c, d = tl.philox(
        key, item.to(tl.uint32), zero + row.to(tl.uint32), zero + sample.to(tl.uint32), zero + STAGE
    )
    return _gumbel(a), _gumbel(b), _gumbel(c), _gumbel(d)
