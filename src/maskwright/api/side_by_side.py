"""Several models on the same labelled images, and on the classes that they share."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.api.devices import model_device
from maskwright.api.evaluate import locate_model
from maskwright.data.reading import read_for_model
from maskwright.data.splits.holdout import held_out_split, samples_of
from maskwright.data.splits.leakage import seen_by, which_are_seen
from maskwright.data.text import fold
from maskwright.errors import MaskwrightError, count, some
from maskwright.inference.model import ModelOptions, is_onnx, open_model
from maskwright.inference.predictor import Predictor
from maskwright.io.previews import as_layer, class_mask
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.classes import IGNORE, Classes, same_classes
from maskwright.schema.counts import ImageScores
from maskwright.schema.run_folder import before_refit
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.counting import count_samples
from maskwright.scoring.provenance import described
from maskwright.support.console import say
from maskwright.support.files import PathLike


class _Model(NamedTuple):
    path: Path
    record: DataRecord | None
    predictor: Predictor
    catalog: Catalog
    """With the model's own classes, and labels only of those that all have."""
    reading_all: Classes
    """The same with all labels. Those of a class that it lacks are its background."""


def _without_predictions(samples: Sequence[Sample]) -> list[Sample]:
    """On uncorrected predictions, the model that made them would win."""
    kept = [
        one for one in samples if not ((label := one.sources.label) and label.is_model_made and not label.is_corrected)
    ]
    if not kept:
        raise MaskwrightError(
            "All of these labels are uncorrected predictions, so the model that made them would win. Correct some (in "
            "LabelMe, also untick the flag `model-made`), or name hand-labelled images with --data."
        )
    if len(kept) < len(samples):
        say(f"  Left out {count(len(samples) - len(kept), 'image')} whose labels are uncorrected predictions.")
    return kept


def _without_trained(samples: list[Sample], catalog: Catalog, models: Sequence[Path]) -> list[Sample]:
    """On its own training images, a model would win. If no other image is left, all stay, and the scores say so."""
    seen = which_are_seen(samples, catalog, [image for model in models for image in seen_by(model).images])
    if all(seen) or not any(seen):
        return samples
    names = [one.title for one in compress(samples, seen)]
    say(f"  Left out {count(len(names), 'image')} that a model has trained on, near-copies included: {some(names)}.")
    return [one for one, is_seen in zip(samples, seen, strict=True) if not is_seen]


class SideBySide(ExitStack):
    """The data is read once, for the model with the most classes. Labels of a class that any model lacks count for none."""

    def __init__(
        self, paths: Sequence[Path], data: PathLike | None, split: str | None, options: DataOptions, device: str
    ) -> None:
        super().__init__()
        saved = [locate_model(path) for path in paths]
        on = self.enter_context(
            model_device(next((one for one in paths if not is_onnx(one)), paths[0]), device, shares_work=True)
        )
        predictors = [open_model(model.path, on, ModelOptions()).predictor for model in saved]
        overlapping = [path for path, one in zip(paths, predictors, strict=True) if one.config.classes.overlap]
        if 0 < len(overlapping) < len(paths):
            raise MaskwrightError(
                f"Only some of these models have classes that overlap: {some(overlapping)}. The others learned other "
                "labels, so `compare` cannot pair them. Score each with `maskwright evaluate`."
            )
        lead = max(reversed(range(len(paths))), key=lambda place: len(predictors[place].config.classes))
        catalog = read_for_model(predictors[lead].config, saved[lead].record, data, options)
        self.classes, self._lead, self._paths = catalog.classes, lead, paths
        self._samples = _without_predictions(
            samples_of(catalog, split or (held_out_split(catalog) if data is None else "all"))
        )
        if data is None:
            say(f"All are scored on the {self._samples[0].split} images of {paths[lead]}.")

        matches = [same_classes(self.classes, predictor.config.classes) for predictor in predictors]
        common = [index for index in range(len(self.classes)) if all(index in own for own in matches)]
        common = [index for index in common if index not in catalog.unscored]
        if not common:
            raise MaskwrightError(f"These models share no class: {some(paths)}. Classes are matched by their names.")
        names = {fold(name): name for predictor in predictors for name in predictor.config.classes.names}
        shared = {
            fold(one.config.classes.names[own[index]])
            for one, own in zip(predictors, matches, strict=True)
            for index in common
        }
        self.unshared = [name for key, name in names.items() if key not in shared]
        self.shown = self.classes
        """With the classes of the other models too."""
        for its in (predictor.config.classes for predictor in predictors):
            known = same_classes(self.shown, its).values()
            added = [item.replace(color="#000000") for index, item in enumerate(its.items) if index not in known]
            self.shown = self.shown.replace(items=(*self.shown.items, *added))
        self.shared = [[own[index] for index in common] for own in matches]
        """Each model's indices of those."""

        self._models: list[_Model] = []
        for model, predictor, own in zip(saved, predictors, matches, strict=True):
            path = model.path if model.record is None else self._before_refit(model.path, model.record)
            if path != model.path:
                predictor = open_model(path, on, ModelOptions()).predictor
            its = predictor.config.classes
            classes = _reading_only(self.classes, {index: own[index] for index in common}, its)
            scored = (index for index in range(len(self.classes)) if index not in catalog.unscored)
            every = _reading_only(self.classes, {index: own.get(index, its.background) for index in scored}, its)
            self._models.append(_Model(path, model.record, predictor, replace(catalog, classes=classes), every))
        self._samples = _without_trained(self._samples, catalog, [model.path for model in self._models])

    def _before_refit(self, path: Path, record: DataRecord) -> Path:
        """A run's own validation images are scored by its model from before it was refitted on them."""
        own = record.validation_digests()
        is_own = all(sample.side or sample.digest in own for sample in self._samples)
        return before_refit(path) if is_own else path

    def scores(self) -> Iterator[tuple[Scores, ImageScores, ImageScores]]:
        """With the counts on the labels of the shared classes, and on all labels."""
        for named, (path, record, predictor, catalog, reading_all) in zip(self._paths, self._models, strict=True):
            counted = on_all = count_samples(predictor, self._samples, catalog.classes, warn=False)
            predictor.print_warnings(f"{named}: ", self._samples)
            if reading_all != catalog.classes:
                on_all = count_samples(predictor, self._samples, reading_all, warn=False)
            scores = described(on_all.scores(), path, self._samples, replace(catalog, classes=self.classes), record)
            yield scores, counted.by_image(), on_all.by_image()

    def examples(self, names: Collection[str]) -> dict[str, list[dict[str, np.ndarray]]]:
        """For each of these images, each model's small layers, with indices of `shown`."""
        chosen: list[Sample] = [one for one in self._samples if one.name in names or one.side]
        found: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in names}
        for _, _, predictor, catalog, reading_all in self._models:
            counted = count_samples(predictor, chosen, reading_all, report_of=chosen, warn=False)
            for name, layers in counted.examples.items():
                found.get(name, []).append(
                    layers | {key: self._as_shown(layers[key], catalog.classes) for key in ("truth", "predicted")}
                )
        return {
            name: [one | {"truth": layers[self._lead]["truth"]} for one in layers]
            for name, layers in found.items()
            if len(layers) == len(self._models)
        }

    def _as_shown(self, layer: np.ndarray, classes: Classes) -> np.ndarray:
        own = same_classes(self.shown, classes)
        if classes.overlap:
            lacking = class_mask(layer, 0).clip(max=0)
            masks = [class_mask(layer, own[index]) if index in own else lacking for index in range(len(self.shown))]
            return as_layer(np.stack(masks))
        back = np.full(len(classes) + 1, IGNORE)
        back[list(own.values())] = list(own)
        return back[layer]


def _reading_only(data: Classes, indices: dict[int, int], model: Classes) -> Classes:
    """The model's classes, with a table that reads the data's labels as these of them, and all others as no label.

    Where classes overlap, the others are dropped from each pixel, which stays labelled for the rest.
    """
    if data.combinations is not None:
        kept = ({indices.get(index, IGNORE) for index in members} - {IGNORE} for members in data.combinations)
        return data.replace(items=model.items, combinations=tuple(tuple(sorted(members)) for members in kept))
    return data.replace(
        items=model.items, table={code: indices.get(index, IGNORE) for code, index in data.table.items()}
    )
