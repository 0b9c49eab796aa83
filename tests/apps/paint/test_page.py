"""The painting page in Chromium, with real pointer events."""

import hashlib
import json
import zipfile

import numpy as np
import pytest
from helpers import blobs, save, understood
from paint_page import CHROMIUM, PATIENCE_MILLISECONDS, chromium, on_screen, paint_with_mouse, served, settle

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


def press(page, key):
    before = page.evaluate("async () => (await import('/state.js')).state.server.version")
    page.keyboard.press(key)
    while page.evaluate("async () => (await import('/state.js')).state.server.version") == before:
        page.wait_for_timeout(20)


def color_at(page, point):
    script = """async ([x, y]) => {
        await new Promise(requestAnimationFrame);
        await new Promise(requestAnimationFrame);
        const canvas = document.getElementById("canvas"), box = canvas.getBoundingClientRect();
        return [...canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data].slice(0, 3);
    }"""
    return page.evaluate(script, on_screen(page, [point])[0])


def stored(out):
    return [json.loads(path.read_text()) for path in sorted((out / "strokes").glob("*.json"))]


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
        press(page, "Enter")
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
        assert [color_at(page, (40, y)) for y in (28, 40)] == [[0, 114, 178], [230, 159, 0]]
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
    assert (model.predict(files[2], indices=True) == halves(2)[1]).mean() > 0.93
    assert [hashlib.sha256(path.read_bytes()).digest() for path in sorted(images.iterdir())] == hashes


@pytest.mark.slow
def test_no_stroke_is_lost_to_a_reload_a_second_tab_or_a_killed_server(page, tmp_path):
    images, out = save(tmp_path / "images/a.png", blobs(0, (64, 80))[0]).parent, tmp_path / "painted"
    with served(images, out) as server:
        page.goto(server.address)
        settle(page)
        assert "token" not in page.url
        paint_with_mouse(page, [(10, 10), (30, 10)])
        page.reload()
        settle(page)
        other = page.context.new_page()
        other.goto(server.address)
        settle(other)
        paint_with_mouse(other, [(10, 20), (30, 20)])
        settle(other)
        other.close()

        server.process.kill()
        server.process.wait()
        paint_with_mouse(page, [(10, 30), (30, 30)])
        page.get_by_text("1 not saved yet").wait_for()
        assert color_at(page, (20, 30)) == [0, 114, 178]
    with served(images, out, port=server.port) as again:
        page.get_by_text("Open the new address").wait_for()
        page.goto(again.address)
        settle(page)
        assert [round(stroke["points"][0][1]) for stroke in stored(out)] == [10, 20, 30]

        page.keyboard.press("2")
        page.keyboard.press("p")
        for corner in [(50, 10), (70, 10), (70, 30), (50, 30)]:
            page.mouse.click(*on_screen(page, [corner])[0])
        press(page, "Enter")
        page.keyboard.press("e")
        paint_with_mouse(page, [(60, 20)])
        paint_with_mouse(page, [(20, 10)])
        settle(page)
        press(page, "Control+z")
        press(page, "Control+z")
        press(page, "Control+Shift+z")
    (mask,) = understood(out)[1].values()
    assert [mask[y, x] for x, y in [(20, 10), (20, 30), (52, 12), (60, 20), (40, 50)]] == [1, 1, 2, 255, 255]
