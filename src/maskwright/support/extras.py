"""Libraries that only one kind of user needs."""

import importlib
import json
import shlex
import sys
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from maskwright.errors import MaskwrightError


def import_from_extra(name: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MaskwrightError(install_advice(name, extra, needed_for)) from None


def install_advice(name: str, extra: str, needed_for: str) -> str:
    return f"{needed_for} need {name.partition('.')[0]}. To get it, run: {_install_command(extra)}"


def _install_command(extra: str) -> str:
    """The command that installs an extra from where this copy came. On a package index, the project's bare name could be anyone's."""
    from urllib.request import url2pathname

    installer = [sys.executable, "-m", "pip", "install"]
    if not find_spec("pip"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    origin = _origin()
    if not origin:
        return f"{shlex.join([*installer, f'.[{extra}]'])}, in a clone of Maskwright."
    url, vcs = origin["url"], origin.get("vcs_info")
    if vcs:
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        return shlex.join([*installer, "-e", f"{url2pathname(urlsplit(url).path)}[{extra}]"])
    return shlex.join([*installer, f"maskwright[{extra}] @ {url}"])


def _origin() -> dict[str, Any]:
    """The clone, wheel or git URL that the installer has on record (PEP 610)."""
    from importlib import metadata

    records = (one.read_text("direct_url.json") for one in metadata.distributions(name="maskwright"))
    return json.loads(next(records, None) or "{}")
