"""What the commands print: tables, reasons under --verbose, and each warning once."""

import re

import pytest
from helpers import cli
from volume_files import volume_set

from maskwright.schema.catalog import Problem, warning_lines
from maskwright.schema.results import Throughput
from maskwright.support.console import as_command, say, table


@pytest.mark.parametrize("verbose", [False, True])
def test_the_data_and_the_plan_are_tables_with_reasons_only_if_verbose(trained, capsys, verbose):
    flags = "--dry-run", "--steps", 7, "--model", "tiny", "--set", "stages.detail.rate=0.002", *["--verbose"] * verbose
    _, result, said = cli(capsys, "train", trained[0], *flags)
    rows = {cells[0]: cells[1:] for line in said.splitlines() for cells in [re.split(r"\s{2,}", line.strip())]}
    assert (rows["splits"], rows["size"]) == (["6 train, 2 val, 3 test"], ["48 x 40 pixels"])
    assert re.search(r"^  detail +train +7 +\d+ of \d+x\d+ +0\.002$", said, re.M)
    assert (result["plan"]["reasons"]["augment"] in said) == verbose


def test_a_setting_that_has_no_effect_is_named(trained, capsys):
    settings = "batch=3", "crop=16", "dropout=0.5", "encoder_rate=0.1"
    flags = [word for setting in settings for word in ("--set", f"stages.detail.{setting}")]
    _, _, said = cli(capsys, "train", trained[0], "--dry-run", "--steps", 7, "--model", "tiny", *flags)
    assert re.findall(r"--set stages.detail.(\w+) has no effect", said) == ["dropout", "encoder_rate"]


def test_a_table_has_no_column_without_a_value():
    rows = [("liver", "-", "9.5", ""), ("rib", "-", "-", "")]
    assert table(("class", "boundary IoU", "HD95", "time"), rows) == ["  class  HD95", "  liver   9.5", "  rib       -"]


def test_check_speaks_of_voxels_and_volumes(tmp_path, capsys):
    volume_set(tmp_path, 3, 0)
    _, result, said = cli(capsys, "check", tmp_path)
    assert (result["unit"], "pixel" in said, "Held out 1 volume" in said) == ("voxel", False, True)


def test_the_log_has_the_reasons_and_a_named_validation_score(trained):
    log = (trained[1] / "log.txt").read_text("utf-8")
    assert "tiny, as asked" in log
    assert re.search(r"val mIoU \d", log)


def test_warnings_that_differ_in_files_and_numbers_are_one_line():
    problems = [
        Problem("warning", "size", (f"{index}.png",), f"Is {9 + index // 4} pixels wide.") for index in range(7)
    ]
    problems.append(Problem("warning", "size", ("7.png",), "Is empty."))
    assert list(warning_lines(problems)) == [
        "warning: Is 9 pixels wide. [0.png, 1.png and 2 more] Likewise, with other numbers: 4.png and 2 more.",
        "warning: Is empty. [7.png]",
    ]


def test_a_warning_is_said_once_in_each_call(capsys):
    inner = as_command(lambda: say("  warning: odd"))
    outer = as_command(lambda: [inner(), inner(), say("step"), say("step")])
    outer(), outer()
    said = capsys.readouterr().err
    assert (said.count("odd"), said.count("step")) == (2, 4)


def test_the_speed_on_slides_is_given_for_tissue():
    speed = Throughput(fps=0.01, height=20_000, width=10_000, of_slides=True, hardware="a CPU", arithmetic="float32")
    assert str(speed).startswith("2.00 megapixels of tissue a second")
