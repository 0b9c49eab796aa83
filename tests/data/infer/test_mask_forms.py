"""Labels that are not one mask with a value for each class."""

import numpy as np
import pytest
from helpers import COLORS, UTM, noise, problems, save, save_tiff, stripes, understood, values_of, with_masks, write
from label_forms import SIZE, Scenes, file_for_each_object, folders_with_own_numbering, labelme, yolo
from PIL import Image

import maskwright
from maskwright import MaskwrightError, check
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions
from maskwright.schema.window import Window


def box(left, top, right, bottom, value=255, size=SIZE):
    mask = np.zeros(size, np.uint8)
    mask[top:bottom, left:right] = value
    return mask


A, B = box(2, 2, 18, 14), box(32, 26, 52, 36)


def pixels(result):
    return {item.name: item.pixels for item in result.classes if item.value != 0}


def with_parts(folder, parts, images=3, image="images/p{}.png"):
    for index in range(images):
        save(folder / image.format(index), noise(index, SIZE))
        for pattern, mask in parts.items():
            save(folder / pattern.format(index), mask)
    return folder


def objects_of(folder, window=None, **options):
    catalog = read_catalog(folder, DataOptions(**options))
    with SampleReader.of(catalog.samples[0], catalog.classes, catalog.bands) as reader:
        window = window or reader.image.whole
        return reader.numbers(window, reader.labels(window))


def test_each_folders_mask_is_read_with_the_names_beside_it_also_under_a_class_file(tmp_path):
    scenes = Scenes.random(3, ["2", "1"], images=6)
    folders_with_own_numbering(scenes, tmp_path)
    expected = {name: scenes.pixels()[name] for name in "12"}
    assert pixels(check(tmp_path)) == expected
    for folder in ("p0_json", "p1_json"):
        write(tmp_path / folder / "chosen.txt", "_background_\n2\n1")
        assert pixels(check(tmp_path, classes=tmp_path / folder / "chosen.txt")) == expected


def test_each_mask_can_have_a_list_of_its_own(tmp_path):
    with_masks(tmp_path, stripes((0, 1, 1, 2)), stripes((0, 1, 1, 2)))
    write(tmp_path / "info" / "0.yaml", "label_names: [_background_, cat, dog]")
    write(tmp_path / "info" / "1.yaml", "label_names: [_background_, bird, cat]")
    assert pixels(check(tmp_path)) == {"bird": 512, "cat": 768, "dog": 256}


def test_a_mask_without_a_list_or_with_an_unlisted_value_is_an_error(tmp_path):
    folders_with_own_numbering(Scenes.random(3, ["cat", "dog"], images=6), tmp_path)
    write(tmp_path / "p0_json" / "label_names.txt", "_background_\nbird\ncat")
    (tmp_path / "p1_json" / "label_names.txt").unlink()
    save(tmp_path / "p2_json" / "label.png", box(0, 0, 9, 9, 7), COLORS.repeat(2, 0))
    errors = {problem.files: problem.message for problem in check(tmp_path).problems if problem.severity == "error"}
    assert "no usable list" in errors["p1_json/label.png",]
    assert "contains 7" in errors["p2_json/label.png",]


def test_lists_that_only_stop_early_are_one_numbering(tmp_path):
    for folder, names, values in (("train", "bg\ncat\ndog", (0, 1, 2)), ("val", "bg\ncat", (0, 1))):
        write(with_masks(tmp_path / folder, stripes(values), palette=COLORS) / "classes.txt", names)
    assert "Palette masks are read by index." in check(tmp_path).assumptions


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize(
    ("dtype", "on", "suffix"),
    [(np.uint8, 255, ".tif"), (np.uint8, 1, ".tif"), (bool, 1, ".npy"), (np.float32, 1, ".tif")],
)
def test_a_plane_for_each_class(tmp_path, count, dtype, on, suffix):
    truth = stripes(range(count + 1), SIZE)
    planes = ((truth[..., None] == np.arange(1, count + 1)) * on).astype(dtype)
    save(tmp_path / "images" / "a.png", noise(size=SIZE))
    (save_tiff if suffix == ".tif" else save)(tmp_path / "masks" / f"a{suffix}", planes)
    result = check(tmp_path)
    assert sorted(item.pixels for item in result.classes) == sorted(np.bincount(truth.ravel()))
    assert result.ignored_pixels == 0


def test_planes_that_overlap_are_counted_and_the_smaller_wins(tmp_path):
    save(tmp_path / "images" / "a.png", noise(size=SIZE))
    save_tiff(tmp_path / "masks" / "a.tif", np.dstack([box(4, 4, 8, 8, 1), box(0, 0, 20, 20, 1)]))
    result = check(tmp_path, overlapping=False)
    assert pixels(result) == {"1": 16, "2": 384}
    assert any("smaller region wins. That decides 16 pixels" in text for text in result.assumptions)


def test_grey_with_alpha_in_a_tiff_is_no_pair_of_planes(tmp_path):
    save(tmp_path / "images" / "a.png", noise(size=SIZE))
    save_tiff(tmp_path / "masks" / "a.tif", np.dstack([A, np.full(SIZE, 255, np.uint8)]))
    assert pixels(check(tmp_path)) == {"foreground": 192}


@pytest.mark.parametrize(
    ("image", "first", "second"),
    [
        ("images/p{}.png", "masks/eye/p{}.png", "masks/lip/p{}.png"),
        ("images/p{}.png", "eye_masks/p{}.png", "lip_masks/p{}.png"),
        ("images/p{}.png", "masks/p{}_eye.png", "masks/p{}_lip.png"),
        ("images/{}.png", "anno/0/0000{}_eye.png", "anno/0/0000{}_lip.png"),
        ("images/p{}.png", "masks/p{}/eye.png", "masks/p{}/lip.png"),
        ("case{}/image.png", "case{}/eye.png", "case{}/lip.png"),
        ("eye_{}.png", "gt/eye/eye_{}.png", "gt/lip/eye_{}.png"),
    ],
)
def test_a_file_for_each_class(tmp_path, image, first, second):
    result = check(with_parts(tmp_path, {first: A, second: B}, image=image))
    assert pixels(result) == {"eye": 576, "lip": 600}
    assert result.objects is None


def test_a_class_inside_another_stays_visible_in_every_window(tmp_path):
    size = (40, 3000)
    disc, cup = box(1400, 0, 1510, 30, size=size), box(1490, 5, 1508, 25, size=size)
    save(tmp_path / "images" / "a.png", noise(size=size))
    for name, mask in (("disc", disc), ("cup", cup)):
        save(tmp_path / "masks" / name / "a.png", mask)
    result = check(tmp_path, overlapping=False)
    assert pixels(result) == {"cup": 360, "disc": 2940}
    assert any("That decides 360 pixels" in text for text in result.assumptions)


@pytest.mark.parametrize("names", [("anna", "bob"), ("1", "2")])
def test_two_peoples_outlines_of_one_thing_are_no_classes(tmp_path, names):
    with_parts(tmp_path, {f"masks/p{{}}_{names[0]}.png": A, f"masks/p{{}}_{names[1]}.png": np.roll(A, 1, 0)})
    with pytest.raises(MaskwrightError, match="Several sets of labels") as raised:
        check(tmp_path)
    assert "--class-field" not in str(raised.value)


def test_numbered_files_are_a_question_unless_they_are_counted_off(tmp_path):
    with_parts(tmp_path, {"masks/p{}_1.png": A, "masks/p{}_2.png": B})
    with pytest.raises(MaskwrightError, match=r"--objects.*--no-objects"):
        check(tmp_path)
    assert pixels(check(tmp_path, objects=False)) == {"1": 576, "2": 600}
    assert check(tmp_path, objects=True).objects == 6
    (tmp_path / "masks" / "p0_2.png").unlink()
    save(tmp_path / "masks" / "p1_3.png", box(60, 0, 64, 4))
    assert pixels(check(tmp_path)) == {"object": 576 + 400 + 16}


def test_a_class_in_each_files_name_is_pointed_out(tmp_path):
    for index in range(4):
        save(tmp_path / "images" / f"p{index}.png", noise(index, SIZE))
        save(tmp_path / "masks" / f"p{index}_{('tumor', 'vessel')[index % 2]}.png", (A, B)[index % 2])
    assert "--class-field file" in problems(check(tmp_path), "classes-in-names")[0].message
    result = check(tmp_path, class_field="file")
    assert pixels(result) == {"tumor": 384, "vessel": 400}
    assert not problems(result, "classes-in-names")


@pytest.mark.parametrize(
    ("image", "part"), [("c{0}/images/c{0}.png", "c{0}/masks/{1:x}.png"), ("images/{0}.png", "masks/{0}/{2}.png")]
)
def test_a_file_for_each_object_is_one_class_whose_objects_stay_apart(tmp_path, image, part):
    for index in range(4):
        save(tmp_path / image.format(index), noise(index, SIZE))
        for number in range(index + 3):
            identifier = int(np.random.default_rng([index, number]).integers(2**60, 2**62))
            save(tmp_path / part.format(index, identifier, number), box(5 * number, 0, 5 * number + 5, 4 + index))
    result = check(tmp_path)
    assert (result.pairs, result.objects) == (4, 18)
    assert pixels(result) == {"object": 5 * (3 * 4 + 4 * 5 + 5 * 6 + 6 * 7)}
    assert np.bincount(objects_of(tmp_path).ravel())[1:].tolist() == [20, 20, 20]


def test_one_file_that_was_named_by_hand_is_an_object_like_the_rest(tmp_path):
    for index in range(12):
        save(tmp_path / f"c{index}/images/c{index}.png", noise(index, SIZE))
        for number in range(3):
            name = "mask1" if index == number == 2 else f"{7919**4 * (3 * index + number + 1):x}"
            save(tmp_path / f"c{index}/masks/{name}.png", box(5 * number, 0, 5 * number + 5, 4 + index))
    assert check(tmp_path).objects == 36


def test_objects_in_a_folder_do_not_go_to_the_images_of_their_numbers(tmp_path):
    with_parts(tmp_path, {}, 6)
    for index in range(3):
        for number in range(index + 4):
            save(tmp_path / "masks" / f"p{index}" / f"{number}.png", box(5 * number, 0, 5 * number + 5, 4))
    result = check(tmp_path)
    assert (result.pairs, result.objects) == (3, 15)


def test_a_mask_that_has_lost_its_image_is_no_object_of_another(tmp_path):
    save(tmp_path / "day" / "images" / "1.png", noise(size=SIZE))
    for number, mask in enumerate((A, B), 1):
        save(tmp_path / "day" / "masks" / f"{number}.png", mask)
    assert problems(check(tmp_path), "unpaired")[0].files == ("day/masks/2.png",)


def test_a_second_mask_of_an_image_adds_to_the_first_unless_it_repeats_it(tmp_path):
    with_parts(tmp_path, {"x ({})_mask.png": A}, 12, "x ({}).png")
    save(tmp_path / "x (2)_mask_1.png", B)
    assert pixels(check(tmp_path)) == {"object": 12 * 192 + 200}
    save(tmp_path / "x (2)_mask_1.png", A)
    assert problems(check(tmp_path), "duplicate")[0].files == ("x (2).png", "x (2)_mask.png", "x (2)_mask_1.png")


def cells(number, seed):
    mask = np.zeros(SIZE, np.uint16)
    for value, place in enumerate(np.random.default_rng(seed).permutation(48)[:number], 1):
        top, left = 8 * (place // 8), 8 * (place % 8)
        mask[top : top + 6, left : left + 6] = value
    return mask


@pytest.mark.parametrize("numbers", [(10, 25, 17, 12), (30,), (1, 2, 4, 1, 3, 2, 5, 1)])
def test_numbered_objects_are_one_class_and_keep_their_identity(tmp_path, numbers):
    masks = [cells(number, seed) for seed, number in enumerate(numbers)]
    result, written = understood(with_masks(tmp_path, *masks))
    assert pixels(result) == {"foreground": 36 * sum(numbers)}
    assert result.objects == sum(numbers)
    np.testing.assert_array_equal(written["images/0"], masks[0] > 0)
    np.testing.assert_array_equal(objects_of(tmp_path, Window(8, 8, 30, 30)), masks[0][8:38, 8:38])
    assert values_of(check(tmp_path, objects=False)) == list(range(max(numbers) + 1))


def test_thousands_of_objects_in_random_colours_are_counted_exactly(tmp_path):
    numbers = np.arange(3000).reshape(50, 60).repeat(3, 0).repeat(3, 1)
    colors = np.random.default_rng(0).permutation(2**20)[:3000].astype("<u4") + 1
    colors[0] = 0
    result = check(with_masks(tmp_path, colors.view(np.uint8).reshape(-1, 4)[numbers, :3]))
    assert (result.objects, pixels(result)) == (2999, {"foreground": 9 * 2999})


def test_an_outline_of_255_around_numbered_objects_is_no_label(tmp_path):
    masks = [cells(number, number).astype(np.uint8) for number in (9, 12, 20)]
    for mask in masks:
        mask[-1] = 255
    result = check(with_masks(tmp_path, *masks))
    assert (result.objects, result.ignored_pixels) == (41, 3 * 64)


def test_classes_that_are_each_one_blob_stay_classes_with_a_warning(tmp_path):
    with_masks(tmp_path, *[cells(12, 0)] * 4)
    result = check(tmp_path)
    assert len(result.classes) == 13
    assert "--objects" in problems(result, "objects")[0].message
    assert not problems(check(tmp_path, objects=False), "objects")
    write(tmp_path / "classes.txt", "\n".join(f"organ {letter}" for letter in "abcdefghijklm"))
    assert not problems(check(tmp_path), "objects")


def test_shapes_are_objects_if_asked(tmp_path):
    scenes = Scenes.random(4, ["cat", "dog"])
    labelme(scenes, tmp_path / "shapes")
    file_for_each_object(scenes, tmp_path / "files")
    assert check(tmp_path / "shapes").objects is None
    for folder in ("shapes", "files"):
        assert check(tmp_path / folder, objects=True).objects == sum(map(len, scenes.boxes))
    assert check(tmp_path / "shapes", objects=True, ignore="cat").objects == sum(
        box.name == "dog" for boxes in scenes.boxes for box in boxes
    )


def test_yolo_images_without_a_file_are_backgrounds_but_not_in_an_unlabelled_folder(tmp_path):
    yolo(Scenes.random(5, ["cat"], images=3), tmp_path)
    for name in ("images/bare.png", "images/cut.png", "new/other.png"):
        save(tmp_path / name, noise(len(name), SIZE))
    write(tmp_path / "labels" / "cut.txt", "0 0.1 0.2 0.3 0.4 0.5")
    result = check(tmp_path)
    assert result.pairs == 4
    assert problems(result, "unlabelled")[0].files == ("images/cut.png", "new/other.png")
    assert check(tmp_path, missing_labels="skip").pairs == 3
    assert check(tmp_path, missing_labels="background").pairs == 5


def test_good_parts_without_masks_are_kept_on_request_and_train(tmp_path):
    data = with_parts(tmp_path / "data", {"ground_truth/crack/{}_mask.png": A}, image="test/crack/{}.png")
    for folder in ("test/good", "train/good"):
        with_parts(data, {}, image=folder + "/{}.png")
    assert "--missing-labels background" in problems(check(data), "unlabelled")[0].message
    assert not problems(check(data, missing_labels="skip"), "unlabelled")
    result, masks = understood(data, missing_labels="background")
    assert (result.pairs, result.ignored_pixels, pixels(result)) == (9, 0, {"foreground": 576})
    assert not masks["test/good/0"].any()
    scores = maskwright.train(data, out=tmp_path / "run", model="tiny", steps=2, missing_labels="background").scores
    assert [item.pixels for item in scores.classes] == [3 * 48 * 64 - 192, 192]


def band(seed, size=SIZE):
    return noise(seed, size)[..., 0].astype(np.uint16) * 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "names", "predicted"),
    [
        ("imagesTr/case_{n}_{band}.png", ["0000", "0001"], "case_1.png"),
        ("images/case_{n}_{band}.tif", ["B2", "B8", "B8A", "B11"], "case_1.png"),
        ("images/{band}/{band}_case_{n}.tif", ["red", "green", "blue", "nir"], "case_1.png"),
        ("images/case_{n}_{band}.tif", ["actin", "tubulin"], "case_1.png"),
    ],
)
def test_a_file_for_each_band_trains_and_predicts(tmp_path, pattern, names, predicted):
    data = tmp_path / "data"
    for n in (1, 2, 3):
        save(data / "labels" / f"case_{n}.png", stripes(size=SIZE))
        for place, name in enumerate(names):
            save(data / pattern.format(n=n, band=name), band(10 * n + place))
    result = check(data)
    assert (result.pairs, result.bands, result.left_out) == (3, len(names), ())
    run = maskwright.train(data, out=tmp_path / "run", model="tiny", steps=2, score=False)
    masks = maskwright.predict(run, data / pattern.split("/")[0], out=tmp_path / "out").masks
    assert (len(masks), masks[0].name) == (3, predicted)
    stacked = np.dstack([band(10 + place) for place in range(len(names))])
    np.testing.assert_array_equal(maskwright.load(run).predict(stacked), Image.open(masks[0]))
    assert maskwright.score(tmp_path / "out", data).confusion == maskwright.evaluate(run, data).confusion

    (data / pattern.format(n=2, band=names[0])).unlink()
    incomplete = check(data)
    assert incomplete.pairs == 2
    assert "case_2" in problems(incomplete, "bands")[0].files[0]


def test_bands_of_a_scene_at_two_resolutions_meet_a_label_by_position(tmp_path):
    coarse = {"crs": UTM["crs"], "transform": UTM["transform"] @ UTM["transform"].scale(2)}
    save_tiff(tmp_path / "R10m" / "T33_B02_10m.tif", band(1), **UTM)
    save_tiff(tmp_path / "R20m" / "T33_B02_20m.tif", band(2, (24, 32)), **coarse)
    save_tiff(tmp_path / "R20m" / "T33_B11_20m.tif", band(3, (24, 32)).astype(np.float32), **coarse)
    save_tiff(tmp_path / "labels.tif", stripes(size=SIZE), **UTM)
    catalog = read_catalog(tmp_path, DataOptions(bands=("B11", "B02")))
    with SampleReader.of(catalog.samples[0], catalog.classes, catalog.bands) as reader:
        np.testing.assert_array_equal(
            reader.pixels(), np.dstack([band(3, (24, 32)).repeat(2, 0).repeat(2, 1), band(1)])
        )


def test_frames_tiles_and_dates_are_no_bands(tmp_path):
    with_parts(tmp_path / "frames", {"masks/clip_000{}.png": A}, image="images/clip_000{}.png")
    for index in (3, 4):
        save(tmp_path / "frames" / "images" / f"clip_000{index}.png", noise(index, SIZE)[..., 0])
    assert check(tmp_path / "frames").pairs == 3
    for year in (2019, 2020):
        save_tiff(tmp_path / "dates" / f"scene_{year}.tif", band(year), **UTM)
    save_tiff(tmp_path / "dates" / "landcover.tif", stripes(size=SIZE), **UTM)
    assert check(tmp_path / "dates", images="scene*").pairs == 2


def test_gaps_in_a_band_that_is_not_chosen_do_not_count(tmp_path):
    image = noise(size=SIZE, bands=4).astype(np.float32)
    image[:24, :, 3] = np.nan
    save_tiff(tmp_path / "data" / "images" / "a.tif", image)
    save(tmp_path / "data" / "masks" / "a.png", stripes(size=SIZE))
    assert check(tmp_path / "data").ignored_pixels == 24 * 64
    assert check(tmp_path / "data", bands="1,2,3").ignored_pixels == 0
    scores = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=2, bands="1,2,3").scores
    assert np.sum(scores.confusion) == 48 * 64
