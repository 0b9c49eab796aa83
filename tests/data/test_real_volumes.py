"""Public volumes as their makers left them. These skip without MASKWRIGHT_TEST_DATA."""

import numpy as np
import pytest
import SimpleITK
from helpers import problems
from spec_checks import assert_spec_reads_as_folder
from volume_files import as_upright

import maskwright

SETS = {
    "dicom-seg-dcmqi": ({"masks": "partial_overlaps.dcm", "overlapping": True}, 1, 5),
    "dicom-rtstruct-rtutils": ({}, 1, 2),
    "slicer-nrrd": ({"masks": "Segmentation.seg.nrrd"}, 1, 8),
    "metaimage-elastix": ({"images": "3DCT*small.mha", "masks": "3DCT*mask.mha"}, 1, 2),
    "nnunet-raw-picai": ({}, 2, 2),
    "tiff-stardist": ({}, 1, 2),
}


@pytest.fixture
def samples(real_data):
    return real_data / "formats" / "volumes"


def understood(folder, out, **options):
    assert maskwright.check(folder, write_masks=out, **options).ok
    (path,) = (path for path in out.rglob("*.*") if not path.name.startswith("."))
    return path


@pytest.mark.parametrize("name", SETS)
def test_each_sample_is_read(samples, name):
    options, pairs, classes = SETS[name]
    result = maskwright.check(samples / name, **options)
    assert (result.ok, result.pairs, len(result.classes)) == (True, pairs, classes)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SETS, "dicom-ct-totalseg", "../../hippocampus", "../../mscmrseg"])
def test_the_spec_of_each_set_reads_as_its_folder(samples, tmp_path, name):
    assert_spec_reads_as_folder(samples / name, tmp_path / "spec.yaml", **SETS.get(name, [{}])[0])


def test_a_seg_holds_what_dcmqi_made_it_from(samples, tmp_path):
    folder = samples / "dicom-seg-dcmqi"
    mask = understood(folder, tmp_path, masks="liver.dcm")
    assert np.array_equal(as_upright(mask) > 0, as_upright(folder / "liver_seg.nrrd") > 0)


@pytest.mark.slow
def test_a_label_of_a_series_without_suffixes_stays_where_itk_has_it(samples, tmp_path):
    folder = samples / "dicom-ct-totalseg"
    mask = SimpleITK.ReadImage(str(understood(folder, tmp_path)))
    label = SimpleITK.ReadImage(str(folder / "example_seg_dicom.nii.gz"))
    expected = SimpleITK.Resample(label, mask, interpolator=SimpleITK.sitkNearestNeighbor)
    assert np.array_equal(*map(SimpleITK.GetArrayFromImage, (mask, expected)))


@pytest.mark.slow
def test_the_one_label_of_ms_cmrseg_with_another_header_is_reported(real_data):
    (problem,) = problems(maskwright.check(real_data / "mscmrseg" / "TestSet"), "geometry")
    assert ["subject43" in str(name) for name in problem.files] == [True]
