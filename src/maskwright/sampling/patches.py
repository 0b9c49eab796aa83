"""Augmented patches of volumes, for a 3-D network. Like a crop, each is a pure function of the seed and its position."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from maskwright.sampling.augmentation import random_pose, relight
from maskwright.sampling.batch import Batch
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.volumes import Prepared
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment, ModelSpec
from maskwright.schema.sample import Sample
from maskwright.schema.volume import NEAR_CUBIC, Shape3

_MARGIN = 0.4
"""Of a patch's side, how near its centre comes to the edge."""
_JITTER = 0.3
"""Of a patch's side, how far its centre may be from the voxel that it aims at."""
_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))


class Patches:
    def __init__(
        self,
        samples: Sequence[Sample],
        store: PixelStore,
        model: ModelSpec,
        augment: Augment,
        size: Shape3,
        seed: tuple[int, ...],
    ) -> None:
        assert model.volume is not None
        self._with_depths = model.objects
        self._samples = [sample for sample in samples if sample.pixels.any()]
        self._store, self._augment, self._seed = store, augment, seed
        self._size, self._spacing = np.array(size), np.array(model.volume.spacing)
        self._has_class = np.stack([sample.pixels for sample in self._samples]) > 0

        totals = np.sum([sample.pixels for sample in self._samples], axis=0)
        self._aimed_classes = np.flatnonzero(totals)
        labelled_share = totals.sum() / sum(np.prod(sample.scan.shape) for sample in self._samples if sample.scan)
        self._aimed_share = augment.rare if labelled_share > 0.5 else 1.0
        if labelled_share > 0.5 and len(self._aimed_classes) > 1:  # Any other patch shows the largest class.
            self._aimed_classes = self._aimed_classes[self._aimed_classes != totals.argmax()]

    def batch(self, positions: Sequence[int]) -> Batch:
        parts = zip(*map(self.patch, positions), strict=True)
        voxels, labels, *depths = (torch.from_numpy(np.stack(part)) for part in parts)
        return Batch(labels=labels, pixels=voxels.movedim(-1, 1), depths=depths[0] if depths else None)

    def patch(self, position: int) -> tuple[np.ndarray, ...]:
        """float32 [slices, rows, columns, bands], its labels, and its depths for a model that learns objects."""
        rng = np.random.default_rng([*self._seed, position])
        volume, centre = self._choose(rng)
        linear = self._pose(rng)
        voxels, labels = self._posed(volume, centre, linear)

        bands = voxels.shape[3]
        voxels = relight(voxels, self._augment.light, np.zeros(bands), np.ones(bands), rng)
        if self._with_depths:
            whole = volume.depths if volume.depths.size else np.zeros(volume.labels.shape, np.uint8)
            depths, _ = self._posed(volume._replace(voxels=whole[..., None]), centre, linear)
            return voxels, labels, depths[..., 0].astype(np.uint8)
        return self._store.custom(voxels, labels, rng) if self._store.custom else (voxels, labels)

    def _posed(self, volume: Prepared, centre: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.array_equal(np.abs(linear), np.eye(3)):
            return _warped(volume, centre, linear, self._size)
        flipped = tuple(np.flatnonzero(linear.diagonal() < 0).tolist())
        voxels, labels = cut(volume, centre - self._size / 2, self._size)
        return np.flip(voxels, flipped), np.flip(labels, flipped)

    def _choose(self, rng: np.random.Generator) -> tuple[Prepared, np.ndarray]:
        """A volume and a point in it: anywhere, or near a voxel of a class drawn evenly among the classes."""
        wanted = rng.choice(self._aimed_classes) if rng.random() < self._aimed_share else None
        candidates = np.arange(len(self._samples)) if wanted is None else np.flatnonzero(self._has_class[:, wanted])
        volume = self._store.volume(self._samples[rng.choice(candidates)])

        shape = np.array(volume.labels.shape)
        least = np.minimum(_MARGIN * self._size, shape / 2 - (0.5 - _MARGIN) * np.minimum(self._size, shape))
        points = volume.points[volume.points[:, 0] == wanted, 1:]
        if not len(points):
            return volume, rng.uniform(least, shape - least)
        centre = rng.choice(points) + rng.uniform(-_JITTER, _JITTER, 3) * self._size
        is_inside = (least <= centre) & (centre <= shape - least)
        nearest = rng.uniform(0, 2 * (0.5 - _MARGIN), 3) * np.minimum(self._size, shape)
        return volume, np.where(is_inside, centre, np.where(centre < least, least + nearest, shape - least - nearest))

    def _pose(self, rng: np.random.Generator) -> np.ndarray:
        """From a patch's voxels to the volume's. Slices are posed as pictures are, and near-cubic voxels tilt too."""
        in_plane = random_pose(self._augment, rng)[::-1, ::-1]
        linear = np.eye(3)
        linear[1:, 1:] = in_plane
        if np.array_equal(in_plane, in_plane.round()):
            if self._augment.turn and self._augment.mirror and rng.random() < 0.5:
                linear[0, 0] = -1
        elif self._spacing.max() <= NEAR_CUBIC * self._spacing.min():
            linear[0, 0] = np.sqrt(abs(np.linalg.det(in_plane)))
            for axis in (1, 2):
                linear = linear @ _rotation(axis, np.radians(self._augment.tilt) * rng.uniform(-1, 1))
        return linear * self._spacing / self._spacing[:, None]


def _rotation(axis: int, angle: float) -> np.ndarray:
    """In the plane of the slices' axis and this one."""
    matrix = np.eye(3)
    matrix[np.ix_((0, axis), (0, axis))] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    return matrix


def cut(volume: Prepared, start: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """float32 voxels and labels of a box. Outside the volume they are 0, and there is no label."""
    start = start.round().astype(int)
    low, high = start.clip(0, volume.labels.shape), (start + size).clip(0, volume.labels.shape)
    source, target = tuple(map(slice, low, high)), tuple(map(slice, low - start, high - start))

    voxels = torch.zeros(*size, volume.voxels.shape[3])
    voxels[target] = torch.from_numpy(volume.voxels[source].copy())  # torch widens float16 faster than NumPy does.
    labels = np.full(size, IGNORE, np.int16)
    labels[target] = volume.labels[source]
    return voxels.numpy(), labels


def _warped(
    volume: Prepared, centre: np.ndarray, linear: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    reach = np.ceil(np.abs(_CORNERS * size @ linear.T).max(0)).astype(int) + 1
    voxels, labels = cut(volume, centre.round() - reach, 2 * reach)

    # torch counts from -1 to 1 over each side, and lists the columns first.
    steps = torch.tensor((linear / reach[:, None])[::-1].T.copy(), dtype=torch.float32)
    slices, rows, columns = (
        (torch.arange(side)[:, None] + 0.5 - side / 2) * step for side, step in zip(size, steps, strict=True)
    )
    grid = (slices[:, None, None] + rows[:, None] + columns)[None]

    moved = F.grid_sample(torch.from_numpy(voxels).movedim(3, 0)[None], grid, align_corners=False)
    nearest = F.grid_sample(torch.from_numpy(labels).float()[None, None], grid, "nearest", align_corners=False)
    return moved[0].movedim(0, 3).numpy(), nearest[0, 0].to(torch.int16).numpy()
