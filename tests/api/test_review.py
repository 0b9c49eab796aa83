"""`review`."""

import numpy as np
import pytest
from helpers import SMALL_BATCHES, blob_set, cli, save, write
from PIL import Image

import maskwright


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "dinov2-small"])
def test_review_finds_the_spoiled_label(tmp_path, capsys, model):
    data = blob_set(tmp_path / "data", 9)
    small = {"model.scale": 2, "model.detail": [8, 16]} | (
        {} if model == "tiny" else SMALL_BATCHES | {"model.blocks": 3}
    )
    run = maskwright.train(data, out=tmp_path / "run", model=model, steps=50, set=small, score=False)
    labels = np.array(Image.open(data / "masks" / "s0n4.png"))
    save(data / "masks" / "s0n4.png", labels * (labels != 2))
    mine = write(run.run / "review" / "notes.txt", "mine")
    code, found, _ = cli(capsys, "review", run.run, "--folds", 2)
    first, (rows, columns) = found["suspects"][0], np.nonzero(labels == 2)
    assert code == 0
    assert first["image"] == "images/s0n4.png"
    assert len(found["suspects"]) == 9
    np.testing.assert_allclose(first["box"], (rows.min(), columns.min(), 16, 14), atol=5)
    assert (run.run / first["picture"]).is_file()
    assert mine.exists()
    assert "Labels to check" in (run.run / "report.html").read_text()
