import json
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, write

from maskwright import MaskwrightError
from maskwright.schema.request import Request
from maskwright.schema.run_record import DataRecord

STORED = ROOT / "tests" / "promises" / "format2" / "finished" / "data.json"


def loaded(folder, flags):
    return DataRecord.load(write(folder / "data.json", json.loads(STORED.read_text()) | {"request": flags})).request


@pytest.mark.parametrize(
    ("flags", "typed"),
    [
        (
            {"--time": "600.0", "--model": "auto", "--folds": "3", "seed": "4", "model.detail": "[8, 16]"},
            {"seconds": 600, "folds": 3, "changes": {"seed": 4, "model.detail": [8, 16]}},
        ),
        (
            {"--time": "5400", "--fps": "2.0", "--model": "custom", "loss=": "your own"},
            {"seconds": 5400, "fps": 2, "model": "custom", "custom_loss": True},
        ),
        (
            {"--model": "auto", "model.detail": "(8, 16)", "deterministic": "True", "fill": "false", "init": "/a b"},
            {"changes": {"model.detail": [8, 16], "deterministic": True, "fill": False, "init": "/a b"}},
        ),
        (
            {"--model": "auto", "--plan": "0084378000000000", "teacher": "null"},
            {"plan_digest": "0084378000000000", "changes": {"teacher": None}},
        ),
        (
            {"teacher": "/runs/a/model", "--steps": "8", "--model": "tiny", "seed": "0"},
            {"teacher": "/runs/a/model", "steps": 8, "model": "tiny", "changes": {"seed": 0}},
        ),
    ],
)
def test_the_flags_of_earlier_formats_become_typed_fields_and_are_stored_so(tmp_path, flags, typed):
    assert loaded(tmp_path, flags) == Request(**typed)
    DataRecord.load(tmp_path / "data.json").save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["request"].items() >= typed.items()
    assert DataRecord.load(tmp_path / "again.json").request == Request(**typed)


def test_a_teacher_among_the_changes_is_no_distillation(tmp_path):
    DataRecord.load(STORED).replace(request=Request(changes={"teacher": "null"})).save(tmp_path / "data.json")
    assert DataRecord.load(tmp_path / "data.json").request.teacher is None


def test_a_change_is_the_same_as_text_and_as_any_python_value():
    from_python = {"model.detail": (8, 16), "seed": np.int64(3), "stages.head.rate": 0.01, "init": Path("a")}
    as_text = {"model.detail": "[8,16]", "seed": "3", "stages.head.rate": "1e-2", "init": "a"}
    assert Request(changes=from_python) == Request(changes=as_text)


def test_differences_name_the_flags():
    was = Request(steps=8, changes={"seed": "1"})
    assert was.differences(Request(steps=8, changes={"seed": 1})) == []
    assert was.differences(Request(steps=9, folds=2, changes={"seed": 1})) == [
        "--folds was not given and is 2",
        "--steps was 8 and is 9",
    ]
    assert Request(custom_loss=True).differences(Request(encoder="resnet18", changes={"seed": 0})) == [
        "--encoder was not given and is resnet18",
        "loss= was your own and is not given",
        "seed was not given and is 0",
    ]


def test_a_stored_record_is_written_again_with_all_that_it_held(tmp_path):
    DataRecord.load(STORED).save(tmp_path / "data.json")
    stored = json.loads(STORED.read_text())
    written = json.loads((tmp_path / "data.json").read_text())
    assert written.pop("options").items() >= stored.pop("options").items()
    assert written["request"]["plan_digest"] == stored.pop("request")["--plan"]
    assert written.items() >= (stored | {"format": DataRecord.FORMAT}).items()


@pytest.mark.parametrize(
    "damaged", [{"--steps": "many"}, {"--steps": 8}, "tiny", {"--model": "auto", "--steps": "many"}, {"steps": "many"}]
)
def test_a_damaged_request_is_named(tmp_path, damaged):
    path = write(tmp_path / "data.json", json.loads(STORED.read_text()) | {"request": damaged})
    with pytest.raises(MaskwrightError, match="Fix these fields: request"):
        DataRecord.load(path)
