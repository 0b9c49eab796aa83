"""The line that ends each command can be followed as it stands."""

import shlex

import numpy as np
from helpers import blob_set, cli, noise, save, write

from maskwright.cli.next_steps import _STEPS
from maskwright.cli.parser import SUBCOMMANDS


def suggested(said):
    last = said.splitlines()[-1]
    assert last.startswith("Next, ")
    return shlex.split(last.partition(": maskwright ")[2])


def test_each_command_has_one():
    assert _STEPS.keys() == {command.name for command in SUBCOMMANDS}


def test_following_them_keeps_the_flags_that_decide_the_labels(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = blob_set(tmp_path / "it's $(my) data", values=(0, 1, 2))
    write(tmp_path / "runs" / data.name / "mine.txt", "taken")
    _, _, said = cli(capsys, "check", data, "--ignore", "2", "--ignore=-5", "--no-objects", "--report", "labels.html")
    *train, flag, _ = suggested(said)
    assert flag == "--time"

    quick = "--steps", 2, "--model", "tiny", "--no-score", "--set", "model.detail=[8, 8]"
    _, _, said = cli(capsys, *train, *quick, "--dry-run")
    _, result, said = cli(capsys, *suggested(said))
    assert result["plan"]["model"]["detail"] == [8, 8]
    assert result["run"].endswith(f"{data.name}-2")
    _, result, said = cli(capsys, *suggested(said))
    assert [item["value"] for item in result["scores"]["classes"]] == [0, 1]

    code, _, said = cli(capsys, *suggested(said))
    assert code == 0
    assert said.splitlines()[-1] == f"Next, open {result['run']}-masks/overlays"
    assert len(list(tmp_path.glob("runs/*-masks/overlays/*.jpg"))) == 4


def test_cells_are_counted_next(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = np.zeros((32, 32), np.uint8)
    cells[4:12, 4:12], cells[4:12, 12:20], cells[20:28, 8:16] = 1, 2, 3
    for index in range(4):
        save(tmp_path / "cells" / "images" / f"{index}.png", noise(index))
        save(tmp_path / "cells" / "masks" / f"{index}.png", np.roll(cells, index, 1))
    _, _, said = cli(capsys, "train", "cells", "--objects", "--out", "run", "--steps", 2, "--model", "tiny")
    assert suggested(said) == ["predict", "run", "cells/images", "--out", "run-masks", "--objects", "--overlays"]
    _, _, said = cli(capsys, "predict", "run", "cells/images", "--out", "masks", "--min-size", 3)
    assert suggested(said)[-3:] == ["--min-size", "3", "--objects"]
    assert cli(capsys, *suggested(said))[0] == 0
    assert (tmp_path / "masks" / "counts.csv").is_file()


def test_data_with_errors_is_sent_back_to_check(tmp_path, capsys):
    write(blob_set(tmp_path) / "images" / "s0n0.png", "no picture")
    code, _, said = cli(capsys, "check", tmp_path)
    assert (code, suggested(said)) == (2, ["check", str(tmp_path)])


def test_score_is_followed_by_a_score_with_the_same_reading(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    masks = trained[0] / "test" / "masks"
    _, first, said = cli(capsys, "score", masks, masks, "--ignore", 7)
    _, second, _ = cli(capsys, *suggested(said))
    assert (tmp_path / "scores.csv").is_file()
    assert second["confusion"] == first["confusion"]
