"""GeoJSON as a layer of features."""

import re
from typing import Any

from maskwright.datasets.shapes.base import Candidate
from maskwright.datasets.shapes.features import LONGITUDE_LATITUDE, Layer

_TYPES = ("FeatureCollection", "Feature")
_WKT = re.compile(r"(PROJ|GEOG|GEOD|COMPD_|COMPOUND|BOUND)CR?S\[")


def is_geojson(file: Candidate) -> bool:
    if not file.may_be_json_with(*_TYPES):
        return False
    content = file.json
    first = content[0] if isinstance(content, list) and content else content  # QuPath writes a bare list.
    return isinstance(first, dict) and first.get("type") in _TYPES


def read_geojson(file: Candidate) -> Layer:
    content = file.json
    if isinstance(content, list):
        features, crs = content, None
    else:
        features, crs = content.get("features", [content]), named_crs(content.get("crs"))
    geometries = [feature.get("geometry") for feature in features]
    return Layer(file.path.stem, crs, geometries, [dict(feature.get("properties") or {}) for feature in features])


def named_crs(crs: Any) -> str | None:
    """`EPSG:32633` for `urn:ogc:def:crs:EPSG::32633`. Only a code or WKT is taken: GDAL would open a path."""
    if not crs:
        return None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties'].get('code')}")
    if _WKT.match(name):
        return name
    if name.upper().endswith("CRS84"):
        return LONGITUDE_LATITUDE
    match = re.search(r"(EPSG|ESRI)\b.*?(\d+)$", name.upper())
    if not match:
        raise ValueError(f"the CRS {name!r} is not an EPSG code")
    return f"{match[1]}:{match[2]}"
