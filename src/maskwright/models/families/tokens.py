"""An encoder, a head on its tokens, and perhaps a detail network that sharpens the head's answer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from maskwright.errors import MaskwrightError
from maskwright.models.encoders import encoder_class, encoder_of, with_encoder_info
from maskwright.models.families.base import WHOLE_STAGE, Family, Parts, Recipe, hidden_matrices
from maskwright.models.hub import weights_file
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ANOMALY, ModelSpec, Plan, Stage

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter

MAX_HEAD_BANDS = 16
"""A head sees the means of so many groups of bands, if there are more."""
HEAD_STAGE = Stage(name="head", kind="head", steps=1, batch=1024, rate=7e-3, weight_decay=0.5, balance=0.15)
"""Strong weight decay keeps a head on few images from learning them by heart."""
_CONV_HEAD_STAGE = HEAD_STAGE.replace(
    window=6, batch=32 * 6 * 6, optimizer="muon", rate=5e-3, dropout=0.3, dice=2, balance=0
)
_CLIP_NORM = 1.0
_DETAIL_CLASS_LAYERS = ("detail.context.weight", "detail.out.")


class EncoderFamily(Family):
    """A subclass builds the head."""

    takes: ClassVar[tuple[str, ...]] = ("detail", "blocks", "guided")
    takes_scale = True
    has_tokens = True
    backbone_name = "encoder"
    reloadable_parts = ("encoder",)

    def repository(self) -> str | None:
        return encoder_of(self.spec).repository

    def described(self) -> ModelSpec:
        return with_encoder_info(self.spec)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.spec.blocks and not encoder_of(self.spec).blocks:
            yield "only a built-in transformer takes model.blocks"

    def can_learn_objects(self) -> bool:
        return bool(self.spec.detail)

    def clip_norm(self, stage: Stage) -> float | None:
        return _CLIP_NORM if stage.is_end_to_end else None

    @abstractmethod
    def build_head(self, classes: int, bands: int) -> nn.Module:
        """From tokens to logits for their cells."""

    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.encoders.base import band_mix
        from maskwright.models.networks.detail import Detail

        bands, classes, overlap, widths = config.channels, len(config.classes), config.classes.overlap, self.spec.detail
        weights = self._pretrained_weights() if load and self.spec.pretrained else None
        mix = band_mix(bands, () if self.spec.volume else config.bands.chosen_names)
        return Parts(
            encoder=encoder_class(str(self.spec.encoder))(self.spec, mix, weights),
            head=self.build_head(classes, bands),
            detail=Detail(bands, outputs, widths, context=classes, multi_label=overlap) if widths else None,
        )

    def _pretrained_weights(self) -> Path:
        repository = self.repository()
        if repository is None:
            raise MaskwrightError(f"{self.spec.encoder} has no pretrained weights. Use --set model.pretrained=false.")
        return weights_file(repository)

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        import torch.nn.functional as F

        from maskwright.models.networks.guided_filter import along_edges

        if context is None:
            context = model.context(model.token_encoder(pixels), pixels)
        if self.spec.guided:
            context = along_edges(context, pixels)
        if self.spec.detail:
            return model.get_submodule("detail")(pixels, context)
        return F.interpolate(context, pixels.shape[2:], mode="bilinear")

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        return [model.token_encoder(pixels).permute(0, 3, 1, 2)]

    def respecify(self, model: Segmenter) -> None:
        model.token_encoder.scale = self.spec.scale

    def frozen_parts(self, model: Segmenter, stage: Stage) -> list[nn.Module]:
        frozen = super().frozen_parts(model, stage)
        if stage.kind == "detail":
            frozen.append(model.get_submodule("head"))
        if stage.kind == "head" and self.spec.detail:
            frozen.append(model.get_submodule("detail"))
        return frozen

    def freeze(self, model: Segmenter, stage: Stage) -> None:
        super().freeze(model, stage)
        for weight in model.token_encoder.fixed_weights():
            weight.requires_grad_(False)

    def checkpointed_parts(self, model: Segmenter, plan: Plan) -> dict[str, nn.Module]:
        parts = super().checkpointed_parts(model, plan)
        if self.spec.pretrained and not plan.init and all(map(self.uses_cached_tokens, plan.stages)):
            del parts["encoder"]
        return parts

    def lr_scales(self, model: Segmenter, encoder_lr_scale: float) -> dict[nn.Parameter, float]:
        return {weight: encoder_lr_scale * scale for weight, scale in model.token_encoder.lr_scales().items()}

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(model.get_submodule("detail"), besides=("out.",)) if self.spec.detail else set()

    def class_axis(self, key: str) -> int | None:
        return 1 if key.endswith(("context.weight", "queries")) else 0

    def namings(self, model: Segmenter) -> list[nn.Module]:
        network = model.token_encoder.network
        return [model.get_submodule("detail"), network] if self.spec.detail else [network]


class MlpHeadFamily(EncoderFamily):
    """An MLP on each token alone, which learns from cached tokens. Sparse labels get it."""

    heads = ("tokens",)
    trains_on_tokens = True

    def recipe(self) -> Recipe:
        return Recipe(HEAD_STAGE)

    def build_head(self, classes: int, bands: int) -> nn.Module:
        from maskwright.models.networks.heads import MlpHead

        return MlpHead(encoder_of(self.spec).width, classes)

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("head.mlp.3.", *_DETAIL_CLASS_LAYERS)


class ConvHeadFamily(EncoderFamily):
    """`dinov2-*` and `--encoder`: a convolutional head, which learns from windows of cached tokens and their pixels."""

    heads = ("conv",)
    presets = {
        name: ModelSpec(encoder=name, head="conv", pretrained=True, detail=(32, 64, 96))
        for name in ("dinov2-small", "dinov2-base", "dinov2-large")
    }
    trains_on_tokens = True

    def recipe(self) -> Recipe:
        return Recipe(_CONV_HEAD_STAGE)

    def build_head(self, classes: int, bands: int) -> nn.Module:
        from maskwright.models.networks.heads import ConvHead

        return ConvHead(encoder_of(self.spec).width, classes, bands)

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        head = hidden_matrices(model.token_head, besides=("classify.", "correct.", "stem."))
        return super().muon_weights(model) | head

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("head.classify.", "head.correct.", *_DETAIL_CLASS_LAYERS)


class AttentionFamily(EncoderFamily):
    """`vit-256`: a head that attends over all tokens, trained with its encoder."""

    heads = ("attention",)
    presets = {"vit-256": ModelSpec(encoder="vit-256", head="attention")}

    def recipe(self) -> Recipe:
        """At a transformer's low learning rate, on crops from 2 to 16 tokens wide."""
        stride = encoder_of(self.spec).stride
        stage = WHOLE_STAGE.replace(crop=16 * stride, rate=3e-4, encoder_rate=3e-4)
        return Recipe(stage, min_crop=2 * stride, pads=False)

    def build_head(self, classes: int, bands: int) -> nn.Module:
        from maskwright.models.networks.heads import AttentionHead

        return AttentionHead(encoder_of(self.spec).width, classes)

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("head.queries", *_DETAIL_CLASS_LAYERS)


class AnomalyFamily(EncoderFamily):
    """`--anomaly`: a memory bank of the tokens of good images. No gradient step trains it."""

    heads = (ANOMALY,)
    needs = ("encoder", "bank")
    learns_by_gradient = False
    takes = ("blocks",)

    def plan_faults(self, plan: Plan) -> Iterator[str]:
        if len(plan.stages) > 1 or plan.teacher or plan.init or plan.fill or plan.takes_unlabelled:
            yield "an anomaly detector has one stage, and no teacher, init, fill or unlabelled images"

    def build_head(self, classes: int, bands: int) -> nn.Module:
        from maskwright.models.networks.memory_bank import MemoryBank

        encoder = encoder_of(self.spec)
        return MemoryBank(encoder.width, len(encoder.levels), self.spec.bank or 0)

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("head.",)
