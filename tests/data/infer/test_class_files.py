import pytest
from helpers import COLORS, problems, stripes, values_of, with_masks, write

from maskwright import MaskwrightError, check

NAMES = ["ground", "Straße", "tall tree"]
BY_VALUE = {
    "plain.txt": "ground\nStraße\ntall tree\n",
    "windows.txt": "\ufeffground \r\n\r\nStraße\r\ntall\u00a0tree".encode(),
    "notepad.txt": "ground\nStraße\ntall tree".encode("utf-16"),
    "labelme.txt": "__ignore__\nground\nStraße\ntall tree",
    "numbered.txt": "# classes\n2 tall tree\n0 ground\n1 Straße",
    "colons.txt": "0: ground\n1: Straße\n2: tall tree",
    "equals.txt": "ground = 0\nStraße = 1\ntall tree = 2",
    "line.txt": "ground, Straße, tall tree",
    "ade.txt": "Idx\tRatio\tName\n0\t0.5\tground\n1\t0.3\tStraße\n2\t0.2\ttall tree",
    "roboflow.csv": "Pixel Value, Class\n0, ground\n1, Straße\n2, tall tree",
    "excel.csv": "sep=;\nOur classes;\n;\nName;ID\nStraße;1,0\nground;0,0\ntall tree;2,0\n;\n".encode("cp1252"),
    "bare.csv": '1,Straße\n0,ground\n2,"tall tree"',
    "german.csv": "Wert;Klasse\n0;ground\n1;Straße\n2;tall tree",
    "pandas.csv": ",class,name\n0,2,tall tree\n1,0,ground\n2,1,Straße",
    "column.csv": "name\nground\nStraße\ntall tree",
    "titled.txt": "Classes:\nground\nStraße\ntall tree",
    "two-numbers.csv": "id,name,mask_value\n1,ground,0\n2,Straße,1\n3,tall tree,2",
    "train-ids.csv": "name,trainId\ntall tree,2\nground,0\nStraße,1",
    "pairs.yaml": "- Straße: 1\n- ground: 0\n- tall tree: 2",
    "list.json": NAMES,
    "id2label.json": {"id2label": {"2": "tall tree", "0": "ground", "1": "Straße"}},
    "by-name.json": {"Straße": 1, "ground": 0, "tall tree": 2},
    "records.json": {"classes": [{"id": 2 - index, "title": name} for index, name in enumerate(NAMES[::-1])]},
    "data.yaml": "nc: 3\nnames:\n  0: ground\n  1: Straße\n  2: tall tree",
}
BY_COLOR = {
    "class_dict.csv": "name,r,g,b\nStraße,128,0,0\nground,0,0,0\ntall tree,0,128,0",
    "labelmap.txt": "# label:color_rgb:parts:actions\nground:0,0,0::\nStraße:128,0,0::\ntall tree:0,128,0::",
    "label_colors.txt": "0 0 0\tground\n128 0 0\tStraße\n0 128 0\ttall tree",
    "hex.csv": "colour,class\n#000000,ground\n#800000,Straße\n#008000,tall tree",
    "tuples.csv": 'name,rgb\nground,"(0, 0, 0)"\nStraße,"(128, 0, 0)"\ntall tree,"(0, 128, 0)"',
    "colors.json": {"ground": [0, 0, 0], "Straße": "#800000", "tall tree": "0,128,0"},
}


def named(result):
    return {item.value: item.name for item in result.classes}


@pytest.mark.parametrize("name", BY_VALUE)
def test_every_form_of_a_class_list_gives_the_same_names(tmp_path, name):
    result = check(with_masks(tmp_path / "data", stripes()), classes=write(tmp_path / name, BY_VALUE[name]))
    assert named(result) == dict(enumerate(NAMES))


@pytest.mark.parametrize("name", BY_COLOR)
def test_every_form_of_a_colour_list_names_colour_and_palette_masks(tmp_path, name):
    file = write(tmp_path / name, BY_COLOR[name])
    colored = check(with_masks(tmp_path / "rgb", COLORS[stripes()]), classes=file)
    assert named(colored) == dict(zip(["#000000", "#800000", "#008000"], NAMES, strict=True))
    assert named(check(with_masks(tmp_path / "palette", stripes(), palette=COLORS), classes=file)) == dict(
        enumerate(NAMES)
    )


def test_a_side_file_is_used_only_if_it_fits_the_pixels(tmp_path):
    write(with_masks(tmp_path, stripes()) / "Classes.txt", BY_VALUE["plain.txt"])
    assert named(check(tmp_path, ignore="STRASSE")) == {0: "ground", 2: "tall tree"}
    write(tmp_path / "Classes.txt", "0 ground\n1 road\n5 tree")
    result = check(tmp_path)
    assert named(result) == {0: "0", 1: "1", 2: "2"}
    assert "contain 2, which it does not list, and never 5" in problems(result, "classes")[0].message


def test_one_name_fewer_than_values_is_not_guessed(tmp_path):
    data, file = with_masks(tmp_path / "data", stripes()), write(tmp_path / "two.txt", "road\ntree")
    with pytest.raises(MaskwrightError, match="put the value before each"):
        check(data, classes=file)
    assert named(check(data, classes=file, ignore=2)) == {0: "road", 1: "tree"}


def test_a_class_file_merges_ignores_and_can_make_255_a_class(tmp_path):
    data = with_masks(tmp_path / "data", stripes((0, 1, 2, 3, 4, 255), (1, 6)))
    file = write(
        tmp_path / "merge.csv",
        "value,name,to\n0,ground,\n1,car,vehicle\n2,bus,vehicle\n3,ground,\n4,blur,ignore\n255,sky,",
    )
    result = check(data, classes=file)
    assert [item.name for item in result.classes] == ["ground", "vehicle", "sky"]
    assert values_of(result) == [0, 1, 255]
    assert [item.pixels for item in result.classes] == [2, 2, 1]
    assert result.ignored_pixels == 1


def test_yaml_words_stay_names(tmp_path):
    result = check(
        with_masks(tmp_path / "data", stripes()), classes=write(tmp_path / "c.yaml", "names: [no, yes, null]")
    )
    assert list(named(result).values()) == ["no", "yes", "null"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("twice.csv", "0,a\n1,b\n1,c\n2,d", "both"),
        ("half.csv", "value,name\n0,a\n1.5,b", "whole number"),
        ("comment.yaml", "a: #000000", "in quotes"),
        ("deep.json", "[" * 5000 + "]" * 5000, "nests deeper"),
        ("deep.yaml", "[" * 5000 + "]" * 5000, "nests deeper"),
        ("from-one.txt", "1 a\n2 b\n3 c", "count from 1"),
        ("empty.txt", "", "no class"),
    ],
)
def test_a_faulty_class_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(MaskwrightError, match=f"{name}.*{cause}|{cause}.*{name}"):
        check(with_masks(tmp_path / "data", stripes()), classes=write(tmp_path / name, text))


def test_an_unknown_name_to_ignore_lists_the_choices(tmp_path):
    with pytest.raises(MaskwrightError, match="Choose from 0, 1, 2"):
        check(with_masks(tmp_path, stripes()), ignore="sky")
    assert values_of(check(tmp_path, ignore=[2, 9])) == [0, 1]


def test_moving_a_value_to_255_beside_small_numbers_ignores_it(tmp_path):
    file = write(tmp_path / "map.csv", "id,name,to\n0,ego,255\n1,road,0\n2,car,1")
    assert named(check(with_masks(tmp_path / "data", stripes()), classes=file)) == {0: "road", 1: "car"}
