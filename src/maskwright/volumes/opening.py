"""Which paths are NIfTI, NRRD, MetaImage or DICOM, and opening them. The libraries go by the suffix, and so do we."""

from pathlib import Path

from maskwright.support.names import suffix_of
from maskwright.volumes import dicom_files, itk_files, nifti
from maskwright.volumes.base import Volume

MEDICAL_SUFFIXES = (*nifti.SUFFIXES, *itk_files.READERS, *dicom_files.SUFFIXES)


def is_medical(path: Path) -> bool:
    """A folder is one only where it stands for its DICOM series."""
    return suffix_of(path).lower() in MEDICAL_SUFFIXES or dicom_files.is_dicom(path) or path.is_dir()


def open_volume(path: Path) -> Volume:
    suffix = suffix_of(path).lower()
    if path.is_dir():
        return dicom_files.Series(path)
    if suffix in nifti.SUFFIXES:
        return nifti.Nifti(path)
    if suffix in itk_files.READERS:
        return itk_files.ItkFile(path, itk_files.READERS[suffix])
    return dicom_files.DicomFile(path)


def files_of(path: Path) -> list[Path]:
    """Those that contain what a path stands for: the slices of a series, or a header and its voxels."""
    if path.is_dir():
        return dicom_files.slices_in(path)
    voxels = itk_files.data_file(path) if path.suffix.lower() in itk_files.READERS else None
    return [path, voxels] if voxels else [path]
