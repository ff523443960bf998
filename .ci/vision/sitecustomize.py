"""Lets PyPI's torchvision be imported beside a CPU-only torch, which cannot load its compiled operators.

timm calls none of them, but the import fails unless these two are declared.
"""

import torch

for name in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )
