"""SAM 2.1 (Segment Anything), which outlines an object from points and a box. transformers has the network."""

from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from maskwright.models.hub import COPY_THE_CACHE, weights_file
from maskwright.models.segmenter import as_batch, normalised
from maskwright.schema.plan import IMAGENET_MEAN, IMAGENET_STD
from maskwright.support.extras import import_from_extra, install_advice
from maskwright.support.files import reachable

REPOSITORY = "facebook/sam2.1-hiera-tiny"
_EXTRA = "transformers.models.sam2", "click", "Outlines from clicks"
OUTSIDE, INSIDE, TOP_LEFT, BOTTOM_RIGHT = range(4)
"""SAM's labels of points. The last two are the corners of a box."""
Point = tuple[float, float, int]
"""x, y and a label."""


class Embedding(NamedTuple):
    """Of one image, at strides 4, 8 and 16."""

    fine: Tensor
    middle: Tensor
    coarse: Tensor
    positions: Tensor


def advice_without_extra() -> str:
    """Empty if it is installed. Nothing is imported."""
    return "" if find_spec("transformers") else install_advice(*_EXTRA)


class Sam:
    """It calls the parts of a `Sam2Model`, whose own `forward` takes one input size alone."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model.eval().to(device), device

    @classmethod
    def pretrained(cls, device: torch.device) -> Self:
        sam2 = import_from_extra(*_EXTRA)
        weights = load_file(reachable(weights_file(REPOSITORY, f"{COPY_THE_CACHE}.")))
        model = sam2.Sam2Model(sam2.Sam2Config())  # The defaults are those of the tiny model.
        model.load_state_dict({name: weights[name] for name in model.state_dict()})  # The rest is for videos.
        return cls(model, device)

    @torch.inference_mode()
    def encode(self, rgb: np.ndarray, side: int) -> Embedding:
        """The 8-bit image is stretched to a square of this side, a multiple of 32."""
        model = self._model
        mean, std = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        pixels = F.interpolate(normalised(as_batch(rgb), mean, std), (side, side), mode="bilinear", antialias=True)
        fine, middle, coarse = model.vision_encoder(pixels.to(self._device)).fpn_hidden_states
        centres = (torch.arange(coarse.shape[-1], device=self._device) + 0.5) / coarse.shape[-1]
        positions = model.shared_image_embedding(torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1))
        return Embedding(
            model.mask_decoder.conv_s0(fine),
            model.mask_decoder.conv_s1(middle),
            coarse + model.no_memory_embedding.view(1, -1, 1, 1),
            positions.permute(2, 0, 1)[None],
        )

    @torch.inference_mode()
    def decode(self, image: Embedding, points: tuple[Point, ...], last: np.ndarray | None) -> np.ndarray:
        """The object's logits at stride 4. x and y go from 0 to 1, and `last` are the logits before the last point."""
        encoder, prompt = self._model.prompt_encoder, torch.tensor([[points]], device=self._device).float()
        places = prompt[..., :2] * encoder.input_image_size - 0.5  # It counts from the first pixel's centre.
        sparse, _ = encoder(places, prompt[..., 2].long(), None, None)
        dense = encoder.no_mask_embed.weight.view(1, -1, 1, 1)
        if last is not None:
            dense = encoder.mask_embed(torch.from_numpy(last).to(self._device)[None, None])
        masks, *_ = self._model.mask_decoder(
            image_embeddings=image.coarse,
            image_positional_embeddings=image.positions,
            sparse_prompt_embeddings=sparse,
            dense_prompt_embeddings=dense,
            multimask_output=False,  # The best of its three candidates is no better, even for one click.
            high_resolution_features=[image.fine, image.middle],
        )
        return masks[0, 0, 0].cpu().numpy()
