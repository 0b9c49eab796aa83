"""Trained models on the Hugging Face Hub, named as `hf://OWNER/NAME`. Only the card and the weights are fetched."""

import re
from functools import cache
from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.models.hub import download_fault
from maskwright.schema.card import CARD_FILE, WEIGHTS_FILE

_SCHEME = "hf:/"
"""A Path keeps one of the two slashes."""
_ADDRESS = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w./-]+))?", re.ASCII)


def on_this_machine(path: Path) -> Path:
    """A model of the Hub is downloaded, and any other path stays as it is."""
    text = path.as_posix()
    return _downloaded(text.removeprefix(_SCHEME)) if text.startswith(_SCHEME) else path


@cache
def _downloaded(address: str) -> Path:
    """The weights hold their own checksum, which loading them checks."""
    from huggingface_hub import hf_hub_download

    found = _ADDRESS.fullmatch(address)
    if found is None:
        raise MaskwrightError(f"hf://{address} is no model's name. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION.")
    try:
        card, weights = (
            Path(hf_hub_download(found["repository"], name, revision=found["revision"]))
            for name in (CARD_FILE, WEIGHTS_FILE)
        )
    except Exception as error:  # The hub's client passes on its HTTP library's errors, whose types vary.
        remedy = f"check the name, and that {CARD_FILE} and {WEIGHTS_FILE} lie at the top of that repository."
        raise MaskwrightError(f"Cannot download hf://{address}: {download_fault(error, remedy)}") from None
    if card.parent != weights.parent:
        raise MaskwrightError(f"hf://{address} got a new commit during the download. Run the command again.")
    return card.parent
