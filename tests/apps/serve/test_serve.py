"""`serve`, on loopback."""

import io
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import tifffile
import torch
import uvicorn
from helpers import UTM, blobs, save, save_tiff
from PIL import Image
from servers import running
from starlette.testclient import TestClient

import maskwright
from maskwright.apps.serve import answers, gate
from maskwright.apps.serve.app import make_app
from maskwright.inference.model import ModelOptions, open_model
from maskwright.inference.predictor import Predictor
from maskwright.support import memory

TOKEN = "0123456789abcdef"


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


@pytest.fixture
def predictor(trained):
    return open_model(trained[1], torch.device("cpu"), ModelOptions()).predictor


def client_of(predictor, token=None):
    return TestClient(make_app(answers.Answerer(predictor), token), "http://127.0.0.1")


def post(client, content=None, name="a.png", headers=None, **options):
    files = {"image": (name, png(blobs(0)[0]) if content is None else content)}
    return client.post("/predict", files=files, params=options, headers=headers)


def test_it_answers_with_the_files_of_predict(predictor, trained, tmp_path):
    client = client_of(predictor)
    for image in (save(tmp_path / "a.png", blobs(0)[0]), save_tiff(tmp_path / "b.tif", blobs(1)[0], **UTM)):
        (mask,) = maskwright.predict(trained[1], image, out=tmp_path / "out", confidence=True, threshold=0.9).masks
        for output, path in (("mask", mask), ("confidence", mask.parent / "confidence" / mask.name)):
            answer = post(client, image.read_bytes(), f"../{image.name}", output=output, threshold=0.9)
            assert answer.content == path.read_bytes()
            assert answer.headers["content-disposition"].endswith(f"''{path.name}")


def test_json_has_areas_objects_and_the_verdict(predictor):
    client = client_of(predictor)
    mask = np.array(Image.open(io.BytesIO(post(client, min_size=20).content)))
    found = post(client, output="json", min_size=20, spacing="0.5").json()
    assert [row["pixels"] for row in found["areas"]] == [(mask == value).sum() for value in (0, 3, 7)]
    assert sorted(row["area"] for row in found["objects"]) == sorted((mask == value).sum() / 4 for value in (3, 7))
    assert (found["flagged"], [row["count"] for row in found["counts"]]) == (True, [1, 1])
    assert post(client, headers={"Accept": "application/json"}, min_size=2000).json()["flagged"] is False
    assert len(post(client, output="polygons", min_size=20).json()["features"]) == 2
    assert [item["value"] for item in client.get("/model").json()["classes"]] == [0, 3, 7]


@pytest.mark.parametrize(
    ("content", "options", "status", "cause"),
    [
        (b"", {}, 422, "is empty"),
        (png(blobs(0)[0])[:200], {}, 422, "damaged"),
        (b"NRRD0004\ndata file: other.raw\n", {"name": "a.nrrd"}, 422, "is not a PNG"),
        (png(np.zeros((9, 9), np.uint16)), {}, 422, "where 3 of uint8"),
        (png(np.zeros((100, 100), np.uint8)), {}, 413, "10,000 pixels"),
        (bytes(300_000), {}, 413, "An upload may have"),
        (None, {"min-size": 5}, 422, "min_size"),
        (None, {"threshold": "nan"}, 422, "threshold"),
        (None, {"spacing": "1,2,3"}, 422, "spacing"),
    ],
    ids=range(9),
)
def test_a_bad_request_gets_its_cause(predictor, monkeypatch, tmp_path, content, options, status, cause):
    monkeypatch.setattr(memory, "MAX_UPLOAD_PIXELS", 5000)
    monkeypatch.setattr(gate, "MAX_UPLOAD_BYTES", 200_000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    answer = post(client_of(predictor), content, **options)
    assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text
    assert (str(tmp_path) in answer.text, list(tmp_path.iterdir())) == (False, [])


def test_an_upload_that_states_no_size_is_limited_too(predictor, monkeypatch):
    monkeypatch.setattr(gate, "MAX_UPLOAD_BYTES", 200_000)
    request = httpx.Request("POST", "http://127.0.0.1/predict", files={"image": bytes(300_000)})
    headers = {"Content-Type": request.headers["Content-Type"]}
    answer = client_of(predictor).post("/predict", content=iter([request.read()]), headers=headers)
    assert (answer.status_code, "An upload may have" in answer.json()["detail"]) == (413, True)


def test_a_path_is_no_image(predictor, tmp_path):
    image = save(tmp_path / "a.png", blobs(0)[0])
    assert client_of(predictor).post("/predict", data={"image": str(image)}).status_code == 422


def test_other_hosts_need_the_token(predictor, trained, monkeypatch):
    assert post(client_of(predictor), headers={"Host": "example.org"}).status_code == 403
    client = client_of(predictor, TOKEN)
    given = [{}, {"Authorization": "Bearer other"}, {"Authorization": f"Bearer {TOKEN}", "Host": "example.org"}]
    assert [post(client, headers=headers).status_code for headers in given] == [401, 401, 200]
    assert [client.get(path).status_code for path in ("/", "/health", "/docs", "/model")] == [200, 200, 200, 401]
    assert "//" not in client.get("/docs").text
    monkeypatch.delenv("MASKWRIGHT_TOKEN", raising=False)
    with pytest.raises(maskwright.MaskwrightError, match="MASKWRIGHT_TOKEN"):
        maskwright.serve(trained[1], host="0.0.0.0")


def test_a_full_queue_answers_503_and_then_goes_on(predictor, monkeypatch):
    monkeypatch.setattr(gate, "MAX_WAITING", 1)
    started, may_go, forward = threading.Event(), threading.Event(), predictor.forward
    predictor.forward = lambda pixels: started.set() or (may_go.wait(60) and forward(pixels))
    with client_of(predictor) as client, ThreadPoolExecutor(1) as pool:
        first = pool.submit(post, client)
        assert started.wait(60)
        assert (post(client).status_code, client.get("/health").status_code) == (503, 200)
        may_go.set()
        assert (first.result().status_code, post(client).status_code) == (200, 200)


@pytest.mark.slow
@pytest.mark.lowest
def test_sigterm_lets_a_request_finish(trained):
    with (
        running("serve", trained[1], "--port", 0) as server,
        httpx.Client(base_url=server.address, timeout=60) as client,
    ):
        request = client.build_request("POST", "/predict", files={"image": png(blobs(0)[0])})
        body = request.read()
        assert client.get("/health").json() == {"status": "ok"}

        def slowly():
            yield body[:100]
            time.sleep(0.5)
            server.process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            yield body[100:]

        assert client.post("/predict", content=slowly(), headers=request.headers).status_code == 200
        assert server.process.wait(60) == 128 + signal.SIGTERM


def test_a_thin_scratch_gets_one_verdict_everywhere(config):
    """Its pixels are foreground, and none of them is an object's middle."""

    def forward(pixels):
        logits = torch.zeros(4, *pixels.shape[:2])
        logits[0], logits[1], logits[3] = 5, 10 * torch.tensor(pixels[..., 0] > 0), -5
        return logits

    predictor = Predictor(config.replace(model=config.model.replace(objects=True), training=None), forward)
    part = np.zeros((80, 80, 3), np.uint8)
    assert post(client_of(predictor), png(part), output="json").json()["flagged"] is False
    part[20:23, 10:70] = 255
    found = post(client_of(predictor), png(part), output="json").json()
    assert (found["flagged"], found["counts"][0]["count"], found["objects"][0]["pixels"]) == (True, 1, 180)


def test_an_image_without_data_is_never_passed(predictor):
    found = post(client_of(predictor), png(np.zeros((40, 48, 4), np.uint8)), output="json").json()
    assert (found["flagged"], found["counts"][0]["count"], "no data" in found["warnings"][0]) == (None, None, True)


@pytest.mark.parametrize(
    ("origin", "status"),
    [("http://127.0.0.1", 200), ("https://example.org", 403), ("http://127.0.0.1:9", 403), ("null", 403)],
)
def test_another_sites_page_is_refused(predictor, origin, status):
    assert post(client_of(predictor), headers={"Origin": origin}).status_code == status


def test_an_upload_is_neither_open_nor_mapped_when_it_is_deleted(predictor, tmp_path, monkeypatch):
    """Windows could not delete it."""
    tifffile.imwrite(tmp_path / "a.tif", blobs(0)[0].transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    held, cleanup, process = [], tempfile.TemporaryDirectory.cleanup, psutil.Process()

    def watched(folder):
        files = [*process.open_files(), *getattr(process, "memory_maps", list)()]
        held.append([file.path for file in files if folder.name in file.path])
        cleanup(folder)

    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", watched)
    assert post(client_of(predictor), (tmp_path / "a.tif").read_bytes(), "a.tif").status_code == 200
    assert held == [[]]


def test_work_ends_when_the_client_leaves(predictor, monkeypatch):
    tiles, started, forward, answer, events = [], threading.Event(), predictor.forward, answers.Answerer.answer, []
    monkeypatch.setattr(answers.Answerer, "answer", lambda *given: events.append(given[-1]) or answer(*given))

    def after_the_client_has_left(pixels):
        started.set()
        tiles.append(events[0].wait(20))
        return forward(pixels)

    predictor.forward = after_the_client_has_left
    server = uvicorn.Server(uvicorn.Config(make_app(answers.Answerer(predictor), None), lifespan="off"))
    wide = png(np.zeros((40, 4 * predictor.config.model.tile, 3), np.uint8))
    request = httpx.Request("POST", "http://127.0.0.1/predict", files={"image": wide})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(server.run, [listener])
        with socket.create_connection(listener.getsockname()) as connection:
            connection.sendall(f"POST /predict HTTP/1.1\r\n{head}\r\n".encode() + request.read())
            started.wait(60)
        server.should_exit = True
    assert tiles == [True]
