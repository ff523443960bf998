"""Remixed linear layers, and the GPT built from them or from dense ones.

Shape letters: b batch, T tokens, I in, O out, M basis, C context, K templates, J chunks.
"""

from sweeper.models.remixed.checkpoint import CheckpointError, load_checkpoint
from sweeper.models.remixed.gpt import GPT, GPTConfig
from sweeper.models.remixed.layer import DenseLinear, RemixedLinear

__all__ = ["GPT", "CheckpointError", "DenseLinear", "GPTConfig", "RemixedLinear", "load_checkpoint"]
