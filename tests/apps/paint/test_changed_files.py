"""Images that are renamed or replaced after they were painted on, and strokes that are damaged."""

import json
import shutil

import numpy as np
import pytest
from helpers import blobs, problems, save, understood, write
from PIL import Image, PngImagePlugin

from maskwright import MaskwrightError
from maskwright.apps.paint.gallery import key_of


@pytest.fixture
def painted(start):
    """Class 1 on `a.png`, class 2 on `b.png`, and nothing on `c.png`."""
    client = start()
    for number, name in enumerate(("a.png", "b.png"), 1):
        client.image = key_of(name)
        client.stroke(number, (10, 10))
    return client


def swap(first, second):
    held = first.rename(first.with_suffix(".held"))
    second.rename(first)
    held.rename(second)


def in_the_page(client):
    found = {}
    for name in map(client.gallery.name, client.gallery.sources):
        client.image = key_of(name)
        found[name.removesuffix(".png")] = int(client.ink().max())
    return {name: number for name, number in found.items() if number}


def in_training(client):
    return {name: int(mask.min()) for name, mask in understood(client.out)[1].items()}


@pytest.mark.parametrize(("other", "expected"), [("b", {"a": 2, "b": 1}), ("c", {"b": 2, "c": 1})])
def test_strokes_follow_their_image_when_names_are_swapped(start, painted, other, expected):
    images = painted.gallery.folder
    swap(images / "a.png", images / f"{other}.png")
    assert in_training(painted) == expected
    again = start(images, classes=0)
    assert in_the_page(again) == expected
    again.image = key_of(other + ".png")
    again.stroke(1, (30, 30))
    swap(images / "a.png", images / f"{other}.png")
    assert in_training(painted) == {"a": 1, "b": 2}
    assert understood(painted.out)[1]["a"][30, 30] == 1


def test_the_strokes_of_a_replaced_image_are_set_aside_until_it_is_back(start, painted):
    path = painted.gallery.folder / "a.png"
    original = path.read_bytes()
    save(path, blobs(9, (60, 72))[0])
    (problem,) = problems(understood(painted.out)[0], "painting")
    assert (problem.files[0].endswith("a.png"), "replaced" in problem.message) == (True, True)
    again = start(path.parent, classes=0)
    assert in_the_page(again) == in_training(again) == {"b": 2}
    again.image = key_of("a.png")
    again.stroke(3, (20, 20))
    assert in_training(again) == {"a": 3, "b": 2}
    write(path, original)
    assert in_training(again) == {"a": 1, "b": 2}
    assert understood(again.out)[1]["a"][20, 20] == 255


def test_new_metadata_is_no_new_image(painted):
    path, notes = painted.gallery.folder / "a.png", PngImagePlugin.PngInfo()
    notes.add_text("Rating", "5")
    save(path, np.array(Image.open(path)), pnginfo=notes)
    assert in_training(painted) == {"a": 1, "b": 2}


def test_an_older_painting_learns_its_images_when_it_is_opened_and_keeps_its_strokes(start, painted):
    shutil.rmtree(painted.out / "fingerprints")
    before = [path.read_bytes() for path in sorted(painted.out.glob("strokes/*"))]
    start(painted.gallery.folder, classes=0)
    swap(painted.gallery.folder / "a.png", painted.gallery.folder / "b.png")
    assert in_training(painted) == {"a": 2, "b": 1}
    assert [path.read_bytes() for path in sorted(painted.out.glob("strokes/*"))] == before


def test_an_image_that_is_replaced_under_a_running_server_or_an_unsent_stroke_takes_no_strokes(start, painted):
    images = painted.gallery.folder
    seen, running = painted.ask("GET /image")["content"], start(images, classes=0)
    swap(images / "a.png", images / "b.png")
    assert "was replaced" in running.ask("GET /image")["detail"]
    again = start(images, classes=0)
    again.image = painted.image
    assert "replaced" in again.stroke(1, (1, 1), content=seen)["detail"]


@pytest.mark.parametrize("changes", [None, {"points": []}, {"patches": [{"window": [0, 0, 2, 2], "packed": "x"}]}])
def test_a_damaged_stroke_is_named_and_kept_and_the_painting_opens(start, painted, changes):
    path = max(painted.out.glob("strokes/*"))
    damaged = write(path, json.loads(path.read_text()) | changes if changes else "{").read_bytes()
    (problem,) = problems(understood(painted.out)[0], "painting")
    assert (problem.files[0].endswith(path.name), "paint the stroke again" in problem.message) == (True, True)
    again = start(painted.gallery.folder, classes=0)
    again.stroke(3, (30, 30))
    assert ([file for file, _ in again.store.warnings], in_the_page(again)) == ([path], {"a": 3})
    assert path.read_bytes() == damaged


def test_a_stroke_of_a_later_release_is_not_taken_for_damaged(painted):
    write(painted.out / "strokes/000003.json", {"format": 99})
    with pytest.raises(MaskwrightError, match="Upgrade Maskwright"):
        understood(painted.out)
