"""Choosing the architecture: by the labels, by a short trial of encoders, and by `--fps`."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from pydantic import ValidationError

from maskwright.errors import MaskwrightError
from maskwright.models.encoders import encoder_of
from maskwright.models.families import DEFAULT, PRESETS, family_of, find_preset, with_encoder
from maskwright.planning.frozen_encoder import (
    EncoderCost,
    allowed_scales,
    detail_has_a_job,
    encoder_work,
    max_fractions,
)
from maskwright.planning.inputs import Machine, PlannerInput, Trial, usable
from maskwright.planning.profile import foreground_widths, tile_sizes, typical_side, typical_size
from maskwright.planning.scale import at_scale, useful_scales
from maskwright.planning.stages import with_tiles
from maskwright.schema.plan import ANOMALY, CUSTOM, ModelSpec
from maskwright.schema.profile import Profile
from maskwright.schema.request import AUTO, Request
from maskwright.schema.results import images_a_second
from maskwright.schema.volume import VolumeSpec

_THIN_LIMITS = ((9.0, 32), (16.0, 200))
"""A structure is thin if it is under this many pixels wide, and fits this often into the image's side."""
_SMALL_OBJECT_TOKENS = 2
_IMAGES_FOR_TINY = 100
_FIXED_BY_WEIGHTS = frozenset({"scale", "detail", "blocks"})
_KIND = frozenset({"encoder", "head", "pretrained", "scale", "detail", "blocks"})
"""With any of these set, the user has a kind of model in mind."""
_FOR_THE_DETAIL_NETWORK = ("stages.detail", "augment.warp", "augment.zoom", "augment.light")
"""These settings do nothing for a head, so they keep the detail network in a short run."""
TRIAL_TILES = 14
_MIN_TRIAL_TILES = 8
_TRIAL_TILE_TOKENS = 24
"""The side of a trial's tiles. Many small ones tell more than a few large ones."""
_TRIAL_SLOWDOWN = 2.0
"""Against encoding alone: a trial also fits classifiers."""
_MAX_TRIAL_FRACTION = 0.03
FRACTIONS_OF_BLOCKS = (0.75, 0.5)
_FREE_LOSS = 0.005
"""In mIoU. The time that fewer blocks save wins back more than this."""
_BASE = "dinov2-base"
_BASE_COST = 3.0
"""Against DINOv2-small."""
_BASE_LEAD = 0.01
"""In mIoU. A smaller lead is not worth a model that predicts so much slower."""
_MARGIN = 1.25
"""A machine is not always as fast as when it was timed."""
_FILE_SECONDS_PER_PIXEL = 2e-8
"""To read an image and write its mask, on the same cores."""
_MIN_FRACTION_OF_SCALE = 0.2
"""Of the least scale that the data calls for. Down to here, a smaller scale costs less than fewer blocks do."""
_STUDENT_BELOW_FRACTION_OF_SCALE = 0.28
"""Below this, `compact` scores more at the same frame rate, since it can see the images nearly three times as large."""
_MIN_SIDE_TOKENS = 8
_FINE_SCALES = tuple(round(2 ** (step / 8), 2) for step in range(12, -33, -1))
"""Largest first. Each takes about a sixth less time than the one before."""
_NARROW_DETAIL = (16, 32, 64)
_SMALLEST = PRESETS["tiny"].replace(detail=(16, 32, 48))
_STUDENT = PRESETS["compact"]
_UNTRAINED = (
    (PRESETS["tiny"], "a small U-Net from scratch (tiny)"),
    (_SMALLEST, "the smallest U-Net, from scratch"),
)
_TOO_SLOW = "because a larger one would be too slow."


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
    max_scale: float = math.inf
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
        if any(map(request.changes_under, _FOR_THE_DETAIL_NETWORK)):
            fixed |= {"detail"}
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
    if profile.is_for_anomalies:
        if (asked and not family_of(asked).trains_on_tokens) or "init" in request.changes or profile.volume:
            raise MaskwrightError(
                "--anomaly takes 2-D images and a pretrained encoder, such as --model dinov2-base. It takes no --init."
            )
        spec = (asked or DEFAULT).replace(head=ANOMALY, detail=(), bank=1)
        return spec, f"frozen {spec.encoder} features. A patch far from all those of the good images is an anomaly."
    if asked and request.custom_model:
        return asked, "your own module."
    if trained:
        if asked and _kind(asked) != _kind(trained):
            flag, name = ("--encoder", request.encoder) if request.encoder else ("--model", request.model)
            raise MaskwrightError(f"--init is a different model from {flag} {name}. Leave out {flag}.")
        return trained.replace(objects=False), "that of --init, fine-tuned at a third of the usual learning rate."
    if asked:
        return asked, pretrained_reason(request.encoder) if request.encoder else f"{request.model}, as asked."
    return _for_volumes(profile.volume.spec) if profile.volume else _for_images(profile)


def _kind(spec: ModelSpec) -> tuple[str | None, str | None]:
    """The heads on cached tokens all go by their encoder's name."""
    return spec.encoder, None if family_of(spec).trains_on_tokens else str(spec.head)


def _for_volumes(volume: VolumeSpec) -> tuple[ModelSpec, str]:
    if volume.in_slices:
        return PRESETS["tiny"], (
            "a small 2.5-D U-Net from scratch (tiny): the slices are thick, so its input is one slice and its two "
            "neighbours. With very few labels, --model dinov2-small may do better."
        )
    return PRESETS["tiny-3d"], "a small 3-D U-Net from scratch (tiny-3d), since the voxels are nearly isotropic."


def _for_images(profile: Profile) -> tuple[ModelSpec, str]:
    if profile.is_sparse:
        return DEFAULT, pretrained_reason("DINOv2-small")
    widest, stride = max(foreground_widths(profile), default=math.inf), encoder_of(DEFAULT).stride
    if is_thin(widest, typical_side(profile)):
        return PRESETS["tiny"], (
            f"a small U-Net from scratch (tiny). The labelled structures are about {widest:.0f} pixels wide, "
            f"too thin for DINOv2's patches of {stride}."
        )
    if profile.has_objects and widest < _SMALL_OBJECT_TOKENS * stride and len(profile.sizes) >= _IMAGES_FOR_TINY:
        return PRESETS["tiny"], (
            f"a small U-Net from scratch (tiny). The objects are about {widest:.0f} pixels wide, "
            "and with this many images it counts them as well as DINOv2, and faster."
        )
    return DEFAULT, pretrained_reason("DINOv2-small")


def pretrained_reason(encoder: str) -> str:
    return f"frozen {encoder} features with a trained head, which needs few labels and little time."


def is_thin(width: float, side: float) -> bool:
    """Too thin for tokens, in images too large to enlarge: vessels 6 pixels wide at a side of 900, but not of 100."""
    return any(width < pixels and width < side / times for pixels, times in _THIN_LIMITS)


def choose_encoder(inputs: PlannerInput, model: ModelChoice, trial: Trial, *, for_speed: bool) -> ModelChoice:
    """Fewer blocks if the model must be fast, and a larger encoder if there is time to spare."""
    spec = model.spec
    if not family_of(spec).trains_on_tokens or not spec.pretrained or "blocks" in model.fixed:
        return model
    encoder = encoder_of(spec)
    if not encoder.blocks:
        return model
    scaled = allowed_scales(inputs, spec)
    least, cost = scaled[0], EncoderCost.timed(inputs, scaled[0])
    tried = least.replace(tile=min(int(_TRIAL_TILE_TOKENS * encoder.stride / least.scale), least.tile), overlap=0)
    trial_seconds = _TRIAL_SLOWDOWN * TRIAL_TILES * cost.seconds_per_work * encoder_work(_TRIAL_TILE_TOKENS**2)
    spare_for_trials = _MAX_TRIAL_FRACTION * inputs.speed.left()
    if (
        trial_seconds > spare_for_trials
        or len(tile_sizes(inputs.profile.sizes, tried.tile, inputs.profile.bands)) < _MIN_TRIAL_TILES
    ):
        return model

    view = cost.of_views(inputs.profile, scaled[-1])
    encoding_fraction, _ = max_fractions(inputs, spec)
    times_over = encoding_fraction * usable(inputs.speed.left()) / (view.covering * view.encoding)
    if for_speed:
        return _with_fewest_blocks(model, tried, trial)
    if model.is_automatic and times_over >= _BASE_COST and (1 + _BASE_COST) * trial_seconds <= spare_for_trials:
        return _with_base_if_better(model, tried, trial)
    return model


def _with_fewest_blocks(model: ModelChoice, tried: ModelSpec, trial: Trial) -> ModelChoice:
    depth = encoder_of(tried).blocks
    scores = trial(tried, (depth, *(round(fraction * depth) for fraction in FRACTIONS_OF_BLOCKS)))
    if not scores:
        return model
    blocks = min(blocks for blocks, score in scores.items() if score >= scores[depth] - _FREE_LOSS)
    if blocks == depth:
        return replace(model, reason=f"{model.reason} In a linear probe, all {depth} of the encoder's blocks helped.")
    why = f"In a linear probe the first {blocks} of the encoder's {depth} blocks did as well as all, so the rest are dropped."
    return replace(model, spec=model.spec.replace(blocks=blocks), reason=f"{model.reason} {why}")


def _with_base_if_better(model: ModelChoice, tried: ModelSpec, trial: Trial) -> ModelChoice:
    depth = encoder_of(tried).blocks
    small, base = trial(tried, (depth,)), trial(tried.replace(encoder=_BASE), (depth,))
    if not small or not base:
        return model
    lead = base[depth] - small[depth]
    if lead < _BASE_LEAD:
        return replace(model, reason=f"{model.reason} In a linear probe DINOv2-base was not clearly better.")
    why = (
        f"The budget allows this larger encoder, and in a linear probe it led by {100 * lead:.1f} mIoU. "
        f"--model dinov2-small predicts about {_BASE_COST:g} times as fast."
    )
    return replace(model, spec=model.spec.replace(encoder=_BASE), reason=f"{pretrained_reason('DINOv2-base')} {why}")


def meet_frame_rate(
    profile: Profile, model: ModelChoice, fps: float, machine: Machine, only: Sequence[ModelChoice] = ()
) -> ModelChoice:
    """The choice, with limits that keep it fast enough. Raises if no model that the request allows is.

    `only` has the forms to try, from the best to the fastest, in place of the usual ones.
    """
    size = typical_size(profile.sizes)

    @cache
    def fps_of(spec: ModelSpec) -> float:
        """From file to file, with a margin."""
        return 1 / (_MARGIN * machine.predict(spec, size) + _FILE_SECONDS_PER_PIXEL * math.prod(size))

    reached = []
    for ladder in [only] if only else _ladders(profile, model):
        choice = _first_fast_enough(ladder, lambda spec: fps_of(spec) >= fps)
        if choice:
            return replace(choice, speed_reason=_fps_reason(fps, fps_of(choice.spec), model.spec, choice.spec))
        reached.append(fps_of(ladder[-1].spec))
    remedy = "Ask for less, or use smaller images or a faster machine"
    if not model.is_automatic:
        remedy += ", or leave the choice of the model to Maskwright"
    height, width = size
    raise MaskwrightError(
        f"--fps {fps:g} cannot be met on this machine. At {width} x {height} pixels, the fastest model that is allowed "
        f"predicts about {images_a_second(max(reached))}. {remedy}."
    )


def _fps_reason(fps: float, expected: float, before: ModelSpec, after: ModelSpec) -> str:
    reason = f"--fps {fps:g} can be met: this model should predict {images_a_second(expected)} or more on this machine."
    if after.blocks and after.blocks != before.blocks:
        reason += f" For that, the encoder keeps only its first {after.blocks} blocks."
    if after.scale != 1 and not family_of(after).has_tokens:
        reason += f" For that, its input is resized to {after.scale:.0%}."
    return reason


def _first_fast_enough(ladder: Sequence[ModelChoice], is_fast: Callable[[ModelSpec], bool]) -> ModelChoice | None:
    """Each check is a probe, so the ladder is halved."""
    index = bisect_left(ladder, True, key=lambda choice: is_fast(choice.spec))
    return ladder[index] if index < len(ladder) else None


def _ladders(profile: Profile, model: ModelChoice) -> Iterator[list[ModelChoice]]:
    """The better kinds of model first. Each ladder leads from its best form to its fastest."""
    may_narrow = "detail" not in model.fixed
    model = replace(model, fixed=model.fixed | {"detail"})
    family = family_of(model.spec)
    if family.trains_on_tokens:
        yield _smaller_encoders(profile, model, may_narrow=may_narrow)
    elif family.takes_scale and not family.has_tokens and "scale" not in model.fixed:
        yield _smaller_students(profile, model)
    else:
        yield [replace(model, spec=_as_asked(model, with_tiles(profile, model.spec)))]
    if not model.is_automatic:
        return
    if model.spec.encoder:  # Or else the structures are too thin for it.
        reason = f"a small pretrained CNN (compact), {_TOO_SLOW}"
        yield _smaller_students(profile, replace(model, spec=_STUDENT, reason=reason))
    for spec, what in _UNTRAINED:
        yield [replace(model, spec=with_tiles(profile, spec), reason=f"{what}, {_TOO_SLOW}")]


def _scales_from(high: float, floor: float, profile: Profile, stride: int) -> list[float]:
    floor = max(floor, _MIN_SIDE_TOKENS * stride / typical_side(profile))
    return [high, *(scale for scale in _FINE_SCALES if floor <= scale < high)]


def _smaller_encoders(profile: Profile, model: ModelChoice, *, may_narrow: bool) -> list[ModelChoice]:
    """Ever smaller scales; and then fewer blocks, if no student may take over.

    Below the scale that the data calls for, a narrow detail network draws the edges.
    """
    encoder = encoder_of(model.spec)
    low, high = useful_scales(profile, model.spec)
    fraction = _STUDENT_BELOW_FRACTION_OF_SCALE if model.is_automatic else _MIN_FRACTION_OF_SCALE
    scales = (
        [model.spec.scale] if "scale" in model.fixed else _scales_from(high, fraction * low, profile, encoder.stride)
    )
    specs = [at_scale(profile, model.spec, scale) for scale in scales]
    if may_narrow:
        at_full_scale = model.spec.detail if detail_has_a_job(profile) else ()
        specs = [spec.replace(detail=at_full_scale if spec.scale >= low else _NARROW_DETAIL) for spec in specs]
    if encoder.blocks and "blocks" not in model.fixed and not model.is_automatic:
        specs += [specs[-1].replace(blocks=round(fraction * encoder.blocks)) for fraction in FRACTIONS_OF_BLOCKS]
    return [replace(model, spec=_as_asked(model, spec), max_scale=spec.scale) for spec in specs]


def _smaller_students(profile: Profile, model: ModelChoice) -> list[ModelChoice]:
    """From the images' own size down, or from the scale that the default encoder would call for."""
    low, _ = useful_scales(profile, DEFAULT)
    scales = _scales_from(min(low, 1.0), _MIN_FRACTION_OF_SCALE * low, profile, encoder_of(DEFAULT).stride)
    specs = (with_tiles(profile, model.spec.replace(scale=scale)) for scale in scales)
    return [replace(model, spec=_as_asked(model, spec)) for spec in specs]


def _as_asked(model: ModelChoice, spec: ModelSpec) -> ModelSpec:
    """With the tiles that `--set` asks for, which bear on the speed."""
    asked: dict[str, int] = {field: getattr(model.spec, field) for field in ("tile", "overlap") if field in model.fixed}
    return spec.model_copy(update=asked)
