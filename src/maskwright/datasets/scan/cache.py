"""The scan's facts in the disk cache, so that files with unchanged content are hashed but not decoded."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from maskwright.datasets.scan.facts import ImageFacts, MaskFacts, SampleFacts
from maskwright.schema.sample import Sources
from maskwright.schema.traces import Footprint
from maskwright.schema.volume import Scan
from maskwright.support.cache import ArrayCache

_PLAIN = "plain"
"""The entry that holds, as JSON, every field that is no array."""


def store_facts(cache: ArrayCache, key: str, facts: SampleFacts) -> None:
    arrays: dict[str, np.ndarray] = {}
    plain: dict[str, Any] = {"digest": facts.digest}
    for part in (facts.picture, facts.mask):
        for one in fields(part):
            value = getattr(part, one.name)
            if isinstance(value, np.ndarray):
                arrays[one.name] = np.ascontiguousarray(value)
            elif isinstance(value, Scan):
                plain[one.name] = value.model_dump()
            elif not isinstance(value, Path):
                plain[one.name] = value
    arrays[_PLAIN] = np.frombuffer(json.dumps(plain).encode(), np.uint8)
    cache.put(key, np.frombuffer(safetensors.numpy.save(arrays), np.uint8))


def load_facts(cache: ArrayCache, key: str, sources: Sources) -> SampleFacts | None:
    """None if the entry is absent or damaged."""
    stored = cache.get(key)
    if stored is None or sources.label is None:
        return None
    try:
        values: dict[str, Any] = safetensors.numpy.load(stored.tobytes())
        values |= json.loads(values[_PLAIN].tobytes())
        values |= {"path": sources.label.path, "band_names": tuple(values["band_names"])}
        values["scan"] = values["scan"] and Scan.model_validate(values["scan"])
        if values["footprint"]:
            crs, to_map = values["footprint"]
            values["footprint"] = Footprint(crs, tuple(to_map))
        picture = ImageFacts(**{one.name: values[one.name] for one in fields(ImageFacts)})
        mask = MaskFacts(**{one.name: values[one.name] for one in fields(MaskFacts)})
    except (SafetensorError, ValueError, KeyError):
        return None
    return SampleFacts(sources, picture, mask, values["digest"])
