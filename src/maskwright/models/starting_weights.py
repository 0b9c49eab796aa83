"""`--init`: starting from the weights of a run, a checkpoint or someone else's state dict."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor, nn

from maskwright import kit
from maskwright.errors import FileError, count, some
from maskwright.models.backends import WithoutRandomWeights
from maskwright.models.hub import find_model
from maskwright.models.segmenter import Segmenter
from maskwright.schema.classes import same_classes
from maskwright.schema.model_config import WEIGHTS_FILE, ModelConfig
from maskwright.schema.run_folder import Run, is_saved
from maskwright.support.console import say

_MIN_FIT = 0.5
"""A file without a config, of which a smaller fraction fits, is from another architecture."""


class _Mismatch(NamedTuple):
    missing: list[str]
    """The keys that the file lacks, or has in another shape."""
    unused: list[str]


@dataclass(frozen=True)
class StartingWeights:
    file: Path
    config: ModelConfig | None
    """None for a file that Maskwright's training did not write."""

    @classmethod
    def find(cls, path: Path) -> Self:
        """Of an unfinished run, the last sound checkpoint is taken."""
        run = Run(path)
        if not is_saved(run.model) and run.checkpoints.is_dir():
            path = kit.Checkpoints(run.checkpoints).restore({}).path or path
        if path.name == WEIGHTS_FILE and path.with_suffix(".json").is_file():
            path = path.parent
        if path.is_dir():
            folder = find_model(path)
            return cls(folder / WEIGHTS_FILE, ModelConfig.in_folder(folder))
        config = kit.restore(path, {}).values.get("card")
        return cls(path, ModelConfig.model_validate(config) if isinstance(config, dict) else None)

    def with_normalisation(self, config: ModelConfig) -> ModelConfig:
        """`config` with the mean and std that these weights trained with, if those are known."""
        if self.config is None:
            return config
        was, now = self.config.bands, config.bands
        renamed = was.chosen_names and now.chosen_names and was.chosen_names != now.chosen_names
        if len(was.chosen) != len(now.chosen) or was.dtype != now.dtype or renamed:
            raise FileError(self.file, f"reads {was}, and the data has {now}. Choose the same with --bands.")
        return config.replace(mean=self.config.mean, std=self.config.std)

    def load_into(self, model: Segmenter) -> None:
        """Load all that fits. If the classes are others, only what scores the new ones starts afresh."""
        fresh = copy.deepcopy(model.state_dict())
        missing, unused = self._restore(self._part_that_fits(model))
        say(f"Starting from {self.file}.")
        if self.config and self.config.model.pretrained:
            left_out = tuple(f"{part}." for part in model.family.reloadable_parts)
            missing = [key for key in missing if not key.startswith(left_out)]
        if self.config and self.config.classes.names != model.config.classes.names:
            class_layers = model.family.class_layers(model)
            replaced = {key: value for key, value in fresh.items() if key.startswith(class_layers)}
            kept = self._keep_known_classes(model, self.config, replaced)
            model.load_state_dict(replaced, strict=False)
            missing = [key for key in missing if key not in replaced]
            new = [name for index, name in enumerate(model.config.classes.names) if index not in kept]
            afresh = f"New, and learned from scratch: {some(new)}." if new else "Each keeps what it has learned."
            say(f"  Its classes were {some(self.config.classes.names)}. {afresh}")
        if missing:
            tensors = count(len(missing), "tensor")
            say(f"  Not in it, or of another shape, and so replaced: {tensors} ({some(missing)}).")
        if unused:
            say(f"  Not used: {count(len(unused), 'tensor')} ({some(unused)}).")

    def _keep_known_classes(self, model: Segmenter, was: ModelConfig, fresh: dict[str, Tensor]) -> set[int]:
        """Copy their entries of the stored class layers into `fresh`. Gives their indices in the model."""
        if all(model.family.class_axis(key) is None for key in fresh):
            return set()
        with WithoutRandomWeights():
            old = Segmenter(was)
        kit.restore(self.file, {"model": old}, log=None)
        places, stored = same_classes(model.config.classes, was.classes), old.state_dict()
        new_classes, old_classes = len(model.config.classes), len(was.classes)
        for key, values in fresh.items():
            axis = model.family.class_axis(key)
            if axis is None or key not in stored:
                continue
            new, known = values.movedim(axis, 0), stored[key].movedim(axis, 0)
            has_extras = key.startswith(model.family.class_layers(model)[-1])
            runs = (model.target.channels, old.target.channels) if has_extras else (new_classes, old_classes)
            new, known = new.unflatten(0, (runs[0], -1)), known.unflatten(0, (runs[1], -1))
            extras = zip(range(new_classes, runs[0]), range(old_classes, runs[1]), strict=False)
            for index, place in (*places.items(), *extras) if new.shape[1:] == known.shape[1:] else ():
                new[index] = known[place]
        return set(places)

    def _part_that_fits(self, model: Segmenter) -> nn.Module:
        """Our own files have the whole model's keys. Another's may have those of any of its namings."""
        part: nn.Module = model
        if self.config:
            fits = self._fraction_that_fits(part) > 0
        else:
            part = max(_namings(model), key=self._fraction_that_fits)
            fits = self._fraction_that_fits(part) >= _MIN_FIT
        if not fits:
            raise FileError(
                self.file, "does not fit this model. Name the architecture that it was saved from with --model."
            )
        return part

    def _fraction_that_fits(self, part: nn.Module) -> float:
        """Of the part's keys. A key of the file that is not used counts as half a miss."""
        try:
            missing, unused = self._restore(copy.deepcopy(part))
        except FileError:
            return 0.0
        keys = len(part.state_dict())
        return (keys - len(missing)) / (keys + len(unused) / 2)

    def _restore(self, part: nn.Module) -> _Mismatch:
        found = kit.restore(self.file, {"model": part}, log=None).mismatches.get("model")
        if not found:
            return _Mismatch(missing=[], unused=[])
        return _Mismatch(missing=[*found.missing, *found.misshapen], unused=list(found.unexpected))


def _namings(model: Segmenter) -> list[nn.Module]:
    """The model and its parts, under the keys that smp, timm, Lightning and users' own loops would have saved."""
    parts = [model, *model.family.namings(model)]
    as_lightning_saves = [nn.ModuleDict({"model": part}) for part in parts]
    return [*parts, *as_lightning_saves]
