"""Models on the Hub, against a mock on loopback; and the card that goes with them."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import blobs, save
from huggingface_hub import ModelCard

import maskwright

COMMIT = "c0ffee" + "0" * 34
CLIENT = """
import sys, maskwright
print(maskwright.load("hf://someone/ponds").predict(sys.argv[1]).tolist())
maskwright.predict("hf://someone/ponds@main", sys.argv[1], out=sys.argv[2])
maskwright.train(sys.argv[3], out=sys.argv[2] + "-tuned", init="hf://someone/ponds", steps=2)
for name in ("hf://someone/nothing", "hf://ponds"):
    try:
        maskwright.load(name)
    except maskwright.MaskwrightError as error:
        print(error)
"""


@pytest.fixture
def hub(trained):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            path = trained[1] / "model" / self.path.rpartition("/")[2]
            is_there = self.path.startswith("/someone/ponds/resolve/") and path.is_file()
            content = path.read_bytes() if is_there else b""
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_model_on_the_hub_is_the_model(trained, hub, tmp_path):
    image, (endpoint, asked) = save(tmp_path / "a.png", blobs(0)[0]), hub
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", CLIENT, image, tmp_path / "out", trained[0]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    mask, missing, misnamed = done.stdout.splitlines()
    assert json.loads(mask) == maskwright.load(trained[1]).predict(image).tolist()
    assert ("HTTP 404" in missing, "hf://OWNER/NAME" in misnamed, (tmp_path / "out/a.png").is_file()) == (True,) * 3
    assert {path.rpartition("/")[2] for path in asked if "/resolve/" in path} == {"model.json", "model.safetensors"}


def test_the_model_card_has_classes_and_scores_and_no_path(trained):
    data, run = trained
    card = ModelCard.load(run / "model" / "README.md")
    scores = json.loads((run / "scores.json").read_text())
    assert card.data.pipeline_tag == "image-segmentation"
    assert all(text in card.text for text in (f"mIoU {100 * scores['miou']:.1f}", "| 7 | `7` |", "3 bands of uint8"))
    assert not any(text in card.text for text in (data.parent.name, "s0n0"))
