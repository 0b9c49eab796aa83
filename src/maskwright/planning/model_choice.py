"""Which architecture to train."""

import math
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from maskwright.errors import MaskwrightError
from maskwright.models.encoders import encoder_of
from maskwright.models.presets import DEFAULT, PRESETS, find_preset, with_encoder
from maskwright.planning.measures import foreground_widths, typical_side
from maskwright.schema.plan import CUSTOM, ModelSpec
from maskwright.schema.profile import Profile
from maskwright.schema.request import AUTO, Request
from maskwright.schema.volume import VolumeSpec

_THIN_LIMITS = ((9.0, 32), (16.0, 200))
"""A structure is thin if it is under this many pixels wide, and fits this often into the image's side."""
_SMALL_OBJECT_TOKENS = 2
_IMAGES_FOR_TINY = 100
_FIXED_BY_WEIGHTS = frozenset({"scale", "detail", "blocks"})
_KIND = frozenset({"encoder", "head", "pretrained", "scale", "detail", "blocks", "precision"})
"""With any of these set, the user has a kind of model in mind."""


@dataclass(frozen=True)
class ModelChoice:
    spec: ModelSpec
    reason: str
    fixed: frozenset[str] = frozenset()
    """The fields of `spec` that the planner may not change."""
    has_trained: bool = False
    """Whether it starts from an earlier run's weights."""
    is_automatic: bool = False
    """Whether the request leaves the kind of model to the planner."""
    most_scale: float = math.inf
    speed_reason: str | None = None
    """What `--fps` has led to."""


def choose_model(profile: Profile, request: Request, trained: ModelSpec | None = None) -> ModelChoice:
    """The architecture, with the request's changes to it. `trained` is that of `--init`, if its file says."""
    spec, reason = _architecture(profile, request, trained)
    if profile.volume:
        spec = spec.replace(volume=profile.volume.spec)
    changes = {key: value for key, value in request.changes_under("model.").items() if not key.startswith("volume")}
    with suppress(ValidationError):  # Plan.override says what is wrong.
        spec = spec.replace(**changes)
    if trained is None:
        is_automatic = asked_model(request) is None and "init" not in request.changes and _KIND.isdisjoint(changes)
        # Weights from someone else's file fit only the encoder as it is named.
        fixed = frozenset(changes) | ({"blocks"} if "init" in request.changes else set())
        return ModelChoice(spec, reason, fixed=fixed, is_automatic=is_automatic)
    return ModelChoice(spec, reason, fixed=frozenset(changes) | _FIXED_BY_WEIGHTS, has_trained=True)


def asked_model(request: Request) -> ModelSpec | None:
    """The architecture that `--model` or `--encoder` names, or None if that is left to the planner."""
    if request.custom_model:
        return ModelSpec(head=CUSTOM)
    if request.encoder:
        return with_encoder(request.encoder)
    return None if request.model == AUTO else find_preset(request.model)


def _architecture(profile: Profile, request: Request, trained: ModelSpec | None) -> tuple[ModelSpec, str]:
    asked = asked_model(request)
    if asked and request.custom_model:
        return asked, "your own module."
    if trained:
        if asked and (asked.encoder, asked.head) != (trained.encoder, trained.head):
            flag, name = ("--encoder", request.encoder) if request.encoder else ("--model", request.model)
            raise MaskwrightError(f"--init holds another model than {flag} {name}. Leave out {flag}.")
        return trained.replace(objects=False), "that of --init. It has trained already, so it is changed more gently."
    if asked:
        return asked, pretrained_reason(request.encoder) if request.encoder else f"{request.model}, as asked."
    return _for_volumes(profile.volume.spec) if profile.volume else _for_pictures(profile)


def _for_volumes(volume: VolumeSpec) -> tuple[ModelSpec, str]:
    if volume.in_slices:
        return PRESETS["tiny"], (
            "a small network that learns from these volumes alone (tiny). The slices are thick, so it sees one at "
            "a time, between its two neighbours. With very few labels, --model dinov2-small may do better."
        )
    return PRESETS["tiny-3d"], (
        "a small 3-D network that learns from these volumes alone (tiny-3d), since their voxels are near-cubic."
    )


def _for_pictures(profile: Profile) -> tuple[ModelSpec, str]:
    if profile.is_sparse:
        return DEFAULT, pretrained_reason("DINOv2-small")
    widest, stride = max(foreground_widths(profile), default=math.inf), encoder_of(DEFAULT).stride
    if is_thin(widest, typical_side(profile)):
        return PRESETS["tiny"], (
            f"a small network that learns from these images alone (tiny). The labelled structures are about "
            f"{widest:.0f} pixels wide, and a pretrained network, which looks at squares of {stride}, cannot draw them."
        )
    if profile.has_objects and widest < _SMALL_OBJECT_TOKENS * stride and len(profile.sizes) >= _IMAGES_FOR_TINY:
        return PRESETS["tiny"], (
            f"a small network that learns from these images alone (tiny). The objects are about {widest:.0f} pixels "
            "wide, and with so many images it counts them as well as a pretrained network, and faster."
        )
    return DEFAULT, pretrained_reason("DINOv2-small")


def pretrained_reason(encoder: str) -> str:
    return (
        f"three parts. A pretrained network ({encoder}, the encoder) describes each small square of an image, "
        "a head learns your classes from those descriptions, and a detail network sharpens the edges."
    )


def is_thin(width: float, side: float) -> bool:
    """Too thin for tokens, in images too large to enlarge: vessels 6 pixels wide at a side of 900, but not of 100."""
    return any(width < pixels and width < side / times for pixels, times in _THIN_LIMITS)
