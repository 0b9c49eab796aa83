"""Keeping the survey's facts in the disk cache, so that files with unchanged content are hashed but not decoded."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.datasets.scan.samples import MaskFacts, PairFacts, survey_pair
from maskwright.schema.sample import Label
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.files import digest


def recall_or_survey(image: Path, label: Label, drawn: Mapping[str, int], cache: ArrayCache) -> PairFacts:
    try:
        digests = digest(image), "" if label.shapes is not None else digest(label.path)
    except OSError:
        digests = "", ""  # The survey names the file and the cause.
    # GDAL also reads side files, and shapes depend on the class list, so their content alone does not settle the facts.
    if label.shapes is not None or _has_side_file(image) or _has_side_file(label.path):
        return survey_pair(image, label, drawn, digests)
    key = cache_key("survey", *digests)
    if (stored := cache.get(key)) is not None:
        try:
            pair, mask = json.loads(stored.tobytes(), object_hook=_revive)
            pair["band_names"] = tuple(pair["band_names"])
            return PairFacts(image=image, label=label, mask=MaskFacts(path=label.path, **mask), **pair)
        except (ValueError, TypeError, KeyError):
            pass
    facts = survey_pair(image, label, drawn, digests)
    cache.put(key, np.frombuffer(json.dumps([_plain(facts), _plain(facts.mask)], default=_store).encode(), np.uint8))
    return facts


def _has_side_file(path: Path) -> bool:
    if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        return False
    others = Path(f"{path}.aux.xml"), Path(f"{path}.msk"), *map(path.with_suffix, (".tfw", ".wld", ".j2w"))
    return any(other.exists() for other in others)


def _plain(facts: PairFacts | MaskFacts) -> dict[str, Any]:
    return {f.name: getattr(facts, f.name) for f in fields(facts) if f.name not in ("image", "label", "mask", "path")}


def _store(array: np.ndarray) -> dict[str, Any]:
    return {"bytes": array.tobytes().hex(), "type": array.dtype.str, "shape": array.shape}


def _revive(item: dict[str, Any]) -> Any:
    return np.frombuffer(bytes.fromhex(item["bytes"]), item["type"]).reshape(item["shape"]) if "bytes" in item else item
