"""An LLM's output projection with sampling. Shape letters: V vocabulary, D width, H rows, S samples."""

from sweeper.models.sampling.sampler import Sampler, sample

__all__ = ["Sampler", "sample"]
