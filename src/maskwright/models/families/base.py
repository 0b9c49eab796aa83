"""All that the rest of Maskwright may ask about a model.

The planner and the command line ask too, and they load no torch. So a family's file imports torch, and its networks,
only inside the methods that build or are handed a model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from maskwright.schema.card import Card
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.volume import Shape3

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter


PATCH_MULTIPLE = 16
"""What a usual 3-D network needs, with its four halvings."""


class Recipe(Enum):
    """A way to train. planning/recipes.py has the rates, batches and crops of each."""

    CACHED_TOKENS = auto()
    """A head on a frozen encoder's cached tokens, then a detail network, then all of it if there is time."""
    DETAIL = auto()
    """A detail network from scratch, as wide as the time can train."""
    COMPACT = auto()
    """A thin decoder with Muon, on a pretrained ResNet."""
    TRANSFORMER = auto()
    """End to end with AdamW, at a transformer's low rate."""
    STANDARD = auto()
    """End to end with AdamW, at the usual rate of a convolutional network."""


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
    recipe: ClassVar[Recipe]
    takes_timm_encoder: ClassVar[bool] = False
    """Whether `--model` may name another encoder, as in `unet:resnet50`."""
    has_tokens: ClassVar[bool] = False
    """Whether it has a head on an encoder's tokens, which can be cached."""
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

    def token_width(self) -> int:
        """How many numbers each token has, or 0 without tokens."""
        return 0

    def blocks(self) -> int:
        """How many transformer blocks its encoder runs."""
        return 0

    def patch_multiple(self) -> Shape3:
        """The sides to which it pads a volume."""
        return PATCH_MULTIPLE, PATCH_MULTIPLE, PATCH_MULTIPLE

    def least_batch(self, stage: Stage) -> int:
        """BatchNorm on a single pixel needs two crops. Each level of a detail network halves the crop."""
        deepest_is_one_pixel = stage.kind != "head" and stage.crop <= 2 ** len(self.spec.detail)
        return 2 if deepest_is_one_pixel else 1

    def clip_norm(self, stage: Stage) -> float | None:
        """The largest norm of the gradient, if there is one."""
        return None

    # Building and running. `pixels` are normalised, and of any size.

    @abstractmethod
    def build(self, card: Card, *, load: bool, custom: nn.Module | None) -> Parts:
        """New modules. With `load`, they get the pretrained weights that the spec asks for."""

    @abstractmethod
    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        """The card's `outputs`, at the size of `pixels`."""

    @abstractmethod
    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        """The encoder's features, [batch, width, y, x] for each level, each covering the whole of `pixels`."""

    @abstractmethod
    def deepest_layer(self, model: Segmenter) -> nn.Module:
        """The layer that `review` hooks, to learn which images look alike to the model."""

    def deepest_features(self, inputs: tuple[Tensor, ...], output: Any) -> Tensor:
        """[batch, width, y, x], from what a forward hook on the deepest layer gets."""
        return output[-1] if isinstance(output, list) else output

    def respecify(self, model: Segmenter) -> None:  # noqa: B027
        """Tell parts that were built for another scale or tile about this spec."""

    # Training.

    def backbone(self, model: Segmenter) -> nn.Module | None:
        return model.get_submodule(self.backbone_name) if self.backbone_name else None

    def frozen_parts(self, model: Segmenter, stage: Stage) -> list[nn.Module]:
        """What the stage does not train."""
        backbone = self.backbone(model)
        trains_backbone = stage.kind == "whole" and stage.encoder_rate > 0
        return [] if backbone is None or trains_backbone else [backbone]

    def freeze(self, model: Segmenter, stage: Stage) -> None:
        """Leave trainable only what the stage trains."""
        from maskwright import kit

        kit.unfreeze(model)
        for part in self.frozen_parts(model, stage):
            kit.freeze(part)

    def lr_scales(self, model: Segmenter, encoder_share: float) -> dict[nn.Parameter, float]:
        """The weights that learn at a share of the stage's rate, with that share."""
        backbone = self.backbone(model)
        return {} if backbone is None else dict.fromkeys(backbone.parameters(), encoder_share)

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        """The weights that Muon updates, in a stage that asks for it. AdamW takes the rest."""
        return set()

    # Starting from other weights.

    @abstractmethod
    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        """The starts of the keys of the weights that depend on the classes."""

    @abstractmethod
    def namings(self, model: Segmenter) -> list[nn.Module]:
        """Parts of the model whose keys someone else's state dict may have."""


def hidden_matrices(network: nn.Module, *, besides: tuple[str, ...]) -> set[nn.Parameter]:
    """The kernels and matrices of a network, besides those whose keys start in one of these ways."""
    return {weight for key, weight in network.named_parameters() if weight.ndim > 1 and not key.startswith(besides)}
