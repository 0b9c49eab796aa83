"""Pretrained weights, from the Hugging Face Hub."""

import errno
import hashlib
import re
from functools import cache
from pathlib import Path

from maskwright.errors import FileError, MaskwrightError
from maskwright.support.console import say

_FILE = "model.safetensors"
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""Checkpoints leave a frozen encoder out, so it must be the same on every machine and in every year."""
_SHA256 = re.compile("[0-9a-f]{64}")
_BY_HAND = "copy the Hugging Face cache from a machine that has the weights, or use --model tiny."
_REFUSALS = (401, 403)


class WeightsUnavailable(MaskwrightError):
    """The weights are not in the cache, and cannot be downloaded."""


def cached_weights(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, _FILE, revision=_REVISIONS.get(repository))
    except OSError:  # The download names the cause.
        return None
    return Path(found) if isinstance(found, str) else None


def weights_file(repository: str) -> Path:
    """The cached file, without asking the hub; or else download it."""
    return checked(cached_weights(repository) or _download(repository))


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    say(f"Downloading {repository} from huggingface.co. This happens once.")
    try:
        path = Path(hf_hub_download(repository, _FILE, revision=_REVISIONS.get(repository)))
    except Exception as error:  # The hub's client passes on its HTTP library's errors, whose types vary.
        raise WeightsUnavailable(
            f"Cannot download {repository} from huggingface.co: {download_fault(error, _BY_HAND)}"
        ) from None
    if repository not in _REVISIONS:
        say(f"That is revision {path.parent.name}, which this machine uses from now on.")
    return path


def download_fault(error: BaseException, otherwise: str) -> str:
    """With its remedy. The client wraps the first error in others."""
    from huggingface_hub import constants

    link: BaseException | None = error
    while link:
        status = getattr(getattr(link, "response", None), "status_code", None)
        if status in _REFUSALS:
            return f"it refuses access (HTTP {status}). Check HF_TOKEN and any proxy, or {otherwise}"
        if status:
            return f"it answers with HTTP {status}. Check HF_ENDPOINT and try again later, or {otherwise}"
        if isinstance(link, OSError) and (link.filename or link.errno == errno.ENOSPC):
            folder = constants.HF_HUB_CACHE
            return f"the cache {folder} cannot be written ({link.strerror}). Set HF_HOME to a folder that can."
        link = link.__cause__
    if constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set. Unset it once, or {otherwise}"
    return f"there is no connection. Connect once, or {otherwise}"


@cache
def checked(path: Path) -> Path:
    """The hub's cache names each file by its hash, wherever the system has links."""
    blob = path.resolve()
    if _SHA256.fullmatch(blob.name):
        with blob.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != blob.name:
                raise FileError(blob, "is damaged: its checksum does not match. Delete it, and it is downloaded again.")
    return path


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
