"""`--fps`: the best model that predicts fast enough on this machine."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from maskwright.errors import MaskwrightError
from maskwright.models.encoders import encoder_of
from maskwright.models.families import family_of
from maskwright.models.presets import PRESETS
from maskwright.planning.encoder_choice import SHARES_OF_BLOCKS
from maskwright.planning.machine import Machine, model_precision
from maskwright.planning.measures import typical_side, typical_size
from maskwright.planning.model_choice import ModelChoice
from maskwright.planning.on_pixels import with_tiles
from maskwright.planning.scale import at_scale, useful_scales
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Profile
from maskwright.schema.rate import images_a_second

_MARGIN = 1.25
"""A machine is not always as fast as when it was timed."""
_FILE_SECONDS_PER_PIXEL = 2e-8
"""To read an image and write its mask, on the same cores."""
_LEAST_SHARE_OF_SCALE = 0.35
"""Of the least scale that the data calls for. Down to here, a smaller scale costs less than fewer blocks do."""
_LEAST_SIDE_TOKENS = 8
_FINE_SCALES = tuple(round(2 ** (step / 8), 2) for step in range(12, -33, -1))
"""Largest first. Each takes about a sixth less time than the one before."""
_NARROW_DETAIL = (16, 32, 64)
_SMALLEST = PRESETS["tiny"].replace(detail=(16, 32, 48))
_CONVOLUTIONAL = (
    (PRESETS["compact"], "a small pretrained image network (compact)"),
    (PRESETS["tiny"], "a small network that learns from these images alone (tiny)"),
    (_SMALLEST, "the smallest network there is, which learns from these images alone"),
)


def meet_frame_rate(profile: Profile, model: ModelChoice, fps: float, machine: Machine) -> ModelChoice:
    """The choice, with limits that keep it fast enough. Raises if no model that the request allows is."""
    size = typical_size(profile.sizes)

    @cache
    def fps_of(spec: ModelSpec) -> float:
        return 1 / (_MARGIN * machine.predict(spec, size) + _FILE_SECONDS_PER_PIXEL * math.prod(size))

    reached = []
    for ladder in _ladders(profile, model, machine):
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
        reason += f" For that, the encoder keeps only its first {after.blocks} layers."
    return reason


def _first_fast_enough(ladder: Sequence[ModelChoice], is_fast: Callable[[ModelSpec], bool]) -> ModelChoice | None:
    """Each look is a probe, so the ladder is halved."""
    index = bisect_left(ladder, True, key=lambda choice: is_fast(choice.spec))
    return ladder[index] if index < len(ladder) else None


def _ladders(profile: Profile, model: ModelChoice, machine: Machine) -> Iterator[list[ModelChoice]]:
    """The better kinds of model first. Each ladder leads from its best form to its fastest."""
    may_narrow = "detail" not in model.fixed
    model = replace(model, fixed=model.fixed | {"detail"})
    if family_of(model.spec).trains_on_tokens:
        yield _smaller_encoders(profile, model, may_narrow=may_narrow)
    else:
        yield [replace(model, spec=_as_asked(model, with_tiles(profile, model.spec)))]
    if not model.is_automatic:
        return
    for spec, what in _CONVOLUTIONAL:
        if spec.encoder and not model.spec.encoder:  # The structures are too thin for it.
            continue
        spec = with_tiles(profile, spec.replace(precision=model_precision(spec, machine)))
        yield [replace(model, spec=spec, reason=f"{what}, because a larger one would be too slow.")]


def _smaller_encoders(profile: Profile, model: ModelChoice, *, may_narrow: bool) -> list[ModelChoice]:
    """Ever smaller scales, and then fewer blocks. Below the scale that the data calls for, edges give way too."""
    encoder = encoder_of(model.spec)
    low, high = useful_scales(profile, model.spec)
    scales = [model.spec.scale]
    if "scale" not in model.fixed:
        floor = max(_LEAST_SHARE_OF_SCALE * low, _LEAST_SIDE_TOKENS * encoder.stride / typical_side(profile))
        scales = [high, *(scale for scale in _FINE_SCALES if floor <= scale < high)]
    specs = [at_scale(profile, model.spec, scale) for scale in scales]
    if may_narrow:
        specs = [spec if spec.scale >= low else spec.replace(detail=_NARROW_DETAIL) for spec in specs]
    if encoder.blocks and "blocks" not in model.fixed:
        specs += [specs[-1].replace(blocks=round(share * encoder.blocks)) for share in SHARES_OF_BLOCKS]
    return [replace(model, spec=_as_asked(model, spec), most_scale=spec.scale) for spec in specs]


def _as_asked(model: ModelChoice, spec: ModelSpec) -> ModelSpec:
    """With the tiles that `--set` asks for, which bear on the speed."""
    asked: dict[str, int] = {field: getattr(model.spec, field) for field in ("tile", "overlap") if field in model.fixed}
    return spec.model_copy(update=asked)
