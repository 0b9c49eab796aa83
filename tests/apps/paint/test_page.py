"""The painting page in Chromium, with the real command and the real models."""

import hashlib
import zipfile

import numpy as np
import pytest
from helpers import save
from paint_page import CHROMIUM, PATIENCE_MILLISECONDS, chromium, paint_with_mouse, served, settle
from paint_studio import colors_at

import maskwright

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    with chromium() as browser:
        opened, faults = browser.new_context().new_page(), []
        opened.set_default_timeout(PATIENCE_MILLISECONDS)
        opened.on("pageerror", faults.append)
        opened.on("dialog", faults.append)
        opened.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield opened
        assert not faults


def halves(seed):
    """Red above and blue below, with the border at another height in each."""
    labels = np.repeat(np.arange(64)[:, None] >= 26 + 4 * seed, 80, 1).astype(np.uint8)
    noise = np.random.default_rng(seed).normal(0, 12, (64, 80, 3))
    return (np.array([[200, 60, 50], [50, 70, 200]])[labels] + noise).clip(0, 255).astype(np.uint8), labels


@pytest.mark.slow
def test_from_an_empty_folder_to_a_trained_model(page, tmp_path):
    images, out = tmp_path / "images", tmp_path / "painted"
    images.mkdir()
    with served(images, out) as server:
        page.goto(server.address)
        page.get_by_text("There are no images yet").wait_for()
        files = [save(images / f"{'abc'[seed]} & <b>.png", halves(seed)[0]) for seed in range(3)]
        hashes = [hashlib.sha256(path.read_bytes()).digest() for path in files]
        page.get_by_text("Look again").click()
        settle(page)

        page.keyboard.press("F2")
        page.keyboard.type(NAME)
        page.keyboard.press("Enter")
        for image in range(2):
            for key, y in (("1", 8), ("2", 56)):
                page.keyboard.press(key)
                paint_with_mouse(page, [(10, y), (70, y)])
            settle(page)
            page.locator("#strip button").nth(image + 1).click()
            page.locator("#strip button[aria-current]", has_text="abc"[image + 1]).wait_for()
        page.wait_for_timeout(300)
        settle(page)
        page.locator("#opacity").fill("1")
        for y, color in ((28, "#0072b2"), (40, "#e69f00")):
            assert color in colors_at(page, [(x, y) for x in np.linspace(38, 42, 20)])
        page.locator("#opacity").blur()
        page.keyboard.press("n")
        page.get_by_text("unsure in the ring").wait_for()

        page.select_option("#seconds", "20")
        page.locator("#seconds option:checked").evaluate("(option) => (option.value = 12)")
        page.click("#train")
        page.get_by_role("button", name="Cancel").click()
        page.get_by_text("Cancelled").wait_for()
        page.click("#train")
        page.get_by_text("The model is trained.").wait_for()
        assert not page.locator("dialog[open]").count()
        page.get_by_role("button", name="Show the report").click()
        page.frame_locator("#report iframe").get_by_text("Maskwright report").wait_for()
        page.locator("#report button").click()
        page.click("#make-masks")
        with page.expect_download() as download:
            page.click("#get-masks")
        assert {path.name for path in files} <= set(zipfile.ZipFile(download.value.path()).namelist())

    model = maskwright.load(out / "runs/2/run")
    assert [item.name for item in model.classes] == [NAME, "class 2"]
    is_right = model.predict(files[2], indices=True) == halves(2)[1]
    assert (
        is_right[np.r_[:20, 48:64]].mean() > 0.97
    )  # No stroke is near the edge, so the clock decides where that lies.
    assert [hashlib.sha256(path.read_bytes()).digest() for path in sorted(images.iterdir())] == hashes
