"""A vision transformer, a head on its tokens, and perhaps a detail network that sharpens the head's answer."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import Family, Parts, Recipe, hidden_matrices
from maskwright.models.hub import weights_file
from maskwright.schema.card import Card
from maskwright.schema.plan import ModelSpec, Stage

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter

_LAYER_DECAY = 0.85
"""Each block down a pretrained encoder learns at this share of the rate of the block above it."""
_CLIP_NORM = 1.0
_DETAIL_CLASS_LAYERS = ("detail.context.", "detail.out.")


@dataclass(frozen=True)
class VitShape:
    width: int
    depth: int
    heads: int
    repository: str | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        """The blocks whose tokens are kept: after a third, two thirds and all of the depth."""
        return tuple(self.depth * third // 3 - 1 for third in (1, 2, 3))

    @property
    def token_width(self) -> int:
        return self.width * len(self.taps)


VITS = {
    "dinov2-small": VitShape(384, 12, 6, "facebook/dinov2-small"),
    "dinov2-base": VitShape(768, 12, 12, "facebook/dinov2-base"),
    "dinov2-large": VitShape(1024, 24, 16, "facebook/dinov2-large"),
    "vit-256": VitShape(256, 12, 8),
}


class TransformerFamily(Family):
    """A subclass builds the head."""

    has_tokens = True
    backbone_name = "encoder"
    reloadable_parts = ("encoder",)

    def _shape(self) -> VitShape:
        if self.spec.encoder not in VITS:
            raise MaskwrightError(f"The head {self.spec.head} needs one of the encoders {', '.join(VITS)}.")
        shape = VITS[self.spec.encoder]
        if self.spec.blocks and self.spec.blocks > shape.depth:
            raise MaskwrightError(f"{self.spec.encoder} has {shape.depth} blocks. Set model.blocks to at most that.")
        return replace(shape, depth=self.spec.blocks or shape.depth)

    def repository(self) -> str | None:
        return self._shape().repository

    def token_width(self) -> int:
        return self._shape().token_width

    def blocks(self) -> int:
        return self._shape().depth

    def clip_norm(self, stage: Stage) -> float | None:
        return _CLIP_NORM if stage.kind == "whole" else None

    @abstractmethod
    def build_head(self, classes: int) -> nn.Module:
        """From tokens to logits for their cells."""

    def build(self, card: Card, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.detail import Detail
        from maskwright.models.networks.vit import TokenEncoder, band_mix

        bands, classes = card.channels, len(card.classes)
        weights = self._pretrained_weights() if load and self.spec.pretrained else None
        mix = band_mix(bands, () if self.spec.volume else card.bands.chosen_names)
        return Parts(
            encoder=TokenEncoder(self.spec, self._shape(), mix, weights),
            head=self.build_head(classes),
            detail=Detail(bands, card.outputs, self.spec.detail, context=classes) if self.spec.detail else None,
        )

    def _pretrained_weights(self) -> Path:
        repository = self.repository()
        if repository is None:
            raise MaskwrightError(f"{self.spec.encoder} has no pretrained weights. Use --set model.pretrained=false.")
        return weights_file(repository)

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        import torch.nn.functional as F

        from maskwright.models.networks.guided import along_edges

        if context is None:
            context = model.context(model.token_encoder(pixels))
        if self.spec.guided:
            context = along_edges(context, pixels)
        if self.spec.detail:
            return model.get_submodule("detail")(pixels, context)
        return F.interpolate(context, pixels.shape[2:], mode="bilinear")

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        return [model.token_encoder(pixels).permute(0, 3, 1, 2)]

    def deepest_layer(self, model: Segmenter) -> nn.Module:
        """The head, because cached tokens do not pass through the encoder."""
        return model.get_submodule("head")

    def deepest_features(self, inputs: tuple[Tensor, ...], output: Any) -> Tensor:
        (tokens,) = inputs
        return tokens.movedim(-1, 1)

    def respecify(self, model: Segmenter) -> None:
        model.token_encoder.spec = self.spec

    def frozen_parts(self, model: Segmenter, stage: Stage) -> list[nn.Module]:
        frozen = super().frozen_parts(model, stage)
        if stage.kind == "detail":
            frozen.append(model.get_submodule("head"))
        if stage.kind == "head" and self.spec.detail:
            frozen.append(model.get_submodule("detail"))
        return frozen

    def freeze(self, model: Segmenter, stage: Stage) -> None:
        super().freeze(model, stage)
        if self.spec.pretrained:
            model.get_parameter("encoder.vit.pos_embed").requires_grad_(False)

    def lr_scales(self, model: Segmenter, encoder_share: float) -> dict[nn.Parameter, float]:
        decay = _LAYER_DECAY if self.spec.pretrained else 1.0
        vit = model.token_encoder.vit
        scales = dict.fromkeys(vit.parameters(), encoder_share * decay ** len(vit.blocks))  # Left for the embeddings.
        scales |= dict.fromkeys(vit.norm.parameters(), encoder_share)
        for below_top, block in enumerate(reversed(vit.blocks)):
            scales |= dict.fromkeys(block.parameters(), encoder_share * decay**below_top)
        return scales

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(model.get_submodule("detail"), besides=("out.",)) if self.spec.detail else set()

    def namings(self, model: Segmenter) -> list[nn.Module]:
        vit = model.token_encoder.vit
        return [model.get_submodule("detail"), vit] if self.spec.detail else [vit]


class TokenFamily(TransformerFamily):
    """`dinov2-*`: an MLP on each token alone, which can learn from cached tokens."""

    heads = ("tokens",)
    presets = {
        name: ModelSpec(encoder=name, head="tokens", pretrained=True, detail=(32, 64, 96))
        for name in ("dinov2-small", "dinov2-base", "dinov2-large")
    }
    recipe = Recipe.CACHED_TOKENS

    def build_head(self, classes: int) -> nn.Module:
        from maskwright.models.networks.heads import TokenHead

        return TokenHead(self.token_width(), classes)

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("head.mlp.3.", *_DETAIL_CLASS_LAYERS)


class AttentionFamily(TransformerFamily):
    """`vit-256`: a head that attends over all tokens, trained with its encoder."""

    heads = ("attention",)
    presets = {"vit-256": ModelSpec(encoder="vit-256", head="attention")}
    recipe = Recipe.TRANSFORMER

    def build_head(self, classes: int) -> nn.Module:
        from maskwright.models.networks.heads import AttentionHead

        return AttentionHead(self.token_width(), classes)

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("head.queries", *_DETAIL_CLASS_LAYERS)
