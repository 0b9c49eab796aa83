"""The contrast settings and the thumbnails, in the browser."""

import numpy as np
from paint_page import settle
from paint_studio import SIZE, drag

DISPLAY = "async () => (await import('/state.js')).state.display"
_THUMBNAIL = "(canvas) => canvas.width && [...canvas.getContext('2d').getImageData(20, 15, 1, 1).data].slice(0, 3)"


def test_contrast_outlasts_a_reload_until_it_is_reset(studio):
    page = studio.open()
    usual = page.evaluate(DISPLAY)
    page.click("#display summary")
    page.get_by_text("Fit to the view").click()
    page.locator("#contrast").fill("1")
    page.reload()
    settle(page)
    assert page.evaluate(DISPLAY) == usual | {"contrast": 2, "stretch_to": [0, 0, *SIZE]}
    page.click("#display summary")
    page.get_by_text("Reset").click()
    assert (page.evaluate(DISPLAY), page.input_value("#contrast")) == (usual, "0")


def test_thumbnails_lose_their_prediction_with_the_last_stroke(studio):
    def wait_until(is_grey):
        for _ in range(500):
            color = page.locator("#strip canvas").last.evaluate(_THUMBNAIL)
            if color and (np.ptp(color) < 5) == is_grey:
                return
            page.evaluate("async () => (await import('/state.js')).set({ lastActive: -Infinity })")
            page.wait_for_timeout(20)
        raise AssertionError(color)

    page = studio.open()
    studio.predicted = np.ones((3, *SIZE), np.uint8)
    drag(page, (2, 2), (8, 2))
    wait_until(is_grey=False)
    studio.predicted = None
    page.keyboard.press("Control+z")
    wait_until(is_grey=True)
