"""What the scan keeps of a volume."""

import numpy as np

from maskwright.rasters.sample_reader import SampleReader, Stored
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.classes import MOST_CLASSES
from maskwright.schema.volume import Scan
from maskwright.schema.window import Window
from maskwright.volumes.preparing import sample_of

_MOST_FOREGROUND = 1 << 22
_QUANTILES = np.linspace(0, 1, 201)
_LOW_PERCENT = 1


class VolumeStatistics:
    def __init__(self, image: VolumeRaster) -> None:
        self._image = image
        self._stride = 1 + image.whole.area // _MOST_FOREGROUND
        self._foreground: list[np.ndarray] = []
        self._codes: list[np.ndarray] = []
        self._columns: list[np.ndarray] = []

    def add(self, window: Window, stored: Stored) -> None:
        rows, columns = np.divmod(np.flatnonzero(stored.codes > 0)[:: self._stride], window.width)
        self._foreground.append(stored.pixels[rows, columns].astype(np.float32))
        self._codes.append(stored.codes[rows, columns])
        self._columns.append((window.left + columns + 0.5) / self._image.width)

    def _across(self) -> list[tuple[int, float, float]]:
        codes, places = np.unique(np.concatenate(self._codes), return_inverse=True)
        columns, voxels = np.concatenate(self._columns), np.bincount(places)
        means = np.bincount(places, columns) / voxels
        deviations = np.sqrt(np.bincount(places, (columns - means[places]) ** 2) / voxels)
        return list(zip(codes.tolist(), means.tolist(), deviations.tolist(), strict=True))[:MOST_CLASSES]

    def scan(self, reader: SampleReader) -> Scan:
        image = self._image
        label = reader.label.file if isinstance(reader.label.file, VolumeRaster) else image
        bands = sample_of(lambda index: image.voxels[index], image.grid.shape)
        foreground = np.nan_to_num(np.concatenate(self._foreground))
        return Scan(
            shape=image.grid.shape,
            spacing=image.spacing,
            is_placed=image.grid.is_placed,
            is_measured=image.is_measured,
            modality=image.file.modality,
            patient=image.file.patient,
            lows=np.percentile(np.nan_to_num(bands), _LOW_PERCENT, axis=1).tolist(),
            foreground=np.quantile(foreground, _QUANTILES, axis=0).T.tolist() if len(foreground) else (),
            across=tuple(self._across()),
            warnings=tuple(dict.fromkeys([*image.warnings, *label.warnings])),
            label_was_resampled=image.was_resampled or label.was_resampled,
        )
