"""Batches of augmented crops, of images or volumes, made on the device. They are a pure function of seed and step."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.targets import target_of
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Augment, Stage
from maskwright.support.arrays import to_device
from maskwright.training.augmentation import CustomAugment, random_jitter, random_transforms
from maskwright.training.balance import Balance, Lottery
from maskwright.training.batch import Batch, Batches
from maskwright.training.loader import in_workers
from maskwright.training.pixel_pool import PixelPool, strides_of
from maskwright.training.resampling import Grid, Layout
from maskwright.training.store import PixelStore
from maskwright.training.stream import Source, Stream, is_sparse

_MAX_OFFSET = 0.3
"""Of a crop's side, how far its centre may be from the pixel that it aims at."""
_DRAWN_PIXELS = 1 << 21
_MAX_DRAWN_CROPS = 256
"""Several steps are drawn at once, up to so many pixels and crops. A GPU also cuts them at once."""
_MAX_CUT_VALUES = 1 << 24
_CPU = torch.device("cpu")


class _Rules(NamedTuple):
    """All that depends on the number of axes."""

    margin: float
    """Of a crop's side, how near its centre comes to the edge. Crops hang over, or the border would rarely be seen."""
    play: float
    """Of a crop's side, how far it still shifts either way when it covers its whole source."""
    weighs_by_size: bool
    """A volume is one case, and all cases count alike."""
    skips_commonest: bool
    """Whether no crop is aimed at the commonest class, if labels are dense. The others show it anyway."""
    reflects: bool
    """Whether the source is reflected beyond its edges, or else is 0 there."""


_RULES_BY_AXES = {
    2: _Rules(margin=0.3, play=0.0, weighs_by_size=True, skips_commonest=False, reflects=True),
    3: _Rules(margin=0.4, play=0.1, weighs_by_size=False, skips_commonest=True, reflects=False),
}


class _Draws(NamedTuple):
    """A row for each crop."""

    slot: np.ndarray
    linear: np.ndarray
    origin: np.ndarray
    is_warped: np.ndarray
    gain: np.ndarray
    offset: np.ndarray


class _ClassMaps:
    """One of each source, on the device."""

    def __init__(self, maps: Sequence[Tensor], device: torch.device) -> None:
        self._cells = np.array([one.shape[:-1] for one in maps])
        self._starts = self._cells.prod(1).cumsum() - self._cells.prod(1)
        self.flat = torch.cat([to_device(one, device).flatten(0, -2).T for one in maps], 1).contiguous()

    def cut(self, pool: PixelPool, draws: _Draws, size: np.ndarray) -> Tensor:
        """The places of the crops, at half their size."""
        source, half = pool.source[draws.slot], (size + 1) // 2
        cells, slot = self._cells[source], draws.slot
        grid = Grid(draws.linear * size / half, draws.origin, pool.layout(slot), half.tolist(), self.flat.device)
        layout = Layout(cells, self._starts[source], strides_of(cells))
        crops = grid.interpolated_in(self.flat, layout, pool.corner[slot], cells / pool.whole[slot])
        return _channels_last(crops if self.flat.is_floating_point() else _as_bytes(crops.round_()))


def _channels_last(crops: Tensor) -> Tensor:
    """[channels, crops, *axes] as [crops, channels, *axes]."""
    return torch.stack(crops.unbind(), -1).movedim(-1, 1)


def _as_bytes(whole_numbers: Tensor) -> Tensor:
    """By way of int16, which is four times as fast on a CPU."""
    return whole_numbers.short().byte()


class CropSampler:
    """Draws a piece of the pool and a centre, cuts there through a random affine map, and jitters the colours."""

    def __init__(
        self,
        sources: Sequence[Source],
        store: PixelStore,
        config: ModelConfig,
        augment: Augment,
        stage: Stage,
        seed: tuple[int, ...],
        device: torch.device,
    ) -> None:
        sources = [source for source in sources if source.counts.any()]
        if not sources:
            raise MaskwrightError("No labelled pixel is left after resampling. Label more, or larger regions.")
        self._augment, self._seed, self._batch, self._device = augment, seed, stage.batch, device
        self._size = np.array(stage.crop_shape)
        self._rules = _RULES_BY_AXES[len(self._size)]
        self._spacing = np.array(config.model.volume.spacing if config.model.volume and stage.patch else ())
        self._mean, self._std = np.array([config.mean, config.std])
        # A source with a context is a variant already. The user's function takes arrays, so its crops are cut on the CPU.
        self._custom = store.custom if sources[0].context is None else None
        self._cut_on = _CPU if self._custom else device
        self._maps = {
            name: _ClassMaps([getattr(source, name) for source in sources], self._cut_on)
            for name in ("context", "teacher")
            if getattr(sources[0], name) is not None
        }
        balance = self._balance(sources, config)
        self.stream = Stream(sources, store, config, balance, stage.crop_shape, stage.batch, seed, self._cut_on)
        self.steps_drawn = max(1, min(_DRAWN_PIXELS // stage.batch_pixels, _MAX_DRAWN_CROPS // stage.batch))
        values = stage.batch_pixels * (config.channels + sum(len(one.flat) for one in self._maps.values()))
        self.steps_cut = 1 if self._cut_on.type == "cpu" else max(1, _MAX_CUT_VALUES // values)

    def _balance(self, sources: Sequence[Source], config: ModelConfig) -> Balance:
        counts = np.sum([source.counts for source in sources], axis=0)
        # Where most pixels have no label, a crop that is not aimed would often have none.
        sparse = is_sparse([counts], (source.region for source in sources))
        if self._rules.skips_commonest:
            skipped = None if sparse else int(counts.argmax())
        else:
            skipped = config.classes.background if target_of(config).has_extra_map else None  # Any crop shows it.
        classes = (counts > 0) & ((np.arange(len(counts)) != skipped) | (np.count_nonzero(counts) == 1))
        return Balance(1.0 if sparse else self._augment.rare, classes, self._rules.weighs_by_size)

    def batches(self, steps: range, workers: int = 0, shard: Sequence[int] | None = None) -> Batches:
        """The crops at the places `shard` of each step's batch, or else this process's. Close the result."""
        shard = kit.shard(range(self._batch)) if shard is None else shard
        with closing(PixelPool(self.stream, len(self._size), self._cut_on, workers)) as pool:
            batches = self._cut_batches(pool, steps, np.array(shard))
            if not self._custom:
                yield from batches
                return
            change = _CustomStep(self._custom, self._seed, shard, self.stream.is_bytes)
            size = len(shard) * int(self._size.prod()) * (4 * len(self._mean) + 2)
            with closing(in_workers(change, zip(steps, batches, strict=True), workers, size, self._device)) as changed:
                yield from (batch.to(self._device) for batch in changed)

    def _cut_batches(self, pool: PixelPool, steps: range, shard: np.ndarray) -> Iterator[Batch]:
        for first in range(steps.start - steps.start % self.steps_drawn, steps.stop, self.steps_drawn):
            if pool.advance(first * self._batch):
                lottery = Lottery(self.stream.balance, pool.weights)
            draws = self._draw(pool, lottery, np.random.default_rng([*self._seed, 0, first]))
            wanted = np.arange(max(first, steps.start), min(first + self.steps_drawn, steps.stop)) - first
            for start in range(0, len(wanted), self.steps_cut):
                together = wanted[start : start + self.steps_cut]
                rows = (together[:, None] * self._batch + shard).ravel()
                yield from self._cut(pool, _Draws._make(one[rows] for one in draws)).split(len(together))

    def _draw(self, pool: PixelPool, lottery: Lottery, rng: np.random.Generator) -> _Draws:
        """A centre lies anywhere, or near a pixel of a class. One that falls beyond the margin is put back inside it."""
        crops, size = self.steps_drawn * self._batch, self._size
        slot, wanted = lottery.draw(crops, rng)
        extent = pool.extent[slot]
        play = self._rules.play * np.minimum(size, extent)
        margin = np.minimum(self._rules.margin * size, extent / 2 - play)
        anywhere, jitter, inset = rng.random((3, crops, len(size)))
        centre = margin + (extent - 2 * margin) * anywhere
        jitter, inset = (2 * jitter - 1) * _MAX_OFFSET * size, margin + 2 * play * inset
        for row, (place, index, pick) in enumerate(zip(slot.tolist(), wanted.tolist(), rng.random(crops), strict=True)):
            if (points := pool.points[place].get(index)) is not None:
                centre[row] = points[int(pick * len(points))] + jitter[row]
        centre = np.where(centre < margin, inset, np.where(centre > extent - margin, extent - inset, centre))
        linear, is_warped = random_transforms(self._augment, crops, self._spacing, rng)
        colours = random_jitter(self._augment.light, crops, self._mean, self._std, rng)
        return _Draws(slot, linear, (centre - linear @ size / 2).round(), is_warped, *colours)

    def _cut(self, pool: PixelPool, draws: _Draws) -> Batch:
        flats = pool.flats
        grid = Grid(draws.linear, draws.origin, pool.layout(draws.slot), self._size.tolist(), self._cut_on)
        outside = grid.outside()
        pixels, *extra = grid.interpolated(
            [flats[name] for name in ("pixels", "extra") if name in flats], draws.is_warped
        )
        if not self._rules.reflects:
            pixels.masked_fill_(outside, 0)
        if self._augment.light:
            pixels.mul_(grid.by_crop(draws.gain)).add_(grid.by_crop(draws.offset))
        if self.stream.is_bytes:
            pixels.round_().clamp_(0, 255)
        return Batch(
            labels=grid.nearest(flats["labels"])[0].masked_fill_(outside, IGNORE),
            pixels=_channels_last(pixels if flats["pixels"].is_floating_point() else _as_bytes(pixels)),
            extra=_as_bytes(extra[0][0].round_()) if extra else None,
            **{name: maps.cut(pool, draws, self._size) for name, maps in self._maps.items()},
        )


@dataclass(frozen=True)
class _CustomStep:
    """The user's function on each crop of a step's batch."""

    custom: CustomAugment
    seed: tuple[int, ...]
    shard: Sequence[int]
    is_bytes: bool

    def __call__(self, item: tuple[int, Batch]) -> Batch:
        step, batch = item
        assert batch.pixels is not None
        crops = []
        for place, pixels, labels in zip(
            self.shard, batch.pixels.movedim(1, -1).numpy(), batch.labels.numpy(), strict=True
        ):
            if self.is_bytes and not np.isnan(pixels).any():
                pixels = pixels.astype(np.uint8)
            crops.append(self.custom(pixels, labels, np.random.default_rng([*self.seed, 3, step, place])))
        pixels, labels = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*crops, strict=True))
        return replace(batch, pixels=pixels.movedim(-1, 1).to(batch.pixels.dtype), labels=labels)
