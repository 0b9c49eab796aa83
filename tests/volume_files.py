"""Generated volumes, written by the libraries that users write them with."""

from itertools import permutations, product

import nibabel
import numpy as np
import pydicom
import SimpleITK
import tifffile
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

ORIENTATIONS = ["".join(code) for axes in permutations(("LR", "PA", "SI")) for code in product(*axes)]
"""All 48 orders and directions of the axes."""
SHAPE = (12, 16, 20)
SPACING = (2.0, 1.5, 1.25)
"""Both for slices, rows and columns."""


def organs(seed=0, shape=SHAPE):
    """Voxels whose brightness tells their class, and labels that no flip or turn leaves as they are."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(shape, np.uint8)
    front, top = rng.integers(1, 3, 2)
    labels[front : front + 6, top : top + 7, 2:9] = 1
    labels[front + 3 : front + 9, top + 5 : top + 13, 11:17] = 2
    return (np.array([200, 600, 1000])[labels] + rng.normal(0, 30, shape)).astype(np.int16), labels


def placed(values, spacing=SPACING, origin=(-11.0, 7.0, 30.0), tilt=0.0):
    """A SimpleITK image whose slices run to the head, rows to the back and columns to the left, but for a tilt."""
    image = SimpleITK.GetImageFromArray(values)
    image.SetSpacing(spacing[::-1])
    image.SetOrigin(origin)
    image.SetDirection(SimpleITK.Euler3DTransform((0, 0, 0), tilt, tilt / 2, -tilt).GetMatrix())
    return image


def save_volume(path, image, orientation="LPS"):
    """A path without a suffix becomes a DICOM series."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = SimpleITK.DICOMOrient(placed(image) if isinstance(image, np.ndarray) else image, orientation)
    if path.suffix == ".tif":
        depth, height, width = (1000 * side for side in image.GetSpacing()[::-1])
        metadata = {"axes": "ZYX", "spacing": depth, "unit": "um"}
        values = SimpleITK.GetArrayFromImage(image)
        tifffile.imwrite(path, values, imagej=True, resolution=(1 / width, 1 / height), metadata=metadata)
    elif path.suffix:
        SimpleITK.WriteImage(image, str(path))
    else:
        save_series(path, image)
    return path


def save_nifti(path, values, affine=None):
    """`values` are in nibabel's order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine).to_filename(path)
    return path


def as_upright(path):
    """A file's voxels as SimpleITK orients them."""
    return SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(str(path)), "LPS"))


def volume_set(folder, number=4, seed=0, suffix=".nii.gz", spacing=SPACING):
    for index in range(seed, seed + number):
        for name, values in zip(("images", "labels"), organs(index), strict=True):
            save_volume(folder / name / f"case{index}{suffix}", placed(values, spacing))
    return folder


def save_series(folder, image, patient="", intercept=-1024):
    """The files' names and numbers say nothing of their order."""
    folder.mkdir(parents=True, exist_ok=True)
    values, direction = SimpleITK.GetArrayFromImage(image), np.reshape(image.GetDirection(), (3, 3))
    shared = {name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    shared |= dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), "")
    shared |= {"PatientID": patient, "StudyDate": "20200101", "StudyTime": "120000", "Modality": "CT"}
    shared |= {"SOPClassUID": CTImageStorage, "RescaleSlope": 1, "RescaleIntercept": intercept}
    shared["PixelSpacing"] = _decimals(image.GetSpacing()[1::-1])
    shared["SliceThickness"] = round(image.GetSpacing()[2], 6)
    shared["ImageOrientationPatient"] = _decimals(direction.T[:2].ravel())
    slices = []
    for index, number in enumerate(np.random.default_rng(0).permutation(len(values)).tolist()):
        tags = _dataset(**shared, SOPInstanceUID=generate_uid(), InstanceNumber=number)
        tags.ImagePositionPatient = _decimals(image.TransformIndexToPhysicalPoint((0, 0, index)))
        tags.set_pixel_data((values[index] - intercept).astype(np.uint16), "MONOCHROME2", 16)
        _save(tags, folder / f"{number}.dcm")
        slices.append(tags)
    return slices


def save_frames(path, values, positions, slopes=None, between=None, **more):
    """Enhanced CT, with pixels of 1.5 x 1.25 mm. `values` are as stored."""
    measures = _dataset(PixelSpacing=[*SPACING[1:]], SliceThickness=9, SpacingBetweenSlices=between)
    orientation = _dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    shared = _dataset(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
    frames = [_dataset(PlanePositionSequence=[_dataset(ImagePositionPatient=_decimals(at))]) for at in positions]
    for frame, slope in zip(frames, slopes or (), strict=False):
        frame.PixelValueTransformationSequence = [_dataset(RescaleSlope=slope, RescaleIntercept=-1024)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    return save_dicom(path, values, SOPClassUID=pydicom.uid.EnhancedCTImageStorage, Modality="CT", **groups, **more)


def save_dicom(path, values, **stated):
    """An ultrasound image or loop that says nothing of its geometry, but for what is `stated`."""
    kind = pydicom.uid.UltrasoundMultiFrameImageStorage if values.ndim == 3 else pydicom.uid.UltrasoundImageStorage
    uids = {"SOPClassUID": kind, "SOPInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    tags = _dataset(**{"Modality": "US", **uids, **stated})
    tags.set_pixel_data(values.astype(np.uint16), "MONOCHROME2", 16)
    path.parent.mkdir(parents=True, exist_ok=True)
    _save(tags, path)
    return path


def ultrasound_region(width, height, kind=1, units=(3, 3)):
    """By default a 2-D one, in centimetres."""
    deltas = {"PhysicalDeltaX": width, "PhysicalDeltaY": height, "RegionSpatialFormat": kind}
    return _dataset(**deltas, PhysicalUnitsXDirection=units[0], PhysicalUnitsYDirection=units[1])


def save_seg(path, slices, labels, names):
    import highdicom
    from pydicom.sr.coding import Code

    organ = Code("113343008", "SCT", "Organ")
    segments = [
        highdicom.seg.SegmentDescription(number, name, organ, organ, "MANUAL") for number, name in enumerate(names, 1)
    ]
    maker = dict.fromkeys(("manufacturer", "manufacturer_model_name", "software_versions", "device_serial_number"), "x")
    seg = highdicom.seg.Segmentation(slices, labels, "BINARY", segments, generate_uid(), 2, generate_uid(), 1, **maker)
    path.parent.mkdir(parents=True, exist_ok=True)
    seg.save_as(path)


def save_rtstruct(path, image, contours):
    """`contours` has, by name, lists of corners as (slice, row, column)."""

    def contour(corners):
        points = [image.TransformContinuousIndexToPhysicalPoint(corner[::-1]) for corner in corners]
        data = _decimals(np.ravel(points))
        return _dataset(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points), ContourData=data)

    tags = _dataset(Modality="RTSTRUCT", SOPClassUID=pydicom.uid.RTStructureSetStorage, SOPInstanceUID=generate_uid())
    tags.StructureSetROISequence = [_dataset(ROINumber=at, ROIName=name) for at, name in enumerate(contours, 1)]
    tags.ROIContourSequence = [
        _dataset(ReferencedROINumber=at, ContourSequence=list(map(contour, outlines)))
        for at, outlines in enumerate(contours.values(), 1)
    ]
    _save(tags, path)


def _dataset(**values):
    tags = Dataset()
    tags.update(values)
    return tags


def _save(tags, path):
    tags.file_meta = FileMetaDataset()
    tags.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    tags.save_as(path, enforce_file_format=True)


def _decimals(numbers):
    return [round(float(number), 6) for number in numbers]
