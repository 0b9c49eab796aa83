"""Bytes to text, and text to tables and trees."""

import codecs
import time
from itertools import product
from pathlib import Path

import pytest
from helpers import write

from maskwright.data import text
from maskwright.errors import FileError

PATH = Path("file")
LISTS = ["00", "0,__ignore__", "0,лес\n1,дорога", "1 道路", "0,पेड़"]
SYMBOLS = ["ÄÖÜ", "90°;µm;€", "0,δρόμος", "a 🌳\nb 🚗", "a\u200bb", "<label><name>背景区域</name></label>\n" * 14]


@pytest.mark.parametrize(
    ("content", "encoding"), [*product(LISTS + SYMBOLS, ["utf-8", "utf-8-sig", "utf-16", "utf-32"])]
)
def test_short_lists_read_the_same_in_utf_8_and_with_a_byte_order_mark(tmp_path, capsys, content, encoding):
    file = write(tmp_path / "a.txt", content.encode(encoding))
    assert text.read_text(file) == content
    assert text.is_unicode(file)
    assert not capsys.readouterr().err


def test_utf_16_with_a_mark_may_start_with_any_letter(tmp_path):
    file = write(tmp_path / "a.txt", codecs.BOM_UTF16_BE + "道路".encode("utf-16-be"))
    assert text.read_text(file) == "道路"


@pytest.mark.parametrize("content", ["Öl", "forêt\nœuf\n", "90°;µm;€", "id;name\n1;Straße\n2;Gebäude\n"])
def test_cp1252_is_read_and_printed_once(tmp_path, capsys, content):
    file = write(tmp_path / "a.txt", content.encode("cp1252"))
    assert text.read_text(file) == text.read_text(file) == content
    assert not text.is_unicode(file)
    assert capsys.readouterr().err.count("a.txt is read as cp1252") == 1


@pytest.mark.parametrize(("content", "encoding"), [*product(LISTS, ["utf-16-le", "utf-16-be"])])
def test_utf_16_without_a_mark_is_refused(tmp_path, content, encoding):
    with pytest.raises(FileError, match="Save it as UTF-8"):
        text.read_text(write(tmp_path / "a.txt", content.encode(encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_the_start_of_a_file_does_not_end_inside_a_character(tmp_path, encoding):
    content = "<annotations>\n" + "".join(f"<label><name>道路と建物{n}</name></label>\n" for n in range(40))
    file = write(tmp_path / "a.xml", content.encode(encoding))
    for size in range(512, 680, 4):
        start = text.read_start(file, size)
        assert start.startswith("<annotations>")
        assert content.startswith(start)


def test_line_ends_and_end_of_file_marks_are_evened_out(tmp_path):
    assert text.read_text(write(tmp_path / "a.txt", b"a\r\nb\rc\n\x1a")) == "a\nb\nc\n"
    assert text.read_text(write(tmp_path / "empty.txt", b"")) == ""


def test_what_is_not_text_is_refused(tmp_path):
    file = write(tmp_path / "a.txt", bytes(range(256)))
    with pytest.raises(FileError, match=r"a\.txt.*Save it as UTF-8"):
        text.read_text(file)
    assert text.read_start(file, 256) == ""


def test_a_file_past_the_limit_is_refused(tmp_path):
    with pytest.raises(FileError, match="limit of 1 MiB"):
        text.read_text(write(tmp_path / "a.txt", "a" * (2 << 20)), 1 << 20)


@pytest.mark.parametrize(
    ("content", "last_row"),
    [
        ("tall tree\nperson, rider\nsky", ["sky"]),
        ("tall tree\nperson, rider", ["person, rider"]),
        ('"a, b"\n"c, d"', ["c, d"]),
        ("road;1,0\ntree;2,0", ["tree", "2,0"]),
        ("Classes, final\nid;name\n0;road\n1;tree", ["1", "tree"]),
        ("Title\nid,name\n0,building;edifice\n1,floor;flooring\n2,car;auto", ["2", "car;auto"]),
        ("value;name;to\n0;ground\n1;car;vehicle", ["1", "car", "vehicle"]),
        ("0\tdriver's seat, front\n1\tdriver's door", ["1", "driver's door"]),
        ("road\t128,64,128\nvoid\t0,0,0\tignore", ["void", "0,0,0", "ignore"]),
        ("a,b;c\nd,e;f\ng,h\ni;j\nk,l", ["k", "l"]),
        ("sep=:\n0:a,b\n\n", ["0", "a,b"]),
    ],
)
def test_the_separator_is_not_taken_from_names_or_titles(content, last_row):
    assert text.parse_table(PATH, content)[-1] == last_row


@pytest.mark.parametrize(
    ("parse", "content", "cause"),
    [
        (text.parse_json, "[" * 100_000, "nests deeper"),
        (text.parse_yaml, "- " * 100_000, "nests deeper"),
        (text.parse_json, '["' + '\\"' * 48_000, "not valid JSON"),
        (text.parse_yaml, "a: [", "not valid YAML"),
        (text.parse_xml, "<a>" * 100_000, "not valid XML"),
        (text.parse_xml, '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "DOCTYPE"),
    ],
    ids=["deep json", "deep yaml", "cut json", "cut yaml", "cut xml", "doctype"],
)
def test_a_broken_tree_is_refused_quickly(parse, content, cause):
    start = time.process_time()
    with pytest.raises(FileError, match=cause):
        parse(PATH, content)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("cell", ["3", "3.0", "3,00", "+03", "'3", '="3"', 3, 3.0])
def test_a_whole_number_survives_a_spreadsheet(cell):
    assert text.whole_number(cell) == 3


@pytest.mark.parametrize("cell", ["3.5", "3,000", "3.000", "three", "", None, [3]])
def test_what_may_be_something_else_is_no_whole_number(cell):
    assert text.whole_number(cell) is None
