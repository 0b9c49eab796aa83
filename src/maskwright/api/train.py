"""`train` reads, plans, trains and scores."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Unpack

from maskwright.api.flags import DataFlags, data_options
from maskwright.errors import MaskwrightError
from maskwright.models.families import completed, find_preset, with_encoder
from maskwright.models.hub import on_this_machine
from maskwright.planning.inputs import parse_time
from maskwright.schema.plan import CUSTOM, Plan
from maskwright.schema.request import AUTO, Request
from maskwright.schema.results import TrainResult
from maskwright.schema.run_folder import Run
from maskwright.schema.volume import voxel_spacing
from maskwright.support.console import as_command
from maskwright.support.files import PathLike
from maskwright.training.distributed.launcher import in_processes
from maskwright.training.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.training.augmentation import AugmentFunction


@in_processes
@as_command
def train(
    data: PathLike,
    *,
    out: PathLike | None = None,
    time: str | float | timedelta | None = None,
    steps: int | None = None,
    fps: float | None = None,
    model: "str | nn.Module" = "auto",
    encoder: str | None = None,
    unlabelled: PathLike | None = None,
    anomaly: bool = False,
    seed: int | None = None,
    device: str = "auto",
    processes: int = 1,
    workers: int | None = None,
    micro_batch: int | None = None,
    compile: bool = False,
    profile: bool = False,
    deterministic: bool = False,
    init: PathLike | None = None,
    plan: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    checkpoint_every: int | None = None,
    folds: int | None = None,
    score: bool = True,
    dry_run: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None,
    augment: "AugmentFunction | None" = None,
    sink: Callable[[int, dict[str, float]], None] | None = None,
    spacing: str | Sequence[float] | None = None,
    **flags: Unpack[DataFlags],
) -> TrainResult:
    """Train the best model that `time` or `steps` allow on the folder `data`, and save it in the run `out`.

    The options are those of the command. `set` maps keys of the plan, such as `model.scale`, to values.
    `encoder` names any timm model as the frozen encoder of the default recipe.
    `unlabelled` is a folder of further images, which get pseudo-labels if validation shows that this helps.
    With `anomaly`, it learns from good images alone, which need no labels.
    `model` may be a module from normalised pixels [batch, bands, height, width] to logits. `loss` takes logits and
    int64 class indices, with -1 for no label. `augment(image, mask, generator)` returns a changed image and mask.
    `sink` is called with each logged step and its values. `verbose` also prints the plan's reasons.
    On an unfinished run, the same call resumes from the last checkpoint.
    """
    started = monotonic()
    seconds = None if time is None else parse_time(time)
    if out is None and not dry_run:
        raise MaskwrightError("Name the run's folder with --out.")
    _check_budget(seconds, steps, plan)
    _check_fps(fps, plan)
    _check_model(model, plan)
    _check_encoder(encoder, model, plan)
    if set is not None and not isinstance(set, Mapping):
        raise MaskwrightError("set= must be a dict, such as {'model.scale': 1}.")
    options = Options(
        device=device,
        workers=workers,
        micro_batch=micro_batch,
        compile=compile,
        profile=profile,
        score=score,
        module=None if isinstance(model, str) else model,
        loss=loss,
        augment=augment,
        sink=sink,
    )
    reading = data_options(data, flags, voxel_spacing(spacing)).replace(anomaly=anomaly)
    if anomaly and (unlabelled is not None or loss or augment):
        raise MaskwrightError("--anomaly takes no --unlabelled, loss or augment. Put all good images in the data.")
    stored_plan = None if plan is None else Plan.load(Path(plan))
    _check_folds(folds, stored_plan, score=score)
    if folds and unlabelled is not None:
        raise MaskwrightError(
            "--folds cannot go with --unlabelled: an unlabelled image could leak into any fold. Leave out one."
        )
    request = Request(
        model=model if isinstance(model, str) else CUSTOM,
        encoder=encoder,
        seconds=seconds,
        steps=steps,
        fps=None if fps is None else float(fps),
        folds=folds,
        plan_digest=_digest(stored_plan) if stored_plan else None,
        custom_loss=loss is not None,
        custom_augment=augment is not None,
        changes={**_flag_changes(seed, checkpoint_every, init, deterministic=deterministic), **(set or {})},
    )

    from maskwright.training.run import DataSource, train_run

    return train_run(
        Run(Path(out or "")),
        DataSource(data, reading, None if unlabelled is None else os.path.abspath(unlabelled)),
        request,
        options,
        started=started,
        stored_plan=stored_plan,
        overwrite=overwrite,
        dry_run=dry_run,
    )


def _check_budget(seconds: float | None, steps: int | None, plan: PathLike | None) -> None:
    if sum(budget is not None for budget in (seconds, steps, plan)) > 1:
        raise MaskwrightError("Give only one of --time, --steps and --plan. To change a plan's steps, use --set.")
    if steps is not None and steps < 1:
        raise MaskwrightError("--steps must be at least 1.")


def _check_fps(fps: float | None, plan: PathLike | None) -> None:
    if fps is None:
        return
    if not 0 < fps < math.inf:
        raise MaskwrightError("--fps must be a number of images a second above 0, such as 10 or 0.5.")
    if plan is not None:
        raise MaskwrightError("A plan names its own model, so --fps has nothing to choose. Leave out one of the two.")


def _check_model(model: object, plan: PathLike | None) -> None:
    if model is None:
        raise MaskwrightError("model= must be the name of a model, such as 'auto', or an instance of torch.nn.Module.")
    if isinstance(model, str) and model != AUTO:
        find_preset(model)
        if plan is not None:
            raise MaskwrightError("A plan names its own model. Leave out --model, or change the plan with --set.")


def _check_encoder(encoder: str | None, model: object, plan: PathLike | None) -> None:
    if encoder is None:
        return
    if not isinstance(encoder, str) or not encoder:
        raise MaskwrightError("--encoder must be the name of a timm model, such as convnext_tiny.fb_in22k.")
    if plan is not None:
        raise MaskwrightError("A plan names its own model. Leave out --encoder, or change the plan with --set.")
    if model != AUTO:
        raise MaskwrightError(
            f"--encoder is for the default recipe. Leave out --model, or name both as in --model unet:{encoder}."
        )
    completed(with_encoder(encoder))


def _check_folds(folds: int | None, plan: Plan | None, *, score: bool) -> None:
    if folds is None:
        return
    if folds < 2:
        raise MaskwrightError("--folds must be at least 2.")
    if not score:
        raise MaskwrightError("--folds is cross-validated scoring, so it cannot go with --no-score.")
    if plan and plan.teacher and plan.teacher.model:
        raise MaskwrightError("A teacher has seen every fold, so --folds cannot go with a plan that has one.")


def _flag_changes(
    seed: int | None, checkpoint_every: int | None, init: PathLike | None, *, deterministic: bool
) -> dict[str, Any]:
    """The fields of a plan that have flags of their own, as far as those were given."""
    changes = {
        "seed": seed,
        "checkpoint_every": checkpoint_every,
        "deterministic": deterministic or None,
        "init": None if init is None else os.path.abspath(on_this_machine(Path(init))),
    }
    return {key: value for key, value in changes.items() if value is not None}


def _digest(plan: Plan) -> str:
    """Without defaults, so that a field added later leaves stored hashes valid."""
    return hashlib.sha256(plan.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]
