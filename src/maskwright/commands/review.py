"""`review`: the labels most likely to be wrong, and the images most worth labelling next."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from maskwright.datasets.for_model import read_for_model
from maskwright.datasets.reading import unlabelled_images
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.pages.pictures import side_by_side
from maskwright.pages.rendering import write_report
from maskwright.planning.variants import for_review
from maskwright.rasters.previews import preview_of, write_picture
from maskwright.runs.folder import DataRecord, Run
from maskwright.runs.ownership import Claim
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.plan import Plan, Precision
from maskwright.schema.review import Pick, Review, Suspect
from maskwright.schema.sample import Sample
from maskwright.support.console import progress, say
from maskwright.support.files import PathLike, remove

if TYPE_CHECKING:
    import torch

    from maskwright.models.segmenter import Segmenter
    from maskwright.scoring.label_review import Inspection
    from maskwright.workflows.session import Session

_PICTURES = 24
_MOST_KNOWN = 200


def review(
    run: PathLike,
    unlabelled: PathLike | None = None,
    *,
    folds: int = 3,
    device: str = "auto",
    skip_bad: bool = False,
    module: "torch.nn.Module | None" = None,
) -> Review:
    """Rank the run's training labels, as they are now, and the images in `unlabelled`. The run's report gets the result.

    Each label is judged by one of `folds` quick models, which did not train on it. `module` is as in `load`.
    """
    from maskwright import kit
    from maskwright.models.segmenter import find_model, load_segmenter
    from maskwright.training.options import Options
    from maskwright.workflows.session import Session

    folder = Run(find_model(Path(run)).parent)
    if not folder.data.is_file():
        raise FileError(run, "is a model without its run, so its labels are unknown. Pass the run's folder.")
    if folds < 2:
        raise MaskwrightError("--folds must be at least 2.")
    with Claim(folder) as claim, kit.process_group(device) as found:
        if kit.world_size() > 1:
            raise MaskwrightError("`review` runs in one process. Start it without torchrun.")
        claim.exists()
        card, plan = Card.in_folder(folder.model), Plan.load(folder.plan)
        catalog = read_for_model(card, DataRecord.load(folder.data), None, DataOptions(skip_bad=skip_bad))
        new = [] if unlabelled is None else unlabelled_images(unlabelled, catalog, skip_bad=skip_bad)
        own = catalog.split("train") if catalog.own_validation else catalog.split("train", "val")
        catalog = replace(catalog, samples=tuple(replace(sample, split="train") for sample in own))
        session = Session(found, time.monotonic(), Options(), module)
        pictures: dict[str, np.ndarray] = {}
        suspects = _suspects(session, folder, catalog, for_review(plan), folds, pictures)
        picks = _picks(load_segmenter(folder.model, module).to(found), plan, catalog, new, pictures) if new else ()
        result = Review(suspects=suspects, label_next=picks)
        for earlier in folder.pictures():
            remove(earlier)
        for name, picture in pictures.items():
            write_picture(folder.folder / name, picture)
        result.save(folder.review)
        write_report(folder, folder.report)
    if suspects:
        say(
            "\n".join(
                ["Check these labels first:", *(f"  {s.score:5.1f}  {s.image}: {s.reason}" for s in suspects[:10])]
            )
        )
    if picks:
        say("\n".join(["Label these next:", *(f"  {pick.score:5.2f}  {pick.image}" for pick in picks[:10])]))
    say(f"The whole ranking is in {folder.review}, and the pictures are in {folder.report}.")
    return result


def _looks(
    model: "Segmenter", precision: Precision, samples: Sequence[Sample], catalog: Catalog
) -> "Iterator[tuple[Inspection, np.ndarray]]":
    """Each image as the model sees it, and the mean of its deepest features."""
    import torch

    from maskwright.prediction.model import Predictor
    from maskwright.sampling.features import FeatureStore
    from maskwright.scoring.label_review import inspect_sample
    from maskwright.support.cache import ArrayCache

    device, means = model.mean.device, []
    levels = [model.detail.first, *model.detail.down] if model.detail else []
    deepest = next(part for part in (model.head, model.backbone, model.network, *levels[::-1]) if part is not None)
    forward = (
        FeatureStore(model, ArrayCache(), device, precision).logits
        if model.encoder
        else Predictor.of(model, device).forward
    )

    def note(_: object, inputs: tuple["torch.Tensor", ...], output: Any) -> None:
        maps = inputs[0].movedim(-1, 1) if model.encoder else output[-1] if isinstance(output, list) else output
        maps = maps["out"] if isinstance(maps, dict) else maps
        means.append(maps.float().mean((0, 2, 3)).cpu())

    with deepest.register_forward_hook(note), progress("Looking", len(samples)) as advance:
        for sample in samples:
            means.clear()
            yield (
                inspect_sample(Predictor(model.card, forward), sample, catalog.classes),
                torch.stack(means).mean(0).numpy(),
            )
            advance()


def _suspects(
    session: "Session", run: Run, catalog: Catalog, plan: Plan, folds: int, pictures: dict[str, np.ndarray]
) -> tuple[Suspect, ...]:
    from maskwright.scoring.label_review import label_error_scores
    from maskwright.workflows.folds import fold_models

    folds = min(folds, len({sample.group for sample in catalog.samples}))
    if folds < 2:
        say("With one image no model can be trained without it, so its label cannot be judged.")
        return ()
    names, found = catalog.classes.names, []
    with tempfile.TemporaryDirectory() as temporary:
        for held, model in fold_models(session, run, Path(temporary), catalog, plan, folds):
            model.to(session.device)
            for sample, (looked, _) in zip(held, _looks(model, plan.precision, held, catalog), strict=True):
                found.append((sample, model, looked.conflicts()))
    ranked = sorted(
        zip(label_error_scores([item[2] for item in found]), found, strict=True),
        key=lambda item: (-item[0][0], item[1][0].name),
    )
    suspects: list[Suspect] = []
    for (score, pair), (sample, model, conflicts) in ranked:
        if pair is None:
            suspects.append(
                Suspect(image=sample.name, score=score, reason="The model contradicts none of it.", box=None)
            )
            continue
        top, left, height, width = conflicts[pair].box
        box, picture = (top, left, min(height, sample.height - top), min(width, sample.width - left)), None
        if len(suspects) < _PICTURES:
            ((looked, _),) = _looks(model, plan.precision, [sample], catalog)
            picture = f"{run.review_pictures.name}/suspect-{len(suspects) + 1:02d}.jpg"
            pictures[picture] = side_by_side(looked.layers, [side // looked.stride for side in box], names)
        reason = f"{conflicts[pair].area:.1%} of it is labelled {names[pair[0]]}, where the model is sure of {names[pair[1]]}."
        suspects.append(Suspect(image=sample.name, score=score, reason=reason, box=box, picture=picture))
    return tuple(suspects)


def _picks(
    model: "Segmenter", plan: Plan, catalog: Catalog, new: list[Sample], pictures: dict[str, np.ndarray]
) -> tuple[Pick, ...]:
    from maskwright.scoring.label_review import rank_for_labelling

    say(f"Ranking {count(len(new), 'unlabelled image')}.")
    known = catalog.samples[:: -(-len(catalog.samples) // _MOST_KNOWN)]
    seen = [(looked.uncertainty, mean) for looked, mean in _looks(model, plan.precision, [*new, *known], catalog)]
    doubts, features = (np.array(column) for column in zip(*seen, strict=True))
    picks: list[Pick] = []
    for at, score in rank_for_labelling(doubts[: len(new)], features[: len(new)], features[len(new) :]):
        picture = f"review/next-{len(picks) + 1:02d}.jpg" if len(picks) < _PICTURES // 2 else None
        if picture:
            pictures[picture] = preview_of(new[at], model.card)["photo"]
        picks.append(Pick(image=new[at].name, score=score, picture=picture))
    return tuple(picks)
