"""Pretrained weights: the only use of the network."""

from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.support.console import say

_FILE = "model.safetensors"


class WeightsUnavailable(MaskwrightError):
    """The weights are not in the cache, and cannot be downloaded."""


def cached_weights(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, _FILE)
    return Path(found) if isinstance(found, str) else None


def weights_file(repository: str) -> Path:
    """The cached file, without asking the hub; or else download it."""
    from huggingface_hub import hf_hub_download

    cached = cached_weights(repository)
    if cached:
        return cached
    say(f"Downloading {repository} from huggingface.co. This happens once.")
    try:
        return Path(hf_hub_download(repository, _FILE))
    except Exception as error:  # The hub's client passes on its HTTP library's errors, whose types vary.
        raise WeightsUnavailable(
            f"Cannot download {repository} from huggingface.co ({type(error).__name__}). "
            "Connect once, or copy the Hugging Face cache from a machine that has, or use --model tiny."
        ) from None


def require_timm_encoder(encoder: str) -> None:
    import timm

    # timm would take a name with a prefix as an address or a folder to load from.
    if ":" in encoder or not timm.is_model(encoder):
        raise MaskwrightError(f"timm has no encoder {encoder!r}. `timm.list_models()` gives the choices.")


def timm_repository(encoder: str) -> str:
    """Where the hub has the default weights of a timm encoder."""
    import timm

    require_timm_encoder(encoder)
    try:
        repository = getattr(timm.get_pretrained_cfg(encoder), "hf_hub_id", None)
    except RuntimeError:
        repository = None
    if not repository:
        raise WeightsUnavailable(f"timm has no weights for {encoder}. Use --set model.pretrained=false.")
    return str(repository)
