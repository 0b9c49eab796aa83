"""Whether each image is flagged, and how `--threshold` and `--min-size` trade misses against false alarms."""

import math
from collections.abc import Sequence
from itertools import compress, product

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.inference.evidence import MAX_PIXELS
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.counts import ImageCounts, is_flagged
from maskwright.schema.metrics import Interval
from maskwright.schema.sample import Sample
from maskwright.schema.scores import OperatingPoint, Verdict, Verdicts
from maskwright.scoring.calibration import auroc

THRESHOLDS = (0.5, 0.7, 0.3, 0.9, 0.1, 0.97, 0.99, 0.999)
_MIN_SIZES = (0, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
"""Both from the mildest, which is named where several do equally well."""
FINE_THRESHOLDS = THRESHOLDS + tuple(round(1 / (1 + math.exp(-step / 4)), 5) for step in range(-28, 41) if step)
"""For `--miss-rate`."""
_RISK = 0.05


def has_trade_off(samples: Sequence[Sample], classes: Classes) -> bool:
    """Whether some images are empty and others are not."""
    if classes.empty_label == IGNORE or any(sample.window.area > MAX_PIXELS for sample in samples):
        return False

    def holds(sample: Sample) -> bool | None:
        return sample.sources.has_image_level_label or is_flagged(sample.pixels, classes.empty_entry)

    return {True, False} <= set(map(holds, samples))


def with_labels(images: Sequence[ImageCounts], background: int) -> tuple[list[ImageCounts], np.ndarray]:
    """And whether each holds anything."""
    images = [image for image in images if image.pixels or image.flagged is not None]
    return images, np.array([image.holds(background) for image in images], bool)


def _verdict(holds: np.ndarray, flagged: np.ndarray, threshold: float | None = None, min_size: int = 0) -> Verdict:
    missed, false_alarms = int((holds & ~flagged).sum()), int((~holds & flagged).sum())
    return Verdict(threshold=threshold, min_size=min_size, missed=missed, false_alarms=false_alarms)


def _tried(images: Sequence[ImageCounts], holds: np.ndarray) -> list[Verdict]:
    if not all(image.largest_regions for image in images):
        return []
    by_threshold = zip(FINE_THRESHOLDS, np.array([image.largest_regions for image in images]).T, strict=False)
    pairs = product(_MIN_SIZES, by_threshold)
    return [_verdict(holds, sizes >= max(least, 1), threshold, least) for least, (threshold, sizes) in pairs]


def verdicts(images: Sequence[ImageCounts], background: int, *, of_anomalies: bool = False) -> Verdicts | None:
    images, holds = with_labels(images, background)
    without_masks = sum(image.flagged is not None for image in images)
    can_be_empty = background != IGNORE or any(image.labelled for image in images)
    if not can_be_empty or not images or (holds.all() and not (of_anomalies or without_masks)):
        return None
    flagged = np.array([image.is_flagged(background) for image in images], bool)
    scores = [image.score for image in images if image.score is not None]
    return Verdicts(
        empty_images=int((~holds).sum()),
        other_images=int(holds.sum()),
        without_masks=without_masks,
        as_scored=_verdict(holds, flagged),
        curve=_pareto_front(_tried(images, holds)),
        auroc=auroc(scores, holds) if len(scores) == len(images) and 0 < holds.mean() < 1 else None,
    )


def check_miss_rate(rate: float, samples: Sequence[Sample], classes: Classes) -> None:
    if not 0 <= rate < 1:
        raise MaskwrightError(f"--miss-rate is a fraction of the bad parts, such as 0.01 for 1%, not {rate}.")
    if not has_trade_off(samples, classes) or any(sample.side for sample in samples):
        raise MaskwrightError(
            f"--miss-rate needs a model with a background, and whole images of up to {MAX_PIXELS:,} pixels, some "
            "defective and some good. Put them in folders `good` and `bad`. Or give the bad parts masks, and pass --missing-labels background."
        )


def at_miss_rate(images: Sequence[ImageCounts], background: int, rate: float) -> OperatingPoint:
    """Of flags that do equally well, it takes the least size that is smallest, and the threshold in the middle."""
    images, holds = with_labels(images, background)
    bad, good, tried = int(holds.sum()), int((~holds).sum()), _tried(images, holds)
    allowed = max(math.floor(rate * bad + 1e-9), min(one.missed for one in tried))
    merits = {one: (one.false_alarms, one.missed, one.min_size) for one in tried if one.missed <= allowed}
    best = min(merits.values())
    alike = sorted((one for one, merit in merits.items() if merit == best), key=lambda one: one.threshold or 0)
    chosen = alike[(len(alike) - 1) // 2]
    bad_parts, good_parts = (len({one.group for one in compress(images, among)}) for among in (holds, ~holds))
    needed = math.ceil(math.log(_RISK / 2) / math.log1p(-max(rate, 1e-9)))
    return OperatingPoint(
        asked=rate,
        **dict(chosen),
        miss_rate=chosen.missed / bad,
        false_alarm_rate=chosen.false_alarms / good,
        miss_interval=_exact_interval(chosen.missed / bad, bad_parts),
        false_alarm_interval=_exact_interval(chosen.false_alarms / good, good_parts),
        needed=needed,
        too_few=bad_parts < needed,
    )


def _exact_interval(rate: float, trials: int) -> Interval:
    from scipy.special import betaincinv

    events = rate * trials
    low = betaincinv(events, trials - events + 1, _RISK / 2) if events else 0
    high = betaincinv(events + 1, trials - events, 1 - _RISK / 2) if events < trials else 1
    return float(low), float(high)


def _pareto_front(tried: Sequence[Verdict]) -> tuple[Verdict, ...]:
    curve: list[Verdict] = []
    for verdict in sorted(tried, key=lambda verdict: (verdict.missed, verdict.false_alarms)):
        if not curve or verdict.false_alarms < curve[-1].false_alarms:
            curve.append(verdict)
    return tuple(curve)
