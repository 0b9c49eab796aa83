"""Which changes make another run of one that is on record."""

import pytest
from helpers import noise, save, stripes

from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions
from maskwright.schema.request import Request
from maskwright.schema.run_record import DataRecord


@pytest.fixture
def record_with(tmp_path):
    for index in range(3):
        save(tmp_path / "images" / f"{index}.png", noise(index))
        save(tmp_path / "masks" / f"{index}_cat.png", stripes((255, 0, 0)))
        save(tmp_path / "masks" / f"{index}_dog.png", stripes((0, 0, 255)))

    def record(**options):
        return DataRecord.of(read_catalog(tmp_path, DataOptions(class_field="file", **options)), Request())

    return record


def test_a_run_of_objects_does_not_go_on_as_one_of_classes(record_with):
    of_objects, of_classes = record_with(objects=True), record_with()
    assert "--objects differs" in of_objects.differences(of_classes)
    assert "--objects differs" in of_classes.differences(of_objects)
    assert not of_objects.differences(of_objects)


def test_a_run_of_the_first_format_goes_on_without_a_flag_for_objects(record_with):
    record = record_with()
    assert not record.migrated(1).differences(record)
