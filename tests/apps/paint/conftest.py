import pytest
from helpers import blobs, save
from paint_client import Client
from paint_page import CHROMIUM, chromium
from paint_studio import SIZE, Studio


@pytest.fixture
def start(tmp_path):
    clients = []

    def started(images=None, classes=3, **options):
        if images is None:
            images = tmp_path / "images"
            for seed in range(3):
                save(images / f"{'abc'[seed]}.png", blobs(seed, (60, 72))[0])
        clients.append(Client(images, tmp_path / "painted", **options))
        for _ in range(classes):
            clients[-1].act("new-class")
        return clients[-1]

    yield started
    for client in clients:
        client.server.http.should_exit = True


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def studio(browser, tmp_path, monkeypatch, request):
    options = getattr(request, "param", {})
    with browser.new_context(viewport={"width": 1100, "height": 640}, has_touch="touch" in options) as context:
        made = Studio(tmp_path, context, monkeypatch, options.get("size", SIZE))
        yield made
    made.stop()
    assert not made.faults
