"""`review`: the labels most likely to be wrong, and the images most worth labelling next."""

from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError
from maskwright.schema.review import Review
from maskwright.support.files import PathLike
from maskwright.training.options import Options

if TYPE_CHECKING:
    import torch


def review(
    run: PathLike,
    unlabelled: PathLike | None = None,
    *,
    folds: int = 3,
    device: str = "auto",
    skip_bad: bool = False,
    module: "torch.nn.Module | None" = None,
) -> Review:
    """Rank the run's training labels, as they are now, and the images in `unlabelled`. The run's report gets the result.

    Each label is judged by one of `folds` quick models, which did not train on it. `module` is as in `load`.
    """
    if folds < 2:
        raise MaskwrightError("--folds must be at least 2.")

    from maskwright.workflows.review import review_run

    return review_run(Path(run), unlabelled, Options(device=device, module=module), folds=folds, skip_bad=skip_bad)
