"""`embed`."""

import numpy as np
from helpers import cli
from PIL import Image


def test_embed_writes_the_label_under_each_feature(trained, tmp_path, capsys):
    data, run = trained
    result = cli(capsys, "embed", run, data, "--out", tmp_path / "f.npz", "--probe", "--points", 100)[1]
    stored = dict(np.load(tmp_path / "f.npz"))
    assert stored["features"].shape == (1100, result["width"])
    assert result["probe"]["split"] == "test"
    assert result["probe"]["accuracy"] > 0.9
    rows = list(zip(stored["files"], stored["labels"], stored["positions"], strict=True))
    for name, label, (row, column) in rows[::20]:
        assert np.array(Image.open(data / name.replace("images", "masks")))[row, column] == (0, 3, 7)[label]
