"""The sources of crops, and the order and the rate in which they arrive in the pixel pool.

A set that fits the pool arrives once. A larger one streams through it, and the oldest arrivals give way. What the pool
holds for a crop depends only on the seed and on the crop's position, and so not on the device or the workers.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.models.backends import room_for_data
from maskwright.models.targets import target_of
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.sample import Sample
from maskwright.support.threads import in_threads, raising
from maskwright.training.balance import Balance
from maskwright.training.store import Decoded, PixelStore, Region, class_counts, counted_area, points_in, whole_blocks

POOL_BYTES = 768 << 20
_MIN_PIECES = 64
"""Of a source that would take more than one part in so many of the pool, only boxes are kept."""
_MAX_BOXES = 8
_MIN_BOX = 1.5
"""Times the side of a crop."""
_MAX_ARRIVALS = 2048
"""More images stream even if they fit, or else a short run would spend its time on opening them."""
_COPIES_IN_DECODING = 2
_REUSE = 2
"""Crops cover each streamed pixel so often."""
_MIN_CROPS = 8
"""For each arrival, since opening files costs as much for a small image."""
_LARGE_BATCH = 64
"""Every process decodes all arrivals, so a larger batch brings no more of them in a step."""
_JOB_PIXELS = 1 << 20
"""A worker hands over small images together."""
_MAX_JOB_ARRIVALS = 256


@dataclass(frozen=True, slots=True)
class Source:
    """A region to crop from. Its class maps are [*axes, class] of any size, and cover the whole of it."""

    region: Region
    counts: np.ndarray
    """Its pixels by class, which may be an estimate."""
    context: Tensor | None = None
    """A frozen head's log-probabilities."""
    teacher: Tensor | None = None
    """A teacher's probabilities, out of 255."""
    weight: float = 1.0
    """It is drawn as if it were there so many times."""


def pixel_sources(samples: Sequence[Sample], store: PixelStore) -> list[Source]:
    """Each block, with its sample's class counts scaled to its area.

    The blocks of a large image with sparse labels are counted, since most may have none.
    """
    regions = [whole_blocks([sample]) for sample in samples]
    sparse = [
        own
        for own in regions
        if len(own) > 1 and own[0].sample.plane is None and is_sparse([own[0].sample.pixels], own)
    ]
    counted: dict[Region, np.ndarray] = {}
    for own, counts in zip(sparse, raising(in_threads("Counting labels", store.count_labels, sparse)), strict=True):
        counted.update(zip(own, counts, strict=True))
    return [
        Source(one, counted.get(one, one.sample.pixels * (one.block.area / counted_area(one.sample))))
        for one in chain(*regions)
    ]


def is_sparse(counts: Iterable[np.ndarray], regions: Iterable[Region]) -> bool:
    """Whether most pixels have no label, but some have."""
    return 0 < sum(one.sum() for one in counts) < sum(region.window.area for region in regions) / 2


class Summary(NamedTuple):
    """What the host keeps of a decoded source."""

    extent: np.ndarray
    counts: np.ndarray
    points: np.ndarray


class Box(NamedTuple):
    corner: np.ndarray
    extent: np.ndarray
    is_aimed: bool = False


class Loaded(NamedTuple):
    summaries: list[Summary]
    lengths: list[int]
    flats: dict[str, Tensor]
    """[channels, pixels]: so many of each source, one after another. They are the whole of it, or else its boxes."""


class Stream:
    """The order and the rate in which sources arrive, and their decoding. It holds no pixels, and workers get a copy."""

    def __init__(
        self,
        sources: Sequence[Source],
        store: PixelStore,
        config: ModelConfig,
        balance: Balance,
        crop: Sequence[int],
        batch: int,
        seed: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self._regions, self._counts = [one.region for one in sources], np.stack([one.counts for one in sources])
        self._store, self.balance, self._seed = store, balance, seed
        self.areas = np.array([region.window.area for region in self._regions])
        self.is_bytes = config.bands.dtype == "uint8" and not config.model.volume
        pixel_dtype = torch.uint8 if self.is_bytes else torch.float16 if config.model.volume else torch.float32
        self.layers = {"pixels": (config.channels, pixel_dtype), "labels": (1, torch.int16)}
        """The channels and the type of each flat tensor."""
        if target_of(config).has_extra_map:
            self.layers["extra"] = 1, torch.uint8
        self.pixel_bytes = sum(channels * dtype.itemsize for channels, dtype in self.layers.values())
        room, total = POOL_BYTES // self.pixel_bytes, self.areas.sum()
        self.keeps_all = total * self.pixel_bytes <= room_for_data(device, POOL_BYTES)
        """Whether the device has room for every source, so that none is loaded twice."""
        self.factors = np.array([source.weight for source in sources], np.float64)
        """Of each source's weights in the pool."""
        self.arrivals, self.boxes, self.piece_area = len(sources), 1, int(self.areas.max())
        """The pool holds so many arrivals, each in so many pieces of up to this many pixels."""
        self.arrivals_per_crop = 0.0
        self._box: np.ndarray | None = None
        if total > room or len(sources) > _MAX_ARRIVALS:
            self._plan_streaming(room, np.array(crop), batch)

    def _plan_streaming(self, room: int, crop: np.ndarray, batch: int) -> None:
        """A source arrives as often as crops would come from it. Its weights in the pool then count for that much less."""
        chances = self.balance.chances(self.balance.weights(self._counts) * self.factors[:, None]).sum(1)
        self._cumulative = chances.cumsum()
        self.factors = np.divide(self.factors, chances, out=np.zeros_like(chances), where=chances > 0)
        if self.piece_area > room // _MIN_PIECES and self.areas.sum() > room:
            self._box = (crop * max(_MIN_BOX, (room / _MIN_PIECES / crop.prod()) ** (1 / len(crop)))).astype(int)
            self.piece_area = min(self.piece_area, int(self._box.prod()))
            most = min(_MAX_BOXES, max(1, room // self.piece_area // _MAX_BOXES))
            self.boxes = min(math.ceil(chances @ self.areas / self.piece_area), most)
        fitting = room // (self.boxes * self.piece_area) if self.areas.sum() > room else _MAX_ARRIVALS
        self.arrivals = min(max(fitting, 2), _MAX_ARRIVALS)
        kept = self.boxes * chances @ self.areas.clip(max=self.piece_area)
        self.arrivals_per_crop = min(1, _LARGE_BATCH / batch) / max(_REUSE * kept / crop.prod(), _MIN_CROPS)

    def source_of(self, arrival: int) -> int:
        if not self.arrivals_per_crop:
            return arrival
        drawn = np.random.default_rng([*self._seed, 1, arrival]).random() * self._cumulative[-1]
        return int(self._cumulative.searchsorted(drawn, side="right"))

    def boxes_of(self, arrival: int, summary: Summary) -> list[Box]:
        """Each lies around a point of a class or anywhere, as crops do."""
        if self._box is None:
            return [Box(np.zeros_like(summary.extent), summary.extent)]
        rng, size = np.random.default_rng([*self._seed, 2, arrival]), np.minimum(self._box, summary.extent)
        points = summary.points[self.balance.classes[summary.points[:, 0]], 1:]
        boxes = []
        for is_aimed in (rng.random(self.boxes) < self.balance.aimed * bool(len(points))).tolist():
            centre = points[rng.integers(len(points))] if is_aimed else rng.random(len(size)) * summary.extent
            corner = (centre - size / 2).round().astype(int).clip(0, summary.extent - size)
            boxes.append(Box(corner, size, is_aimed and bool((size < summary.extent).any())))
        return boxes

    def jobs(self, arrivals: Iterable[int], asked: set[int]) -> Iterator[list[int]]:
        """The arrivals that need loading, in groups. `asked` collects the sources that the device will keep."""
        job, area = [], 0
        for number, arrival in enumerate(arrivals, 1):
            if (source := self.source_of(arrival)) not in asked:
                job.append(arrival)
                area += self.areas[source]
            if self.keeps_all:
                asked.add(source)
            if area >= _JOB_PIXELS or number % _MAX_JOB_ARRIVALS == 0:
                yield job
                job, area = [], 0
        yield job

    @property
    def job_bytes(self) -> int:
        """At most."""
        largest = int(self.areas.max()) if self.keeps_all else self.piece_area
        return (_JOB_PIXELS + largest) * (1 if self.keeps_all else self.boxes) * self.pixel_bytes

    @property
    def threads(self) -> int:
        """How many may load at once. A user's augment function need not be safe for threads."""
        if any(region.variant for region in self._regions):
            return 1
        return max(1, POOL_BYTES // (_COPIES_IN_DECODING * int(self.areas.max()) * self.pixel_bytes))

    def load(self, job: Sequence[int]) -> Loaded:
        summaries, lengths, parts = [], [], []
        for arrival in job:
            arrays, summary = self._decode(self.source_of(arrival))
            kept = [arrays]
            if not self.keeps_all:
                boxes = self.boxes_of(arrival, summary)
                kept = [arrays.part(tuple(map(slice, box.corner, box.corner + box.extent))) for box in boxes]
            summaries.append(summary)
            lengths.append(sum(part.labels.size for part in kept))
            parts += kept
        flats = {name: _flat(parts, name, channels) for name, (channels, _) in self.layers.items() if parts}
        return Loaded(summaries, lengths, flats)

    def _decode(self, source: int) -> tuple[Decoded, Summary]:
        region, counts = self._regions[source], self._counts[source]
        arrays = self._store.arrays(region, keep=False)
        if arrays.points is not None:
            return arrays, Summary(arrays.extent, counts, np.array(arrays.points))
        own = class_counts(arrays.labels, self._store.classes)
        points = points_in(arrays.labels, own, self._store.classes)
        return arrays, Summary(arrays.extent, own if region.sample.has_label else counts, points)


def _flat(parts: Sequence[Decoded], name: str, channels: int) -> Tensor:
    """An extra map is 0 for data that has none."""
    arrays = [np.zeros(part.labels.size, np.uint8) if (own := getattr(part, name)) is None else own for part in parts]
    rows = [array.reshape(-1, channels).T for array in arrays]
    flat = np.empty((channels, sum(row.shape[1] for row in rows)), np.result_type(*{row.dtype for row in rows}))
    return torch.from_numpy(np.concatenate(rows, 1, out=flat))
