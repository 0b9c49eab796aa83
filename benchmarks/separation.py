"""Ways to tell apart objects that touch: object F1 on validation images, with one network and number of steps.

python benchmarks/separation.py DATA
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from object_sets import Pair, crowd, ring, worm
from PIL import Image
from scipy import ndimage
from sets import nuclei
from skimage import measure, segmentation

from maskwright.inference.watershed import InstanceFinder
from maskwright.io.raster import ArrayRaster
from maskwright.models.families.base import hidden_matrices
from maskwright.models.networks.detail import Detail
from maskwright.models.targets import LEVELS, distance_loss, distance_map
from maskwright.scoring.matching import InstanceMatcher, Numbers
from maskwright.training.optimizers import Muon

STEPS, BATCH, CROP, RATE = 700, 8, 64, 1.5e-2
OFFSET_UNIT = 10
MIN_VOTES = 15
MIN_SEED = 8


class Way(NamedTuple):
    target: Callable[[np.ndarray], np.ndarray]
    """From a numbered mask to [channels, y, x]."""
    loss: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    """Of the outputs, the target, and what is inside objects."""
    part: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From what is inside and the outputs to a numbered mask."""


def grown(seeds: np.ndarray, inside: np.ndarray) -> np.ndarray:
    seeds = seeds * (np.bincount(seeds.ravel())[seeds] >= MIN_SEED)
    return segmentation.watershed(np.zeros(inside.shape), seeds, mask=inside)


def offsets_of(numbers: np.ndarray) -> np.ndarray:
    places = np.indices(numbers.shape)
    sizes = np.bincount(numbers.ravel()).clip(min=1)
    centres = np.stack([np.bincount(numbers.ravel(), along.ravel()) / sizes for along in places])
    return (centres[:, numbers] - places) * (numbers > 0) / OFFSET_UNIT


def by_votes(inside: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each pixel joins the nearest place that many pixels point to."""
    aims = (np.indices(inside.shape) + OFFSET_UNIT * offsets).round().astype(int)
    rows, columns = (aim[inside].clip(0, side - 1) for aim, side in zip(aims, inside.shape, strict=True))
    votes = np.zeros(inside.shape)
    np.add.at(votes, (rows, columns), 1)
    centres = measure.label(9 * ndimage.uniform_filter(votes, 3) >= MIN_VOTES)
    nearest = ndimage.distance_transform_edt(centres == 0, return_distances=False, return_indices=True)
    numbers = np.zeros(inside.shape, int)
    numbers[inside] = centres[tuple(nearest)][rows, columns]
    return numbers


def by_depth(inside: np.ndarray, logits: np.ndarray) -> np.ndarray:
    image = ArrayRaster(inside.view(np.uint8))
    with InstanceFinder(image, background=0) as finder:
        finder.add(image.whole, inside, (LEVELS * torch.tensor(logits[0]).sigmoid()).round().numpy())
        finder.find()
        return np.concatenate([numbers for *_, numbers in finder.strips()])


WAYS = {
    "A border class": Way(
        lambda numbers: segmentation.find_boundaries(numbers)[None],
        lambda logits, border, _: 4 * F.binary_cross_entropy_with_logits(logits, border),
        lambda inside, logits: grown(measure.label(inside & (logits[0] < 0)), inside),
    ),
    "Offsets to the centre": Way(
        offsets_of,
        lambda found, offsets, inside: ((found - offsets).abs().sum(1) * inside).sum() / inside.sum().clamp(min=1),
        by_votes,
    ),
    "Depth": Way(
        lambda numbers: distance_map(numbers)[None],
        lambda logits, depths, inside: 4 * distance_loss(logits[:, 0], depths[:, 0], inside),
        by_depth,
    ),
}


def as_input(image: np.ndarray) -> torch.Tensor:
    return (torch.tensor(image).permute(2, 0, 1) - 50.0) / 60


def trained(way: Way, pairs: list[Pair]) -> Detail:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    stacks = [
        torch.cat([as_input(image), torch.tensor(numbers > 0)[None], torch.tensor(way.target(numbers))]).float()
        for image, numbers in pairs
    ]
    network = Detail(3, len(stacks[0]) - 2, (16, 32, 64, 96)).to(memory_format=torch.channels_last)
    hidden = hidden_matrices(network, besides=("stem", "out"))
    groups = [{"params": [one for one in network.parameters() if (one in hidden) == side]} for side in (True, False)]
    optimizer = Muon([groups[0] | {"orthogonal": True}, groups[1]], lr=RATE)
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = RATE * min((step + 1) / 20, 1, 1.4 * (1 - step / STEPS))
        crops = []
        for index in rng.integers(len(stacks), size=BATCH):
            top, left = rng.integers(np.array(stacks[index].shape[1:]) - CROP)
            crops.append(stacks[index][:, top : top + CROP, left : left + CROP])
        batch = torch.stack(crops)
        outputs, inside = network(batch[:, :3].contiguous(memory_format=torch.channels_last)), batch[:, 3].long()
        optimizer.zero_grad()
        (F.cross_entropy(outputs[:, :2], inside) + way.loss(outputs[:, 2:], batch[:, 4:], inside)).backward()
        optimizer.step()
    return network.eval()


def f1(truths: list[np.ndarray], found: list[np.ndarray]) -> float:
    counts = []
    for both in zip(truths, found, strict=True):
        matcher = InstanceMatcher()
        matcher.add(*(Numbers(numbers, (numbers > 0).astype(np.int16)) for numbers in both))
        counts.append(matcher.match().counts())
    return 2 * sum(one.matched for one in counts) / sum(one.true + one.predicted for one in counts)


def training_nuclei(data: Path) -> list[Pair]:
    pairs, found = [], nuclei(data)
    for path in sorted((data / found.folder).glob("*/*/images/*")):
        if found.part(path.relative_to(data / found.folder)) == "train":
            image = np.array(Image.open(path).convert("RGB"))
            numbers = np.zeros(image.shape[:2], np.int32)
            for number, mask in enumerate(sorted(path.parents[1].glob("masks/*")), 1):
                numbers[np.array(Image.open(mask)) > 0] = number
            pairs.append((image, numbers))
    return pairs


def main(data: Path) -> None:
    sets = {"Nuclei": training_nuclei(data)}
    sets |= {name: [crowd(draw, seed) for seed in range(150)] for name, draw in (("Worms", worm), ("Rings", ring))}
    print(f"| Set | {' | '.join(WAYS)} | Connected regions |\n|---|---|---|---|---|")
    for name, pairs in sets.items():
        images, truths = map(list, zip(*pairs[::5], strict=True))
        scores = []
        for way in WAYS.values():
            network = trained(way, [pair for index, pair in enumerate(pairs) if index % 5])
            with torch.no_grad():
                outputs = [network(as_input(image)[None])[0].numpy() for image in images]
            scores.append(f1(truths, [way.part(one[1] > one[0], one[2:]) for one in outputs]))
        scores.append(f1(truths, [measure.label(one[1] > one[0]) for one in outputs]))
        print(f"| {name} | {' | '.join(f'{100 * score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
