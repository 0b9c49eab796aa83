"""A model rewritten, without changing its results, in operations that ONNX has at any height and width."""

import copy

import torch

from maskwright.models.networks.resizing import pool_by_products
from maskwright.models.segmenter import Segmenter


def portable(model: Segmenter) -> Segmenter:
    model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
    if model.family.has_tokens:
        model.token_encoder.shrinks_by_products = True
    pool_by_products(model)
    return model.eval().requires_grad_(False)
