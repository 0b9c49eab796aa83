"""Plans for a frozen encoder: encode once, train a head, train a detail network, and fine-tune if there is time.

Each part takes its fraction of the time or the seconds that it can use, whichever is less. What it can use depends on
the data alone. So neither more time nor a faster part leaves any part with less work done.
"""

import math
from typing import NamedTuple

import numpy as np

from maskwright.errors import count
from maskwright.models.encoders import encoder_of, token_grid
from maskwright.planning.inputs import Draft, Overhead, PlannerInput, Reasons, usable
from maskwright.planning.profile import (
    mean_tile_area,
    tile_sizes,
    total_pixels,
    typical_side,
    typical_size,
    typical_thickness,
)
from maskwright.planning.stages import (
    HEAD_STAGE,
    SUFFIX,
    TimedStages,
    Validation,
    crops_reason,
    detail_stage,
    fill_time,
    forward_seconds,
    grow_batch,
    grow_detail,
    head_stage,
    less_validation,
    plan_validation,
    tuning_stage,
    wants_refit,
    with_bounded_batch,
    with_bounded_tile,
)
from maskwright.schema.plan import Augment, ModelSpec, Stage
from maskwright.schema.profile import Profile

ENCODING_FRACTION = 0.48
"""With reading the tokens back."""
_HEAD_FRACTION = 0.18
_FRACTIONS_WITH_OBJECTS = (0.33, 0.08)
"""Of both. Only the detail network learns to tell objects apart."""
_TUNING_FRACTION_OF_SURPLUS = 0.75
_SCALES = tuple(round(2 ** (step / 4), 2) for step in range(-12, 7))
"""Few and fixed, so that runs with other budgets often find each other's features in the cache."""
_TILE_TOKENS = 37
"""The side of the pictures that DINOv2 was last trained on."""
_MAX_TOKENS_OF_ONE_TILE = 52
_MAX_TILE = 2048
_OVERLAP_TOKENS = 2
_TOKEN_AREA_PER_THICKNESS = 24.5
"""In pixels of the image. Structures 8 pixels wide need tokens of 14 x 14, and four times as wide ones of 28 x 28."""
_MIN_SIDE_TOKENS = 14
"""Small images are enlarged to at least this many tokens."""
_SIDE_TOKENS_FOR_STROKES = 42
_SCALE_SPAN_FOR_STROKES = 1.2
"""Training has time for a closer look than the live model."""
_PHOTO_SIDE = 1000
_LARGEST_PHOTO_SIDE = 7500
_SCALE_SPAN = 1.8
"""More than this many times the least scale is not worth its time."""
_PLENTY_OF_TOKENS = 50_000
_ATTENTION_TOKENS = 1500
"""In a tile of this many tokens, attention costs as much as all else."""
_WORTH_A_PROBE = 200
"""With more seconds for encoding than this, the encoder is timed again at its final scale."""
_CACHE_FRACTION = 0.7
"""Of the disk cache. The rest is for decoded pixels."""
_FLOAT16_BYTES = 2
_CONTEXT_BYTES = 700e6
"""The memory for the head's answers, which the detail network trains on."""
_CONTEXT_BYTES_PER_TOKEN_AND_CLASS = 16 * _FLOAT16_BYTES
MIN_VIEWS = 2
_POSES_WITH_TURNS = 4
_POSES_WITH_MIRROR = 2
_REFIT_TILE_FRACTION = 0.6
_REFIT_IMAGE_FRACTION = 0.95
_HEAD_EPOCHS = 10
_USEFUL_HEAD_STEPS = (400, 5000)
"""The least and the most. A head draws from a pool of about half a million tokens."""
_USEFUL_DETAIL_STEPS = 1500
"""Beyond these, a second of fine-tuning gains more than a second of the detail network."""
_MIN_TUNING_STEPS = 200
"""Fewer are not worth a stage."""
_READ_TOKEN_SECONDS = 1.5e-5
_HEAD_FORWARD_FRACTION = 0.4
_HANDLING_WITH_REFIT = 1.9
"""A refit reads nearly all tokens once more."""
_WIDE_CROPS_FROM_STEPS = 2500
_DETAIL_WIDTHS_FROM_STEPS = {1500: (32, 64, 96, 128), 20_000: (48, 96, 128, 192)}
_HEAD_REASON = "it learns the classes from the encoder's descriptions, with extra weight on rare classes."
_TUNING_REASON = (
    "there is time to adapt the encoder itself, on all of the training images. That is kept only if it scores better."
)


class Demands(NamedTuple):
    """The seconds beyond which a part gains little."""

    encoding: float
    head: float
    detail: float


class Shares(NamedTuple):
    """In seconds."""

    encoding: float
    head: float
    detail: float
    tuning: float


def max_fractions(*, objects: bool) -> tuple[float, float]:
    """Of encoding, and of the head."""
    return _FRACTIONS_WITH_OBJECTS if objects else (ENCODING_FRACTION, _HEAD_FRACTION)


def share_out(seconds: float, demands: Demands, *, objects: bool) -> Shares:
    """The encoder is fine-tuned only in time that the other parts have no need of."""
    encoding_fraction, head_fraction = max_fractions(objects=objects)
    encoding = min(encoding_fraction * seconds, demands.encoding)
    head = min(head_fraction * seconds, demands.head)
    rest = seconds - encoding - head
    tuning = _TUNING_FRACTION_OF_SURPLUS * max(rest - demands.detail, 0)
    return Shares(encoding, head, rest - tuning, tuning)


class EncoderCost(NamedTuple):
    """From one timed tile, the time for tiles of any size."""

    seconds_per_work: float

    def of_tile(self, profile: Profile, spec: ModelSpec) -> "TileCost":
        encoder, sizes = encoder_of(spec), tile_sizes(profile.sizes, spec.tile, profile.bands)
        tokens = [math.prod(encoder.grid(*size, spec.scale)) for size in sizes]
        mean_work = float(np.mean([encoder_work(number) for number in tokens]))
        return TileCost(seconds=self.seconds_per_work * mean_work, tokens=float(np.mean(tokens)))


class TileCost(NamedTuple):
    """Of the mean training tile."""

    seconds: float
    tokens: float


class Scaled(NamedTuple):
    spec: ModelSpec
    cost: EncoderCost
    reasons: Reasons


def encoder_work(tokens: int) -> float:
    """The encoder's cost for one tile, in no unit. The second term is attention."""
    return tokens * (1 + tokens / _ATTENTION_TOKENS)


def at_least_scale(given: PlannerInput, spec: ModelSpec) -> Scaled:
    """The model at the least scale that the data calls for, with its cost there."""
    low, _ = _allowed_scales(given, spec)
    spec = at_scale(given.profile, spec, low)
    return Scaled(spec, _time_encoder(given, spec), {})


def at_finest_scale(given: PlannerInput, spec: ModelSpec) -> ModelSpec:
    _, high = _allowed_scales(given, spec)
    return at_scale(given.profile, spec, high)


def enlarge(given: PlannerInput, least: Scaled, seconds: float) -> Scaled:
    """Enlarge the images as far as enough of them can still be encoded, within what their structures call for."""
    low, high = _allowed_scales(given, least.spec)
    most = min(high, _affordable_scale(given.profile, least, seconds))
    spec = at_scale(given.profile, least.spec, max([low, *(scale for scale in _SCALES if scale <= most)]))
    cost = least.cost
    if spec.scale != low and seconds > _WORTH_A_PROBE:
        cost = _time_encoder(given, spec)
    return Scaled(spec, cost, {"scale": _scale_reason(given, spec, high)})


def _scale_reason(given: PlannerInput, spec: ModelSpec, high: float) -> str:
    scale = spec.scale
    seen = f"the encoder sees the images at {scale:.0%} of their size"
    if "scale" in given.fixed:
        return f"{seen}, as given."
    if scale < high:
        limit = "A longer --time would enlarge them, which helps with thin things"
    elif scale < useful_scales(given.profile, spec)[1]:
        limit = "Any larger, and the model would be too slow for --fps"
    else:
        limit = "Any larger would add little"
    if given.profile.is_sparse:
        return f"{seen}. {limit}."
    return f"{seen}. The thinner classes are about {typical_thickness(given.profile):.0f} pixels wide. {limit}."


def _affordable_scale(profile: Profile, least: Scaled, seconds: float) -> float:
    """The scale at which the pixels that are worth encoding take just this time."""
    pixels, stride = total_pixels(profile.sizes), encoder_of(least.spec).stride
    if wants_refit(profile):
        pixels += total_pixels(profile.sizes_for_refit)
    # In a large set, a finer view of the most varied tiles is worth more than a coarse view of all.
    enough_pixels = min(pixels, math.sqrt(pixels * _PLENTY_OF_TOKENS) * stride / least.spec.scale)
    tile = least.cost.of_tile(profile, least.spec)
    affordable_tokens = seconds / tile.seconds * tile.tokens
    return stride * math.sqrt(affordable_tokens / enough_pixels)


def _allowed_scales(given: PlannerInput, spec: ModelSpec) -> tuple[float, float]:
    if "scale" in given.fixed:
        return spec.scale, spec.scale
    low, high = useful_scales(given.profile, spec)
    return min(low, given.max_scale), min(high, given.max_scale)


def useful_scales(profile: Profile, spec: ModelSpec) -> tuple[float, float]:
    """The least and the largest scale that the data calls for."""
    stride = encoder_of(spec).stride
    if profile.is_sparse:
        scale = scale_for_strokes(typical_side(profile), stride, is_photo=profile.imagery == "photo")
        largest = scale if profile.is_cut else _nearest_scale(_SCALE_SPAN_FOR_STROKES * scale)
        return min(scale, 1.0), largest
    for_thin_classes = stride / math.sqrt(_TOKEN_AREA_PER_THICKNESS * typical_thickness(profile))
    for_small_images = _MIN_SIDE_TOKENS * stride / typical_side(profile)
    least = max(for_thin_classes, for_small_images)
    return _nearest_scale(least), _nearest_scale(_SCALE_SPAN * least)


def scale_for_strokes(side: float, stride: int, *, is_photo: bool) -> float:
    """Small images are enlarged, and a camera's large photos are shrunk. A scene keeps its size."""
    if is_photo and _PHOTO_SIDE < side < _LARGEST_PHOTO_SIDE:
        return _nearest_scale(_PHOTO_SIDE / side)
    return _nearest_scale(np.clip(_SIDE_TOKENS_FOR_STROKES * stride / side, 1, 2))


def tile_tokens_for_strokes(longest_side: int, stride: int, scale: float) -> int:
    """With few labels, context counts for much. So an image that is little larger than a tile is not cut."""
    return _MAX_TOKENS_OF_ONE_TILE if longest_side * scale <= _MAX_TOKENS_OF_ONE_TILE * stride else _TILE_TOKENS


def _nearest_scale(goal: float) -> float:
    return min(_SCALES, key=lambda scale: abs(math.log(scale / goal)))


def at_scale(profile: Profile, spec: ModelSpec, scale: float) -> ModelSpec:
    """With tiles that hold as many tokens at any scale, as far as memory allows."""
    encoder, longest = encoder_of(spec), max(typical_size(profile.sizes))
    stride = encoder.stride
    tokens = tile_tokens_for_strokes(longest, stride, scale) if profile.is_sparse else _TILE_TOKENS
    if encoder.input_size:  # Whole windows, so that little of them is padding.
        window = encoder.input_size // stride
        tokens = window * max(1, round(tokens / window))
    tile = min(int(tokens * stride / scale), _MAX_TILE)
    overlap = min(round(_OVERLAP_TOKENS * stride / scale), tile // 4)
    return with_bounded_tile(profile, spec.replace(scale=scale, tile=tile, overlap=overlap))


def _time_encoder(given: PlannerInput, spec: ModelSpec) -> EncoderCost:
    """On the median tile."""
    height, width = typical_size(tile_sizes(given.profile.sizes, spec.tile, given.profile.bands))
    tokens = math.prod(token_grid(spec, height, width))
    return EncoderCost(given.speed.encode(spec, height, width) / encoder_work(tokens))


class ViewCost(NamedTuple):
    tile: TileCost
    handling: float
    """Seconds for each token once it is encoded. On a GPU they outweigh the encoder's."""

    @property
    def seconds(self) -> float:
        return self.tile.seconds + self.handling * self.tile.tokens

    @property
    def encoding_fraction(self) -> float:
        return self.tile.seconds / self.seconds


class CachedViews(NamedTuple):
    number: int
    """Of the training images. In a refit, the validation images get as many for their size."""
    most: int
    """That there are, and that there is room for."""
    for_detail: int | None
    """That memory holds the head's answers for, if that is fewer."""
    refit: bool
    refits_detail: bool
    """In a short run, only the head learns from what is held out."""
    seconds: float
    """To encode all, with those for a refit."""
    training_fraction: float
    """Of those seconds and of the tokens, the part that is not for a refit."""
    tokens: float
    reasons: Reasons


def useful_views(given: PlannerInput, spec: ModelSpec, tile: TileCost) -> float:
    """With all the time in the world, and with those for a refit."""
    profile = given.profile
    sizes = profile.sizes + (profile.sizes_for_refit if wants_refit(profile) else ())
    return min(
        len(tile_sizes(sizes, spec.tile, given.profile.bands)) * _poses(given.augment), _room_on_disk(given, spec, tile)
    )


def choose_cached_views(given: PlannerInput, spec: ModelSpec, cost: ViewCost, seconds: float) -> CachedViews:
    profile, tile = given.profile, cost.tile
    tiles = len(tile_sizes(profile.sizes, spec.tile, profile.bands))
    room = _room_on_disk(given, spec, tile)
    most = max(MIN_VIEWS, min(room, seconds / cost.seconds))

    # Validation images are worth a refit only when every training image, and most tiles, are in use.
    growth_by_refit = 1 + len(tile_sizes(profile.sizes_for_refit, spec.tile, profile.bands)) / tiles
    needed = max(_REFIT_TILE_FRACTION * tiles, _REFIT_IMAGE_FRACTION * len(profile.sizes))
    has_time_for_refit = most >= growth_by_refit * needed
    refit = wants_refit(profile) and (profile.needs_refit or has_time_for_refit)
    growth = growth_by_refit if refit else 1

    poses = _poses(given.augment)
    number = max(1, int(min(most / growth, tiles * poses)))
    encoded = number * growth
    most_at_any_speed = max(number, int(min(room / growth, tiles * poses)))
    for_detail = max(1, int(_room_for_answers(given, tile) / growth))
    return CachedViews(
        number,
        most=most_at_any_speed,
        for_detail=for_detail if for_detail < most_at_any_speed else None,
        refit=refit,
        refits_detail=refit and has_time_for_refit,
        seconds=encoded * tile.seconds,
        training_fraction=1 / growth,
        tokens=encoded * tile.tokens,
        reasons={"tiles": _views_reason(number, tiles)},
    )


def _poses(augment: Augment) -> int:
    if augment.turn:
        return _POSES_WITH_TURNS
    return _POSES_WITH_MIRROR if augment.mirror else 1


def _room_on_disk(given: PlannerInput, spec: ModelSpec, tile: TileCost) -> float:
    token_bytes = _FLOAT16_BYTES * encoder_of(spec).width
    return _CACHE_FRACTION * given.cache_bytes / (tile.tokens * token_bytes)


def _room_for_answers(given: PlannerInput, tile: TileCost) -> float:
    return _CONTEXT_BYTES / (tile.tokens * _CONTEXT_BYTES_PER_TOKEN_AND_CLASS * len(given.profile.shares))


def _views_reason(views: int, tiles: int) -> str:
    cut = f"the training images make {count(tiles, 'tile')}, and the encoder describes"
    if views < tiles:
        return f"{cut} about {views:,} of them, the most varied first. There is no time or room for more."
    if views == tiles:
        return f"{cut} them all."
    return f"{cut} them all, and about {views - tiles:,} mirrored or turned copies."


def plan_on_tokens(given: PlannerInput, spec: ModelSpec) -> Draft:
    speed = given.speed
    least = at_least_scale(given, spec)
    head_step = speed.step(spec, HEAD_STAGE)
    handling = _handling_per_token(given, head_step)
    detail = with_bounded_batch(given, detail_stage(given.profile))
    demands = _demands(given, least, detail, head_step, handling)

    # The encoder's share decides on the scale and the views.
    shares = share_out(less_validation(usable(speed.left())), demands, objects=spec.objects)
    for_encoder = shares.encoding * ViewCost(least.cost.of_tile(given.profile, least.spec), handling).encoding_fraction
    spec, cost, reasons = enlarge(given, least, for_encoder)
    tile = cost.of_tile(given.profile, spec)
    views = choose_cached_views(given, spec, ViewCost(tile, handling), shares.encoding)
    reasons |= views.reasons

    if spec.detail:
        spec, detail = grow_detail(
            given, spec, detail, shares.detail, _DETAIL_WIDTHS_FROM_STEPS, _WIDE_CROPS_FROM_STEPS
        )
        detail = grow_batch(given, spec, detail, shares.detail)
    tuning = _affordable_tuning(given, spec, shares.tuning)
    validation = _validation(given, spec, detail, tile, tunes=tuning is not None)
    reasons |= validation.reasons

    # Seconds become steps, now that the probes have taken theirs. Only the last stage needs a refit.
    shares = share_out(less_validation(usable(speed.left()), validation), demands, objects=spec.objects)
    refit = views.refit and tuning is None
    timed = fill_time(speed, spec, head_stage(given.profile), shares.head, _HEAD_REASON, refit=refit)
    if spec.detail:
        refit = refit and views.refits_detail
        timed = timed.then(fill_time(speed, spec, detail, shares.detail, crops_reason(detail), refit=refit))
    if tuning:
        timed = timed.then(fill_time(speed, spec, tuning, shares.tuning, _TUNING_REASON, refit=views.refit))
    return _draft(spec, timed, views, validation, reasons, handling * views.tokens)


def _draft(
    spec: ModelSpec, timed: TimedStages, views: CachedViews, validation: Validation, reasons: Reasons, handling: float
) -> Draft:
    refits_last = sorted(timed.stages, key=lambda stage: stage.refit)
    return Draft(
        spec,
        refits_last,
        validation.tiles,
        reasons | timed.reasons,
        overheads=_overheads(refits_last, views, handling, validation),
        cached_views=views.number,
        detail_views=views.for_detail,
        most_views=views.most,
        encoding_seconds=views.seconds * views.training_fraction,
    )


def _demands(given: PlannerInput, least: Scaled, detail: Stage, head_step: float, handling: float) -> Demands:
    """For every useful view at the finest useful scale."""
    finest = at_finest_scale(given, least.spec)
    view = ViewCost(least.cost.of_tile(given.profile, finest), handling)
    views = useful_views(given, finest, view.tile)
    fewest, most = _USEFUL_HEAD_STEPS
    head_steps = min(max(fewest, _HEAD_EPOCHS * views * view.tile.tokens / HEAD_STAGE.batch), most)
    detail_step = given.speed.step(least.spec, detail) if least.spec.detail else 0.0
    return Demands(views * view.seconds, head_steps * head_step, _USEFUL_DETAIL_STEPS * detail_step)


def _handling_per_token(given: PlannerInput, head_step: float) -> float:
    """Tokens are read for the pool, and again for the head's answers."""
    seconds = _READ_TOKEN_SECONDS + _HEAD_FORWARD_FRACTION * head_step / HEAD_STAGE.batch
    return seconds * _HANDLING_WITH_REFIT if wants_refit(given.profile) else seconds


def _affordable_tuning(given: PlannerInput, spec: ModelSpec, seconds: float) -> Stage | None:
    if not seconds or given.profile.is_sparse:
        return None
    stage = with_bounded_batch(given, tuning_stage(given.profile, spec))
    if seconds < _MIN_TUNING_STEPS * given.speed.step(spec, stage):
        return None
    return grow_batch(given, spec, stage, seconds)


def _overheads(stages: list[Stage], views: CachedViews, handling: float, validation: Validation) -> dict[str, Overhead]:
    """Each frozen stage reads all tokens, and the first refit has the validation images encoded."""
    frozen = [stage for stage in stages if not stage.is_end_to_end]
    before = {stage.name: handling / len(frozen) for stage in frozen}
    if "head" + SUFFIX in before:
        before["head" + SUFFIX] += views.seconds * (1 - views.training_fraction)
    validated = [stage.name for stage in stages if not stage.refit]
    after = dict.fromkeys(validated, validation.seconds / len(validated))
    return {stage.name: Overhead(before.get(stage.name, 0.0), after.get(stage.name, 0.0)) for stage in stages}


def _validation(given: PlannerInput, spec: ModelSpec, detail: Stage, tile: TileCost, *, tunes: bool) -> Validation:
    """A watched tile is encoded once. Each time it passes the detail network, and the encoder too if that changes."""
    each_time = 0.0
    if spec.detail:
        each_time += forward_seconds(detail, given.speed.step(spec, detail), mean_tile_area(given.profile, spec.tile))
    if tunes:
        each_time += tile.seconds
    return plan_validation(given, spec, once=tile.seconds, each_time=each_time)
