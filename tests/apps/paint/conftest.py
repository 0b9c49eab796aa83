import pytest
from helpers import blobs, save
from paint_client import Client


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
