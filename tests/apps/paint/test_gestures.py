"""Who gets the pointer and the keys, and what the page shows while the server is slow or down."""

import json

import numpy as np
import pytest
from marionette import FIREFOX, firefox
from paint_page import on_screen, settle
from paint_studio import Studio, colors_at, drag, keys, masks_in, middle, shown_classes, tap

pytestmark = pytest.mark.slow
SQUARE = [(4, 4), (14, 4), (14, 14), (4, 14)]


def held_back(page, pattern):
    """Requests for it get no answer until the function that this gives is called."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))

    def release():
        while not routes:
            page.wait_for_timeout(10)
        page.unroute_all()

    return release


def test_nothing_takes_the_pointer_or_the_focus_during_a_stroke(studio, monkeypatch):
    page = studio.open()
    start, halfway, end = on_screen(page, [(5, 5), (20, 5), (20, 25)])
    job = {"task": "train", "status": "running", "said": "Training", "fraction": 0.5}
    result = {"folder": "runs/1", "masks": False, "onnx": False, "warning": ""}
    told = {"job": job, "result": None}
    monkeypatch.setattr("maskwright.apps.paint.jobs.Jobs.state", lambda _: told)
    studio.catch_up(page)
    page.locator("#running").wait_for()

    release = held_back(page, "**/image?*")
    keys(page, "ArrowRight")
    page.mouse.move(*start)
    page.mouse.down()
    release()
    told.update(job=job | {"status": "done"}, result=result)
    page.evaluate("dispatchEvent(new Event('focus'))")
    page.locator("#result").wait_for()
    keys(page, "2")
    page.mouse.move(*halfway)
    assert not page.locator("dialog[open]").count()
    page.mouse.up()
    settle(page)
    assert page.title().startswith("b.png")

    page.mouse.down()
    page.evaluate("dispatchEvent(new Event('blur'))")  # Another window took the mouse, and its button's release.
    page.mouse.move(*end)
    page.mouse.up()
    settle(page)
    assert [(one.image, one.number, one.points[-1]) for one in studio.strokes()] == [
        ("a.png", 1, pytest.approx((20, 5), abs=0.1)),
        ("b.png", 2, pytest.approx((20, 5), abs=0.1)),
    ]


def test_a_polygon_is_kept_and_can_be_changed_until_it_is_closed_on_purpose(studio):
    page = studio.open()
    keys(page, "p")
    (x, y), (far_x, _) = on_screen(page, [(10, 10), (20, 10)])
    step = 8 * 10 / (far_x - x)
    for across, down in [(0, 0), (8, 0), (8, 8), (0, 8), (0, 16)]:
        page.mouse.click(x + across, y + down)
    keys(page, "Control+z", "Control+z", "Control+Shift+z")
    drag(page, (10 + step, 10 + step), (30, 25))
    keys(page, "b", "Enter", "2", "ArrowRight")
    page.get_by_text("The unfinished polygon stays on a.png").wait_for()
    keys(page, "p", "ArrowLeft")
    settle(page)
    page.reload()
    settle(page)
    keys(page, "Escape", "Control+Shift+z")
    assert not studio.strokes()

    page.mouse.dblclick(x, y)
    settle(page)
    (stroke,) = studio.strokes()
    assert (stroke.image, stroke.number) == ("a.png", 2)
    assert np.allclose(stroke.points, [(10, 10), (10 + step, 10), (30, 25), (10, 10 + step)], atol=0.1)
    assert page.is_disabled("#drop")


def test_typing_a_space_and_double_clicks_do_only_what_was_meant(studio):
    page = studio.open()
    page.locator("#classes input[type=text]").nth(1).click()
    page.keyboard.type("bag\n")
    settle(page)
    release = held_back(page, "**/act")
    page.keyboard.type("ccat\n")  # The name comes before the server has made the class.
    release()
    settle(page)
    assert studio.class_names() == ["class 1", "bag", "cat"]
    page.dblclick("#add-class")
    keys(page, "Enter")
    settle(page)
    page.locator("#classes li").first.hover()
    page.locator("#classes li").first.get_by_label("Delete").dblclick()
    settle(page)
    assert studio.class_names() == shown_classes(page) == ["bag", "cat", "class 4"]

    page.locator("#seconds").focus()
    page.select_option("#seconds", "300")
    before = on_screen(page, [(0, 0)])
    page.keyboard.down("Space")
    drag(page, (10, 10), (15, 10))
    page.keyboard.up("Space")
    assert on_screen(page, [(0, 0)]) != before
    keys(page, "f")
    page.mouse.dblclick(*on_screen(page, [(20, 20)])[0])
    settle(page)
    assert [one.tool for one in studio.strokes()] == ["fill"]


def test_without_a_server_only_strokes_wait_and_they_keep_their_order(studio):
    page, other = studio.open(), studio.open()
    drag(page, (5, 5), (9, 5))
    settle(page)
    painting = page.evaluate("async () => (await import('/state.js')).state.server.painting")
    mark = {"id": "old", "tool": "brush", "number": 1, "points": [[5, 8]], "width": 1}
    of_version_2 = {"image": next(iter(studio.store.painted())), "mark": mark, "display": {}, "time": 1}
    studio.stop()
    page.evaluate(
        "([key, text]) => localStorage.setItem(key, text)", [f"stroke {painting} old", json.dumps(of_version_2)]
    )
    keys(page, "Shift+Delete")
    page.get_by_text("That was not done").wait_for()
    keys(page, "c", "Control+z", "ArrowRight")
    drag(other, (5, 10), (9, 10))
    other.get_by_text("2 not saved yet").wait_for()
    other.close()
    drag(page, (5, 15), (9, 15))
    page.get_by_text("3 not saved yet").wait_for()
    assert shown_classes(page) == ["class 1", "class 2"]
    assert page.title().startswith("a.png")
    assert page.locator("#strip [aria-current]").inner_text() == "a.png"

    studio.start()
    page.get_by_text("Open the new address").first.wait_for()
    page.goto(studio.server.address)
    studio.catch_up(page)
    assert "token" not in page.url
    assert studio.class_names() == ["class 1", "class 2"]
    release = held_back(page, "**/act")
    drag(page, (5, 20), (9, 20))
    keys(page, "Control+z")
    drag(page, (5, 25), (9, 25))
    release()
    settle(page)
    assert [(one.image, round(one.points[0][1])) for one in studio.strokes()] == [
        ("a.png", y) for y in (5, 8, 10, 15, 25)
    ]


def test_clicks_wait_for_the_encoder_while_painting_goes_on(studio):
    studio.click = {"status": "missing", "advice": "Install the extra."}
    page = studio.open()
    keys(page, "s")
    tap(page, (30, 5))
    page.get_by_text("Install the extra.").wait_for()
    studio.click, studio.is_encoded = {"status": "ready", "advice": ""}, False
    studio.catch_up(page)
    page.locator("#advice").wait_for(state="hidden")
    tap(page, *middle((10, 10), (30, 10)))
    keys(page, "Control+z", "b")
    drag(page, (5, 25), (9, 25))
    page.locator("#get-labels:not([inert])").wait_for()
    assert [one.origin for one in studio.strokes()] == ["hand"]
    studio.is_encoded = True
    settle(page)

    keys(page, "s")
    before = colors_at(page, [(2, 2)])
    page.mouse.move(*on_screen(page, [(20, 20)])[0])
    while colors_at(page, [(2, 2)]) == before:  # The stand-in's preview lies there.
        page.wait_for_timeout(20)
    tap(page, *middle((12, 10)), button="right")
    settle(page)
    keys(page, "Control+z")
    settle(page)
    page.keyboard.down("Alt")
    tap(page, *middle((10, 13)))
    settle(page)
    with page.expect_download() as download:
        page.click("#get-labels")
    assert np.count_nonzero(masks_in(download.value.path().read_bytes())["objects/a"]) == 25 - 10


def test_a_click_adds_to_its_object_when_another_tab_has_saved_that(studio):
    studio.open()
    page = studio.open()
    page.evaluate("""() => {
        const [request, gate] = [navigator.locks.request.bind(navigator.locks), new Promise((go) => (window.go = go))];
        navigator.locks.request = (...given) => gate.then(() => request(...given));
    }""")
    keys(page, "s")
    tap(page, *middle((10, 10)))
    while not studio.strokes() or page.evaluate("Object.keys(localStorage).some((key) => key.startsWith('stroke'))"):
        page.wait_for_timeout(10)
    page.evaluate("go()")
    page.keyboard.down("Shift")
    tap(page, *middle((20, 10)))
    settle(page)
    objects = masks_in(studio.context.request.get(f"http://127.0.0.1:{studio.port}/labels.zip").body())["objects/a"]
    assert np.bincount(objects.ravel())[1:].tolist() == [2 * 25]


@pytest.mark.parametrize("studio", [{"size": (2300, 500)}], indirect=True)
def test_labels_differ_from_the_prediction_and_thin_strokes_show_from_afar(studio):
    studio.predicted = np.stack([np.ones((8, 8)), *np.zeros((2, 8, 8))]).astype(np.uint8)
    page = studio.open()
    page.locator("#size").fill("0")
    keys(page, "p")
    tap(page, (50, 100), (450, 100), (450, 1100), (50, 1100))
    keys(page, "Enter", "2", "b")
    rows = range(200, 1000, 101)
    for y in rows:
        drag(page, (100, y), (400, y))
    keys(page, "m")
    settle(page)
    assert int(page.inner_text("#zoom")[:-1]) < 25
    for y in rows:
        assert studio.store.painting.classes[1].color in colors_at(page, [(250, y + down) for down in range(-12, 13)])
    label, border, predicted = (
        set(colors_at(page, [(x, y) for x in range(left, left + 60)]))
        for left, y in ((200, 150), (20, 150), (200, 1500))
    )
    assert len(label) == 1
    assert len(predicted) == 2
    assert not label & predicted
    assert len(border - label - predicted) == 2


def main_path(studio, page, slide, choose):
    """Every tool and every edit of objects, with no key."""
    slide((4.5, 25.5), (14.5, 25.5))
    choose("#classes li:nth-child(2) .key")
    choose("[value=polygon]")
    for corner in SQUARE:
        slide(corner)
    slide((14, 14), (14, 18))
    choose("#close")
    choose("[value=click]")
    slide((20, 4), (30, 10))
    choose("[data-for=click] [value=remove]")
    slide((29.5, 9.5))
    choose("[value=new]")
    slide((24.5, 20.5))
    choose("[value=select]")
    slide((8, 8))
    slide((9.5, 2), (9.5, 20))
    settle(page)
    assert page.inner_text("#objects").startswith("4 objects")
    choose("[data-for=select] [value=add]")
    slide((22, 6))
    slide((24, 20))
    choose("#merge")
    choose("#delete")
    choose("#undo")
    settle(page)
    page.reload()
    settle(page)
    assert page.inner_text("#objects").startswith("3 objects")
    content = page.evaluate("async () => [...await (await fetch('/labels.zip')).bytes()]")
    classes, objects = (masks_in(bytes(content))[f"{folder}/a"] for folder in ("masks", "objects"))
    spots = ([25, 8, 16, 6, 20, 9], [9, 6, 13, 22, 24, 29])
    assert classes[spots].tolist() == [1, 2, 2, 2, 2, 255]
    none, left, right, box, clicked, removed = objects[spots]
    assert (none, removed, box) == (0, 0, clicked)
    assert len({0, left, right, box}) == 4
    assert colors_at(page, [(9, 25)]) == [studio.store.painting.classes[0].color]


@pytest.mark.parametrize("studio", [{"touch": True}], indirect=True)
@pytest.mark.parametrize("device", ["touch", "pen"])
def test_every_tool_works_by_touch_and_by_pen(studio, device):
    page = studio.open()
    session = studio.context.new_cdp_session(page)

    def touch(kind, *places):
        points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    def pen(kind, place):
        event = {"type": f"mouse{kind}", "x": place[0], "y": place[1], "pointerType": "pen", "clickCount": 1}
        session.send("Input.dispatchMouseEvent", event | {"button": "left", "buttons": int(kind != "Released")})

    def slide(*points):
        start, *rest = on_screen(page, points)
        touch("Start", start) if device == "touch" else pen("Pressed", start)
        for place in rest:
            touch("Move", place) if device == "touch" else pen("Moved", place)
        if device == "pen":  # The hand comes to rest beside it.
            touch("Start", (700, 400))
            pen("Released", [start, *rest][-1])
        touch("End")

    main_path(studio, page, slide, page.tap)

    page.tap("[value=brush]")
    zoom, strokes = page.inner_text("#zoom"), len(studio.strokes())
    touch("Start", (600, 300), (700, 300))
    touch("Move", (550, 300), (750, 300))
    touch("End")
    settle(page)
    assert int(page.inner_text("#zoom")[:-1]) == pytest.approx(2 * int(zoom[:-1]), rel=0.01)
    assert len(studio.strokes()) == strokes


@pytest.mark.skipif(not FIREFOX, reason="Firefox is not on the PATH")
def test_every_tool_works_in_firefox(tmp_path, monkeypatch):
    studio = Studio(tmp_path, None, monkeypatch)
    with firefox(tmp_path / "profile") as page:
        page.goto(studio.server.address)
        settle(page)
        page.click("#classes input[type=text]")
        page.type("bag\ue007")  # Enter.
        main_path(studio, page, lambda *points: page.drag(*on_screen(page, points)), page.click)
    studio.stop()
    assert studio.class_names() == ["bag", "class 2"]
