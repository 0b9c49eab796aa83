"""Encoders: networks from pixels to a grid of tokens. Importing this loads no torch, so the planner can ask about them.

To add one, write a subclass of `Encoder` in a file here, and return it from `encoder_class`.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from maskwright.errors import MaskwrightError
from maskwright.schema.plan import EncoderInfo, ModelSpec

if TYPE_CHECKING:
    from maskwright.models.encoders.base import Encoder


class VitShape(NamedTuple):
    """A size of the built-in DINOv2 architecture."""

    width: int
    depth: int
    heads: int
    repository: str | None = None
    patch: int = 14


BUILT_IN = {
    "dinov2-small": VitShape(384, 12, 6, "facebook/dinov2-small"),
    "dinov2-base": VitShape(768, 12, 12, "facebook/dinov2-base"),
    "dinov2-large": VitShape(1024, 24, 16, "facebook/dinov2-large"),
    "vit-256": VitShape(256, 12, 8),
}


def encoder_class(name: str) -> type[Encoder]:
    """The implementation of this encoder. Only that one is imported, since timm takes seconds."""
    if name in BUILT_IN:
        from maskwright.models.encoders.dinov2 import Dinov2

        return Dinov2
    from maskwright.models.encoders.timm_encoder import TimmEncoder

    return TimmEncoder


def encoder_of(spec: ModelSpec) -> EncoderInfo:
    """The facts of a model's encoder: those that the spec stores, unless it is built in."""
    if spec.encoder in BUILT_IN:
        return built_in_info(spec.encoder, spec.blocks)
    if spec.encoder_info is None or spec.encoder_info.name != spec.encoder:
        raise MaskwrightError(
            f"model.encoder_info does not describe the encoder {spec.encoder}. "
            "Undo the edit, or train anew with --encoder."
        )
    return spec.encoder_info


def with_encoder_info(spec: ModelSpec) -> ModelSpec:
    """`spec`, storing the facts of its encoder. This imports torch, unless they are known already."""
    name = spec.encoder
    if name is None or name in BUILT_IN:
        return spec.replace(encoder_info=None)
    if spec.encoder_info and spec.encoder_info.name == name:
        return spec
    return spec.replace(encoder_info=encoder_class(name).describe(name))


def token_grid(spec: ModelSpec, height: int, width: int) -> tuple[int, int]:
    """The rows and columns of tokens that a model has for a window of pixels."""
    return encoder_of(spec).grid(height, width, spec.scale)


@cache
def built_in_info(name: str, blocks: int | None = None) -> EncoderInfo:
    shape = BUILT_IN[name]
    if blocks and blocks > shape.depth:
        raise MaskwrightError(f"{name} has {shape.depth} blocks. Set model.blocks to at most that.")
    depth = blocks or shape.depth
    levels = at_thirds(depth)
    return EncoderInfo(
        name=name,
        stride=shape.patch,
        width=shape.width * len(levels),
        levels=levels,
        repository=shape.repository,
        blocks=depth,
    )


def at_thirds(depth: int) -> tuple[int, ...]:
    """The indices of the blocks that end a third, two thirds and all of a transformer's depth."""
    return tuple(sorted({max(depth * third // 3 - 1, 0) for third in (1, 2, 3)}))
