"""The sampler's random numbers."""

import triton
import triton.language as tl


@triton.jit
def uniform(
    key: tl.tensor, item: tl.tensor, row: tl.tensor, sample: tl.tensor, STAGE: tl.constexpr
) -> tl.tensor:
    """Strictly between 0 and 1. Each index has a word of Philox's counter, so no two draws share a stream."""
    zero = (0 * item + 0 * row).to(tl.uint32)
    counter = zero + item.to(tl.uint32), zero + row.to(tl.uint32), zero + tl.cast(sample, tl.uint32)
    bits, _, _, _ = tl.philox(key, counter[0], counter[1], counter[2], zero + STAGE)
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def gumbel(
    key: tl.tensor, item: tl.tensor, row: tl.tensor, sample: tl.tensor, STAGE: tl.constexpr
) -> tl.tensor:
    # Clamped, in case the logarithm of the largest u rounds to 0.
    return -tl.log(tl.maximum(-tl.log(uniform(key, item, row, sample, STAGE)), 5e-8))
