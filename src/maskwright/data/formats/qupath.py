"""What QuPath's objects mean: a region bounds what is labelled, and detections give way to annotations."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import shapely

from maskwright.data.formats.base import class_name
from maskwright.data.formats.features import Geometry

Object = dict[str, Any]
"""A GeoJSON feature."""
_REGION = "region*"
_KIND_IN_ID = re.compile(r"Path(\w+)Object|(TMACore)Object")
"""Up to QuPath 0.2, a feature's `id` is its Java class."""
_DETECTIONS = ("detection", "cell", "tile")
_EVERYWHERE = shapely.box(-1e7, -1e7, 1e7, 1e7)


class Sorted(NamedTuple):
    labels: list[Object]
    unlabelled: list[Geometry]
    """`Ignore*`, and all that lies outside of the regions."""
    is_bounded: bool
    """Whether there are regions, inside which all that is not drawn is background."""
    has_rectangles: bool
    """Whether unclassified rectangles bound the labels. They do not say that all inside them is labelled."""
    passed_over: set[str]
    """What is left out, in words."""


def _kind(one: Object) -> str:
    """Empty if it is none of QuPath's."""
    properties, in_id = one.get("properties") or {}, _KIND_IN_ID.fullmatch(str(one.get("id")))
    stated = properties.get("objectType") or properties.get("object_type") or (in_id and (in_id[1] or in_id[2]))
    kind = str(stated or "annotation" * ("classification" in properties or "isLocked" in properties))
    kind = kind.lower().replace("_", "")
    return kind if kind in (*_DETECTIONS, "annotation", "tmacore") else ""


def _class(one: Object) -> str:
    return class_name((one.get("properties") or {}).get("classification")).lower()


def _outline(one: Object) -> shapely.Geometry:
    outline = shapely.geometry.shape(one["geometry"])
    return outline if outline.is_valid else shapely.make_valid(outline, method="structure", keep_collapsed=False)


def _as_geojson(outline: shapely.Geometry) -> Geometry:
    return json.loads(shapely.to_geojson(outline))


def sort_objects(objects: list[Object]) -> Sorted | None:
    """None unless QuPath wrote them. A class that ends in a star is one that QuPath itself counts as none."""
    if not any(map(_kind, objects)):
        return None
    objects = [one for one in objects if one.get("geometry")]
    passed_over = {"TMA cores" for one in objects if _kind(one) == "tmacore"}
    regions = [_outline(one) for one in objects if _class(one) == _REGION]
    unlabelled = [one["geometry"] for one in objects if _class(one).endswith("*") and _class(one) != _REGION]
    drawn = [one for one in objects if not _class(one).endswith("*") and _kind(one) != "tmacore"]
    detections = [one for one in drawn if _kind(one) in _DETECTIONS]
    annotations = [one for one in drawn if _kind(one) not in _DETECTIONS]
    if detections and any(map(_class, annotations)):
        passed_over.add("detections beside classified annotations. To learn them, export them with their regions alone")
        detections = []

    frames = _frames(annotations, detections) if not regions or detections else {}
    labels = [one for place, one in enumerate(annotations) if place not in frames] + detections
    has_rectangles = bool(frames) and not (regions or detections)
    regions = regions or list(frames.values())
    if not regions:
        return Sorted(labels, unlabelled, False, False, passed_over)
    inside = shapely.union_all(regions)
    shapely.prepare(inside)
    kept = []
    for one, outline in zip(labels, map(_outline, labels), strict=True):
        if inside.covers(outline):
            kept.append(one)
        elif (part := outline.intersection(inside)).area:
            kept.append(one | {"geometry": _as_geojson(part.buffer(0))})
        else:
            passed_over.add("objects that lie outside of the regions")
    unlabelled.append(_as_geojson(_EVERYWHERE.difference(inside)))
    return Sorted(kept, unlabelled, not has_rectangles, has_rectangles, passed_over)


def _frames(annotations: list[Object], detections: list[Object]) -> dict[int, shapely.Geometry]:
    """By place, the unclassified annotations that stand for regions: any around detections, or rectangles around others."""
    outlines = {place: _outline(one) for place, one in enumerate(annotations) if not _class(one)}
    if not detections:
        outlines = {place: one for place, one in outlines.items() if 0 < one.envelope.area <= one.area * (1 + 1e-6)}
    if not outlines:
        return {}
    others = detections or [one for place, one in enumerate(annotations) if place not in outlines]
    tree = shapely.STRtree([_outline(one).representative_point() for one in others])
    areas = np.array([_outline(one).area for one in others])
    return {place: one for place, one in outlines.items() if (areas[tree.query(one, "contains")] < one.area).any()}


def colors_of(objects: list[Object]) -> dict[str, int]:
    """0xRRGGBB, by the name of a class."""
    colors = {}
    for one in objects:
        stated = (one.get("properties") or {}).get("classification")
        color = stated.get("color", stated.get("colorRGB")) if isinstance(stated, dict) else None
        if isinstance(color, list | int):
            colors[class_name(stated)] = int.from_bytes(color[:3]) if isinstance(color, list) else color & 0xFFFFFF
    return colors
