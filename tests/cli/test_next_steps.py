"""The line that ends each command can be followed as it stands."""

import shlex

import pytest
from helpers import blob_set, cli, write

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

    _, result, said = cli(capsys, *train, "--steps", 2, "--model", "tiny", "--no-score")
    assert result["run"].endswith(f"{data.name}-2")
    _, result, said = cli(capsys, *suggested(said))
    assert [item["value"] for item in result["scores"]["classes"]] == [0, 1]

    filled = {"IMAGES": data / "images", "DIR": "masks"}
    _, _, said = cli(capsys, *(filled.get(word, word) for word in suggested(said)), "--threshold", 0.9)
    code, _, said = cli(capsys, *suggested(said))
    assert code == 0
    assert len(list(tmp_path.glob("masks/overlays/*.jpg"))) == 4
    assert suggested(said) == ["serve", result["run"], "--threshold", "0.9"]


def test_data_with_errors_is_sent_back_to_check(tmp_path, capsys):
    write(blob_set(tmp_path) / "images" / "s0n0.png", "no picture")
    code, _, said = cli(capsys, "check", tmp_path)
    assert (code, suggested(said)) == (2, ["check", str(tmp_path)])


@pytest.mark.parametrize("flags", [(), ("--per-image", "each.csv")])
def test_score_is_followed_by_a_score_with_the_same_reading(trained, tmp_path, capsys, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    masks = trained[0] / "test" / "masks"
    _, first, said = cli(capsys, "score", masks, masks, "--ignore", 7, *flags)
    _, second, _ = cli(capsys, *(masks if word == "PREDICTED" else word for word in suggested(said)))
    assert second["confusion"] == first["confusion"]
