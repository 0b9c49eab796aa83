"""The rules by which a class file becomes entries."""

import time
from pathlib import Path

import pytest
from helpers import write

from maskwright.data.infer import class_files
from maskwright.data.infer.class_files import (
    Entry,
    entry_of_cells,
    entry_of_fields,
    find_columns,
    is_key,
    is_void_target,
    parse_color,
    read_class_file,
    says_ignore,
    side_files,
)
from maskwright.errors import FileError

ROAD = 0x804080


def test_side_files_go_by_name_and_the_nearest_comes_first():
    root = Path("/data")
    files = [root / name for name in ("a/Class_Dict.csv", "notes.txt", "classes.png", "roads.yaml", "obj.names")]
    assert [path.name for path in side_files(files, root)] == ["roads.yaml", "obj.names", "Class_Dict.csv"]


@pytest.mark.parametrize("color", ["#804080", "#804080FF", "0x804080", "128 64 128", "rgb(128,64,128)", [128, 64, 128]])
def test_the_spellings_of_a_colour(color):
    assert parse_color(color) == ROAD


@pytest.mark.parametrize("other", ["804080", "128 64", "256 0 0", "road", 3, None, [1, 2, [3]]])
def test_what_is_no_colour(other):
    assert parse_color(other) is None


def test_numbers_and_colours_are_keys():
    assert is_key("3")
    assert is_key("#804080")
    assert not is_key("road")


@pytest.mark.parametrize(
    ("target", "targets", "is_void"),
    [
        (-1, {-1}, True),
        (255, {0, 1, 255}, True),
        (255, {0, 127, 255}, True),
        (255, {0, 128, 255}, False),
        (255, {0, 255}, False),
        (255, {0, 1, 255, 300}, False),
        (1, {0, 1, 255}, False),
    ],
)
def test_when_a_target_means_no_label(target, targets, is_void):
    assert is_void_target(target, targets) == is_void


def test_the_three_ways_to_say_ignore():
    assert says_ignore({"name": "__ignore__"})
    assert says_ignore({"name": "blur", "to": "Ignore"})
    assert says_ignore({"name": "blur", "ignore": True})
    assert not says_ignore({"name": "blur", "ignore": "no"})


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        (["id", "name", "Mask value (8 bit)"], {"name": 1, "value": 2}),
        (["Pixel Value", "Class"], {"name": 1, "value": 0}),
        (["class", "name"], {"name": 1, "number": 0}),
        (["name", "trainId"], {"name": 0, "number": 1}),
        (["name", "trainId", "parentId"], {"name": 0}),
        (["Wert", "Klasse"], {}),
    ],
)
def test_which_column_holds_what(header, columns):
    assert find_columns(header) == columns


@pytest.mark.parametrize(
    ("fields", "entry"),
    [
        ({"name": "road", "value": "#804080"}, Entry("road", color=ROAD)),
        ({"name": "road", "color": "804080"}, Entry("road", color=ROAD)),
        ({"name": "road", "value": "3", "color": "purple"}, Entry("road", 3)),
        ({"name": "road", "number": "flat"}, Entry("road")),
        ({"value": "3", "to": "1.0"}, Entry(value=3, to=1)),
    ],
)
def test_named_fields(fields, entry):
    assert entry_of_fields(fields) == entry


def test_a_colour_that_is_needed_must_be_readable():
    with pytest.raises(ValueError, match="colour of road"):
        entry_of_fields({"name": "road", "color": "purple"})


@pytest.mark.parametrize(
    ("cells", "entry"),
    [
        (["3", "road"], Entry("road", 3)),
        (["road", "128", "64", "128"], Entry("road", color=ROAD)),
        (["3", "road", "128", "64", "128"], Entry("road", 3, ROAD)),
        (["#804080", "", "road", "3"], Entry("road", 3, ROAD)),
        (["3", "1"], Entry(value=3, to=1)),
    ],
)
def test_bare_cells_go_by_their_form(cells, entry):
    assert entry_of_cells(cells) == entry


def test_two_numbers_beside_a_name_are_not_guessed():
    with pytest.raises(ValueError, match="need a header"):
        entry_of_cells(["3", "road", "1"])


def test_two_of_a_kind_are_a_move():
    assert class_files.entry_of_pair("3", "road") == Entry("road", 3)
    assert class_files.entry_of_pair("road", "3") == Entry("road", 3)
    assert class_files.entry_of_pair("3", "1") == Entry(value=3, to=1)
    assert class_files.entry_of_pair("bus", "vehicle") == Entry("bus", to="vehicle")


def test_the_classes_are_found_under_their_usual_keys():
    assert class_files.unwrap({"nc": 1, "Labels": {"names": ["road"]}}) == ["road"]
    assert class_files.unwrap({"labels": 1, "road": 2}) == {"labels": 1, "road": 2}


def test_remarks_and_a_heading_are_dropped_but_a_colour_is_not():
    assert class_files.without_remarks("# ours\nClasses:\n#804080 road") == "#804080 road"


@pytest.mark.parametrize(
    ("rows", "suffix", "place"),
    [
        ([["Our classes", ""], ["id", "name"], ["0", "road"]], ".csv", 1),
        ([["0", "label"], ["1", "road"]], ".csv", None),
        ([["label"], ["road"]], ".csv", 0),
        ([["label"], ["road"]], ".txt", None),
        ([["label"], ["0", "road"]], ".csv", None),
    ],
)
def test_what_a_header_is(rows, suffix, place):
    assert class_files.find_header(rows, suffix) == place


def test_one_known_title_among_others_does_not_explain_the_rows():
    assert class_files.explains_its_rows(["id", "name"])
    assert class_files.explains_its_rows(["name"])
    assert not class_files.explains_its_rows(["Nummer", "Name"])


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ("3: tall tree", ["3", "tall tree"]),
        ("route 66 sign = 3", ["route 66 sign", "3"]),
        ("3 zone 1", ["3", "zone 1"]),
        ("3 road 128 64 128", ["3", "road", "128", "64", "128"]),
        ("3 road #804080", ["3", "road", "#804080"]),
        ("3 -> 1", ["3", "1"]),
    ],
)
def test_numbers_inside_a_name_stay_in_it(line, cells):
    assert class_files.split_line(line) == cells


def test_names_that_only_end_in_a_number_are_not_keyed():
    assert class_files.are_keyed([["road", "1"], ["tree", "2"]])
    assert not class_files.are_keyed([["zone", "1"], ["zone", "2"]])
    assert not class_files.are_keyed([["road", "1"], ["tree"]])


def test_a_repeated_line_counts_only_where_places_are_values(tmp_path):
    assert len(read_class_file(write(tmp_path / "keyed.txt", "0 a\n0 a\n1 b"))) == 2
    assert len(read_class_file(write(tmp_path / "plain.txt", "a\na\nb"))) == 3


@pytest.mark.parametrize("use", ["[{name: *x30}]", "{road: *x30}", "[{name: a, value: *x30}]", "[{name: a, r: *x30}]"])
def test_nested_aliases_are_refused_without_being_spelled_out(tmp_path, use):
    levels = [f"x{level}: &x{level} [*x{level - 1}, *x{level - 1}, *x{level - 1}]" for level in range(1, 31)]
    file = write(tmp_path / "classes.yaml", "\n".join(["x0: &x0 a", *levels, f"names: {use}"]))
    start = time.process_time()
    with pytest.raises(FileError, match="not a usable list of classes"):
        read_class_file(file)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("text", ["road\n#N/A\ntree", "name,value\nroad,0\n#N/A,1", "0 road\n1 #REF!"])
def test_a_spreadsheets_error_is_neither_a_remark_nor_a_name(tmp_path, text):
    write(tmp_path / "classes.csv", text)
    with pytest.raises(FileError, match="spreadsheet's error"):
        read_class_file(tmp_path / "classes.csv")


@pytest.mark.parametrize("header", ["value,name\n", ""])
def test_a_value_with_an_exponent_is_read_unless_it_is_rounded(tmp_path, header):
    write(tmp_path / "classes.csv", f"{header}0.00E+00,soil\n1.20E+01,road\n2.55E+02,tree")
    assert read_class_file(tmp_path / "classes.csv") == [Entry("soil", 0), Entry("road", 12), Entry("tree", 255)]
    write(tmp_path / "classes.csv", f"{header}0.00E+00,soil\n1.02E+03,road")
    with pytest.raises(FileError, match=r"1\.02E\+03 is rounded"):
        read_class_file(tmp_path / "classes.csv")
