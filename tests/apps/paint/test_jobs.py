"""Training, and writing masks, from the page."""

import io
import shutil
import subprocess
import sys
import time
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import blobs, save, write
from markupsafe import escape
from PIL import Image

import maskwright
from maskwright.cli import main
from maskwright.data.formats.painting import PaintFolder
from maskwright.schema.plan import Plan
from maskwright.support.console import command_line


def finished(client, task):
    state = client.ask("POST /job", task=task)
    while state["job"]["status"] == "running":
        time.sleep(0.02)
        state = client.ask("GET /state")
    return state


@pytest.fixture
def in_this_process(monkeypatch, capsys):
    """A command has ended when it is started, and no time goes into importing torch."""

    def run(command, **_):
        capsys.readouterr()
        code, printed = main(command[4:]), capsys.readouterr().out
        return SimpleNamespace(returncode=code, communicate=lambda: (printed, None))

    start_commands_with(run, monkeypatch)


def start_commands_with(popen, monkeypatch):
    monkeypatch.setattr("maskwright.apps.paint.jobs.subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen}))


def test_downloaded_masks_are_current_coloured_and_named_and_skip_a_damaged_image(
    start, trained, tmp_path, in_this_process
):
    client, images = start(), tmp_path / "images"
    client.stroke(1, (5, 5))
    shutil.copytree(trained[1], client.out / "runs/1/run")
    assert finished(client, "masks")["result"]["masks"]
    save(images / "new.png", blobs(7)[0])
    write(images / "b.png", (images / "b.png").read_bytes()[:200])
    (images / "c.png").unlink()
    assert "Write them again" in client.ask("GET /masks.zip")["detail"]
    assert not client.ask("GET /state")["result"]["masks"]

    state = finished(client, "masks")
    assert (state["job"]["status"], "No mask for 1 image: b.png" in state["result"]["warning"]) == ("done", True)
    archive = zipfile.ZipFile(io.BytesIO(client.ask("GET /masks.zip")))
    files = {name for name in archive.namelist() if not name.endswith("/")}
    assert files == {"a.png", "new.png", "overlays/a.jpg", "overlays/new.jpg", "classes.csv", "warnings.txt"}
    mask, model = Image.open(archive.open("new.png")), maskwright.load(trained[1])
    assert "model-made" in mask.info["Software"]
    np.testing.assert_array_equal(mask, model.predict(images / "new.png"))
    colors = {"#" + bytes(color).hex() for _, color in mask.convert("RGB").getcolors()}
    assert colors == {item.color for item in model.classes}
    assert all(
        f"{item.value},{item.name},{item.color}".encode() in archive.read("classes.csv") for item in model.classes
    )


def test_a_paintings_report_has_its_colours_and_leads_back_to_it(start, tmp_path):
    client = start(classes=2)
    client.act("class", number=1, name="background", color="#102030")
    client.act("class", number=2, color="#202020")
    for number in (1, 2):
        client.stroke(number, (5, 20 * number), (60, 20 * number))
    copy = PaintFolder(client.out / "runs/1/painting")
    client.store.copy_to(copy)
    run = maskwright.train(copy.folder, out=client.out / "runs/1/run", model="tiny", steps=1).run
    page = (run / "report.html").read_text()
    assert all(f"background: {color}" in page for color in ("#102030", "#202020"))
    assert str(escape(command_line("paint", tmp_path / "images", out=client.out))) in page


def test_one_class_is_refused_in_the_pages_own_words(start, in_this_process):
    client = start()
    client.stroke(1, (5, 5), (30, 5))
    job = finished(client, "train")["job"]
    assert (job["status"], "--" in job["said"]) == ("failed", False)
    assert job["said"].endswith("have class 1. Paint a stroke of another class, and train again.")


@pytest.mark.parametrize("is_late", [False, True])
def test_the_stages_and_the_outcome_of_a_cancel_are_true(start, trained, monkeypatch, is_late):
    sleeper = [sys.executable, "-c", "import time; time.sleep(60)"]
    start_commands_with(lambda _, **options: subprocess.Popen(sleeper, **options), monkeypatch)
    client = start()
    client.stroke(1, (5, 5))
    assert client.ask("POST /job", task="train")["job"]["said"].startswith("Reading the labels")
    run = client.out / "runs/1/run"
    write(run / "plan.json", (trained[1] / "plan.json").read_bytes())
    stage = Plan.load(run / "plan.json").stages[0].name.capitalize()
    write(run.parent / "log.txt", f"Encoding 3/4, 1 s left\n{stage} 10/40, 9 s left  loss 0.4\n")
    job = client.ask("GET /state")["job"]
    assert (job["said"], job["fraction"]) == ("Learning, stage 1 of 1…", 0.25)
    if is_late:
        write(run / "report.html", "")
    state = client.ask("POST /cancel")
    assert (state["job"]["status"], bool(state["result"])) == (("done", True) if is_late else ("cancelled", False))
    assert ("too late" in state["job"]["said"]) == is_late
