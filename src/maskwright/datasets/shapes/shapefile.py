"""Shapefiles are not read. They are recognised, so that the user learns what to do."""

from maskwright.datasets.shapes.base import Candidate, ShapeFormat


class Shapefile(ShapeFormat):
    def claims(self, file: Candidate) -> bool:
        return file.suffix == ".shp"

    def read(self, file: Candidate) -> None:
        self.notes.warn("unsupported", "Shapefiles are not read. To use this one, export it as GeoJSON.", file.path)
