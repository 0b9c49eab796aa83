"""`Family`: all that the rest of Maskwright may ask about a model.

The planner and the command line ask too, and they load no torch. So a family's file imports torch, and its networks,
only inside the methods that build or are handed a model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ModelSpec, Plan, Stage
from maskwright.schema.volume import Shape3

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter

PATCH_MULTIPLE = 16
"""What a usual 3-D network needs, with its four halvings."""
MIN_PADDED_SIDE = 64
"""A network of timm or smp gets images that are padded to at least this."""
WHOLE_STAGE = Stage(name="whole", kind="whole", steps=1, batch=4, rate=1e-3, encoder_rate=1e-3, balance=0.15)
DETAIL_STAGE = Stage(name="detail", kind="detail", steps=1, batch=12, rate=1.5e-2, optimizer="muon")
DETAIL_CROP = 96
PATCHES_IN_A_BATCH = 2
_OPTIONAL_FIELDS = ("encoder", "detail", "blocks", "guided", "bank")


class Recipe(NamedTuple):
    """The stage that trains a network on crops or a head on tokens, before the planner fits it to the data and the time."""

    stage: Stage
    """With the crop for large images."""
    min_crop: int = 0
    pads: bool = True
    """Whether the network pads a crop to a multiple of 32, so that any other size would waste work."""
    is_small: bool = False
    """A small network sees only its near surroundings, so it predicts in large tiles. And it leans on colour."""
    grows: bool = False
    """Whether the planner makes it as wide as the time can train."""


class Parts(NamedTuple):
    """The modules of a Segmenter. These names start the keys of its weights."""

    network: nn.Module | None = None
    encoder: nn.Module | None = None
    head: nn.Module | None = None
    detail: nn.Module | None = None


class Family(ABC):
    """One kind of model. An instance answers for one architecture, its `spec`."""

    heads: ClassVar[tuple[str | None, ...]]
    """The values of a plan's `model.head` that mean this family."""
    presets: ClassVar[dict[str, ModelSpec]] = {}
    """Its names for `--model`."""
    needs: ClassVar[tuple[str, ...]] = ("encoder",)
    """Of the spec's fields `encoder`, `detail`, `blocks`, `guided` and `bank`, those that must be set."""
    takes: ClassVar[tuple[str, ...]] = ()
    """And those that may be."""
    dimensions: ClassVar[tuple[int, ...]] = (2,)
    """How many axes its images may have. A 2-D network takes a volume in slices."""
    takes_timm_encoder: ClassVar[bool] = False
    """Whether `--model` may name another encoder, as in `unet:resnet50`."""
    takes_scale: ClassVar[bool] = False
    """Whether it resizes its input by `model.scale`."""
    has_plain_backbone: ClassVar[bool] = False
    """Whether each BatchNorm of its backbone that follows a convolution takes that alone, and nothing hooks them."""
    has_tokens: ClassVar[bool] = False
    """Whether it has a head on an encoder's tokens, which can be cached."""
    trains_on_tokens: ClassVar[bool] = False
    """Whether it trains in stages: a head on cached tokens, a detail network, and then all of it if there is time."""
    learns_by_gradient: ClassVar[bool] = True
    """Or else its head is a memory bank, which is filled in one pass, without checkpoints."""
    needs_module: ClassVar[bool] = False
    """Whether its code is the user's, who must pass it to each command as a module."""
    needs_trial: ClassVar[bool] = False
    """Whether its parts may not fit each other, so that it is run once before a run is written."""
    channels_last: ClassVar[bool] = True
    backbone_name: ClassVar[str | None] = None
    """The submodule that a stage's `encoder_rate` applies to."""
    reloadable_parts: ClassVar[tuple[str, ...]] = ()
    """Pretrained parts that a checkpoint leaves out if no stage changes them."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    # Answered without a model.

    def repository(self) -> str | None:
        """Where the Hugging Face hub has its pretrained weights."""
        return None

    def described(self) -> ModelSpec:
        """The spec, with the facts of its encoder that planning needs. Finding those may import torch."""
        return self.spec.replace(encoder_info=None)

    def recipe(self) -> Recipe:
        """This is the usual one of a convolutional network."""
        return Recipe(WHOLE_STAGE.replace(crop=256), min_crop=MIN_PADDED_SIDE)

    def faults(self) -> Iterator[str]:
        """What the spec asks for that this family cannot be."""
        spec = self.spec
        subject = f"the head {spec.head}" if spec.head else "a model without a head"
        for field in _OPTIONAL_FIELDS:
            if field in self.needs and not getattr(spec, field):
                yield f"{subject} needs model.{field}"
            if field not in self.needs + self.takes and getattr(spec, field):
                yield f"{subject} takes no model.{field}"
        if spec.volume and (3 if spec.is_3d else 2) not in self.dimensions:
            yield "a 2-D network takes volumes only in_slices" if spec.is_3d else f"{subject} takes no slices"
        if spec.objects and not self.can_learn_objects():
            yield "neither your own module nor a transformer without a detail network can learn objects"

    def plan_faults(self, plan: Plan) -> Iterator[str]:
        """What a plan for the spec asks for that this family cannot do."""
        if plan.teacher and not self.can_be_student():
            yield "only a convolutional model of pictures can learn from a teacher"
        if plan.fill and not (self.trains_on_tokens and all(map(self.uses_cached_tokens, plan.stages))):
            yield "only stages on cached tokens can fill labels"
        has_part = {"head": self.trains_on_tokens, "detail": bool(self.spec.detail), "whole": True}
        for stage in plan.stages:
            if not has_part[stage.kind]:
                yield f"the model has nothing for the stage {stage.name!r} to train"
            if self.spec.is_3d != (stage.patch is not None):
                yield f"the stage {stage.name!r} needs a patch if, and only if, the network is 3-D"
            if stage.unlabelled and not (plan.teacher or (stage.is_on_tokens and plan.unlabelled_views and plan.view)):
                yield (
                    f"the stage {stage.name!r} can take unlabelled images only from a teacher, "
                    "or as a head, with view and unlabelled_views"
                )
            if stage.unlabelled and (stage is plan.stages[0] or not plan.validations or not plan.validation_tiles):
                yield f"the stage {stage.name!r} takes unlabelled images, so it must be validated against an earlier stage"
            if self.uses_cached_tokens(stage) and not plan.cached_views:
                yield f"the stage {stage.name!r} needs cached_views above 0"

    def can_learn_objects(self) -> bool:
        return True

    def can_be_student(self) -> bool:
        return not self.has_tokens and self.spec.volume is None

    def uses_cached_tokens(self, stage: Stage) -> bool:
        """Whether it has tokens, and the stage leaves them as they are."""
        return self.has_tokens and not stage.is_end_to_end

    def recomputes_tokens(self, stage: Stage) -> bool:
        """Whether it has tokens, and each step of the stage runs their encoder."""
        return self.has_tokens and stage.is_end_to_end

    def patch_multiple(self) -> Shape3:
        """The sides to which it pads a volume."""
        return PATCH_MULTIPLE, PATCH_MULTIPLE, PATCH_MULTIPLE

    def least_batch(self, stage: Stage) -> int:
        """BatchNorm on a single pixel needs two crops. Each level of a detail network halves the crop."""
        if stage.is_on_tokens:
            return stage.window**2
        return 2 if stage.crop <= 2 ** len(self.spec.detail) else 1

    def clip_norm(self, stage: Stage) -> float | None:
        """The largest norm of the gradient, if there is one."""
        return None

    # Building and running. `pixels` are normalised, and of any size.

    @abstractmethod
    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        """New modules, which end in so many `outputs`. With `load`, they get the pretrained weights that the spec asks for."""

    @abstractmethod
    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        """The config's `outputs`, at the size of `pixels`."""

    @abstractmethod
    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        """The encoder's features, [batch, width, y, x] for each level, each covering the whole of `pixels`."""

    def respecify(self, model: Segmenter) -> None:  # noqa: B027
        """Tell parts that were built for another scale or tile about this spec."""

    # Training.

    def training_shape(self, crop: Sequence[int]) -> Sequence[int]:
        """The grid of points in a crop at which the loss is taken."""
        return crop

    def training_outputs(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        """All channels, on that grid. `pixels` are raw."""
        return model(pixels, context, all_channels=True)

    def backbone(self, model: Segmenter) -> nn.Module | None:
        return model.get_submodule(self.backbone_name) if self.backbone_name else None

    def frozen_parts(self, model: Segmenter, stage: Stage) -> list[nn.Module]:
        """What the stage does not train."""
        backbone = self.backbone(model)
        trains_backbone = stage.is_end_to_end and stage.encoder_rate > 0
        return [] if backbone is None or trains_backbone else [backbone]

    def freeze(self, model: Segmenter, stage: Stage) -> None:
        """Leave trainable only what the stage trains."""
        from maskwright import kit

        kit.unfreeze(model)
        for part in self.frozen_parts(model, stage):
            kit.freeze(part)

    def checkpointed_parts(self, model: Segmenter, plan: Plan) -> dict[str, nn.Module]:
        """The model's parts, less any that keep their downloaded weights through the whole plan."""
        return dict(model.named_children())

    def lr_scales(self, model: Segmenter, encoder_lr_scale: float) -> dict[nn.Parameter, float]:
        """The weights that learn at a fraction of the stage's learning rate, with that fraction."""
        backbone = self.backbone(model)
        return {} if backbone is None else dict.fromkeys(backbone.parameters(), encoder_lr_scale)

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        """The weights that Muon updates, in a stage that asks for it. AdamW takes the rest."""
        return set()

    # Starting from other weights.

    @abstractmethod
    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        """The starts of the keys of the weights that depend on the classes. The last also gives the extra channels."""

    def class_axis(self, key: str) -> int | None:
        """Of such a weight: the axis along which each class, and then each extra channel, has an equal run of entries.

        None if that is not known, and the weight starts afresh.
        """
        return None if self.needs_module else 0

    @abstractmethod
    def namings(self, model: Segmenter) -> list[nn.Module]:
        """Parts of the model whose keys someone else's state dict may have."""


def hidden_matrices(network: nn.Module, *, besides: tuple[str, ...]) -> set[nn.Parameter]:
    """The kernels and matrices of a network, besides those whose keys start in one of these ways."""
    return {weight for key, weight in network.named_parameters() if weight.ndim > 1 and not key.startswith(besides)}


class Padding(NamedTuple):
    """Skip connections need sides that halve evenly, and some poolings need a least size."""

    multiple: int = 32
    least: int = MIN_PADDED_SIDE


class NetworkFamily(Family):
    """A subclass builds `Parts(network=...)`, and the network gets pixels that are padded to fit it."""

    needs_trial = True

    def padding(self) -> Padding:
        return Padding(PATCH_MULTIPLE, least=0) if self.spec.is_3d else Padding()

    def padded_logits(self, model: Segmenter, padded: Tensor) -> Tensor:
        """Logits at the size of the padded pixels."""
        return model.get_submodule("network")(padded)

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        from maskwright.models.networks.resizing import pad_to_multiple

        padding = self.padding()
        padded = pad_to_multiple(pixels, padding.multiple, padding.least)
        without_padding = [slice(None), slice(None), *(slice(side) for side in pixels.shape[2:])]
        return self.padded_logits(model, padded)[tuple(without_padding)]

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        from maskwright.models.networks.resizing import stretch_to_multiple

        return model.get_submodule(self.backbone_name or "network")(stretch_to_multiple(pixels))

    def namings(self, model: Segmenter) -> list[nn.Module]:
        return [model.get_submodule("network")]
