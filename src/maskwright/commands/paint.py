"""`paint`: a local page on which a few strokes give a model."""

from collections.abc import Iterable
from pathlib import Path

from maskwright.commands.flags import data_options
from maskwright.errors import MaskwrightError
from maskwright.schema.results import PaintResult
from maskwright.support.files import PathLike, optional_path

_MOST_PORT = 65535


def paint(
    images: PathLike,
    *,
    out: PathLike,
    port: int | None = None,
    masks: PathLike | Iterable[PathLike] | None = None,
    classes: PathLike | None = None,
    ignore: str | int | Iterable[str | int] | None = None,
    init: PathLike | None = None,
    device: str = "auto",
) -> PaintResult:
    """Serve the page on loopback until Ctrl+C. `check` and `train` take the folder `out` as it is.

    `masks` are labels to correct, which are read as `check` reads them, with `classes` and `ignore`.
    `init` is a run to start from. `port` 0 takes any that is free.
    """
    if port is not None and not 0 <= port <= _MOST_PORT:
        raise MaskwrightError(f"--port must be from 0 to {_MOST_PORT}.")
    if masks is None and (classes is not None or ignore is not None):
        raise MaskwrightError("--classes and --ignore say how to read --masks. Pass that too, or leave them out.")
    labels = None if masks is None else data_options(images, {"masks": masks, "classes": classes, "ignore": ignore})

    from maskwright.workflows.paint import serve_page

    return serve_page(Path(images), Path(out), port=port, labels=labels, init=optional_path(init), device=device)
