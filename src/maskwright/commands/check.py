"""`check`: how the data is read, and what is wrong with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from maskwright.commands.flags import DataFlags, data_options
from maskwright.errors import FileError
from maskwright.pages.rendering import check_replaceable
from maskwright.schema.check import CheckResult
from maskwright.schema.spec import is_spec
from maskwright.schema.volume import voxel_spacing
from maskwright.support.files import PathLike, optional_path
from maskwright.workflows.check import check_data


def check(
    data: PathLike,
    *,
    write_masks: PathLike | None = None,
    write_spec: PathLike | None = None,
    report: PathLike | None = None,
    spacing: str | Sequence[float] | None = None,
    **flags: Unpack[DataFlags],
) -> CheckResult:
    """Read every file of `data` as `train` would. Faults in single files are in the result; an unclear layout raises.

    `write_masks` is a new or empty folder for the labels as they were understood. `report` names a page that shows
    them over their images. `write_spec` names a YAML file for the whole reading, which every command takes as its data.
    """
    options = data_options(data, flags, voxel_spacing(spacing))
    if write_masks is not None:
        _check_empty(Path(write_masks))
    if write_spec is not None and not is_spec(Path(write_spec)):
        raise FileError(write_spec, "is no name for a spec. Give --write-spec a file that ends in .yaml.")
    if report is not None:
        check_replaceable(Path(report))
    return check_data(
        Path(data),
        options,
        masks=optional_path(write_masks),
        spec=optional_path(write_spec),
        page=optional_path(report),
    )


def _check_empty(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileError(folder, "is not empty. Give --write-masks a new folder.")
