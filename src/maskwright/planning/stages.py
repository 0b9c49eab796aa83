"""Sizing a stage to the time and the memory: its crops, batch, steps, refit and validation; and plans of one such stage."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from maskwright.errors import count
from maskwright.models.encoders import encoder_of
from maskwright.models.families import family_of
from maskwright.models.families.base import DETAIL_CROP, DETAIL_STAGE, Recipe
from maskwright.planning.inputs import Draft, Overhead, PlannerInput, Reasons, Speed, usable
from maskwright.planning.profile import mean_tile_area, tile_sizes, total_pixels, typical_side
from maskwright.schema.plan import REFIT_SUFFIX, ModelSpec, Plan, Stage
from maskwright.schema.profile import Profile
from maskwright.schema.window import max_tile

_CROP_MULTIPLE = 32
"""Networks pad to this, so any other size would waste work."""
_CROP_SLACK = 0.01
"""A side that is barely over a multiple is not rounded up."""
_TUNING_CROP_TOKENS = 20
"""The side of a crop when a pretrained encoder is fine-tuned."""
_BALANCE_OF_SPARSE_LABELS = 0.5
"""How many pixels a class has then says more about the brush than about the images."""
_TUNING_STAGE = Stage(name="whole", kind="whole", steps=1, batch=4, rate=3e-4, encoder_rate=3e-5)
"""A pretrained encoder keeps what it knows only at a tenth of the head's learning rate."""
MAX_BATCH_VALUES = 20 << 20
"""Pixels times classes and bands, in one process's batch. A step holds about eight float32 copies."""
_MIN_CROP = 64
_MIN_BATCH = 2
_FEW_IMAGES = 200
"""With more, the validation images add too little to be worth a second model."""


class _Refit(NamedTuple):
    steps: float
    """Its fraction of a stage's steps."""
    end_lr: float
    """The fraction of the peak to which the learning rate decays before it."""
    lr: float


_USUAL_REFIT = _Refit(steps=0.35, end_lr=0.3, lr=0.4)
"""The learning rate does not decay all the way, so that the weights can still move."""
_REFIT_OF_WINDOWS = _Refit(steps=0.6, end_lr=0.0, lr=1.0)
"""A convolutional head is near its best after a few hundred steps, so most of its steps can learn from all images."""
Widths = tuple[int, ...]
_MANY_STEPS = 20_000
_NEARLY_FREE = 1.25
"""A step of twice the batch takes less than this many times as long."""
_MAX_DOUBLINGS_ON_CPU = 2
_MAX_DOUBLINGS_ON_GPU = 3
_MIN_STEPS = 2
_SHORT_BUDGET = 100
"""In seconds. A shorter run is validated only at its end."""
_VALIDATIONS = 4
_TIME_FRACTION = 0.03
_MIN_TILES = 2
_MAX_TILES = 64
_FORWARD_FRACTION = 0.4
"""Of a training step, what the forward pass alone takes."""
_DETAIL_WIDTHS_FROM_STEPS = {9000: (32, 64, 96, 128), 60_000: (48, 96, 128, 192, 256)}
_WIDE_CROPS_FROM_STEPS = 12_000
_LARGE_TILE = 1024
"""A small network predicts as well in tiles far larger than its crops."""
_LARGE_TILE_OVERLAP = 64
_MIN_TILE = 64
_READ_TILE_SECONDS = 0.01
_DECODE_PIXEL_SECONDS = 1.5e-8
_MAX_DECODING_FRACTION = 0.2
"""A large set is not decoded whole in a short run."""


def fit_crop(profile: Profile, wanted: float) -> int:
    """`wanted`, or the images' side if that is less, rounded up: 96 for 160 on images of 70 pixels."""
    side = min(wanted, typical_side(profile))
    return _CROP_MULTIPLE * max(1, math.ceil(side / _CROP_MULTIPLE - _CROP_SLACK))


def head_stage(profile: Profile, spec: ModelSpec) -> Stage:
    stage = family_of(spec).recipe().stage
    return stage.replace(balance=_BALANCE_OF_SPARSE_LABELS) if profile.is_sparse and not profile.is_cut else stage


def detail_stage(profile: Profile) -> Stage:
    return DETAIL_STAGE.replace(crop=fit_crop(profile, DETAIL_CROP))


def with_wide_crops(profile: Profile, detail: Stage) -> Stage:
    """Many steps settle better at a lower learning rate, and can afford more context."""
    return detail.replace(crop=fit_crop(profile, 128), batch=8, rate=1e-2)


def stage_of(profile: Profile, recipe: Recipe) -> Stage:
    wanted = recipe.stage.crop
    crop = fit_crop(profile, wanted) if recipe.pads else min(wanted, round(typical_side(profile)))
    return recipe.stage.replace(crop=max(crop, recipe.min_crop))


def tuning_stage(profile: Profile, spec: ModelSpec) -> Stage:
    return _TUNING_STAGE.replace(crop=fit_crop(profile, _TUNING_CROP_TOKENS * encoder_of(spec).stride / spec.scale))


def largest_tile(profile: Profile) -> int:
    return max_tile(len(profile.fractions), profile.bands)


def with_bounded_tile(profile: Profile, spec: ModelSpec) -> ModelSpec:
    tile = largest_tile(profile)
    return spec.replace(tile=tile, overlap=min(spec.overlap, tile // 4)) if spec.tile > tile else spec


def memory_reasons(profile: Profile, spec: ModelSpec) -> Reasons:
    if spec.tile != largest_tile(profile):
        return {}
    held = f"{len(profile.fractions):,} classes and {profile.bands} bands"
    return {"memory": f"with {held}, tiles are limited to {spec.tile} pixels."}


def fits_memory(inputs: PlannerInput, stage: Stage) -> bool:
    """On a GPU, a batch that is too large is done in parts."""
    values = stage.batch_pixels * inputs.profile.values_per_pixel
    return inputs.gpus > 0 or values <= MAX_BATCH_VALUES


def with_bounded_batch(inputs: PlannerInput, stage: Stage) -> Stage:
    """Smaller crops first, since BatchNorm needs several."""
    while not fits_memory(inputs, stage) and stage.crop >= _MIN_CROP + _CROP_MULTIPLE:
        stage = stage.replace(crop=stage.crop - _CROP_MULTIPLE)
    while not fits_memory(inputs, stage) and stage.batch > _MIN_BATCH:
        stage = stage.replace(batch=stage.batch - 1)
    return stage


def wants_refit(profile: Profile) -> bool:
    is_worth_it = profile.needs_refit or profile.cases < _FEW_IMAGES
    return profile.may_refit and len(profile.validation_sizes) > 0 and is_worth_it


def refit_reason(profile: Profile) -> str:
    few = f"with only {count(profile.cases, 'training image')}"
    why = "whole groups or regions are held out, so" if profile.needs_refit else f"{few},"
    return (
        f"{why} the last steps train on the validation data too. Validation scores are of the model before the refit."
    )


def split_for_refit(stage: Stage) -> list[Stage]:
    """100 steps become 65 on the training images, and 35 at a lower learning rate on all."""
    rule = _REFIT_OF_WINDOWS if stage.window > 1 else _USUAL_REFIT
    refit_steps = max(1, round(stage.steps * rule.steps))
    held_out = stage.replace(steps=stage.steps - refit_steps, end_rate=rule.end_lr)
    refit = stage.replace(name=stage.name + REFIT_SUFFIX, steps=refit_steps, refit=True)
    return [held_out, refit.with_lr_times(rule.lr)]


def drop_refits(stages: Iterable[Stage]) -> list[Stage]:
    """The other stages, with learning rates that decay all the way."""
    return [stage.replace(end_rate=0) for stage in stages if not stage.refit]


def never_on_validation(plan: Plan) -> Plan:
    """A validation split that the data brought is never trained on, whatever data the plan was made for."""
    stages = tuple(stage.replace(refit=False) for stage in plan.stages)
    reasons = {topic: reason for topic, reason in plan.reasons.items() if topic != "refit"}
    return plan.replace(stages=stages, reasons=reasons)


def unused_settings(plan: Plan, *, custom_loss: bool, own_validation: bool) -> Iterator[tuple[str, str]]:
    """The dotted keys of the stages' fields that have no effect, each with the reason."""
    family = family_of(plan.model)
    for stage in plan.stages:
        why = {}
        if stage.is_on_tokens:
            why["crop"] = "a head trains on squares of tokens. Set `window`."
        else:
            why["window"] = why["dropout"] = "it is only for a head on cached features."
        if stage.patch:
            why["crop"] = "a 3-D network trains on patches. Set `patch`."
        if not (stage.is_end_to_end and family.backbone_name):
            why["encoder_rate"] = "this stage trains no separate encoder."
        elif not stage.rate:
            why["encoder_rate"] = "with a `rate` of 0, nothing learns."
        if custom_loss and stage.takes_custom_loss:
            why["dice"] = why["balance"] = "your own loss replaces the built-in one."
        if own_validation:
            why["refit"] = "your own validation split is never trained on."
        if not family.learns_by_gradient:
            why = dict.fromkeys(Stage.model_fields.keys() - {"steps"}, "an anomaly detector takes only `steps`.")
        yield from ((f"stages.{stage.name}.{field}", reason) for field, reason in why.items())
    if plan.teacher and plan.teacher.plan:
        of_teacher = unused_settings(plan.teacher.plan, custom_loss=False, own_validation=False)
        yield from ((f"teacher.plan.{key}", reason) for key, reason in of_teacher)


class TimedStages(NamedTuple):
    stages: list[Stage]
    reasons: Reasons

    def then(self, later: "TimedStages") -> "TimedStages":
        return TimedStages(self.stages + later.stages, self.reasons | later.reasons)


def grow_detail(
    inputs: PlannerInput,
    spec: ModelSpec,
    stage: Stage,
    seconds: float,
    widths_from_steps: Mapping[int, Widths],
    wide_crops_from_steps: int,
) -> tuple[ModelSpec, Stage]:
    """A larger detail network, and more context for it, pay only when there are many steps to train it."""
    steps = seconds / inputs.speed.step(spec, stage)
    affordable = [widths for least, widths in widths_from_steps.items() if steps >= least]
    if affordable and "detail" not in inputs.fixed:
        spec = spec.replace(detail=affordable[-1])
    if steps >= wide_crops_from_steps:
        stage = with_bounded_batch(inputs, with_wide_crops(inputs.profile, stage))
    return spec, stage


def grow_batch(inputs: PlannerInput, spec: ModelSpec, stage: Stage, seconds: float) -> Stage:
    """Each GPU gets a whole batch. That is doubled while it leaves many steps, or while a GPU would else wait for Python."""
    speed = inputs.speed
    stage = stage.replace(batch=stage.batch * max(inputs.gpus, 1))
    for _ in range(_MAX_DOUBLINGS_ON_GPU if inputs.gpus else _MAX_DOUBLINGS_ON_CPU):
        doubled = stage.replace(batch=2 * stage.batch)
        step_seconds = speed.step(spec, stage)
        has_many_steps = seconds / step_seconds > _MANY_STEPS
        if not fits_memory(inputs, doubled):
            break
        if not has_many_steps and not (inputs.gpus and speed.step(spec, doubled) < _NEARLY_FREE * step_seconds):
            break
        stage = doubled
    return stage


def fill_time(speed: Speed, spec: ModelSpec, stage: Stage, seconds: float, why: str, *, refit: bool) -> TimedStages:
    """The stage with the steps that fit. With `refit`, its last steps are a stage of their own."""
    least = _MIN_STEPS + 1 if refit else _MIN_STEPS
    steps = max(least, int(seconds / speed.step(spec, stage)))
    stage = stage.replace(steps=steps)
    return TimedStages(split_for_refit(stage) if refit else [stage], {stage.name: why})


def crops_reason(stage: Stage) -> str:
    return f"random crops of {stage.crop} x {stage.crop} pixels, in batches of {stage.batch}."


class Validation(NamedTuple):
    tiles: int
    seconds: float
    """For all tiles, over the whole run."""
    reasons: Reasons


def choose_validations(seconds: float) -> int:
    """How often the last stage is validated."""
    return 1 if seconds < _SHORT_BUDGET else _VALIDATIONS


def _validation_fraction(inputs: PlannerInput) -> float:
    return _TIME_FRACTION * (inputs.validations + 1) / (_VALIDATIONS + 1)


def less_validation(inputs: PlannerInput, seconds: float, validation: Validation | None = None) -> float:
    """Its whole fraction is set aside, so that the stages' time does not depend on how much of it is used."""
    return seconds - max(_validation_fraction(inputs) * seconds, validation.seconds if validation else 0.0)


def forward_seconds(stage: Stage, step_seconds: float, area: float) -> float:
    """To predict a tile of this many pixels, judging by a training step."""
    return _FORWARD_FRACTION * step_seconds * area / stage.batch_pixels


def plan_validation(
    inputs: PlannerInput,
    spec: ModelSpec,
    *,
    once: float,
    each_time: float,
    available: int | None = None,
    least: int = _MIN_TILES,
) -> Validation:
    """As many tiles as a small fraction of the time allows. A tile costs some seconds `once`, and some `each_time`."""
    tile_seconds = once + (inputs.validations + 1) * each_time
    affordable = int(_validation_fraction(inputs) * inputs.speed.left() / tile_seconds)
    if available is None:
        available = len(tile_sizes(inputs.profile.validation_sizes, spec.tile, inputs.profile.bands))
    tiles = min(available, _MAX_TILES, max(least, affordable))
    reasons = {}
    if available:
        reasons["validation"] = (
            f"{tiles} of {count(available, 'validation tile')} during training. The final scores use whole images."
        )
    return Validation(tiles, tiles * tile_seconds, reasons)


def plan_on_pixels(inputs: PlannerInput, spec: ModelSpec) -> Draft:
    """The stage gets the time that validation and decoding the images leave."""
    profile, speed = inputs.profile, inputs.speed
    recipe = family_of(spec).recipe()
    stage = with_bounded_batch(inputs, stage_of(profile, recipe))
    if recipe.grows:
        spec, stage = grow_detail(inputs, spec, stage, speed.left(), _DETAIL_WIDTHS_FROM_STEPS, _WIDE_CROPS_FROM_STEPS)
    spec = with_tiles(profile, spec)
    stage = grow_batch(inputs, spec, stage, speed.left())

    step_seconds = speed.step(spec, stage)
    area = mean_tile_area(profile, spec.tile)
    forward = forward_seconds(stage, step_seconds, area)
    validation = plan_validation(inputs, spec, once=_READ_TILE_SECONDS, each_time=forward)
    seconds = less_validation(inputs, usable(speed.left()), validation)
    seconds -= min(_DECODE_PIXEL_SECONDS * total_pixels(profile.sizes), _MAX_DECODING_FRACTION * seconds)
    timed = fill_time(speed, spec, stage, seconds, crops_reason(stage), refit=wants_refit(profile))
    overheads = {stage.name: Overhead(after=validation.seconds)}
    return Draft(spec, timed.stages, validation.tiles, validation.reasons | timed.reasons, overheads)


def with_tiles(profile: Profile, spec: ModelSpec) -> ModelSpec:
    """A network that sees its whole input should predict at about the size that it trained at."""
    recipe = family_of(spec).recipe()
    if recipe.is_small:
        return with_bounded_tile(profile, spec.replace(tile=_LARGE_TILE, overlap=_LARGE_TILE_OVERLAP))
    crop = stage_of(profile, recipe).crop
    return with_bounded_tile(profile, spec.replace(tile=max(2 * crop, _MIN_TILE), overlap=crop // 4))
