"""Pretrained weights: the only use of the network."""

from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.support.console import say

_FILE = "model.safetensors"


class WeightsUnavailable(MaskwrightError):
    """The weights are not in the cache, and cannot be downloaded."""


def cached_weights(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    return Path(found) if isinstance(found := try_to_load_from_cache(repository, _FILE), str) else None


def weights_file(repository: str) -> Path:
    """The cached file, without asking the hub; or else download it."""
    from huggingface_hub import hf_hub_download

    if cached := cached_weights(repository):
        return cached
    say(f"Downloading {repository} from huggingface.co. This happens once.")
    try:
        return Path(hf_hub_download(repository, _FILE))
    except Exception as error:  # The hub's client passes on its HTTP library's errors, whose types vary.
        raise WeightsUnavailable(
            f"Cannot download {repository} from huggingface.co ({type(error).__name__}). "
            "Connect once, or copy the Hugging Face cache from a machine that has, or use --model tiny."
        ) from None
