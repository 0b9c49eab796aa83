"""Every format and orientation gives the same voxels and labels. SimpleITK, nibabel and highdicom write the files."""

import sys

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from helpers import problems, save, stripes, write
from volume_files import (
    ORIENTATIONS,
    SPACING,
    organs,
    placed,
    save_nifti,
    save_rtstruct,
    save_seg,
    save_series,
    save_volume,
    volume_set,
)

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions

VOXELS, LABELS = organs()
SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"]


def read(folder, **options):
    """The voxels, the class indices and the scan of each sample."""
    catalog = read_catalog(folder, DataOptions(**options))
    found = []
    for sample in catalog.samples:
        with SampleReader(sample.sources, catalog.classes, catalog.bands) as reader:
            found.append((reader.image.voxels.squeeze(), reader.all_labels(), sample.scan))
    return found


def refused(folder, cause):
    with pytest.raises(maskwright.MaskwrightError, match=cause):
        maskwright.check(folder)


def said(result):
    return " ".join([*result.assumptions, *(problem.message for problem in result.problems)])


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(("suffix", "tilt"), [(".nii.gz", 0), (".nii", 0.2), (".nrrd", 0.2), (".mha", 0.2), ("", 0.2)])
def test_all_48_orientations_are_one_volume(tmp_path, suffix, tilt):
    for orientation in ORIENTATIONS:
        save_volume(tmp_path / "images" / f"{orientation}{suffix}", placed(VOXELS, tilt=tilt), orientation)
        save_volume(tmp_path / "labels" / f"{orientation}{suffix or '.nii'}", placed(LABELS, tilt=tilt), orientation)
    found = read(tmp_path)
    assert len(found) == len(list((tmp_path / "images").iterdir()))
    for voxels, labels, scan in found:
        assert np.array_equal(voxels, VOXELS)
        assert np.array_equal(labels, LABELS)
        assert (scan.spacing, scan.warnings) == (pytest.approx(SPACING), ())


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".tif"])
def test_each_format_gives_the_same_volume(tmp_path, suffix):
    ((voxels, labels, scan),) = read(volume_set(tmp_path, 1, suffix=suffix) if suffix != ".tif" else stack(tmp_path))
    assert (voxels.tolist(), labels.tolist(), scan.spacing) == (VOXELS.tolist(), LABELS.tolist(), SPACING)


def stack(folder):
    save_volume(folder / "images" / "a.tif", VOXELS.astype(np.uint16))
    return save_volume(folder / "labels" / "a.tif", LABELS).parents[1]


def test_a_label_in_another_format_and_axis_order_lies_by_position(tmp_path):
    save_volume(tmp_path / "images" / "a.nii.gz", VOXELS, "RAS")
    save_volume(tmp_path / "labels" / "a.nrrd", LABELS, "ILP")
    ((_, labels, scan),) = read(tmp_path)
    assert (labels.tolist(), scan.warnings) == (LABELS.tolist(), ())


@pytest.mark.parametrize("change", ["cropped", "finer"])
def test_a_label_on_another_grid_is_resampled_by_position(tmp_path, change):
    label = placed(LABELS, tilt=0.1)
    other = (
        label[1:18, 1:, :11]
        if change == "cropped"
        else SimpleITK.Expand(label, (3, 3, 3), SimpleITK.sitkNearestNeighbor)
    )
    save_volume(tmp_path / "images" / "a.mha", placed(VOXELS, tilt=0.1))
    save_volume(tmp_path / "labels" / "a.mha", other, "RIP")
    assert np.array_equal(read(tmp_path)[0][1], LABELS)
    assert "Resampled 1 label" in said(maskwright.check(tmp_path))


def test_headers_that_disagree_over_one_shape_are_reported_with_the_reading(tmp_path):
    save_volume(tmp_path / "images" / "a.nii", VOXELS, "RAS")
    stored = nibabel.load(save_volume(tmp_path / "labels" / "a.nii", LABELS, "RAS")).get_fdata().astype(np.uint8)
    save_nifti(tmp_path / "labels" / "a.nii", stored)
    (problem,) = problems(maskwright.check(tmp_path), "geometry")
    assert "voxel by voxel" in problem.message
    assert np.array_equal(read(tmp_path)[0][1], LABELS)


def test_a_label_that_fits_both_by_index_and_by_position_stops_all_but_a_stored_run(tmp_path):
    image, small = placed(VOXELS, origin=(10, 20, 30)), np.zeros_like(LABELS)
    small[2:4, 2:6, 2:6] = 1
    save_volume(tmp_path / "images" / "a.nii", image)
    label = save_volume(
        tmp_path / "labels" / "a.nii", placed(small, origin=image.TransformIndexToPhysicalPoint((3, 0, 0)))
    )
    refused(tmp_path, "CopyInformation")
    assert len(read_catalog(tmp_path, DataOptions(), is_stored=True).samples) == 1
    prediction = save_volume(tmp_path / "out" / "a.nii", placed(small, origin=(10, 20, 30)))
    with pytest.raises(maskwright.MaskwrightError, match="CopyInformation"):
        maskwright.score(label, prediction)


def test_headers_with_two_voxel_sizes_get_one_warning(tmp_path):
    for name, side in {"a": 0.7, "b": 0.8}.items():
        for folder, values in {"images": VOXELS, "labels": LABELS}.items():
            file = nibabel.Nifti1Image(values, np.eye(4))
            file.header["pixdim"][1:4] = side, side, 5
            (tmp_path / folder).mkdir(exist_ok=True)
            file.to_filename(tmp_path / folder / f"{name}.nii")
    (line,) = [line for line in str(maskwright.check(tmp_path)).splitlines() if "sform" in line]
    assert "1 x 1 x 1 (sform) and 5 x 0.7 x 0.7 (pixdim)" in line
    assert "images/b.nii" in line


def test_a_label_that_lies_elsewhere_is_an_error(tmp_path):
    save_volume(tmp_path / "images" / "a.nii", VOXELS)
    save_volume(tmp_path / "labels" / "a.nii", placed(LABELS[1:], origin=(500, 0, 0)))
    refused(tmp_path, "100% outside")


def test_units_and_scales_of_a_nifti_header_are_applied(tmp_path):
    for name, values in (("images", VOXELS * 0.25), ("labels", LABELS.astype(float))):
        image = nibabel.Nifti1Image(values.T, np.diag([-1250.0, -1500, 2000, 1]), dtype=np.int16)
        image.header.set_xyzt_units("micron")
        image.to_filename(write(tmp_path / name / "a.nii", b""))
    ((voxels, labels, scan),) = read(tmp_path)
    assert (labels.tolist(), scan.spacing) == (LABELS.tolist(), SPACING)
    assert np.allclose(voxels, VOXELS * 0.25, atol=0.01)


def test_a_stack_without_spacing_is_warned_of_until_it_is_given(tmp_path):
    for name, values in (("images", VOXELS), ("masks", LABELS)):
        tifffile.imwrite(write(tmp_path / name / "a.tif", b""), values)
    assert problems(maskwright.check(tmp_path), "spacing")
    given = maskwright.check(tmp_path, spacing="3,0.5,0.5")
    assert not problems(given, "spacing")
    assert "3 x 0.5 x 0.5 mm" in said(given)


def test_an_nnunet_folder_gives_its_channels_names_and_kinds(tmp_path):
    for case in ("brain_001", "brain_002"):
        save_volume(tmp_path / "imagesTr" / f"{case}_0000.nii.gz", VOXELS)
        save_volume(tmp_path / "imagesTr" / f"{case}_0001.nii.gz", -VOXELS // 4, "RAI")
        save_volume(tmp_path / "labelsTr" / f"{case}.nii.gz", LABELS)
    save_volume(tmp_path / "imagesTs" / "brain_003_0000.nii.gz", VOXELS)
    labels = {"background": 0, "core": 1, "oedema": 2}
    write(tmp_path / "dataset.json", {"channel_names": {"0": "CT", "1": "T2"}, "labels": labels})
    catalog = read_catalog(tmp_path, DataOptions())
    assert (list(catalog.classes.names), catalog.spec.ct_bands, len(catalog.samples)) == (list(labels), {0}, 2)
    assert np.array_equal(read(tmp_path)[0][0], np.stack([VOXELS, -VOXELS // 4], 3))


def test_a_decathlon_folder_holds_its_channels_in_one_file(tmp_path):
    save_nifti(tmp_path / "imagesTr" / "p_1.nii.gz", np.stack([VOXELS.T, 2 * VOXELS.T], 3), np.diag([-1, -1, 1, 1]))
    save_nifti(tmp_path / "labelsTr" / "p_1.nii.gz", LABELS.T, np.diag([-1, -1, 1, 1]))
    write(tmp_path / "imagesTr" / "._p_1.nii.gz", b"\0\5\26\7")
    write(tmp_path / "dataset.json", {"modality": {"0": "T2", "1": "ADC"}, "labels": {"0": "bg", "1": "PZ", "2": "TZ"}})
    assert [item.name for item in maskwright.check(tmp_path).classes][1:] == ["PZ", "TZ"]
    assert np.array_equal(read(tmp_path)[0][0], np.stack([VOXELS, 2 * VOXELS], 3))


def test_slicer_segments_are_classes_by_name_whatever_their_numbers(tmp_path):
    for case, values in (("a", (1, 2)), ("b", (7, 1))):
        save_volume(tmp_path / f"{case}.nrrd", VOXELS)
        label = placed(np.array([0, *values], np.uint8)[LABELS])
        for number, (name, value) in enumerate(zip(("liver", "spleen"), values, strict=True)):
            for key, text in {"ID": name, "Name": name, "LabelValue": value, "Layer": 0}.items():
                label.SetMetaData(f"Segment{number}_{key}", str(text))
        SimpleITK.WriteImage(label, str(tmp_path / f"{case}.seg.nrrd"))
    assert [item.name for item in maskwright.check(tmp_path).classes] == ["background", "liver", "spleen"]
    assert [labels.tolist() for _, labels, _ in read(tmp_path)] == [LABELS.tolist()] * 2


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PIL"])
def test_a_dicom_seg_lies_on_the_series_that_it_names(tmp_path, orientation):
    for seed, name in enumerate(("first", "second")):
        image, label = (SimpleITK.DICOMOrient(placed(values, tilt=0.1), orientation) for values in organs(seed + 1))
        slices = save_series(tmp_path / name / "ct", image)
        save_seg(
            tmp_path / "drawn" / f"{9 - seed}.dcm", slices, SimpleITK.GetArrayFromImage(label), ["liver", "spleen"]
        )
    assert [item.name for item in maskwright.check(tmp_path).classes] == ["background", "liver", "spleen"]
    assert [labels.tolist() for _, labels, _ in read(tmp_path)] == [organs(seed)[1].tolist() for seed in (1, 2)]


def test_an_rtstruct_is_filled_and_a_contour_inside_another_is_a_hole(tmp_path):
    def square(index, low, high):
        return [(index, low, low), (index, low, high), (index, high, high), (index, high, low)]

    image = placed(VOXELS, tilt=0.1)
    save_series(tmp_path / "ct", image)
    save_rtstruct(tmp_path / "ct" / "rs.dcm", image, {"ring": [square(3.0, 1.5, 9.5), square(3.0, 3.5, 5.5)]})
    expected = np.zeros_like(LABELS)
    expected[3, 2:10, 2:10], expected[3, 4:6, 4:6] = 1, 0
    assert np.array_equal(read(tmp_path)[0][1], expected)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("missing", "mm apart"), ("repeated", "at one position"), ("damaged", "damaged"), ("mixed", "2 DICOM series")],
)
def test_a_series_that_is_no_even_stack_is_refused_with_the_cause(tmp_path, fault, cause):
    folder = tmp_path / "images" / "a"
    slices = save_series(folder, placed(VOXELS))
    save_volume(tmp_path / "labels" / "a.nii", LABELS)
    middle = folder / f"{slices[5].InstanceNumber}.dcm"
    if fault == "missing":
        middle.unlink()
    elif fault == "repeated":
        write(folder / "again.dcm", middle.read_bytes())
    elif fault == "damaged":
        write(middle, middle.read_bytes()[:140])
    else:
        for tags in slices[:2]:
            tags.SeriesInstanceUID = pydicom.uid.generate_uid(entropy_srcs=["other"])
            tags.save_as(folder / f"other{tags.InstanceNumber}.dcm", enforce_file_format=True)
    refused(tmp_path, cause)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    path = volume_set(tmp_path, 2, suffix=suffix) / "images" / f"case1{suffix}"
    write(path, path.read_bytes()[:-2000])
    result = maskwright.check(tmp_path)
    assert not result.ok
    assert any(path.name in str(problem.files) for problem in result.problems if problem.severity == "error")


def test_a_header_cannot_name_voxels_in_another_folder(tmp_path):
    header = volume_set(tmp_path, 1, suffix=".mhd") / "images" / "case0.mhd"
    write(header, header.read_text().replace("case0.raw", "../labels/case0.raw"))
    refused(tmp_path, "no file beside it")


def test_a_header_that_claims_a_huge_volume_is_refused_before_it_is_read(tmp_path):
    header = volume_set(tmp_path, 1, suffix=".mhd") / "images" / "case0.mhd"
    write(header, header.read_text().replace("DimSize = 20 16 12", "DimSize = 4000 4000 4000"))
    refused(tmp_path, "the limit is")


def test_a_picture_is_no_label_of_a_volume(tmp_path):
    save_volume(tmp_path / "images" / "a.tif", VOXELS.astype(np.uint16))
    save(tmp_path / "masks" / "a.png", stripes(size=VOXELS.shape[1:]))
    refused(tmp_path, "its image is a volume")


def test_without_the_extra_the_message_says_how_to_install_it(tmp_path, monkeypatch):
    volume_set(tmp_path, 1, seed=77)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(maskwright.MaskwrightError, match=r"pip install .*\[volumes\]"):
        maskwright.check(tmp_path)


def test_a_dataset_json_that_does_not_parse_is_refused_with_the_place(tmp_path):
    save_volume(tmp_path / "imagesTr" / "a_0000.nii.gz", VOXELS)
    save_volume(tmp_path / "labelsTr" / "a.nii.gz", LABELS)
    write(tmp_path / "dataset.json", '{"labels": {"background": 0, "core": 1,\n"ignore": 2,}}')
    for options in ({}, {"classes": write(tmp_path / "mine.txt", "background\ncore\nrim")}):
        with pytest.raises(maskwright.MaskwrightError, match=r"(?s)(?=.*dataset\.json).*line 2 column"):
            maskwright.check(tmp_path, **options)


@pytest.mark.parametrize(
    ("names", "air", "is_ct"),
    [
        *(({"0": name}, 0, True) for name in ("CT ", "CT.", " ct", "HU", "Computed Tomography", "ＣＴ")),
        ({"0000": "CT"}, 0, True),
        (["CT"], 0, True),
        ({"0": "contrast CT"}, -1000, True),
        ({"0": "nonCT"}, 0, False),
        ({"0": "T2"}, -1000, False),
    ],
)
def test_a_modality_is_known_however_it_is_typed(tmp_path, names, air, is_ct):
    save_volume(tmp_path / "imagesTr" / "a_0000.nii.gz", np.where(LABELS, VOXELS, air).astype(np.int16))
    save_volume(tmp_path / "labelsTr" / "a.nii.gz", LABELS)
    write(tmp_path / "dataset.json", {"channel_names": names})
    assert bool(read_catalog(tmp_path, DataOptions()).spec.ct_bands) is is_ct


def test_a_nifti_of_no_slices_is_named(trained, tmp_path):
    path = save_nifti(tmp_path / "a.nii.gz", np.zeros((8, 8, 0), np.uint8))
    with pytest.raises(maskwright.MaskwrightError, match=r"(?s)(?=.*a\.nii\.gz).*contains no voxels.*Export it again"):
        maskwright.predict(trained[1], path, out=tmp_path / "out")


@pytest.mark.parametrize("text", ["", '{"na', '{"labels" {"ignore": 2}}', '{"labels": {"a": [0, 1], "ignore": 2}}'])
def test_no_ignored_value_becomes_a_class_because_its_file_is_unusable(tmp_path, text):
    save_volume(tmp_path / "imagesTr" / "a_0000.nii.gz", VOXELS)
    save_volume(tmp_path / "labelsTr" / "a.nii.gz", LABELS)
    write(tmp_path / "config.json", '// Of another program.\n{"labels": true}')
    assert maskwright.check(tmp_path).ok
    write(tmp_path / "dataset.json", text)
    with pytest.raises(maskwright.MaskwrightError, match=r"dataset\.json"):
        maskwright.check(tmp_path)
