"""Labels whose classes overlap: how they are read, when that is asked, and how they match a model."""

from types import SimpleNamespace

import label_forms
import numpy as np
import pytest
import SimpleITK
from helpers import cli, noise, problems, save, save_tiff, understood, with_masks, write
from label_forms import SIZE, Box, Scenes
from spec_checks import assert_spec_reads_as_folder
from volume_files import SHAPE, organs, placed, save_nifti, save_rtstruct, save_seg, save_series, save_volume

from maskwright import MaskwrightError, check
from maskwright.api.flags import data_options
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions
from maskwright.schema.request import Request
from maskwright.schema.run_record import DataRecord, run_data

NAMES = ["dent", "door", "scratch"]


def doors(images=4):
    """A dent that lies half on a door, and a scratch across both."""
    boxes = [
        [Box("door", 8, 8, 40 + at, 40), Box("dent", 32, 16, 52, 32 + at), Box("scratch", 24 + at, 20, 48, 24)]
        for at in range(images)
    ]
    return Scenes(boxes, NAMES, 0)


def multi_hot(scenes, boxes):
    return np.stack([scenes.mask([box for box in boxes if box.name == name]) > 0 for name in scenes.names], -1)


def mask_for_each_class(scenes, folder):
    for stem, boxes in scenes.each(folder):
        for name, plane in zip(scenes.names, np.moveaxis(multi_hot(scenes, boxes), -1, 0), strict=True):
            save(folder / "masks" / name / f"{stem}.png", plane)
    return folder


def with_a_background_folder(scenes, folder):
    for stem, boxes in scenes.each(mask_for_each_class(scenes, folder)):
        save(folder / "masks" / "background" / f"{stem}.png", scenes.mask(boxes) == 0)


def planes(scenes, folder, suffix=".tif", scale=1):
    scenes.list_names(folder / "classes.txt", ())
    for stem, boxes in scenes.each(folder):
        (save_tiff if suffix == ".tif" else save)(
            folder / "masks" / f"{stem}{suffix}", multi_hot(scenes, boxes) * np.uint8(scale)
        )


def planes_after_a_background(scenes, folder):
    scenes.list_names(folder / "classes.txt")
    for stem, boxes in scenes.each(folder):
        save(folder / "masks" / f"{stem}.npy", np.dstack([scenes.mask(boxes) == 0, multi_hot(scenes, boxes)]))


def read(folder, model=None, **flags):
    config = model and SimpleNamespace(
        classes=model.classes,
        bands=model.bands,
        model=SimpleNamespace(detects_anomalies=False, volume=model.has_volumes or None),
    )
    return read_catalog(folder, data_options(folder, flags), config)


def labels_of(catalog, at=0):
    """Multi-hot, and where there is a label."""
    with SampleReader.of(catalog.samples[at], catalog.classes, catalog.bands) as reader:
        labels = reader.all_labels()
    return catalog.classes.membership[labels], labels >= 0


def assert_reads_as(catalog, scenes):
    assert catalog.classes.names == scenes.names
    for at, boxes in enumerate(scenes.boxes):
        expected = multi_hot(scenes, boxes)
        assert np.array_equal(labels_of(catalog, at)[0], expected)
        assert catalog.samples[at].pixels.tolist() == [*expected.sum((0, 1)), (~expected.any(-1)).sum()]


FORMS = [
    mask_for_each_class,
    with_a_background_folder,
    planes,
    planes_after_a_background,
    *(getattr(label_forms, name) for name in ("labelme", "yolo", "coco", "cvat", "geojson", "via", "label_studio")),
    label_forms.geojson_for_each_class,
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_much_overlap_is_asked_about_and_each_answer_works(tmp_path, form):
    scenes, data = doors(), tmp_path / "data"
    form(scenes, data)
    with pytest.raises(MaskwrightError, match=r"pass --overlapping.*--no-overlapping") as asked:
        check(data)

    assert_reads_as(read(data, overlapping=True), scenes)
    assert_spec_reads_as_folder(data, tmp_path / "several.yaml", overlapping=True)
    flags = {"class_field": "file"} if "--class-field file" in str(asked.value) else {}
    assert_spec_reads_as_folder(data, tmp_path / "one.yaml", overlapping=False, **flags)
    assert not check(tmp_path / "one.yaml").overlapping


def test_the_channels_of_a_picture_and_files_of_objects_are_classes_too(tmp_path):
    planes(doors(), tmp_path / "a", ".png", 255)
    assert_reads_as(read(tmp_path / "a", overlapping=True), doors())
    twice = Scenes([[*boxes, *[Box("dent", 0, 0, 12, 12)] * at] for at, boxes in enumerate(doors().boxes)], NAMES, 0)
    label_forms.file_for_each_object(twice, tmp_path / "b")
    assert_reads_as(read(tmp_path / "b", overlapping=True), twice)


@pytest.mark.parametrize("form", [mask_for_each_class, label_forms.coco])
def test_slivers_go_to_the_smaller_region_unasked(tmp_path, form):
    form(Scenes([[Box("door", 0, 0, 32, 40), Box("dent", 31, 0, 51, 20)]] * 4, NAMES[:2], 0), tmp_path)
    assert [one.pixels for one in check(tmp_path).classes[1:]] == [4 * 400, 4 * (32 * 40 - 20)]


def test_check_counts_each_class_in_full_and_each_pixel_once(tmp_path, capsys):
    code, result, said = cli(capsys, "check", mask_for_each_class(doors(), tmp_path), "--overlapping")
    assert (code, result["overlapping"], result["ignored_pixels"]) == (0, True, 0)
    assert {one["name"]: one["pixels"] for one in result["classes"]}.items() < doors().pixels().items()
    assert result["labelled_pixels"] == 4 * SIZE[0] * SIZE[1]
    assert "of scratch lies in door" in said


def test_shapes_that_seldom_overlap_are_only_a_warning(tmp_path):
    label_forms.coco(Scenes([*doors(1).boxes, *[[Box("door", 0, 0, 9, 9)]] * 3], NAMES, 0), tmp_path)
    assert "--overlapping" in problems(check(tmp_path), "overlap")[0].message
    assert not problems(check(tmp_path, overlapping=False), "overlap")


def test_a_rare_class_that_a_larger_shape_would_hide_is_asked_about(tmp_path):
    door = Box("door", 8, 8, 40, 40)
    label_forms.labelme(Scenes([[Box("scratch", 12, 20, 30, 24), door], *[[door]] * 3], NAMES, 0), tmp_path)
    with pytest.raises(MaskwrightError, match="100% of scratch lies in door"):
        check(tmp_path)


def test_check_writes_a_mask_for_each_class(tmp_path):
    scenes = doors(1)
    label_forms.coco(scenes, tmp_path)
    _, masks = understood(tmp_path, overlapping=True)
    written = np.dstack([masks[f"{name}/images/p0"] for name in NAMES])
    assert np.array_equal(written, 255 * multi_hot(scenes, scenes.boxes[0]))


def test_a_class_is_as_thick_as_it_is_alone(tmp_path):
    together = read(mask_for_each_class(doors(1), tmp_path), overlapping=True)
    assert together.thickness == tuple(read(tmp_path, masks=f"masks/{name}").thickness[1] for name in NAMES)


def test_two_observers_are_two_classes_on_request(tmp_path):
    for at in range(3):
        save(tmp_path / f"eye{at}.png", noise(at))
        for shift, observer in enumerate(("1stHO", "2ndHO")):
            save(tmp_path / f"eye{at}_{observer}.png", np.roll(np.tri(32, dtype=bool), shift, 0))
    with pytest.raises(MaskwrightError, match=r"--masks.*--overlapping"):
        check(tmp_path)
    assert [(one.name, one.pixels) for one in check(tmp_path, overlapping=True).classes] == [
        ("1stHO", 1584),
        ("2ndHO", 1584),
    ]


def test_the_number_of_a_case_is_not_that_of_a_class(tmp_path):
    for at in range(3):
        save(tmp_path / f"s000{at}" / "image.png", noise(at))
        for place, name in enumerate(("lung", "rib_L1", "rib_L2")):
            save(tmp_path / f"s000{at}" / "masks" / f"{name}.png", np.eye(32, k=place, dtype=bool))
    assert [one.name for one in check(tmp_path, overlapping=True).classes] == ["lung", "rib_L1", "rib_L2"]


@pytest.mark.parametrize("suffix", [".npy", ".tif"])
def test_a_plane_around_another_is_no_alpha(tmp_path, suffix):
    scenes = Scenes([[Box("cup", 8, 8, 16, 16), Box("disc", 4, 4, 30, 30)]] * 2, ["cup", "disc"], 0)
    planes(scenes, tmp_path, suffix, 255)
    assert_reads_as(read(tmp_path, overlapping=True), scenes)


def test_any_number_of_classes_can_share_a_pixel(tmp_path):
    stacks = np.random.default_rng(0).random((2, 8, 8, 70)).repeat(10, 1).repeat(10, 2) < 0.5
    catalog = read(with_masks(tmp_path, *stacks, suffix=".npy"), overlapping=True)
    assert np.array_equal(labels_of(catalog, 1)[0], stacks[1])


def test_what_is_ignored_has_no_label_where_it_is_on_top(tmp_path):
    scenes = doors()
    expected = multi_hot(scenes, scenes.boxes[0])
    found, is_labelled = labels_of(read(mask_for_each_class(scenes, tmp_path), overlapping=True, ignore="dent"))
    assert np.array_equal(~is_labelled, expected[..., 0] & ~expected[..., 2])
    assert np.array_equal(found[is_labelled], expected[..., 1:][is_labelled])

    table = write(tmp_path / "merge.csv", "name,to\ndent,background\ndoor,\nscratch,")
    assert_reads_as(read(tmp_path, overlapping=True, classes=table), scenes.in_order(NAMES[1:]))


def test_a_missing_class_file_is_asked_about_and_can_be_skipped(tmp_path):
    (mask_for_each_class(doors(5), tmp_path) / "masks" / "dent" / "p2.png").unlink()
    with pytest.raises(MaskwrightError, match=r"--missing-labels background.*images/p2\.png"):
        check(tmp_path, overlapping=True)
    assert check(tmp_path, overlapping=True, missing_labels="skip").pairs == 4
    result = check(tmp_path, overlapping=True, missing_labels="background")
    assert (result.pairs, problems(result, "missing-class")) == (5, [])


@pytest.mark.parametrize("flags", [{"objects": True}, {"anomaly": True}, {"partial_labels": "*p0*"}])
def test_what_needs_one_class_in_each_pixel_is_refused(tmp_path, flags):
    with pytest.raises(MaskwrightError, match="cannot be combined with classes that overlap"):
        check(mask_for_each_class(doors(), tmp_path), overlapping=True, **flags)


def test_the_sides_of_a_scene_count_pixels_by_class(tmp_path):
    stack = np.random.default_rng(0).random((16, 16, 2)).repeat(16, 0).repeat(16, 1) < 0.6
    catalog = read(with_masks(tmp_path, stack, suffix=".npy"), overlapping=True)
    for side in (*catalog.split("train"), *catalog.split("val")):
        held = stack[side.side.cells]
        assert side.pixels.tolist() == [*held.sum(0), (~held.any(1)).sum()]


def regions_set(folder, **more):
    values = np.arange(32 * 32).reshape(32, 32).astype(np.uint8) // 8 % 5
    for at in range(3):
        save(folder / "imagesTr" / f"c{at}_0000.png", noise(at))
        save(folder / "labelsTr" / f"c{at}.png", values)
    labels = {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2, "ignore": 4}
    write(
        folder / "dataset.json",
        {"channel_names": {"0": "R"}, "labels": labels, "regions_class_order": [1, 3, 2], **more},
    )
    return values, np.stack([np.isin(values, own) for own in ([1, 2, 3], [2, 3], [2])], -1)


def test_regions_of_nnunet_are_the_classes(tmp_path):
    values, expected = regions_set(data := tmp_path / "data")
    catalog = read(data)
    assert [(one.name, one.value) for one in catalog.classes.items] == [("kidney", 1), ("masses", 3), ("tumor", 2)]
    found, is_labelled = labels_of(catalog)
    assert (catalog.classes.nested, found.tolist(), is_labelled.tolist()) == (
        True,
        expected.tolist(),
        (values != 4).tolist(),
    )
    assert_spec_reads_as_folder(data, tmp_path / "spec.yaml")
    assert [one.value for one in check(data, overlapping=False).classes] == [0, 1, 2, 3]

    (data / "dataset.json").unlink()
    assert np.array_equal(labels_of(read(data, catalog))[0], expected)


def test_a_spec_states_regions_over_colours(tmp_path):
    values = np.arange(32 * 32).reshape(32, 32) // 8 % 3
    with_masks(tmp_path, *[label_forms.COLORS[values]] * 2)
    classes = "[{name: disc, value: 1, from: ['#fa0000', '#00fa00']}, {name: cup, value: 2, from: '#00fa00'}]"
    text = f"format: 1\npairs: {{image: 'images/{{n}}.png', label: 'masks/{{n}}.png'}}\nclasses: {classes}\n"
    spec = write(tmp_path / "spec.yaml", text + "overlapping: true")
    assert np.array_equal(labels_of(read(spec))[0], np.dstack([values > 0, values == 2]))
    assert_spec_reads_as_folder(spec, tmp_path / "again.yaml")


def as_files(folder, image, inner, outer):
    save_volume(folder / "ct.nii.gz", image)
    for name, region in (("liver", outer), ("tumor", inner)):
        save_volume(folder / "segmentations" / f"{name}.nii.gz", region)


def as_four_axes(folder, image, inner, outer):
    save_nifti(folder / "images" / "a.nii.gz", image.T)
    save_nifti(folder / "labels" / "a.nii.gz", np.stack([outer.T, inner.T], -1))


def as_layers(folder, image, inner, outer):
    save_volume(folder / "a.nrrd", image)
    layers = SimpleITK.Compose(placed(outer), placed(inner))
    for at, name in enumerate(("liver", "tumor")):
        for key, value in (("Name", name), ("Layer", at), ("LabelValue", 1)):
            layers.SetMetaData(f"Segment{at}_{key}", str(value))
    SimpleITK.WriteImage(layers, str(folder / "a.seg.nrrd"))


def as_seg(folder, image, inner, outer):
    save_seg(
        folder / "seg.dcm", save_series(folder / "ct", placed(image)), np.stack([outer, inner], -1), ["liver", "tumor"]
    )


def as_rtstruct(folder, image, inner, outer):
    def outlines(region):
        low, high = np.argwhere(region).min(0) - 0.5, np.argwhere(region).max(0) + 0.5
        corners = [(low[1], low[2]), (low[1], high[2]), (high[1], high[2]), (high[1], low[2])]
        return [[(float(at), *corner) for corner in corners] for at in np.flatnonzero(region.any((1, 2)))]

    save_series(folder / "ct", placed(image))
    save_rtstruct(folder / "rs.dcm", placed(image), {"liver": outlines(outer), "tumor": outlines(inner)})


@pytest.mark.parametrize("form", [as_files, as_four_axes, as_layers, as_seg, as_rtstruct])
def test_volumes_overlap_in_every_form(tmp_path, form):
    inner, outer = np.zeros((2, *SHAPE), np.uint8)
    inner[4:7, 5:9, 6:11] = outer[2:10, 3:12, 4:16] = 1
    form(tmp_path, organs()[0], inner, outer)
    with pytest.raises(MaskwrightError, match=r"100% of .* lies in .*--overlapping"):
        check(tmp_path)
    catalog = read(tmp_path, overlapping=True)
    assert (
        labels_of(catalog)[0].sum((0, 1, 2)).tolist()
        == [outer.sum(), inner.sum()]
        == catalog.samples[0].pixels[:2].tolist()
    )


def test_data_follows_the_model_that_it_is_read_for(tmp_path):
    scenes = doors()
    label_forms.coco(scenes.in_order(NAMES[::-1]), tmp_path / "trained")
    other = mask_for_each_class(scenes, tmp_path / "other")
    model = read(tmp_path / "trained", overlapping=True)
    assert_reads_as(read(other, model), scenes.in_order(NAMES[::-1]))
    ignoring = read(other, model, ignore="dent")
    assert (ignoring.unscored, labels_of(ignoring)[1].all()) == ({2}, True)
    with pytest.raises(MaskwrightError, match="Leave out --no-overlapping"):
        read(other, model, overlapping=False)

    flat = read(tmp_path / "trained", overlapping=False)
    assert read(tmp_path / "trained", flat).samples[0].pixels.tolist() == flat.samples[0].pixels.tolist()
    with pytest.raises(MaskwrightError, match="Leave out --overlapping"):
        read(other, flat, overlapping=True)

    (other / "masks" / "dent").rename(other / "masks" / "bump")
    with pytest.raises(MaskwrightError, match="No match for: bump"):
        read(other, model)
    planes(scenes, tmp_path / "planes")
    assert_reads_as(read(tmp_path / "planes", model), scenes.in_order(NAMES[::-1]))
    (tmp_path / "planes" / "classes.txt").unlink()
    with pytest.raises(MaskwrightError, match="No match for: 1, 2, 3"):
        read(tmp_path / "planes", model)
    table = write(tmp_path / "to.csv", "value,name,to\n1,a,dent\n2,b,door\n3,c,scratch")
    assert_reads_as(read(tmp_path / "planes", model, classes=table), scenes.in_order(NAMES[::-1]))
    label_forms.index_masks(scenes, tmp_path / "maps")
    with pytest.raises(MaskwrightError, match="one class in each pixel"):
        read(tmp_path / "maps", model)


def test_a_run_from_before_the_question_is_not_asked(tmp_path):
    label_forms.coco(doors(), tmp_path)
    earlier = DataRecord.of(read(tmp_path, overlapping=False), Request()).replace(options=DataOptions())
    assert DataRecord.of(read_catalog(tmp_path, run_data(earlier, None)[1]), Request()).differences(earlier) == []
