"""Models on the Hub, against a mock on loopback; and the card that goes with them."""

import json

import pytest
from helpers import blobs, save
from huggingface_hub import ModelCard
from mock_hub import as_client, mock_hub

import maskwright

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


@pytest.mark.slow
@pytest.mark.lowest
def test_a_model_on_the_hub_is_the_model(trained, tmp_path):
    image = save(tmp_path / "a.png", blobs(0)[0])
    with mock_hub(
        {f"someone/ponds/{path.name}": path.read_bytes() for path in (trained[1] / "model").iterdir()}
    ) as hub:
        printed = as_client(CLIENT, image, tmp_path / "out", trained[0], endpoint=hub.address, home=tmp_path / "home")
    asked, (mask, missing, misnamed) = hub.asked, printed.splitlines()
    assert any("/xorbs/" in path for path in asked)
    assert json.loads(mask) == maskwright.load(trained[1]).predict(image).tolist()
    assert ("HTTP 404" in missing, "hf://OWNER/NAME" in misnamed, (tmp_path / "out/a.png").is_file()) == (True,) * 3
    assert {path.rpartition("/")[2] for path in asked if "/resolve/" in path} == {"model.json", "model.safetensors"}


def test_the_model_card_has_classes_and_scores_and_no_path(trained):
    data, run = trained
    config = ModelCard.load(run / "model" / "README.md")
    scores = json.loads((run / "scores.json").read_text())
    assert config.data.pipeline_tag == "image-segmentation"
    assert all(text in config.text for text in (f"mIoU {100 * scores['miou']:.1f}", "| 7 | `7` |", "3 bands of uint8"))
    assert not any(text in config.text for text in (data.parent.name, "s0n0"))
