"""`embed`: a model's features with their labels, and a linear probe on them."""

from pathlib import Path
from typing import Unpack

from maskwright.commands.flags import DataFlags, data_options
from maskwright.errors import MaskwrightError
from maskwright.schema.results import EmbedResult
from maskwright.support.files import PathLike, check_new_file


def embed(
    run: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike,
    probe: bool = False,
    points: int = 64,
    split: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **flags: Unpack[DataFlags],
) -> EmbedResult:
    """Write the encoder's features at `points` labelled pixels of each tile to the NumPy archive `out`.

    It holds `features` [rows, width], and for each row `labels` (class indices), `files`, `splits` and
    `positions` (row and column), and the names of the `classes`. `probe` scores a linear classifier on them.
    """
    from maskwright.workflows.embed import embed_data

    check_new_file(Path(out), overwrite=overwrite)
    if points < 1:
        raise MaskwrightError("--points must be at least 1.")
    options = data_options(data, flags)
    return embed_data(
        Path(run), data, options, out=Path(out), split=split or "all", points=points, probe=probe, device=device
    )
