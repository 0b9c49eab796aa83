"""The spec file: it reads as its folder does, it overrules any guess, and its faults name their line."""

import json
import shutil
import subprocess
import sys

import label_forms
import numpy as np
import pytest
import yaml
from helpers import ROOT, cli, noise, problems, same, save, stop_at, stripes, understood, values_of, weights, write
from label_forms import NAMED_FORMS, UNNAMED_BINARY_FORMS, Scenes
from spec_checks import assert_spec_reads_as_folder

import maskwright
from maskwright import MaskwrightError, check
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions
from maskwright.schema.request import Request
from maskwright.schema.run_record import DataRecord

FORMS = [*NAMED_FORMS, *UNNAMED_BINARY_FORMS, label_forms.numbered_objects]
INFERENCE = {
    "maskwright.data.infer.spec",
    "maskwright.data.infer.layout",
    "maskwright.data.infer.path_words",
    "maskwright.data.infer.roles",
    "maskwright.data.infer.shapes",
    "maskwright.data.infer.class_field",
    "maskwright.data.infer.classes",
    "maskwright.data.infer.class_names",
    "maskwright.data.infer.splits",
    "maskwright.data.infer.duplicates",
}
SCENES = Scenes.random(1, ["pond", "bush", "roof"])
SMALL = {"model": "tiny", "set": {"validations": 0, "model.detail": [8, 16], "stages.detail.batch": 2}}
BY_HAND = """\
format: 1
pairs:
  - image: images/{name}.png
    label: masks/{name}.png
classes:
  - {name: ground, value: 0}
  - {name: no, value: 1}
  - {name: 007, value: 02}
splits:
  val: images/d.png
"""


@pytest.fixture
def data(tmp_path):
    for seed, name in enumerate("abcd"):
        save(tmp_path / "images" / f"{name}.png", noise(seed))
        save(tmp_path / "masks" / f"{name}.png", stripes())
    return tmp_path


def edited(data, old="", new=""):
    assert old in BY_HAND
    return write(data / "spec.yaml", BY_HAND.replace(old, new) if old else BY_HAND + new)


def pixels_by_name(result):
    return {item.name: item.pixels for item in result.classes}


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_the_spec_of_each_form_reads_as_its_folder(tmp_path, form):
    form(SCENES, tmp_path / "data")
    assert_spec_reads_as_folder(tmp_path / "data", tmp_path / "spec.yaml")


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        (label_forms.index_masks, {"ignore": "bush", "bands": "3,1", "group": r"p[01]|p[23]"}),
        (label_forms.color_masks, {"ignore": "#00fa00"}),
        (label_forms.coco, {"ignore": "bush", "objects": True}),
        (label_forms.labelme, {"ignore": "background"}),
        (label_forms.file_for_each_object, {"objects": True}),
        (label_forms.numbered_objects, {"objects": True, "ignore": 2}),
    ],
)
def test_a_spec_holds_what_the_flags_said(tmp_path, form, flags):
    form(SCENES, tmp_path / "data")
    assert_spec_reads_as_folder(tmp_path / "data", tmp_path / "spec.yaml", **flags)


def test_merged_values_transparency_and_empty_images_are_kept(data):
    save(data / "images" / "e.png", noise(9))
    table = write(data / "merge.txt", "2 -> 1")
    assert_spec_reads_as_folder(data, data / "a.yaml", classes=table, missing_labels="background")
    for mask in (data / "masks").iterdir():
        save(mask, np.dstack([stripes((0, 200, 200))] * 3 + [stripes((0, 255, 255))]))
    assert_spec_reads_as_folder(data, data / "b.yaml")
    assert "transparent" in (data / "b.yaml").read_text()


def test_a_painting_has_a_spec_too(tmp_path):
    painted = shutil.copytree(ROOT / "tests" / "promises" / "format2" / "painted", tmp_path / "painted")
    check(painted / "painting", write_spec=tmp_path / "spec.yaml")
    by_spec, by_folder = understood(tmp_path / "spec.yaml"), understood(painted / "painting")
    assert (by_spec[0].classes, by_spec[0].splits) == (by_folder[0].classes, by_folder[0].splits)
    np.testing.assert_equal(by_spec[1], by_folder[1])


def test_band_files_and_odd_names_are_kept(tmp_path):
    for seed, name in enumerate(["{a}", "no", "007", "#1 [x], y: z"]):
        save(tmp_path / "masks" / f"{name}.png", stripes())
        for band in ("red", "nir"):
            save(tmp_path / "images" / f"{name}_{band}.png", noise(seed + len(band) * 10)[..., 0])
    write(tmp_path / "val.txt", "{a}.png\n007.png")
    write(tmp_path / "train.txt", "no.png\n#1 [x], y: z.png")
    assert_spec_reads_as_folder(tmp_path, tmp_path / "spec.yaml")


@pytest.mark.slow
def test_no_inference_is_imported_to_read_a_spec(tmp_path):
    specs = []
    for number, form in enumerate(FORMS):
        form(SCENES, tmp_path / str(number))
        specs.append(tmp_path / f"{number}.yaml")
        check(tmp_path / str(number), write_spec=specs[-1])
    program = "import json, sys, maskwright\nfor data in sys.argv[1:]: assert maskwright.check(data).ok\nprint(json.dumps(list(sys.modules)))"

    def imported(*data):
        output = subprocess.run([sys.executable, "-c", program, *data], capture_output=True, check=True).stdout
        return set(json.loads(output.splitlines()[-1]))

    for_specs, for_a_folder = imported(*specs), imported(tmp_path / "0")
    assert for_a_folder >= INFERENCE
    assert not INFERENCE & for_specs
    assert not [name for name in for_specs if ".infer." in name]


def test_a_large_regular_set_has_a_short_spec_and_leaves_its_folder_as_it_was(tmp_path):
    for number in range(24):
        split = "train" if number % 4 else "val"
        save(tmp_path / split / f"img{number}_sat.png", noise(number))
        save(tmp_path / f"{split}_masks" / f"img{number}_mask.png", stripes())
    before = check(tmp_path, write_spec=tmp_path / "classes.yaml")
    spec = yaml.safe_load((tmp_path / "classes.yaml").read_text())
    assert spec["pairs"] == [{"image": "{folder}/{name}_sat.png", "label": "{folder}_masks/{name}_mask.png"}]
    assert spec["splits"] == {"train": ["train/*_sat.png"], "val": ["val/*_sat.png"]}
    after = check(tmp_path)
    assert (after.assumptions, after.problems, after.classes) == (before.assumptions, before.problems, before.classes)


@pytest.mark.parametrize(("image", "mask"), [("{}_day", "{}_day"), ("{}_sat", "{}_mask")])
def test_a_written_spec_takes_in_later_images_whose_names_start_otherwise(tmp_path, image, mask):
    def add(start, numbers):
        for number in numbers:
            save(tmp_path / "data/images" / f"{image.format(f'{start}_{number}')}.png", noise(number))
            save(tmp_path / "data/masks" / f"{mask.format(f'{start}_{number}')}.png", stripes())

    add("may", range(6))
    check(tmp_path / "data", write_spec=tmp_path / "spec.yaml")
    add("june", range(6, 8))
    assert len(check(tmp_path / "spec.yaml").samples) == 8


def test_an_edited_spec_is_never_replaced(data):
    spec = edited(data)
    with pytest.raises(MaskwrightError, match="exists"):
        check(data, write_spec=spec)
    assert spec.read_text() == BY_HAND


def test_a_spec_from_scratch_keeps_its_words_and_passes_over_the_folders_class_file(data):
    write(data / "classes.txt", "sky\nroad\ntree")
    result = check(edited(data))
    assert [(item.name, item.value) for item in result.classes] == [("ground", 0), ("no", 1), ("007", 2)]
    assert (result.ok, result.splits) == (True, {"train": 3, "val": 1})


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("---\n# mine\n" + text.replace("\n", "  \n\n").replace("images/", "images\\")).encode(),
        lambda text: json.dumps(yaml.load(text, yaml.BaseLoader), sort_keys=True).encode(),
    ],
)
def test_a_spec_reads_the_same_however_it_is_saved(data, saved):
    expected = check(edited(data))
    (data / "spec.yaml").write_bytes(saved(BY_HAND))
    assert check(data / "spec.yaml") == expected


def test_a_spec_overrules_what_inference_makes_of_255(data):
    for mask in (data / "masks").iterdir():
        save(mask, stripes((0, 1, 255)))
    assert values_of(check(data)) == [0, 1]
    result = check(edited(data, "value: 02}", "value: 2, from: 255}"))
    assert (result.classes[2].pixels > 0, result.ignored_pixels) == (True, 0)


def test_groups_from_a_spec_are_held_out_whole(data):
    for groups in (
        "groups: (?<=[ab]).p|(?<=[cd]).pn",
        "groups:\n- [images/a.png, images/b.png]\n- [images/c.png, images/d.png]",
    ):
        spec = edited(data, "splits:\n  val: images/d.png", groups)
        splits = [sample.split for sample in read_catalog(spec, DataOptions()).samples]
        assert splits in (["train", "train", "val", "val"], ["val", "val", "train", "train"])


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("splits:", "split:", 9, "no key `split`. Its keys are .*splits"),
        ("    label:", "    mask:", 4, "no key `mask`"),
        ("format: 1\n", "", 1, "no key `format`"),
        ("value: 1}", "value: one}", 7, "whole number"),
        ("value: 1}", "value: 0}", 7, "another class"),
        ("value: 1}", "value: 1, from: [1, 0]}", 7, "second meaning"),
        ("value: 1}", "value: 1, value: 3}", 7, "given twice"),
        ("value: 1}", "value: 1, color: #804080}", 7, "in quotes"),
        ("", "ignore:\n  - 9\n  - #804080\n", 13, "in quotes"),
        ("", "ignore:\n", 11, "is empty"),
        ("", "snap: maybe\n", 11, "true, yes"),
        ("", "root: gone\n", 11, "no folder"),
        ("", "labels: pascal\n", 11, "Choose from mask, .*coco"),
        ("", "labels: {format: mask, class_field: kind}\n", 11, "no key `class_field`"),
        ("", "bands: {use: [4]}\n", 11, "1 to 3"),
        ("", "bands: {use: [1, 1]}\n", 11, "a band twice"),
        ("", "groups: [images/a.png, images/b.png]\n", 11, "a set of its own"),
        ("name: no", "name: ground", 7, "another class"),
        ("masks/{name}", "masks/a", 4, "to several images"),
        ("", "spacing: [1, 2]\n", 11, "3 numbers"),
        ("", "  train: images/*\n", 11, "in `val` too"),
        ("val: images/d.png", "val: d.png", 10, "matches no image"),
        ("val:", "valid:", 10, "train, val, test"),
        ("image: images/{name}.png", "image: {name}.png", 3, "quotes"),
        ("image: images/", "image: photos/", 3, "matches no file"),
        ("masks/{name}", "masks/{stem}", 4, "image's fields"),
        ("classes:", "  - {image: images/a.png, label: masks/b.png}\nclasses:", 5, "a second time"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_remedy(data, old, new, line, cause):
    with pytest.raises(MaskwrightError, match=rf"spec\.yaml, line {line}: .*{cause}"):
        check(edited(data, old, new))


def test_a_later_format_is_refused(data):
    with pytest.raises(MaskwrightError, match="Upgrade"):
        check(edited(data, "format: 1", "format: 2\nnew_key: 1"))


@pytest.mark.parametrize(("gone", "named"), [("masks/d.png", "images/d.png"), ("images/b.png", "masks/b.png")])
def test_a_missing_file_is_an_error_with_its_line(data, gone, named):
    (data / gone).unlink()
    result = check(edited(data))
    (problem,) = problems(result, "unpaired")
    assert (result.ok, result.pairs, problem.files) == (False, 3, (named,))
    assert "spec.yaml, line 3" in problem.message
    assert check(edited(data, "classes:", f"    exclude: {named}\nclasses:")).ok


@pytest.mark.parametrize(("rule", "pairs"), [("skip", 3), ("background", 4)])
def test_a_spec_can_say_what_an_image_without_a_label_is(data, rule, pairs):
    (data / "masks" / "a.png").unlink()
    result = check(edited(data, "classes:", f"    missing_labels: {rule}\nclasses:"))
    assert (result.ok, result.pairs) == (True, pairs)


def test_a_value_that_is_not_listed_is_an_error(data):
    save(data / "masks" / "b.png", stripes((0, 1, 255)))
    result = check(edited(data))
    (problem,) = problems(result, "values")
    assert (result.ok, problem.files) == (False, ("masks/b.png",))
    assert "255" in problem.message
    assert "spec.yaml, line 5" in problem.message


def test_the_names_of_shapes_must_be_listed_and_their_field_must_exist(tmp_path):
    label_forms.geojson(SCENES, tmp_path)
    spec = tmp_path / "spec.yaml"
    check(tmp_path, write_spec=spec)
    text = spec.read_text()
    write(spec, text.replace("name: pond", "name: water, from: POND"))
    assert pixels_by_name(check(spec))["water"] == SCENES.pixels()["pond"]
    write(spec, text.replace("name: pond", "name: water"))
    with pytest.raises(MaskwrightError, match=r"no known class: pond\. .*line \d+"):
        check(spec)
    write(spec, text.replace("name: background", "name: grass"))
    assert pixels_by_name(check(spec))["grass"] == SCENES.pixels()["background"]
    write(spec, text.replace("name: background", "name: grass, from: pond").replace("name: pond", "name: water"))
    with pytest.raises(MaskwrightError, match=r"line \d+: the shapes called pond .* all that no shape covers"):
        check(spec)
    write(spec, text.replace("class_field: class", "class_field: clas"))
    with pytest.raises(MaskwrightError, match=r"line \d+: .*clas\. The fields are: class"):
        check(spec)


def test_shape_classes_from_1_are_told_to_add_a_background(tmp_path):
    label_forms.coco(SCENES, tmp_path)
    spec = tmp_path / "spec.yaml"
    check(tmp_path, write_spec=spec)
    text = "".join(line for line in spec.read_text().splitlines(keepends=True) if "name: background" not in line)
    with pytest.raises(MaskwrightError, match=r"line \d+, add `{name: background, value: 0}`"):
        check(write(spec, text))
    assert check(write(spec, text + "ignore: [background]\n")).ignored_pixels == SCENES.pixels()["background"]


def test_ct_is_refused_for_images(data):
    with pytest.raises(MaskwrightError, match=r"line 11: `ct` is for volumes"):
        check(edited(data, new="bands: {ct: 1}\n"))


def test_a_folders_run_with_objects_and_groups_continues_from_its_spec_and_from_no_other(tmp_path):
    data, spec, flags = tmp_path / "data", tmp_path / "spec.yaml", {"objects": True, "group": "[01]"}
    label_forms.coco(SCENES, data)
    check(data, write_spec=spec, **flags)
    was = DataRecord.of(read_catalog(data, DataOptions(**flags)), Request())

    def differences(text):
        return was.differences(DataRecord.of(read_catalog(write(tmp_path / "b.yaml", text), DataOptions()), Request()))

    assert differences(spec.read_text()) == []
    assert "the groups differ" in differences(spec.read_text().replace("[01]", "images"))
    assert "are objects" in differences(spec.read_text().replace("objects: true", "objects: false"))[0]


@pytest.mark.parametrize(
    "flag",
    [
        "--ignore 2",
        "--images images",
        "--masks masks",
        "--bands 1",
        "--objects",
        "--no-objects",
        "--group a",
        "--class-field a",
        "--split-lists none",
        "--missing-labels skip",
        "--classes spec.yaml",
        "--spacing 1,1,1",
    ],
)
def test_a_flag_that_a_spec_makes_moot_is_an_error(data, flag, capsys, monkeypatch):
    monkeypatch.chdir(data)
    code, _, said = cli(capsys, "check", edited(data), *flag.split())
    assert code == 2
    assert f"leave out {flag.split()[0]}." in said


def test_masks_may_name_a_spec_of_the_folder(data, tmp_path_factory):
    spec = edited(data)
    assert check(data, masks=spec) == check(spec)
    with pytest.raises(MaskwrightError, match="is a spec of"):
        check(tmp_path_factory.mktemp("other"), masks=spec)


@pytest.mark.slow
def test_every_command_takes_a_spec_and_gets_what_it_gets_from_the_folder(tmp_path):
    data, spec, run = tmp_path / "set" / "data", tmp_path / "set" / "spec.yaml", tmp_path / "run"
    label_forms.coco(SCENES, data)
    check(data, ignore="bush", write_spec=spec)
    maskwright.train(data, ignore="bush", out=tmp_path / "plain", steps=4, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(data, ignore="bush", out=run, steps=4, sink=stop_at(2), **SMALL)
    maskwright.resume(run, spec)
    assert same(weights(run), weights(tmp_path / "plain"))

    moved = shutil.move(tmp_path / "set", tmp_path / "moved")
    data, spec = moved / "data", moved / "spec.yaml"
    maskwright.resume(run, spec)
    assert maskwright.evaluate(run).split == "val"
    by_folder = maskwright.evaluate(run, data, ignore="bush")
    assert maskwright.evaluate(run, spec).confusion == by_folder.confusion
    maskwright.predict(run, data / "images", out=tmp_path / "masks")
    assert maskwright.score(tmp_path / "masks", spec).confusion == by_folder.confusion
    assert maskwright.export(run, data=spec, out=tmp_path / "model.onnx").agreement > 0.99
    assert maskwright.distill(run, out=tmp_path / "student", model="tiny", steps=2, score=False).steps == 2


@pytest.mark.slow
def test_the_spec_of_other_data_is_matched_to_a_models_classes_by_name(tmp_path):
    label_forms.index_masks(SCENES, tmp_path / "first")
    run = maskwright.train(tmp_path / "first", out=tmp_path / "run", steps=2, score=False, **SMALL)
    expected = maskwright.evaluate(run, tmp_path / "first").confusion
    for form in (label_forms.index_masks, label_forms.color_masks, label_forms.yolo):
        form(SCENES.in_order(["roof", "pond", "bush"]), tmp_path / form.__name__)
        spec = tmp_path / f"{form.__name__}.yaml"
        check(tmp_path / form.__name__, write_spec=spec)
        assert maskwright.evaluate(run, spec).confusion == expected


@pytest.mark.slow
def test_a_run_of_a_spec_is_reviewed_embedded_and_corrected_through_it(data, tmp_path_factory, monkeypatch):
    out, spec = tmp_path_factory.mktemp("out"), edited(data)
    run = maskwright.train(spec, out=out / "run", steps=2, score=False, **SMALL).run
    assert {suspect.image for suspect in maskwright.review(run, folds=2).suspects} <= {f"images/{n}.png" for n in "abc"}
    assert maskwright.embed(run, spec, out=out / "features.npz").file.exists()
    assert maskwright.evaluate(run, spec, ignore="no").confusion == maskwright.evaluate(run, data, ignore="1").confusion
    with pytest.raises(MaskwrightError, match=r"classes: ground, no, 007\. Not 1"):
        maskwright.evaluate(run, ignore="1")
    edited(data, "name: no", "name: yes")
    with pytest.raises(MaskwrightError, match=r"line 5, give each the `name` that it has in the model") as raised:
        maskwright.evaluate(run)
    assert "--classes" not in str(raised.value)
    edited(data, "val: images/d.png", "val: images/d.png\n  test: images/a.png")
    with pytest.raises(MaskwrightError, match=r"line 9: images/a\.png: in another split"):
        maskwright.evaluate(run)
    edited(data)

    monkeypatch.setattr("maskwright.api.paint._serve", lambda *_: None)
    maskwright.paint(data, out=out / "painted", masks=spec, port=0)
    assert pixels_by_name(check(out / "painted")) == pixels_by_name(check(spec))
