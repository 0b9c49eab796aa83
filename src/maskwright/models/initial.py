"""`--init`: starting from the weights of a run, a checkpoint or someone else's state dict."""

import copy
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from maskwright import kit
from maskwright.errors import FileError, count, some
from maskwright.models.segmenter import Segmenter, find_model
from maskwright.models.standard import Standard
from maskwright.runs.folder import Run
from maskwright.schema.card import Card
from maskwright.support.console import say

_CLASS_LAYERS = (
    "head.mlp.3.",
    "head.queries",
    "detail.context.",
    "detail.out.",
    "network.out.",
    "network.net.segmentation_head.",
)


@dataclass(frozen=True)
class Initial:
    weights: Path
    card: Card | None
    """None for a file that Maskwright's training did not write."""

    @classmethod
    def find(cls, path: Path) -> "Initial":
        """Of an unfinished run, the last sound checkpoint is taken."""
        run = Run(path)
        if not run.model.exists() and run.checkpoints.is_dir():
            path = kit.Checkpoints(run.checkpoints).restore({}).path or path
        if path.is_dir() or (path.name == "model.safetensors" and path.with_suffix(".json").is_file()):
            folder = find_model(path if path.is_dir() else path.parent)
            return cls(folder / "model.safetensors", Card.in_folder(folder))
        card = kit.restore(path, {}).values.get("card")
        return cls(path, Card.model_validate(card) if isinstance(card, dict) else None)

    def load_into(self, model: Segmenter) -> None:
        """Load all that fits. The layers that score classes start afresh if the classes are others."""
        fresh = copy.deepcopy(model.state_dict())
        part = model if self.card else max(_namings(model), key=self._share_that_fits)
        if self._share_that_fits(part) < (1e-9 if self.card else 0.5):
            raise FileError(
                self.weights, "does not fit this model. Name the architecture that it was saved from with --model."
            )
        unfit = kit.restore(self.weights, {"model": part}, log=None).mismatches.get("model")
        missing = [*unfit.missing, *unfit.misshapen] if unfit else []
        if self.card and self.card.model.pretrained:  # A checkpoint leaves out an encoder that never changed.
            missing = [key for key in missing if not key.startswith("encoder.")]
        say(f"Starting from {self.weights}.")
        if self.card and self.card.classes.names != model.card.classes.names:
            head = {key: value for key, value in fresh.items() if key.startswith(_class_layers(model))}
            model.load_state_dict(head, strict=False)
            missing = [key for key in missing if key not in head]
            say(f"  Its classes are others ({some(self.card.classes.names)}), so only the head is replaced.")
        if missing:
            say(
                f"  Not in it, or of another shape, and so replaced: {count(len(missing), 'tensor')} ({some(missing)})."
            )
        if unfit and unfit.unexpected:
            say(f"  Not used: {count(len(unfit.unexpected), 'tensor')} ({some(unfit.unexpected)}).")

    def _share_that_fits(self, part: nn.Module) -> float:
        try:
            unfit = kit.restore(self.weights, {"model": copy.deepcopy(part)}, log=None).mismatches.get("model")
        except FileError:
            return 0.0
        keys = len(part.state_dict())
        fitting = keys - (len(unfit.missing) + len(unfit.misshapen) if unfit else 0)
        return 2 * fitting / (2 * keys + (len(unfit.unexpected) if unfit else 0))


def _class_layers(model: Segmenter) -> tuple[str, ...]:
    """In a user's module, the last layer with an output for each class."""
    if model.card.model.head != "custom":
        return _CLASS_LAYERS
    weights = [
        key for key, value in model.named_parameters() if value.ndim > 1 and len(model.card.classes) in value.shape[:2]
    ]
    return tuple(key.rpartition(".")[0] + "." for key in weights[-1:])


def _namings(model: Segmenter) -> list[nn.Module]:
    """The model and its parts, under the keys that smp, timm, Lightning and users' own loops would have saved."""
    parts: list[nn.Module | None] = [model, model.network, model.detail, model.encoder and model.encoder.vit]
    if isinstance(model.network, Standard):
        net = model.network.net
        parts += [net, net.encoder.model, nn.ModuleDict({**dict(net.named_children()), "encoder": net.encoder.model})]
    found = [part for part in parts if part is not None]
    return [*found, *(nn.ModuleDict({"model": part}) for part in found)]
