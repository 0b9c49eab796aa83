"""Bytes to text, and text to tables and trees."""

import codecs
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
from helpers import write

from maskwright.data import text
from maskwright.errors import FileError

PATH = Path("file")
LISTS = ["00", "0,__ignore__", "0,лес\n1,дорога", "1 道路", "0,पेड़"]
SYMBOLS = ["a 🌳\nb 🚗", "a\u200bb", "<label><name>背景区域</name></label>\n" * 14]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        *product([*LISTS, SYMBOLS[0], SYMBOLS[2]], ["utf-8"]),
        *product(LISTS + SYMBOLS, ["utf-8-sig", "utf-16", "utf-32"]),
    ],
)
def test_short_lists_read_the_same_in_utf_8_and_with_a_byte_order_mark(tmp_path, capsys, content, encoding):
    file = write(tmp_path / "a.txt", content.encode(encoding))
    assert text.read_text(file) == content
    assert text.is_unicode(file)
    assert not capsys.readouterr().err


def test_utf_16_with_a_mark_may_start_with_any_letter(tmp_path):
    file = write(tmp_path / "a.txt", codecs.BOM_UTF16_BE + "道路".encode("utf-16-be"))
    assert text.read_text(file) == "道路"


@pytest.mark.parametrize(
    ("content", "encoding", "printed"),
    [
        ("фон\nдорога\nздание", "cp1251", "cp1251"),
        ("01.jpg,train,ビル、家", "shift_jis", "cp932"),
        ("背景\n道路\n建物", "shift_jis", "cp932"),
        ("id;name\n0;Hintergrund\n1;Straße\n2;Gebäude\n3;Grünfläche\n", "cp1252", "cp125"),
        ("fond\nforêt\nrivière\n", "cp1252", "cp1252"),
        ("0,фон\n1,здание\n2,вода\n3,лес\n", "cp1251", "cp1251"),
        ("背景\n道路\n建筑物\n水体\n", "gbk", "gb18030"),
        ("0,лес\n1,дорога", "utf-16-le", "utf_16_le"),
    ],
)
def test_another_encoding_is_read_and_printed_once(tmp_path, capsys, content, encoding, printed):
    file = write(tmp_path / "a.txt", content.encode(encoding))
    assert text.read_text(file) == text.read_text(file) == content
    assert not text.is_unicode(file)
    assert capsys.readouterr().err.count(f"a.txt is read as {printed}") == 1


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        *product(LISTS + SYMBOLS, ["utf-16-le", "utf-16-be"]),
        *product([SYMBOLS[1], "90°;µm;€"], ["utf-8"]),
        *product(["Öl", "forêt\nœuf\n", "90°;µm;€"], ["cp1252"]),
    ],
)
def test_text_whose_encoding_is_hard_to_tell_is_never_misread_in_silence(tmp_path, capsys, content, encoding):
    file = write(tmp_path / "a.txt", content.encode(encoding))
    with suppress(FileError):
        assert text.read_text(file) == content or "which is a guess" in capsys.readouterr().err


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
