"""The remixed linear kernels. models/remixed/mixing.py has the same steps in PyTorch.

Template tiles are mixed in registers and go straight into the product, so the forward pass writes no mixed
weight. Fetching templates from L2 is what bounds it, so each fetch serves several chunks.
"""

from sweeper.kernels.remixed.backward import remixed_backward
from sweeper.kernels.remixed.launch import remixed_product, remixed_training
from sweeper.kernels.remixed.norm import layer_norm, layer_norm_backward

__all__ = ["layer_norm", "layer_norm_backward", "remixed_backward", "remixed_product", "remixed_training"]
