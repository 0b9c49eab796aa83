"""The examples in the README and the docs run, with a few steps in place of their budgets, and with no network."""

import dataclasses
import inspect
import re
import shlex
import shutil
import socket

import pytest
from helpers import ROOT, blob_set, blobs, cli, save
from object_files import cell_set
from volume_files import organs, save_volume, volume_set

import maskwright
import maskwright.kit
from maskwright.models.presets import PRESETS
from maskwright.models.segmenter import download

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(trained[0], folder / "tiles")
    for name in ("predicted", "true_masks"):
        shutil.copytree(trained[0] / "test" / "masks", folder / name)
    blob_set(folder / "other_data", 2, seed=5, values=(0, 3, 7))
    save(folder / "scene.png", blobs(7)[0])
    save(folder / "new_images" / "a.png", blobs(8)[0])
    cell_set(folder / "cells", range(4))
    volume_set(folder / "scans")
    save_volume(folder / "new_scans" / "a.nii.gz", organs(9)[0])
    download(PRESETS["dinov2-small"])
    return folder


@pytest.fixture
def connections(monkeypatch):
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("no network")

    for holder, name in ((socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "connect_ex")):
        monkeypatch.setattr(holder, name, refuse)
    return tried


def shortened(line, model):
    line = re.sub(r"--time \S+", "--steps 4", line).replace("steps=5000", "steps=3")
    line = line.replace("--processes 4", "--processes 2").replace(" review ", " review --folds 2 ")
    return line + f" --model {model}" * (" train " in line and not re.search("--plan|--init", line))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(page, folder, trained, tmp_path, capsys, monkeypatch, connections):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    text, train = page.read_text(), maskwright.train
    if "--out runs/first" not in text:
        for name in ("first", "second"):
            shutil.copytree(trained[1], f"runs/{name}")
    model = "auto" if page.stem in ("README", "training") else "tiny"
    names = {}
    for language, block in BLOCK.findall(text):
        if language == "python":
            with monkeypatch.context() as patch:
                patch.setitem(vars(maskwright), "train", lambda data, time, **rest: train(data, steps=4, **rest))
                exec(block, names)
        for line in re.findall(r"^maskwright .*", block, re.M) if language == "sh" else ():
            code, _, said = cli(capsys, *shlex.split(shortened(line.partition("#")[0], model))[1:])
            assert code == 0, f"{line}\n{said}"
    assert not connections


@pytest.mark.parametrize("name", maskwright.kit.__all__)
def test_the_kit_page_has_each_part_with_its_arguments(name):
    reference = "".join(re.findall(r"^```text\n(.*?)^```", (ROOT / "docs" / "kit.md").read_text(), re.M | re.S))
    part = getattr(maskwright.kit, name)
    if dataclasses.is_dataclass(part):
        assert re.search(rf"^{name}[:,]", reference, re.M)
        return
    shown = re.search(rf"(?<![.\w]){name}\((.*?)\)", reference, re.S)[1]
    arguments = [argument for argument in inspect.signature(part).parameters if argument != "log"]
    assert [argument for argument in re.findall(r"(?:^|,)\s*\**([a-z]\w*)", shown) if argument != "log"] == arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / target if target else page).exists(), target
        if heading:
            assert heading in [h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", linked.read_text(), re.M)]
