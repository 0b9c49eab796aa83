"""What the page's server stores, predicts and refuses."""

import os
import signal
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from fastapi import APIRouter
from helpers import blob_set, blobs, save, save_tiff, understood, write
from paint_page import served
from scipy import ndimage

import maskwright
from maskwright import MaskwrightError
from maskwright.apps import web
from maskwright.apps.paint import server as page_server
from maskwright.apps.paint.gallery import key_of
from maskwright.apps.paint.ink import Ink
from maskwright.apps.paint.loading import load_labels, numbers_of
from maskwright.apps.paint.server import Server
from maskwright.data.formats.painting import shapes_of
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import Class, Classes
from maskwright.schema.painting import Stroke
from maskwright.schema.window import Window


def paint_each_class(client, labels):
    for index in range(labels.max() + 1):
        y, x = np.unravel_index(
            ndimage.distance_transform_edt(np.pad(labels == index, 1)).argmax(), np.add(labels.shape, 2)
        )
        client.stroke(index + 1, (int(x) - 4, int(y) - 1), (int(x) + 2, int(y) - 1), width=5)


def test_training_reads_what_the_page_shows_across_squares(start, tmp_path):
    client = start(save(tmp_path / "wide/a.png", blobs(0, (90, 1100))[0]).parent)
    rng = np.random.default_rng(0)
    for number in rng.integers(4, size=14).tolist():
        points = rng.uniform(-20, (1120, 110), (4, 2)).tolist()
        client.stroke(number, *points, tool=rng.choice(["brush", "brush", "polygon"]), width=rng.integers(1, 20).item())
    shown = np.hstack([client.ink(column=column) for column in range(3)])
    (mask,) = understood(client.out)[1].values()
    assert len(np.unique(shown)) == 4
    np.testing.assert_array_equal(np.where(mask == 255, 0, mask), shown)
    assert set(np.unique(client.ink(level=2))) >= {1, 2, 3}


def test_ink_that_is_drawn_stroke_by_stroke_is_that_of_all_strokes_at_once(start):
    client, rng = start(), np.random.default_rng(0)
    for turn in range(40):
        if turn % 13 == 12:
            client.act("class", number=2, deleted=turn % 2 == 0)
        elif rng.random() < 0.3:
            client.act(rng.choice(["undo", "redo"]))
        else:
            tool = "polygon" if turn % 5 == 0 else "brush"
            client.stroke(int(rng.integers(4)), *rng.uniform(0, 60, (3, 2)).tolist(), tool=tool, width=9)
        if rng.random() < 0.7:
            at_once = Ink(client.store, client.gallery).numbers(client.image, Window(0, 0, 60, 72))
            np.testing.assert_array_equal(client.ink(), at_once)
    assert len(np.unique(client.ink())) > 2


def test_a_brush_has_its_width(start):
    client = start()
    client.stroke(1, (10.5, 20.5), (50.5, 20.5), width=7)
    rows, columns = np.mgrid[:60, :72]
    np.testing.assert_array_equal(client.ink(), np.hypot(rows - 20, columns - columns.clip(10, 50)) <= 3.5)


@pytest.mark.slow
def test_the_prediction_follows_edges_and_is_accepted_as_model_made(start):
    client = start()
    paint_each_class(client, blobs(0, (60, 72))[1])
    classes, _, _ = client.raster("GET /overlay", tile=0)
    np.testing.assert_array_equal(classes == 0, client.ink() > 0)

    client.image = key_of("b.png")
    assert (client.raster("GET /overlay", tile=0)[0] - 1 == blobs(1, (60, 72))[1]).mean() > 0.95
    client.stroke(3, (68, 55))
    assert client.act("accept", window=[0, 0, 60, 72])["painted"][client.image] == ["hand", "model"]
    assert (client.ink().min(), client.ink()[55, 68]) == (1, 3)
    catalog = read_catalog(client.out, DataOptions())
    assert [(one.is_model_made, one.split) for one in catalog.samples] == [(False, "val"), (True, "train")]


def test_a_fill_stays_inside_strokes_or_else_in_what_looks_alike(start):
    client, labels = start(), blobs(0, (60, 72))[1]
    y, x = map(int, ndimage.center_of_mass(labels == 1))
    client.stroke(2, (x, y), tool="fill")
    assert (labels[client.ink() == 2] == 1).all()
    assert (client.ink() == 2).sum() > 0.5 * (labels == 1).sum()
    client.stroke(1, (45, 5), (68, 5), (68, 50), (45, 50), (45, 5))
    client.stroke(3, (55, 20), tool="fill")
    assert (client.ink()[8:48, 48:66] == 3).all()
    assert (client.ink() == 3).sum() < 23 * 45


def test_classes_change_at_any_time_and_a_stroke_is_stored_once(start):
    client = start()
    for number in (1, 2, 2, 3):
        client.stroke(number, (10 * number, 10), sent_as=f"sent-{number}")
    client.act("class", number=1, name="Background")
    client.act("class", number=3, name="pond", color="#123456")
    client.act("class", number=2, deleted=True)
    assert "another class has that name" in client.act("class", number=1, name="POND")["detail"]
    items = read_catalog(client.out, DataOptions()).classes.items
    assert [(one.name, one.value) for one in items] == [("Background", 0), ("pond", 1)]
    assert (items[1].color, len(list(client.out.glob("strokes/*")))) == ("#123456", 3)
    client.act("class", number=2, deleted=False)
    assert set(np.unique(start(classes=0).ink())) == {0, 1, 2, 3}


def test_redo_brings_back_the_stroke_that_was_undone_last(start):
    client = start()
    for number in (1, 2):
        client.stroke(number, (10 * number, 10))
    client.act("undo")
    client.stroke(3, (30, 10))
    client.act("undo")
    assert not client.act("redo")["redo"]
    assert set(np.unique(client.ink())) == {0, 1, 3}


@pytest.mark.parametrize("values", [(0, 3, 7), (0, 255), (1, 2, 3)])
def test_loaded_masks_keep_their_values_under_new_names(start, tmp_path, values):
    data = blob_set(tmp_path / "data", 2, values=values)
    client, catalog = start(data, classes=0), read_catalog(data, DataOptions())
    load_labels(catalog, client.store, client.gallery)
    client.act("class", number=2, name="renamed")
    assert numbers_of(catalog.classes, client.store) == list(range(1, len(values) + 1))
    np.testing.assert_array_equal(understood(client.out)[1]["images/s0n0"], understood(data)[1]["images/s0n0"])


def test_masks_are_loaded_once_and_can_be_corrected(start, tmp_path):
    data = blob_set(tmp_path / "data", 3)
    client = start(data, classes=0)
    for _ in range(2):
        load_labels(read_catalog(data, DataOptions()), client.store, client.gallery)
    np.testing.assert_array_equal(client.ink() - 1, blobs(0)[1])
    client.stroke(3, (1, 1), width=1)
    assert (client.ink() - 1 != blobs(0)[1]).sum() == 1
    assert (len(client.gallery.sources), client.gallery.inputs()) == (3, [data / "images"])
    assert len(list(client.out.glob("strokes/*"))) == 4


def test_it_starts_from_a_run_whose_other_classes_outlive_a_stroke(start, trained):
    model = maskwright.load(trained[1])
    client = start(trained[0] / "test/images", classes=0, predictor=model._predictor)
    expected = model.predict(trained[0] / "test/images/s2n0.png", indices=True) + 1
    np.testing.assert_array_equal(client.raster("GET /overlay", tile=0)[0], expected)
    client.stroke(1, (44, 2), (44, 10))
    assert (client.raster("GET /overlay", tile=0)[0] == expected).mean() > 0.9
    client.act("new-class")
    client.stroke(4, (40, 30), (46, 30))
    assert {2, 3} <= set(np.unique(client.raster("GET /overlay", tile=0)[0]))


def test_sixteen_bits_and_many_bands_are_stretched_and_learned(start, tmp_path):
    pixels, labels = blobs(0, (60, 72))
    save_tiff(tmp_path / "deep/a.tif", np.dstack([pixels[::-1, :, :2] * 0, pixels]).astype(np.uint16) * 9 + 5000)
    client = start(tmp_path / "deep")
    assert len(client.ask("GET /image")["bands"]) == 5
    square = {"level": 0, "row": 0, "column": 0}
    assert client.ask("GET /square", **square) != client.ask("GET /square", **square, display={"bands": [2, 3, 4]})
    paint_each_class(client, labels)
    assert (client.raster("GET /overlay", tile=0)[0] + client.ink() - 1 == labels).mean() > 0.93


@pytest.mark.parametrize(
    ("route", "options", "status"),
    [
        ("GET /", {"headers": {"Cookie": ""}}, 401),
        ("GET /thumbnail", {"headers": {"Cookie": ""}}, 401),
        ("POST /act", {"headers": {"Cookie": "maskwright=guess"}}, 401),
        ("GET /state", {"headers": {"Host": "example.org"}}, 403),
        ("GET /thumbnail", {"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ("POST /act", {"headers": {"Origin": "http://example.org"}}, 403),
        ("POST /act", {"headers": {"Content-Length": str(1 << 30)}}, 413),
        ("POST /act", {"body": "[" * 100_000}, 400),
        ("GET /../painting.json", {}, 404),
        ("GET /thumbnail", {"image": "../painted/painting.json"}, 400),
        ("GET /ink", {"level": 0, "row": 5, "column": 0}, 400),
        ("GET /overlay", {"tile": 7}, 400),
        ("GET /report", {}, 400),
        ("POST /act", {"painting": "other", "tab": "a", "id": "a", "action": {"kind": "new-class"}}, 400),
        ("POST /job", {"task": "train"}, 400),
    ],
)
def test_what_is_not_the_pages_own_request_is_refused(start, route, options, status):
    client = start()
    version = client.store.version
    assert client.ask(route, **options)["detail"]
    assert (client.status, client.store.version, client.server.socket.getsockname()[0]) == (
        status,
        version,
        "127.0.0.1",
    )


def test_wrong_folders_are_named(start, tmp_path):
    client = start()
    with pytest.raises(MaskwrightError, match="Nothing is painted yet"):
        maskwright.train(client.out, out=tmp_path / "run")
    client.stroke(1, (5, 5))
    other = save(tmp_path / "other/a.png", blobs(5)[0]).parent
    for images, out, message in (
        (other, client.out, "is a painting of the images in"),
        (other, other, "never changed"),
        (other, write(tmp_path / "busy/notes.txt", "").parent, "contains other files"),
    ):
        with pytest.raises(MaskwrightError, match=message):
            maskwright.paint(images, out=out)
    (tmp_path / "images").rename(tmp_path / "moved")
    with pytest.raises(MaskwrightError, match="If they have moved"):
        maskwright.train(client.out, out=tmp_path / "run")
    assert start(tmp_path / "moved", classes=0).ink()[5, 5] == 1


def test_masks_that_were_left_half_written_are_not_offered(start):
    client = start()
    write(client.out / "runs/1/run/report.html", "")
    save(client.out / "runs/1/masks/a.png", blobs(0)[1])
    assert client.ask("GET /state")["result"]["masks"] is False


def test_classes_that_differ_only_in_case_are_not_merged(start, tmp_path):
    client = start(classes=0)
    items = tuple(Class(name=name, value=value, color="#ff0000") for value, name in enumerate(["Car", "car"]))
    with pytest.raises(MaskwrightError, match="differ only in case"):
        numbers_of(Classes(items=items, table={}), client.store)


def test_an_onnx_file_is_refused_as_a_start_before_anything_is_painted(tmp_path):
    with pytest.raises(MaskwrightError, match="cannot be trained further"):
        maskwright.paint(blob_set(tmp_path / "data"), out=tmp_path / "out", init=write(tmp_path / "model.onnx", ""))


def test_the_printed_address_opens_the_page_and_its_token_is_good_for_one_start(start):
    first, second = start().server, start(classes=0).server
    with httpx.Client(base_url=f"http://127.0.0.1:{first.port}", trust_env=False) as browser:
        assert browser.get("/", params={"token": second.token}).status_code == 401
        assert "HttpOnly" in browser.get(first.address).headers["Set-Cookie"]
        assert browser.get("/images").status_code == 200


def test_a_refusal_sets_no_cookie(start):
    client = start()
    client.ask("GET /", headers={"Cookie": ""})
    assert (client.status, client.headers["Set-Cookie"]) == (401, None)


def test_every_answer_has_the_headers_and_the_report_runs_in_a_sandbox(start, monkeypatch):
    client = start()
    write(client.out / "runs/1/run/report.html", "<p>")
    assert client.ask("GET /report") == b"<p>"
    assert client.headers["Content-Type"] == "text/html; charset=utf-8"
    assert [policy[:8] for policy in client.headers.get_all("Content-Security-Policy")] == ["sandbox "]
    monkeypatch.setattr(client.gallery, "look_again", lambda: 1 / 0)
    asked = {"GET /": 200, "GET /main.js": 200, "GET /state": 200, "GET /no": 404, "GET /ink": 400, "GET /images": 500}
    for route, headers, status in [
        *((route, {}, status) for route, status in asked.items()),
        ("GET /", {"Host": "a"}, 403),
    ]:
        client.ask(route, headers)
        assert client.status == status
        assert "frame-ancestors 'none'" in client.headers["Content-Security-Policy"]
        assert (client.headers["Cache-Control"], client.headers["X-Content-Type-Options"]) == ("no-store", "nosniff")


def test_the_onnx_file_comes_down_whole(start):
    client, content = start(), os.urandom(3 << 20)
    for name in ("run/report.html", "model.onnx"):
        write(client.out / "runs/1" / name, content)
    assert client.ask("GET /model.onnx") == content


def test_requests_past_the_rate_are_refused_until_the_next_second(start, monkeypatch):
    client, clock = start(), SimpleNamespace(monotonic=lambda: -1)
    monkeypatch.setattr(page_server, "_MAX_REQUESTS_A_SECOND", 2)
    monkeypatch.setattr(page_server, "time", clock)
    assert [client.ask("GET /state") and client.status for _ in range(3)] == [200, 200, 429]
    clock.monotonic = lambda: -2
    assert client.ask("GET /state")["painting"]


def test_connections_past_the_limit_are_refused(start):
    client = start()
    with ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(socket.create_connection(("127.0.0.1", client.server.port)))
        client.ask("GET /state")
    assert client.status == 503


def test_a_body_that_states_no_size_is_limited_too(start):
    client = start()
    assert "1,048,576 bytes" in client.ask("POST /act", body=iter([b" " * (1 << 20), b"{}"]))["detail"]
    assert client.status == 413


def test_a_body_that_stalls_is_given_up(start, monkeypatch):
    client = start()
    monkeypatch.setattr(web, "_STALL_SECONDS", 0.05)
    client.ask("POST /act", headers={"Content-Length": "1000"})
    assert client.status == 408


def test_a_name_that_is_not_unicode_is_listed(start, tmp_path):
    name = os.fsdecode(b"for\xeat.png")
    try:
        image = save(tmp_path / "odd" / name, blobs(0)[0])
    except (OSError, UnicodeError):
        pytest.skip("This file system takes only Unicode.")
    assert [one["name"] for one in start(image.parent).ask("GET /images")["images"]] == [name]


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_painting_as_a_success_while_the_page_is_open(tmp_path, capfd, number):
    images = save(tmp_path / "images/a.png", blobs(0)[0]).parent
    with served(images, tmp_path / "painted") as server, httpx.Client(trust_env=False) as browser:
        assert browser.get(server.address).status_code == 200
        server.process.send_signal(number)
        assert server.process.wait(60) == 0
    assert "Traceback" not in capfd.readouterr().err


def test_on_windows_a_second_server_cannot_share_the_port(monkeypatch):
    """There, SO_REUSEADDR would let it."""
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        server = Server(0, APIRouter())
    with server.socket:
        assert not server.socket.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
        with pytest.raises(MaskwrightError, match="another --port"):
            Server(server.port, APIRouter())


def test_a_stroke_far_beyond_the_image_is_refused_or_drawn_only_where_it_lies_on_it(start):
    client, zigzag = start(), [(1e6 * (-1) ** place, 20.5) for place in range(60)]
    assert "pixels long" in client.stroke(1, *zigzag)["detail"]
    client.stroke(1, (-9e5, 20.5), (9e5, 20.5), width=1)
    assert np.flatnonzero(client.ink().all(1)).tolist() == np.flatnonzero(client.ink().any(1)).tolist() == [20]
    stored = Stroke(id="a", tool="brush", number=1, points=zigzag, image="a.png", size=(60, 72))
    assert len(list(shapes_of(stored, {1: "a"}))) < 4 * len(zigzag)
