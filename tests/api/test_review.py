"""`review`."""

import shutil

import numpy as np
import pytest
from helpers import blob_set, blobs, cli, save, write
from PIL import Image

import maskwright


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "dinov2-small"])
def test_review_finds_the_spoiled_label_and_the_strange_image(tmp_path, capsys, model):
    data = blob_set(tmp_path / "data", 9)
    small = {"model.scale": 2, "model.detail": [8, 16]} | ({} if model == "tiny" else {"model.blocks": 6})
    run = maskwright.train(data, out=tmp_path / "run", model=model, steps=50, set=small, score=False)
    labels = np.array(Image.open(data / "masks" / "s0n4.png"))
    save(data / "masks" / "s0n4.png", labels * (labels != 2))
    for seed in range(4):
        save(tmp_path / "new" / f"{seed}.png", blobs(50 + seed)[0])
    save(tmp_path / "new" / "sub" / "strange.png", blobs(3)[0] // 2 + blobs(4)[0][::-1, ::-1] // 2)
    shutil.copy(data / "images" / "s0n0.png", tmp_path / "new")
    mine = write(run.run / "review" / "notes.txt", "mine")
    code, found, _ = cli(capsys, "review", run.run, tmp_path / "new", "--folds", 2)
    first, (rows, columns) = found["suspects"][0], np.nonzero(labels == 2)
    assert code == 0
    assert first["image"] == "images/s0n4.png"
    assert len(found["suspects"]) == 9
    np.testing.assert_allclose(first["box"], (rows.min(), columns.min(), 16, 14), atol=5)
    assert found["label_next"][0]["image"] == "sub/strange.png"
    assert len(found["label_next"]) == 5
    assert (run.run / first["picture"]).is_file()
    assert mine.exists()
    assert "Labels to check" in (run.run / "report.html").read_text()
