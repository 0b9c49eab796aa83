"""The examples in the README and the docs run, with a few steps in place of their budgets, and with no network."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, UTM, blob_set, blobs, cli, save, save_tiff, write
from object_files import cell_set
from slide_files import write_slide
from volume_files import organs, save_volume, volume_set

import maskwright
import maskwright.kit
from maskwright.cli.parser import SUBCOMMANDS
from maskwright.models.families import PRESETS, download

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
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
    for name in ("slides", "new_slides"):
        (folder / name).mkdir()
        write_slide(folder / name / "case1.svs", 512, square=64, tissue=1)
    blob_set(folder / "parts", values=(0, 255))
    for number, name in enumerate(("good", "ok", "normal", "clean")):
        save(folder / "more_parts" / "bad" / f"{number}.png", blobs(20 + number)[0])
        save(folder / "more_parts" / "good" / f"{name}.png", blobs(10 + number, classes=1)[0])
        save(folder / "parts" / "images" / f"{name}.png", blobs(number, classes=1)[0])
    save(folder / "part.png", blobs(9, classes=2)[0])
    sampled_scene(folder / "site")
    (folder / "new_slides" / "case1.geojson").unlink()
    painted = ROOT / "tests" / "promises" / "format2" / "painted"
    shutil.copytree(painted / "painting", folder / "painted")
    shutil.copytree(painted / "images", folder / "photos")
    download(PRESETS["dinov2-small"])
    download(PRESETS["compact"])  # The ResNet of the example of `--encoder`.
    return folder


def sampled_scene(folder):
    """Fields of two classes, with a small square drawn in each."""
    fields = np.indices((4, 4)).sum(0) % 2
    pixels = 60 + 100 * np.kron(fields, np.ones((24, 24))) + np.random.default_rng(0).normal(0, 9, (96, 96))
    save_tiff(folder / "scene.tif", pixels.astype(np.uint8), **UTM)
    features = []
    for (row, column), index in np.ndenumerate(fields):
        corners = 24 * np.array([column, row]) + [(8, 8), (16, 8), (16, 16), (8, 16), (8, 8)]
        geometry = {"type": "Polygon", "coordinates": [[UTM["transform"] @ corner for corner in corners.tolist()]]}
        features.append({"type": "Feature", "properties": {"class": ["soil", "crop"][index]}, "geometry": geometry})
    crs = {"type": "name", "properties": {"name": UTM["crs"]}}
    write(folder / "samples.geojson", {"type": "FeatureCollection", "crs": crs, "features": features})


@pytest.fixture
def served(monkeypatch):
    """`paint` and `serve` end as soon as they listen. The list gets the server's app."""
    apps = []
    monkeypatch.setattr("maskwright.apps.paint.server.Server.serve_forever", lambda _: None)
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _: apps.append(server.config.app))
    return apps


def curl(app, line):
    from fastapi.testclient import TestClient

    _, _, form, address, *_ = shlex.split(line)
    field, _, name = form.partition("=@")
    with open(name, "rb") as file:
        return TestClient(app, base_url="http://127.0.0.1").post(f"http://{address}", files={field: file})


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
    line = line.replace("--fps 20", "--fps 2") + " --port 0" * bool(re.search(" (paint|serve) ", line))
    return line + f" --model {model}" * (" train " in line and not re.search("--plan|--init|--anomaly", line))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(page, folder, trained, tmp_path, capsys, monkeypatch, connections, served):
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
            assert said.splitlines()[-1].startswith("Next, ")
        for line in re.findall(r"^curl .*", block, re.M) if language == "sh" else ():
            assert curl(served[-1], line).status_code == 200
    for named in re.findall(r"`((?:runs|counted|masks|mapped)/[\w/.]+)`", text) if "guides" in page.parts else ():
        assert Path(named).exists(), named
    assert not connections


def test_the_kit_page_names_each_part():
    assert not set(maskwright.kit.__all__) - set(re.findall(r"`(\w+)`", (ROOT / "docs/kit.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / target if target else page).exists(), target
        if heading:
            assert heading in [
                h.lower().replace(",", "").replace(" ", "-") for h in re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            ]


@pytest.mark.slow
def test_the_site_builds_with_every_public_name_and_loads_nothing_from_outside(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path], cwd=ROOT, check=True)
    commands, python = ((tmp_path / name).read_text("utf-8") for name in ("commands.html", "python.html"))
    assert all(f"usage: maskwright {command.name} " in commands for command in SUBCOMMANDS)
    assert all(f">{name}</h3>" in python for name in maskwright.__all__)
    assert all(f">kit.{name}</h3>" in python for name in maskwright.kit.__all__)
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r"<(script|link|img)[^>]+(src|href)=.(https?:)?//", page.read_text("utf-8")), page


def test_the_files_that_the_architecture_names_are_there():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    tops = ROOT, ROOT / "src/maskwright", ROOT / "src/maskwright/apps"
    assert named
    assert [name for name in named if "NAME" not in name and not any((top / name).exists() for top in tops)] == []
