"""A name suggests that a picture is a copy, and the pixels decide."""

from pathlib import Path

import cv2
import numpy as np
from helpers import noise, save, stripes

from maskwright.data.infer.duplicates import confirmed_families
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions

SIDE = 96


def photo(seed):
    return cv2.resize(noise(seed, (16, 16)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)


def augmented(picture, angle, zoom=1.3):
    turn = cv2.getRotationMatrix2D((SIDE * 0.45, SIDE * 0.55), angle, zoom)
    turned = cv2.warpAffine(picture, turn, (SIDE, SIDE))
    return (turned * 0.8 + np.random.default_rng(angle).normal(0, 10, turned.shape)).clip(0, 255).astype(np.uint8)


def groups(folder, pictures):
    for name, picture in pictures.items():
        save(folder / "images" / f"{name}.png", picture)
        save(folder / "masks" / f"{name}.png", stripes(size=(SIDE, SIDE)))
    found = {}
    for sample in read_catalog(folder, DataOptions()).samples:
        found.setdefault(sample.group, set()).add(sample.image.stem)
    return sorted(map(sorted, found.values()))


def test_unrelated_pictures_are_no_copies_whatever_their_names(tmp_path):
    pictures = {f"black_rot_{seed}": photo(seed) for seed in range(8)}
    assert groups(tmp_path, pictures) == [[name] for name in pictures]


def test_turned_cropped_and_noisy_copies_stay_with_their_original(tmp_path):
    pictures = {"a": photo(0), "b_aug1": augmented(photo(1), 200), "b_aug2": augmented(photo(1), 75)[:, ::-1]}
    pictures |= {f"a_rot_{angle}": augmented(photo(0), angle) for angle in (17, 140)}
    assert groups(tmp_path, pictures) == [["a", "a_rot_140", "a_rot_17"], ["b_aug1", "b_aug2"]]


def test_a_copy_past_recognition_is_carried_by_the_others(tmp_path):
    pictures = {"a": photo(0), "a_aug1": np.full_like(photo(0), 9), "a_aug2": augmented(photo(0), 30)}
    assert groups(tmp_path, pictures) == [list(pictures)]


def test_true_copies_of_falsely_marked_pictures_stay_with_their_own(tmp_path):
    pictures = {f"black_rot_{seed}": photo(seed) for seed in range(3)}
    pictures |= {f"{name}_aug": augmented(picture, 50) for name, picture in pictures.items()}
    assert groups(tmp_path, pictures) == [[f"black_rot_{seed}", f"black_rot_{seed}_aug"] for seed in range(3)]


def test_one_picture_saved_twice_does_not_join_a_large_family():
    images = [Path(f"black_rot_{number}.png") for number in range(20)]
    assert list(confirmed_families(images, lambda first, second: (first, second) == (0, 1))) == []


def test_a_scripts_copies_are_not_all_read():
    images = [Path(f"{number}{mark}.png") for number in range(100) for mark in ("", f"_rot{number}")]
    compared = []
    found = list(confirmed_families(images, lambda *pair: compared.append(pair) or True))
    assert len(found) == 100
    assert len(compared) < 10
