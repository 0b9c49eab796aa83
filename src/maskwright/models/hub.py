"""Downloads from the Hugging Face Hub: pretrained weights, and trained models that are named as `hf://OWNER/NAME`."""

import errno
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from maskwright.errors import FileError, MaskwrightError
from maskwright.schema.model_config import CONFIG_FILE, WEIGHTS_FILE
from maskwright.schema.run_folder import Run, is_saved, missing_model
from maskwright.support.console import say
from maskwright.support.files import reachable

_SCHEME = "hf:/"
"""A Path keeps one of the two slashes."""
_ADDRESS = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w./-]+))?", re.ASCII)


class _Pin(NamedTuple):
    revision: str
    sha256: str


_FILE = "model.safetensors"
_PINS = {
    "facebook/dinov2-small": _Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
    ),
    "facebook/dinov2-base": _Pin(
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415", "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841"
    ),
    "facebook/dinov2-large": _Pin(
        "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c", "399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23"
    ),
    "facebook/sam2.1-hiera-tiny": _Pin(
        "de431c4043854a71d8101e17995dfe596bf101a5", "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7"
    ),
    "timm/resnet18.a1_in1k": _Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    ),
    "timm/resnet50.a1_in1k": _Pin(
        "767268603ca0cb0bfe326fa87277f19c419566ef", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"
    ),
}
"""Checkpoints leave a frozen encoder out, so it must be the same on every machine and in every year."""
COPY_THE_CACHE = "copy the Hugging Face cache from a machine that has the weights"
_BY_HAND = f"{COPY_THE_CACHE}, or use --model tiny."
_REFUSALS = (401, 403)
_verified: set[Path] = set()
"""Files whose checksums have held in this process."""


class WeightsUnavailable(MaskwrightError):
    """The weights are not in the cache, and cannot be downloaded."""


def _revision(repository: str) -> str | None:
    return _PINS[repository].revision if repository in _PINS else None


def cached_weights(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, _FILE, revision=_revision(repository))
    except OSError:  # The download names the cause.
        return None
    return Path(found) if isinstance(found, str) else None


def weights_file(repository: str, otherwise: str = _BY_HAND) -> Path:
    """The cached file, without asking the hub. One that is missing or damaged is downloaded. `otherwise` is advice."""
    cached = cached_weights(repository)
    if cached and _is_sound(cached, repository):
        return cached
    path = _download(repository, cached, otherwise)
    if not _is_sound(path, repository):
        raise WeightsUnavailable(
            f"The download of {repository} is damaged: {path} fails its checksum. "
            f"Check HF_ENDPOINT and any proxy and try again, or {otherwise}"
        )
    return path


def _is_sound(path: Path, repository: str) -> bool:
    """Weights that are not pinned have no known checksum, but their header states the file's size."""
    if repository in _PINS:
        with path.open("rb") as stream:
            if path in _verified or hashlib.file_digest(stream, "sha256").hexdigest() == _PINS[repository].sha256:
                _verified.add(path)
        return path in _verified
    try:
        with safe_open(reachable(path), "numpy"):
            return True
    except SafetensorError:
        return False


def _download(repository: str, damaged: Path | None, otherwise: str) -> Path:
    from huggingface_hub import hf_hub_download

    reason = f"The copy in {damaged} fails its checksum." if damaged else "This happens once."
    say(f"Downloading {repository} from huggingface.co. {reason}")
    try:
        return Path(hf_hub_download(repository, _FILE, revision=_revision(repository), force_download=bool(damaged)))
    except Exception as error:  # The hub's client passes on its HTTP library's errors, whose types vary.
        raise WeightsUnavailable(
            f"Cannot download {repository} from huggingface.co: {download_fault(error, otherwise)}"
        ) from None


def download_fault(error: BaseException, otherwise: str) -> str:
    """The cause, with its remedy. The client wraps the first error in others."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set. Unset it once, or {otherwise}"
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    for link in chain:
        status = getattr(getattr(link, "response", None), "status_code", None)
        if status in _REFUSALS:
            return f"it refuses access (HTTP {status}). Check HF_TOKEN and any proxy, or {otherwise}"
        if status:
            return f"it answers with HTTP {status}. Check HF_ENDPOINT and try again later, or {otherwise}"
        if isinstance(link, OSError) and (link.filename or link.errno == errno.ENOSPC):
            folder = constants.HF_HUB_CACHE
            return f"the cache {folder} cannot be written ({link.strerror}). Set HF_HOME to a folder that can."
    cause = " ".join(f"{type(chain[-1]).__name__}: {chain[-1]}".split())
    return f"{cause.rstrip('.')}. Check the connection, any proxy (HTTPS_PROXY) and its certificate (SSL_CERT_FILE), or {otherwise}"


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


def find_model(path: Path) -> Path:
    """The model folder of a run, or `path` if it is one. One on the Hub is downloaded."""
    path = on_this_machine(path)
    for folder in (path / "model", path):
        if is_saved(folder):
            return folder
    if Run(path).plan.is_file():
        raise missing_model(Run(path))
    raise FileError(path, "is not a run or a model folder. Pass the folder that was given to `train --out`.")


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
        config, weights = (
            Path(hf_hub_download(found["repository"], name, revision=found["revision"]))
            for name in (CONFIG_FILE, WEIGHTS_FILE)
        )
    except Exception as error:  # The hub's client passes on its HTTP library's errors, whose types vary.
        remedy = f"check the name, and that {CONFIG_FILE} and {WEIGHTS_FILE} lie at the top of that repository."
        raise MaskwrightError(f"Cannot download hf://{address}: {download_fault(error, remedy)}") from None
    if config.parent != weights.parent:
        raise MaskwrightError(f"hf://{address} got a new commit during the download. Run the command again.")
    return config.parent
