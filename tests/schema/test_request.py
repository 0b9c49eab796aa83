import json

import pytest
from helpers import ROOT, write

from maskwright import MaskwrightError
from maskwright.runs.record import DataRecord
from maskwright.schema.request import Request

STORED = ROOT / "tests" / "promises" / "format2" / "finished" / "data.json"


@pytest.mark.parametrize(
    "flags",
    [
        {"--time": "600.0", "--model": "auto", "--folds": "3", "seed": "4", "model.detail": "[8, 16]"},
        {"--time": "5400", "--model": "custom", "loss=": "your own"},
        {"--model": "auto", "--plan": "ff84c3778bdbcee9", "teacher": "null"},
        {"teacher": "/runs/a/model", "--steps": "8", "--model": "tiny", "seed": "0"},
    ],
)
def test_the_flags_of_format_1_come_back_in_their_spelling_and_order(flags):
    assert list(Request.from_flags(flags).to_flags().items()) == list(flags.items())


def test_flags_become_typed_fields():
    request = Request.from_flags({"teacher": "/a", "--time": "1.5", "--model": "tiny", "--folds": "3", "seed": "0"})
    assert request == Request(model="tiny", seconds=1.5, folds=3, teacher="/a", changes={"seed": "0"})


def test_a_teacher_among_the_changes_is_no_distillation():
    assert Request.from_flags(Request(changes={"teacher": "null"}).to_flags()).teacher is None


def test_differences_name_the_flags():
    was = Request(steps=8, changes={"seed": "1"})
    assert was.differences(Request(steps=8, changes={"seed": 1})) == []
    assert was.differences(Request(steps=9, folds=2, changes={"seed": 1})) == [
        "--folds was not given and is 2",
        "--steps was 8 and is 9",
    ]


def test_a_stored_record_is_written_again_with_all_that_it_held(tmp_path):
    DataRecord.load(STORED).save(tmp_path / "data.json")
    stored = json.loads(STORED.read_text())
    written = json.loads((tmp_path / "data.json").read_text())
    assert written.pop("options").items() >= stored.pop("options").items()
    assert written.items() >= stored.items()


@pytest.mark.parametrize("damaged", [{"--steps": "many"}, {"--steps": 8}, "tiny"])
def test_a_damaged_request_is_named(tmp_path, damaged):
    path = write(tmp_path / "data.json", json.loads(STORED.read_text()) | {"request": damaged})
    with pytest.raises(MaskwrightError, match="Mend these fields: request"):
        DataRecord.load(path)
