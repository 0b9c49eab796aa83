"""Without what a build machine has: its variables, caches, programs, locale and rights, and its lack of a screen."""

import json
import os
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from helpers import ROOT, blob_set, cli, write
from mock_hub import mock_hub

from maskwright.models.hub import weights_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows needs variables of its own, and has no pty")
MASKWRIGHT = sys.executable, "-m", "maskwright"


@pytest.mark.slow
@pytest.mark.lowest
def test_the_demo_runs_with_an_empty_home_and_no_settings(tmp_path):
    name = "facebook/dinov2-small"
    in_ascii = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with mock_hub({f"{name}/model.safetensors": weights_file(name).read_bytes()}) as hub:
        settings = {"HOME": str(tmp_path / "home"), "PATH": "", "HF_ENDPOINT": hub.address} | in_ascii
        settings["OMP_WAIT_POLICY"] = "passive"  # Its threads would spin on the cores that other tests need.
        command = [*MASKWRIGHT, "demo", "--time", "4s", "--json"]
        done = subprocess.run(command, env=settings, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1].startswith("Next, ")) == (0, True), done.stderr
    assert json.loads(done.stdout)["plan"]["model"]["encoder"] == "dinov2-small"
    assert any("/xorbs/" in path for path in hub.asked)
    assert all(re.search("/resolve/|/token|/reconstructions?/|/xorbs/", path) for path in hub.asked), hub.asked
    assert (tmp_path / "runs/demo/report.html").is_file()
    (arrays,) = (tmp_path / "home").rglob("arrays")
    assert arrays.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_on_a_desktop_paint_opens_a_browser_that_gets_in(tmp_path):
    opened = tmp_path / "opened"
    browser = write(tmp_path / "browser", f'#!/bin/sh\necho "$1" > "{opened}"\n')
    browser.chmod(0o700)
    settings = {"HOME": str(tmp_path), "DISPLAY": ":99", "BROWSER": str(browser), "PATH": ""}
    command = [*MASKWRIGHT, "paint", blob_set(tmp_path / "data"), "--out", tmp_path / "painted", "--port", "0"]
    terminal, its_end = os.openpty()
    with subprocess.Popen(command, env=settings, stderr=its_end) as paint:
        try:
            while paint.poll() is None and not (opened.exists() and opened.read_text()):
                time.sleep(0.05)
            page = Path(urlsplit(opened.read_text().strip()).path)
            assert page.parent.stat().st_mode & 0o077 == 0  # The token is on no command line, and in no open file.
            address = re.search(r'url=([^"]+)', page.read_text())[1]
            assert [httpx.get(one, trust_env=False).status_code for one in (address, address[:-1])] == [200, 401]
        finally:
            paint.terminate()
    for descriptor in (terminal, its_end):
        os.close(descriptor)
    assert not page.exists()


@pytest.mark.skipif(os.name == "posix" and os.geteuid() == 0, reason="root may write anywhere")
def test_a_home_and_data_that_cannot_be_written_stop_nothing(tmp_path, monkeypatch, capsys):
    locked = blob_set(tmp_path / "locked" / "data").parent
    for path in [locked, *locked.rglob("*")]:
        path.chmod(0o555)
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(locked / "cache"))
    train = "train", locked / "data", "--model", "tiny", "--steps", 2, "--out"
    code, _, said = cli(capsys, *train, tmp_path / "run")
    assert (code, "Cannot write to the cache" in said) == (0, True)
    for call in (train, ("predict", tmp_path / "run", locked / "data/images", "--out")):
        code, result, _ = cli(capsys, *call, locked / "out")
        assert (code, "permissions" in result["error"], str(locked) in result["error"]) == (2, True, True)


@pytest.mark.slow
@pytest.mark.lowest
def test_importing_the_extras_tries_no_network():
    program = "import sys\nsys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and sys.exit(event))\n"
    program += "import cv2, fastapi, nibabel, pydicom, SimpleITK, uvicorn"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = (path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts)
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= set(zipfile.ZipFile(wheel).namelist())
