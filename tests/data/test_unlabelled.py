"""Held-out images and their relatives get no pseudo-labels."""

import cv2
import numpy as np
import pytest
import rasterio
from helpers import UTM, noise, save, save_tiff, stripes, write

import maskwright
from maskwright.data import notes, unlabelled
from maskwright.data.infer.images import list_new_images
from maskwright.data.reading import read_catalog, with_unlabelled
from maskwright.data.splits.holdout import with_held_out
from maskwright.schema.catalog import DataError, DataOptions
from maskwright.schema.request import Request
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import UNLABELLED


def all_of(folder, catalog):
    """With relatives of held-out images too."""
    with notes.collecting(folder):
        return list(unlabelled._read(list_new_images([folder], catalog.bands.names), catalog))


def labelled(root, images, **options):
    """`images` are by path, with {} for the folder of images or of masks."""
    for path, image in images.items():
        save(root / f"{path.format('images')}.png", image)
        save(root / f"{path.format('masks')}.png", stripes(size=image.shape[:2]))
    return read_catalog(root, DataOptions(**options))


def folder_of(root, images):
    for name, image in images.items():
        save(root / f"{name}.png", image)
    return root


def kept(catalog, source, **options):
    samples = with_unlabelled(catalog, source, **options).split(UNLABELLED)
    return {sample.image.relative_to(source).with_suffix("").as_posix() for sample in samples}


def photo(seed):
    return cv2.resize(noise(seed, (24, 24)), (128, 128), interpolation=cv2.INTER_CUBIC)


def film(length, seed=0):
    """Each frame looks like the next."""
    rng = np.random.default_rng(seed)
    layers = rng.normal(size=(length + 4, 8, 8))
    smooth = [cv2.resize(layers[index : index + 4].sum(0), (32, 32)) * 20 for index in range(length)]
    return [(128 + frame + rng.normal(0, 12, (32, 32))).clip(0, 255).astype(np.uint8) for frame in smooth]


def test_masks_beside_the_images_are_not_taken_for_images(tmp_path):
    catalog = labelled(tmp_path / "data", {f"train/{{}}/{name}": photo(seed) for seed, name in enumerate("abc")})
    names = ["unlabelled/cat", "unlabeled/dog", "masks/cat", "unlabeled/dog_gt"]
    new = folder_of(tmp_path / "new", {name: photo(10 + seed) for seed, name in enumerate(names)})
    assert kept(catalog, new) == set(names[:2])
    assert kept(catalog, folder_of(tmp_path / "more", {"to_label/cat": photo(20)})) == {"to_label/cat"}


def test_copies_of_held_out_images_are_left_out_and_review_sees_all(tmp_path, capsys):
    names = ["train/{}/ant", "val/{}/bee", "test/{}/cod"]
    catalog = labelled(tmp_path / "data", {name: photo(seed) for seed, name in enumerate(names)})
    turned = cv2.warpAffine(photo(2), cv2.getRotationMatrix2D((64, 64), 25, 1), (128, 128))
    related = {"small": cv2.resize(photo(1), (96, 96)), "x/mirror": photo(2)[:, ::-1], "y/cod_rot1": turned}
    new = folder_of(tmp_path / "new", related | {"of_training": photo(0)[::-1], "y/bee": photo(7)})
    save(new / "saved.jpg", photo(1), quality=70)
    assert kept(catalog, new) == {"of_training", "y/bee"}
    assert "Left out 4 of 6 unlabelled images related to held-out images: 4 copied" in capsys.readouterr().err
    assert len(all_of(new, catalog)) == 6


@pytest.mark.parametrize("theirs", ["patient{}_slice{}", "batch/2/patient{}_slice{}", "patient{}/slice{}"])
@pytest.mark.parametrize("ours", ["{{}}/patient{}_slice{}", "patient{}/{{}}/slice{}", "north/{{}}/patient{}_slice{}"])
def test_a_held_out_patient_is_known_in_another_layout(tmp_path, ours, theirs):
    splits = {1: "train", 2: "train", 3: "val", 4: "test"}
    images = {f"{splits[who]}/{ours.format(who, z)}": noise(10 * who + z) for who in splits for z in (1, 2)}
    new = folder_of(tmp_path / "new", {theirs.format(who, 7): noise(100 + who) for who in (1, 3, 4, 9)})
    assert kept(labelled(tmp_path / "data", images), new) == {theirs.format(who, 7) for who in (1, 9)}


def test_an_odd_name_hides_no_patient(tmp_path):
    catalog = labelled(tmp_path / "data", {"train/{}/patient1_axial": noise(0), "val/{}/patient2_axial": noise(1)})
    new = {"patient2_coronal": noise(2), "patient_overview": noise(3), "patient1_coronal": noise(4)}
    assert kept(catalog, folder_of(tmp_path / "new", new)) == {"patient_overview", "patient1_coronal"}


def test_the_folders_own_name_can_be_a_patients(tmp_path):
    images = {
        f"{split}/case_{who}/{{}}/{z}": noise(10 * who + z)
        for who, split in enumerate(["train", "val"])
        for z in (1, 2)
    }
    catalog = labelled(tmp_path / "data", images)
    assert kept(catalog, folder_of(tmp_path / "case_0" / "images", {"5": noise(50)})) == {"5"}
    assert kept(catalog, folder_of(tmp_path / "case_1" / "images", {"5": noise(51)})) == set()


@pytest.mark.parametrize("stated", ["flag", "expression", "lists"])
def test_groups_that_the_user_states_reach_unlabelled_images(tmp_path, stated):
    form = "{0}_{1}" if stated == "lists" else "{1}-{0}"
    splits = {"oak": "train", "elm": "val"}
    names = [f"{split}/{{}}/{form.format(tree, side)}" for tree, split in splits.items() for side in ("bark", "leaf")]
    images = {name: noise(seed) for seed, name in enumerate(names)}
    catalog = labelled(tmp_path / "data", images, group=r"-(\w+)\." if stated == "flag" else None)
    if stated != "flag":
        maskwright.check(tmp_path / "data", write_spec=tmp_path / "spec.yaml")
        groups = r"'-(\w+)\.'" if stated == "expression" else "[['train/*/oak*'], ['val/*/elm*']]"
        write(tmp_path / "spec.yaml", f"{(tmp_path / 'spec.yaml').read_text()}\ngroups: {groups}\n")
        catalog = read_catalog(tmp_path / "spec.yaml", DataOptions())
    new = {form.format(tree, "root"): noise(20 + seed) for seed, tree in enumerate(["oak", "elm", "ash"])}
    assert kept(catalog, folder_of(tmp_path / "new", new)) == {form.format(tree, "root") for tree in ("oak", "ash")}


def test_of_a_film_that_is_trained_on_only_the_frames_near_its_held_out_ones_go(tmp_path):
    frames = film(60)
    splits = {0: "train", 15: "train", 30: "train", 40: "val", 55: "train"}
    catalog = labelled(tmp_path / "data", {f"{split}/{{}}/frame_{at}": frames[at] for at, split in splits.items()})
    new = folder_of(tmp_path / "new", {f"frame_{at}": frames[at] for at in range(60) if at not in splits})
    assert kept(catalog, new) == {f"frame_{at}" for at in range(60) if at not in splits and not 35 < at < 48}


def test_frames_as_near_as_the_gap_go_and_another_film_with_the_same_numbers_stays(tmp_path):
    frames, others = film(50), film(60, seed=1)
    catalog = labelled(tmp_path / "data", {f"{{}}/frame_{2 * at}": frames[at] for at in range(48)})
    first_of_gap = min(int(sample.image.stem.removeprefix("frame_")) for sample in catalog.split("gap"))
    same = {f"a/frame_{2 * at + 1}": frames[at] // 2 + frames[at + 1] // 2 for at in range(48)}
    other = {f"b/frame_{2 * at}": frame for at, frame in enumerate(others)}
    found = kept(catalog, folder_of(tmp_path / "new", same | other))
    assert found == {f"a/frame_{at}" for at in range(1, first_of_gap, 2)} | set(other)


def test_on_a_map_tiles_go_that_overlap_held_out_ones_or_lie_nearer_to_them(tmp_path):
    def tile(path, pixels, left):
        save_tiff(path, pixels, **UTM | {"transform": UTM["transform"] @ rasterio.Affine.translation(left, 0)})

    for seed, (split, left) in enumerate([("train", 0), ("val", 160), ("test", 1000)]):
        tile(tmp_path / "data" / split / "images" / f"{split[:2]}.tif", noise(seed), left)
        tile(tmp_path / "data" / split / "masks" / f"{split[:2]}.tif", stripes(), left)
    lefts = {"a": 32, "b": 64, "c": 96, "d": 128, "e": 170, "f": 1032, "g": 5000}
    for name, left in lefts.items():
        tile(tmp_path / "new" / f"{name}.tif", noise(left), left)
    assert kept(read_catalog(tmp_path / "data", DataOptions()), tmp_path / "new") == {"a", "b", "g"}


def test_a_scene_in_parts_loses_its_copies_and_crops_and_none_left_is_no_error(tmp_path):
    catalog = labelled(tmp_path / "data", {"{}/town": photo(0)})
    assert catalog.cuts
    new = folder_of(tmp_path / "new", {"other": photo(0)[::-1], "town_0_64": photo(0)[:64, 64:]})
    assert with_unlabelled(catalog, new) is catalog
    assert kept(catalog, folder_of(new, {"village": photo(1)})) == {"village"}


def test_a_large_folder_gives_an_even_subset(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(unlabelled, "MAX_IMAGES", 4)
    catalog = labelled(tmp_path / "data", {"train/{}/a": noise(0), "val/{}/b": noise(1)})
    assert kept(catalog, folder_of(tmp_path / "new", {str(at): noise(9 + at) for at in range(7)})) == set("0135")
    assert "Took 4 of the 7" in capsys.readouterr().err


def test_grey_that_is_saved_as_colour_fits_and_colour_does_not(tmp_path):
    catalog = labelled(tmp_path / "data", {"train/{}/a": noise(0)[..., 0], "val/{}/b": noise(1)[..., 0]})
    new = folder_of(tmp_path / "new", {"grey": noise(2, bands=1).repeat(3, 2)})
    assert kept(catalog, new) == {"grey"}
    with pytest.raises(DataError, match=r"colour\.png"):
        kept(catalog, folder_of(new, {"colour": noise(3)}))


def test_a_started_run_keeps_its_unlabelled_images_though_they_are_relatives(tmp_path):
    catalog = labelled(tmp_path / "data", {"train/{}/a": photo(0), "val/{}/b": photo(1)})
    new = folder_of(tmp_path / "new", {"mirror": photo(1)[::-1], "other": photo(2)})
    record = DataRecord.of(catalog, Request(), str(new))
    for sample in all_of(new, catalog):
        record.splits[f"/unlabelled/{sample.name}"] = UNLABELLED
        record.digests[f"/unlabelled/{sample.name}"] = sample.digest
    folder_of(new, {"later": photo(3)})
    assert not record.differences(DataRecord.of(with_unlabelled(catalog, new, record), Request()))
    save(new / "other.png", photo(4))
    assert record.differences(DataRecord.of(with_unlabelled(catalog, new, record), Request()))


@pytest.mark.parametrize("images", [1, 12])
def test_validation_beside_a_test_split_comes_first_and_is_restored(tmp_path, images):
    pictures = {f"train/{{}}/{chr(97 + seed)}": photo(seed) for seed in range(images)}
    catalog = labelled(tmp_path / "data", pictures | {"test/{}/z": photo(50)})
    assert not catalog.split("val")
    flipped = {f"n{seed}": photo(seed)[::-1] for seed in range(images)}
    new = folder_of(tmp_path / "new", flipped | {"other": photo(60)})
    first = with_unlabelled(catalog, new, validated=True)
    held = {ord(sample.image.stem) - 97 for sample in first.split("val")}
    assert len(held) == (2 if images > 1 else 1)
    assert kept(catalog, new, validated=True) == {"other"} | {f"n{seed}" for seed in range(images) if seed not in held}

    record = DataRecord.of(first, Request(), str(new))
    again = DataRecord.of(with_held_out(record, with_unlabelled(catalog, new, record)), Request(), str(new))
    assert again == record
    assert with_unlabelled(catalog, folder_of(tmp_path / "few", {"z": photo(50)[::-1]}), validated=True) is catalog
