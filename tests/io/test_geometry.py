"""No spacing is used that a file does not state, and a mask keeps its image's units and place."""

import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
import SimpleITK
from helpers import problems, save, write
from rasterio.control import GroundControlPoint
from volume_files import (
    SPACING,
    organs,
    placed,
    save_dicom,
    save_frames,
    save_rtstruct,
    save_seg,
    save_series,
    save_volume,
    ultrasound_region,
)

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.io.dicom import DicomLabel
from maskwright.io.geo import millilitres_of_voxel
from maskwright.io.itk import write_segmentation
from maskwright.io.opening import open_raster
from maskwright.io.preprocessing import spacing_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import ModelSpec
from maskwright.schema.volume import VolumeSpec

VOXELS, LABELS = organs()
POSITIONS = np.array([(-11, 7, 30 + 2 * index) for index in range(12)], float)
ORDERS = {"ascending": np.arange(12), "descending": np.arange(12)[::-1], "interleaved": np.r_[0:12:2, 1:12:2]}


def mask_of(path, suffix=None):
    image = open_raster(path)
    mask = path.with_name(f"mask{suffix or image.file.mask_suffix}")
    if suffix:
        write_segmentation(mask, LABELS, image.file, [("a", np.ones(3), 0), ("b", np.zeros(3), 0)])
    else:
        image.write_like(mask, LABELS.reshape(image.height, image.width))
    return mask


def by_hand(path, values, lines=""):
    sizes = " ".join(map(str, values.shape[::-1]))
    if path.suffix == ".nrrd":
        header = f"NRRD0004\ntype: uchar\ndimension: {values.ndim}\nsizes: {sizes}\nencoding: raw\n{lines}\n"
    else:
        header = f"NDims = {values.ndim}\nDimSize = {sizes}\n{lines}ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    return write(path, header.encode() + values.tobytes())


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_frames_are_sorted_and_each_has_its_own_scale(tmp_path, order):
    slopes = np.arange(12) / 2 + 0.5
    path = save_frames(tmp_path / "a.dcm", VOXELS[order], POSITIONS[order], slopes[order].tolist())
    image = open_raster(path)
    assert np.array_equal(image.voxels[..., 0], VOXELS * slopes[:, None, None] - 1024)
    mask = SimpleITK.DICOMOrient(SimpleITK.ReadImage(mask_of(path)), "LPS")
    assert (mask.GetSpacing()[::-1], mask.GetOrigin()) == (SPACING, (-11, 7, 30))
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask), LABELS)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_label_with_no_place_follows_the_frames_as_they_are_stored(tmp_path, order):
    image = open_raster(save_frames(tmp_path / "a.dcm", VOXELS[order], POSITIONS[order]))
    label = open_raster(by_hand(tmp_path / "a.nrrd", LABELS[order]))
    label.move_onto(image, "image")
    assert np.array_equal(label.voxels[..., 0], LABELS)


@pytest.mark.parametrize(("between", "depth"), [(1.125, 1.125), (None, 1.1255), (5, 1.1255)])
def test_rounded_positions_give_the_stated_distance_only_if_it_fits(tmp_path, between, depth):
    positions = [(0, 0, round(1.125 * index, 2)) for index in range(12)]
    assert open_raster(save_frames(tmp_path / "a.dcm", VOXELS, positions, between=between)).spacing[0] == depth


@pytest.mark.parametrize(("frames", "cause"), [([0, 1, 3, 4], "2 to 4 mm apart"), ([0, 0, 1, 1], "at one position")])
def test_frames_that_are_no_even_stack_are_refused_with_the_cause(tmp_path, frames, cause):
    with pytest.raises(maskwright.MaskwrightError, match=cause):
        open_raster(save_frames(tmp_path / "a.dcm", VOXELS[frames], POSITIONS[frames]))


@pytest.mark.parametrize(("stored_format", "usual", "seen"), [(2, 1, 1), (2, 3, 2.125), (3, 1, 2.125)])
def test_an_earlier_model_is_given_frames_as_it_learned_them(tmp_path, stored_format, usual, seen):
    positions = [(0, 0, round(2.125 * index, 2)) for index in range(12)]
    path = save_frames(tmp_path / "a.dcm", VOXELS, positions, between=2.125)
    if SimpleITK.ReadImage(path).GetSpacing() != (1, 1, 1):
        pytest.skip("This ITK no longer misreads rounded positions.")
    volume = VolumeSpec(spacing=(usual,) * 3, usual_spacing=(usual,) * 3, ct=(None,))
    model = ModelSpec(head="tiny", volume=volume).migrated(stored_format)
    assert spacing_of(open_raster(path), model.volume)[0] == seen


@pytest.mark.parametrize("kind", ["series", "frames"])
def test_itk_opens_the_mask_of_a_tilted_gantry(tmp_path, kind):
    positions = POSITIONS + np.outer(range(12), (0, 0.75, 0))
    path = save_frames(tmp_path / "a.dcm", VOXELS, positions) if kind == "frames" else tmp_path / "ct"
    for index in range(12 if kind == "series" else 0):
        save_frames(path / f"{index}.dcm", VOXELS[index], positions[[index]], SeriesInstanceUID="1.2")
    mask = mask_of(path)
    assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(mask)), LABELS)
    assert nibabel.load(mask).affine @ (0, 0, 11, 1) == pytest.approx([*positions[11] * (-1, -1, 1), 1])
    assert (open_raster(mask).warnings, open_raster(mask).cubic_millimetres) == ([], pytest.approx(np.prod(SPACING)))


def test_a_seg_finds_the_file_of_frames_that_it_names(tmp_path):
    for seed in (1, 2):
        voxels, labels = organs(seed)
        slices = save_series(tmp_path / f"unused{seed}", placed(voxels))
        save_seg(tmp_path / "data" / "drawn" / f"x{3 - seed}.dcm", slices, labels * (labels <= seed), ["a", "b"])
        save_frames(
            tmp_path / "data" / f"x{seed}.dcm", voxels, POSITIONS, SeriesInstanceUID=slices[0].SeriesInstanceUID
        )
    samples = read_catalog(tmp_path / "data", DataOptions()).samples
    assert [one.sources.label.path.name for one in samples] == ["x2.dcm", "x1.dcm"]


@pytest.mark.parametrize(
    ("stated", "sides"),
    [
        ({}, None),
        ({"PixelSpacing": [0, 0]}, None),
        ({"ImagerPixelSpacing": [0.2, 0.1]}, (0.2, 0.1)),
        ({"ImagerPixelSpacing": [0.2, 0.2], "PixelSpacing": [0.15, 0.15]}, (0.15, 0.15)),
        ([(0.02, 0.03), (0.02, 0.03), (0.01, 0, 4, (4, 0))], (0.3, 0.2)),
        ([(0.02, 0.02), (0.04, 0.04)], None),
        ([(0.02, 0.02), (0.02, 0.02, 2, (4, 3))], None),
    ],
)
def test_a_dicom_image_has_the_pixel_size_that_it_states(tmp_path, stated, sides):
    if isinstance(stated, list):
        stated = {"SequenceOfUltrasoundRegions": [ultrasound_region(*region) for region in stated]}
    assert open_raster(save_dicom(tmp_path / "a.dcm", VOXELS[0], **stated)).pixel_size == (sides and (*sides, "mm"))


@pytest.mark.parametrize("kind", ["ultrasound", "one position"])
def test_a_cine_loop_has_no_volume_and_no_spacing_is_advised(tmp_path, kind):
    path = tmp_path / "images" / "a.dcm"
    if kind == "ultrasound":
        save_dicom(path, VOXELS, FrameTime=33, SequenceOfUltrasoundRegions=[ultrasound_region(0.02, 0.02)])
    else:
        save_frames(path, VOXELS, POSITIONS[[0] * 12], between=2)
    save_volume(tmp_path / "labels" / "a.nii", LABELS)
    result = maskwright.check(tmp_path)
    assert ["cine loop" in one.message for one in problems(result, "geometry") + problems(result, "spacing")] == [True]
    assert millilitres_of_voxel(open_raster(path)) is millilitres_of_voxel(open_raster(mask_of(path))) is None


AXES = "space: LPS\nspace origin: (5,6,7)\nspace directions: (10,0,0) (0,20,0) (0,0,50)\n"


@pytest.mark.parametrize(
    ("name", "lines", "spacing"),
    [
        ("a.mha", "", None),
        ("a.mha", "ElementSize = 10 20 50\n", (50, 20, 10)),
        ("a.nrrd", "", None),
        ("a.nrrd", "spacings: 10 20 nan\n", None),
        ("a.nrrd", AXES + 'space units: "pixel" "pixel" "pixel"\n', None),
        ("a.nrrd", AXES + 'space units: "microns" "microns" "microns"\n', (0.05, 0.02, 0.01)),
        ("a.nrrd", AXES + 'space units: "nm" "nm" "micrometers"\n', (0.05, 2e-5, 1e-5)),
        ("a.nrrd", 'spacings: 10 20 50\nunits: "cm" "cm" "cm"\n', (500, 200, 100)),
    ],
)
def test_a_mask_keeps_its_volumes_units_or_its_lack_of_them(tmp_path, name, lines, spacing):
    path = by_hand(tmp_path / name, LABELS, lines)
    theirs = SimpleITK.ReadImage(path)
    for file in (path, mask_of(path), mask_of(path, ".seg.nrrd")):
        volume, by_itk = open_raster(file), SimpleITK.ReadImage(file)
        assert (volume.spacing if volume.is_measured else None) == spacing
        assert by_itk.GetSpacing() + by_itk.GetOrigin() == pytest.approx(theirs.GetSpacing() + theirs.GetOrigin())


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd"])
def test_an_image_without_spacing_is_measured_in_pixels(tmp_path, name):
    assert open_raster(by_hand(tmp_path / name, LABELS[3])).pixel_size is None


def test_a_contour_of_over_64_kb_is_read(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    circle = [(3.0, 8 + 5.3 * np.sin(angle), 9 + 5.3 * np.cos(angle)) for angle in angles]
    with pytest.warns(UserWarning, match="64 kByte"):
        save_rtstruct(tmp_path / "rs.dcm", placed(VOXELS), {"disc": [circle]})
    (region,) = DicomLabel(tmp_path / "rs.dcm").regions(open_raster(save_volume(tmp_path / "a.nii", VOXELS)).grid)
    rows, columns = np.indices(region.shape[1:])
    assert np.array_equal(region[3], np.hypot(rows - 8, columns - 9) < 5.3)


@pytest.mark.parametrize("syntax", [pydicom.uid.DeflatedExplicitVRLittleEndian, pydicom.uid.ExplicitVRLittleEndian])
def test_a_seg_is_read_deflated_and_with_frames_that_start_within_a_byte(tmp_path, syntax):
    path, odd = tmp_path / "seg.dcm", np.s_[:, :15, :19]
    save_seg(path, save_series(tmp_path / "ct", placed(VOXELS[odd])), LABELS[odd], ["a", "b"])
    tags = pydicom.dcmread(path)
    tags.file_meta.TransferSyntaxUID = syntax
    tags.save_as(path)
    first, second = DicomLabel(path).regions(open_raster(tmp_path / "ct").grid)
    assert np.array_equal(first + 2 * second, LABELS[odd])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(("driver", "kind"), [("PNG", "transform"), ("JPEG", "transform"), ("PNG", "gcps")])
def test_an_image_that_only_its_aux_file_places_gives_a_mask_with_that_place(trained, tmp_path, driver, kind):
    points = [GroundControlPoint(row, column, 5e5 + column, 4e6 - row) for row, column in [(0, 0), (0, 30), (30, 0)]]
    place = {"transform": rasterio.Affine(2, 0, 5e5, 0, -2, 4e6), "gcps": points}[kind]
    path = tmp_path / f"a.{driver.lower()}"
    with rasterio.open(path, "w", driver, 32, 32, 3, "EPSG:32633", dtype="uint8", **{kind: place}) as file:
        file.write(np.random.default_rng(0).integers(0, 255, (3, 32, 32), np.uint8))
    maskwright.predict(trained[1], path, out=tmp_path / "out")

    def place_of(path):
        with rasterio.open(path) as file:
            return file.crs or file.gcps[1], file.transform, [(one.row, one.col, one.x, one.y) for one in file.gcps[0]]

    assert place_of(tmp_path / "out" / "a.png") == place_of(path)


def test_an_aux_file_with_no_transform_is_no_place(tmp_path):
    write(tmp_path / "a.png.aux.xml", "<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>")
    save(tmp_path / "a.png", LABELS[3])
    assert open_raster(tmp_path / "a.png").geo is None


@pytest.mark.parametrize("syntax", [pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.RLELossless])
def test_scaled_frames_that_are_cut_short_are_named(tmp_path, syntax):
    path = save_frames(tmp_path / "a.dcm", VOXELS, POSITIONS, [2] * 12)
    if syntax.is_compressed:
        tags = pydicom.dcmread(path)
        tags.compress(syntax)
        tags.save_as(path)
    write(path, path.read_bytes()[:-1000])
    with pytest.raises(maskwright.MaskwrightError, match="cut short"):
        open_raster(path).read()
