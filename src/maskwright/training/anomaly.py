"""Fitting an anomaly detector: a memory bank of the tokens of good images, and a threshold from held-out ones."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, zip_longest
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.data.splits.groups import group_numbers
from maskwright.data.splits.holdout import shuffled_groups
from maskwright.errors import MaskwrightError, count, some
from maskwright.models.networks.memory_bank import MemoryBank, anomaly_map, squared_distances
from maskwright.models.segmenter import Segmenter
from maskwright.planning.anomaly import AFTER_ENCODING
from maskwright.planning.inputs import usable
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Plan
from maskwright.schema.run_folder import Run
from maskwright.schema.sample import Sample
from maskwright.support.cache import ArrayCache
from maskwright.support.console import command_line, say
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.store import PixelStore, in_tiles, whole_blocks
from maskwright.training.token_pool import label_points
from maskwright.training.views import View

_FALSE_ALARM_RATE = 0.2
"""At most: a bank that lacks some images overstates distances. And a missed defect costs more than a second look."""
_MIN_IMAGES = 2
_MIN_GROUPS = 5
_IMAGES_PER_TWIN = 6
_MAX_TWINS = 6
_ROUNDS = 4
_CANDIDATES_PER_ENTRY = 12
_MAX_HELD_OUT_TOKENS = 400_000
_CHUNK = 1024
_SUSPICIOUS = 1.25
"""Times the threshold."""


class _Image(NamedTuple):
    sample: Sample
    tiles: list[Tensor]
    """The embedded tokens of each, without those that have no label."""


@torch.no_grad()
def fit_memory_bank(
    run: Run, model: Segmenter, catalog: Catalog, plan: Plan, elapsed: Callable[[], float] | None
) -> Plan:
    """Saves the model, and gives the plan with as many steps as there was time for images. Every process must call."""
    head, cache = cast(MemoryBank, model.eval().head), ArrayCache()
    pixels, features = PixelStore(catalog, cache), FeatureStore(model, cache, plan.precision)
    good = [sample for sample in catalog.split("train") if sample.pixels[0] and not sample.has_anomaly]
    samples = list(filter(None, chain(*zip_longest(*shuffled_groups(good)))))[: plan.steps]
    if len(samples) < _MIN_IMAGES:
        raise MaskwrightError(f"--anomaly needs {_MIN_IMAGES} good images beside any that are held out. Add more.")

    views = [list(map(View, in_tiles(whole_blocks([one]), plan.model.tile, plan.model.overlap))) for one in samples]
    ends = list(accumulate(map(len, views)))
    deadline = math.inf
    if elapsed and plan.seconds:
        deadline = elapsed() + (usable(plan.seconds) - elapsed()) / (1 + AFTER_ENCODING)

    def is_enough(done: int) -> bool:
        return elapsed is not None and done >= ends[_MIN_IMAGES - 1] and elapsed() > deadline

    try:
        encoded = len(features.fill(chain(*views), pixels, ends[-1], is_enough))
    except KeyboardInterrupt:
        say(f"The features so far are cached. To resume: {command_line('resume', run.to_resume)}")
        raise
    number = sum(end <= encoded for end in ends)
    plan = plan.with_stage(plan.stages[0].replace(steps=number))
    if number < len(samples):
        say(f"  warning: The time sufficed for {number:,} of {len(good):,} good images. A longer --time uses more.")

    def embedded(view: View) -> Tensor:
        values, labels = view.read(pixels)
        tokens = features.tokens(values)
        points = torch.tensor(label_points(labels, (tokens.shape[0], tokens.shape[1])))
        return head.embed(tokens.flatten(0, 1)[(points != IGNORE).flatten(1).any(1)].to(model.device)).half()

    def fit() -> None:
        images = [_Image(one, list(map(embedded, own))) for one, own in zip(samples[:number], views, strict=False)]
        _fit(head, sorted(images, key=lambda image: image.sample.name), torch.Generator().manual_seed(plan.seed))
        plan.save(run.plan)
        model.save(run.model)

    kit.on_first(fit)
    return plan


def _fit(head: MemoryBank, images: Sequence[_Image], generator: torch.Generator) -> None:
    groups = group_numbers([image.sample for image in images], _MIN_GROUPS)
    tokens = torch.cat([tile for image in images for tile in image.tiles])
    sizes = [sum(map(len, image.tiles)) for image in images]
    chosen = _coreset(tokens, len(head.bank), generator)
    head.bank.copy_(tokens[chosen])
    owners = torch.tensor(np.repeat(range(len(images)), sizes))[chosen].to(tokens.device)
    are_related = torch.tensor(groups[:, None] == groups).to(tokens.device)

    scores = {}
    for index in range(0, len(images), math.ceil(len(tokens) / _MAX_HELD_OUT_TOKENS)):
        scores[images[index].sample.name] = max(
            _held_out_score(tile, head.bank, owners, are_related[index]) for tile in images[index].tiles
        )
    # Of n held-out scores, a further one exceeds the k-th lowest with a probability of 1 - k / (n + 1).
    rank = min(math.ceil((len(scores) + 1) * (1 - _FALSE_ALARM_RATE)), len(scores))
    threshold = sorted(scores.values())[rank - 1]
    head.threshold.fill_(threshold)
    say(
        f"Threshold set by leave-one-out on {count(len(scores), 'good image')}. "
        f"Expect false alarms on up to about {1 - rank / (len(scores) + 1):.0%} of such images."
    )
    suspects = [name for name, score in scores.items() if score > _SUSPICIOUS * threshold]
    if suspects:
        say(f"  warning: These good images are outliers. A defect in one is learned as good. [{some(suspects, 2)}]")


def _held_out_score(tile: Tensor, bank: Tensor, owners: Tensor, is_related: Tensor) -> float:
    """Without the images that are most like it either, which may show the same part under another name.

    Those of its group count among them: to leave out yet another part would raise the threshold, and miss defects.
    """
    squared = squared_distances(tile.float(), bank)
    by_image = squared.new_full((len(tile), len(is_related)), torch.inf)
    by_image.scatter_reduce_(1, owners.expand_as(squared), squared, "amin")
    by_image[:, is_related] = torch.inf
    votes = by_image.argmin(1).bincount(minlength=len(is_related))
    twins = min(int((~is_related).sum()) // _IMAGES_PER_TWIN, _MAX_TWINS) - (int(is_related.sum()) - 1)
    by_image[:, votes.topk(max(twins, 0)).indices] = torch.inf
    return float(anomaly_map(by_image.amin(1)[None]).nan_to_num(posinf=0).max()) if len(tile) else 0.0


def _nearest(points: Tensor, others: Tensor) -> Tensor:
    """Squared distances."""
    others = others.float()
    return torch.cat([squared_distances(part.float(), others).amin(1) for part in points.split(_CHUNK)])


def _coreset(tokens: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """The indices of `size` tokens: half at random, and the rest where those leave gaps, as in k-means++."""
    candidates = torch.randperm(len(tokens), generator=generator)[: _CANDIDATES_PER_ENTRY * size]
    if len(candidates) <= size:
        return candidates.repeat(math.ceil(size / len(candidates)))[:size]
    chosen, points = [torch.arange(size - size // 2)], tokens[candidates]
    squared = torch.full((len(points),), torch.inf)
    for number in map(len, torch.arange(size // 2).chunk(_ROUNDS)):
        squared = squared.minimum(_nearest(points, points[chosen[-1]]).cpu())
        chosen.append(torch.multinomial(squared.square() + torch.finfo().tiny, number, generator=generator))
    return candidates[torch.cat(chosen)]
