"""The command that a missing extra is installed with."""

import re
import shlex

import pytest
from helpers import ROOT

from maskwright import MaskwrightError
from maskwright.support import extras

GIT = {"url": "https://example.org/maskwright.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, ["-e", "/my clone[onnx]"]),
        ({"url": "file:///clone", "dir_info": {}}, ["maskwright[onnx] @ file:///clone"]),
        ({"url": "file:///maskwright.whl", "archive_info": {}}, ["maskwright[onnx] @ file:///maskwright.whl"]),
        (GIT, ["maskwright[onnx] @ git+https://example.org/maskwright.git@abc"]),
        ({}, [".[onnx],", "in", "a", "clone", "of", "Maskwright."]),
    ],
)
def test_it_installs_from_where_this_copy_came(monkeypatch, origin, ending):
    monkeypatch.setattr(extras, "_origin", lambda: origin)
    with pytest.raises(MaskwrightError) as raised:
        extras.import_from_extra("no_such_package", "onnx", "Files")
    words = shlex.split(str(raised.value).partition("run: ")[2])
    assert ("install" in words, [word.replace("\\", "/") for word in words[-len(ending) :]]) == (True, ending)


def test_the_installer_has_this_copys_origin_on_record():
    assert extras._origin()["url"]


def test_no_page_or_message_installs_by_the_bare_name():
    files = [*ROOT.glob("*.md"), *(path for top in ("docs", "src", "examples") for path in (ROOT / top).rglob("*"))]
    texts = {path: path.read_text("utf-8") for path in files if path.suffix in (".md", ".py", ".html", ".js")}
    bare = re.compile(r"(install|add)( -\S+)* [\"']?maskwright(?!(\[[^]]*\])? @|[/.])")
    assert bare.search('pip install "maskwright[onnx]"')
    assert [path for path, text in texts.items() if bare.search(text)] == []
