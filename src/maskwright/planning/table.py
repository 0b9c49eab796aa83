"""A plan as the terminal shows it: a table of its settings, one of its stages, and its reasons under `--verbose`."""

from collections.abc import Iterator

from maskwright.errors import count
from maskwright.models.families import PRESETS, family_of
from maskwright.planning import anomaly, unlabelled
from maskwright.planning.pacing import Pace
from maskwright.schema.plan import ModelSpec, Plan, Stage
from maskwright.schema.volume import show_spacing
from maskwright.support.console import aligned, duration, say, table


def say_plan(plan: Plan, hardware: str, pace: Pace | None = None) -> None:
    """With a `pace`, the steps are estimates, and have times."""
    lines = aligned(list(_settings(plan, pace)))
    if not plan.model.detects_anomalies:
        header = ("stage", "data", "steps", "batch", "learning rate", "time")
        lines += ["", *table(header, [_stage_row(stage, pace) for stage in plan.stages], numeric=False)]
    for line in (f"Plan, for {hardware} (--verbose gives the reasons):", *lines):
        say(line)
    for line in ("Reasons:", *aligned(list(plan.reasons.items()))):
        say(line, verbose=True)


def _settings(plan: Plan, pace: Pace | None) -> Iterator[tuple[str, str]]:
    """Where the plan does less than the data or a flag asks for, its reason is a row too."""
    reasons = plan.reasons
    yield "model", _model(plan)
    yield "input", ", ".join(_input(plan.model))
    if plan.model.detects_anomalies:
        yield "memory bank", reasons.get(anomaly.STAGE, f"{plan.model.bank:,} patch features")
    else:
        yield "augmentation", ", ".join(_augmentation(plan))
    if plan.cached_views:
        time = f", {duration(pace.timing.encoding)}" if pace and pace.sets_views(plan) else ""
        yield "features", f"cached for {'~' * bool(time)}{count(plan.cached_views, 'crop')}{time}"
    if plan.fill:
        yield "pseudo-labels", "around the sparse labels"
    if plan.teacher:
        yield "teacher", reasons.get("teacher", plan.teacher.model or "trains first")
    if "objects" in reasons and not plan.model.objects and "model.objects" not in reasons:
        yield "objects", reasons["objects"]
    if unlabelled.STAGE in reasons and not plan.takes_unlabelled:
        yield unlabelled.STAGE, reasons[unlabelled.STAGE]
    if "speed" in reasons:
        yield "speed", reasons["speed"]
    yield "precision", plan.precision if plan.precision == "fp32" else f"{plan.precision} mixed precision"
    if pace:
        yield "time", reasons.get("time", duration(pace.budget))


def _model(plan: Plan) -> str:
    spec, family = plan.model, family_of(plan.model)
    if family.needs_module:
        parts = ["your own module"]
    elif family.has_tokens:
        is_tuned = any(map(family.recomputes_tokens, plan.stages))
        state = "from scratch" if not spec.pretrained else "fine-tuned" if is_tuned else "frozen"
        blocks = f", first {spec.blocks} blocks" if spec.blocks else ""
        head = "nearest neighbours" if spec.detects_anomalies else "head"
        parts = [f"{spec.encoder} ({state}{blocks})", head, "detail network" * bool(spec.detail)]
    else:
        name = next((name for name, preset in PRESETS.items() if preset.head == spec.head), spec.head)
        start = "" if plan.init else ", pretrained" if spec.pretrained else ", from scratch"
        parts = [f"{name} ({spec.encoder or 'U-Net'}{start})"]
    text = " + ".join(filter(None, [*parts, "distance map for instances" * spec.objects]))
    return f"{text}, from {plan.init}" if plan.init else text


def _input(spec: ModelSpec) -> Iterator[str]:
    if spec.volume:
        yield f"{'3-D' if spec.is_3d else 'slices with their neighbours'}, spacing {show_spacing(spec.volume.spacing)}"
    if spec.microns or spec.downsample:
        yield f"{spec.microns:g} microns a pixel" if spec.microns else f"downsample {spec.downsample:g}"
    if spec.scale != 1 or not (spec.volume or spec.microns or spec.downsample):
        yield f"scale {spec.scale:g}"
    yield f"tiles of up to {spec.tile}"


def _augmentation(plan: Plan) -> Iterator[str]:
    """Cached features are only flipped and rotated by quarters."""
    augment, family = plan.augment, family_of(plan.model)
    on_pixels = [stage for stage in plan.stages if not stage.is_on_tokens]
    warps = augment.warp and not all(map(family.uses_cached_tokens, on_pixels))
    yield "flips" if augment.mirror else "no flips"
    if augment.turn:
        yield "rotations" if warps else "90° rotations"
    elif warps and augment.tilt:
        yield f"rotations up to {augment.tilt:g}°"
    if warps and augment.zoom:
        yield "zoom"
    if on_pixels and augment.light:
        yield "intensity jitter" if plan.model.volume else "colour jitter"


def _stage_row(stage: Stage, pace: Pace | None) -> tuple[str, ...]:
    data = "train" + " + val" * stage.refit + " + unlabelled" * bool(stage.unlabelled)
    size = "x".join(map(str, stage.crop_shape))
    batch = count(stage.batch, "token") if stage.is_on_tokens else f"{stage.batch} of {size}"
    encoder_lr = f" (encoder {stage.encoder_rate:.2g})" if stage.encoder_rate else ""
    times = pace.timing.stages[stage.name] if pace and pace.sets_length(stage) else None
    time = duration(times.before + times.steps + times.after) if times else ""
    return stage.name, data, f"{'~' * bool(times)}{stage.steps:,}", batch, f"{stage.rate:.2g}{encoder_lr}", time
