"""Which image belongs to which split."""

import cv2
import numpy as np
import pytest
from helpers import blob_set, noise, problems, save, stripes, with_masks, write

from maskwright import MaskwrightError, check
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions


def lay_out(folder, image, mask, numbers):
    for n in numbers:
        save(folder / image.format(n=n), noise(n))
        save(folder / mask.format(n=n), stripes((0, n)))


def splits(folder):
    return {sample.image.stem: sample.split for sample in read_catalog(folder, DataOptions()).samples}


@pytest.mark.parametrize(
    "files",
    [
        {
            "ImageSets/Segmentation/train.txt": "01\n02\n",
            "ImageSets/Segmentation/val.txt": "03\n",
            "ImageSets/Main/val.txt": "01",
        },
        {
            "Train.TXT": "\ufeff01.JPG \r\n\r\n02.jpg\r\n",
            "validation.txt": "03".encode("utf-16"),
            "trainval.txt": "01\n02\n03",
        },
        {"train.lst": "C:\\data\\images\\01.jpg\n./images/02.jpg", "val_list.txt": "images/03.jpg masks/03.png"},
        {"train.csv": "image;mask\n01.jpg;01.png\n02.jpg;02.png", "val.csv": "id\n3"},
        {"splits.csv": "Our split\n\nrow,Split,file\n3,Train,01.jpg\n1,training,02.jpg\n2,VAL,03.jpg"},
        {"train_ids.txt": "01\n02", "eval_ids.txt": "03"},
        {"trainlist.csv": ",id\n2,1\n3,2", "vallist.csv": ",id\n1,3"},
        {"data.csv": "image,split\n01.jpg,train\n02.jpg,train\n03.jpg,val"},
        {"split.csv": "train,val\n01,03\n02,"},
        {"split.txt": "01.jpg train\n02.jpg train\n03.jpg val"},
        {"train_test_split.yaml": "train: [1, 2]\nval: [3]"},
        {"splits_final.json": [{"train": ["01", "02"], "val": ["03"]}, {"train": ["03"], "val": ["01"]}]},
        {"splits.json": {"01": "train", "02": "train", "03": "val"}},
        {"split.json": {"train": ["01", "02"], "val": [3]}},
    ],
)
def test_split_lists_as_people_save_them(tmp_path, files):
    lay_out(tmp_path, "images/{n:02}.jpg", "masks/{n:02}.png", (1, 2, 3, 4))
    for name, text in files.items():
        write(tmp_path / name, text)
    assert splits(tmp_path) == {"01": "train", "02": "train", "03": "val", "04": "unlisted"}


def test_an_image_in_two_lists_is_refused(tmp_path):
    write(with_masks(tmp_path, stripes(), stripes()) / "train.txt", "0\n1")
    write(tmp_path / "val.txt", "1")
    with pytest.raises(MaskwrightError, match="two splits"):
        check(tmp_path)


def test_the_automatic_split_is_stable_wherever_the_data_lies(tmp_path):
    first, second = splits(blob_set(tmp_path / "a", 20)), splits(blob_set(tmp_path / "test" / "b", 20))
    assert first == second
    assert list(first.values()).count("val") == 3


def photo(seed):
    return cv2.resize(noise(seed, (24, 24)), (96, 96), interpolation=cv2.INTER_CUBIC)


def test_copies_stay_together_and_are_reported_across_splits(tmp_path):
    for seed in range(10):
        copies = [photo(seed), photo(seed)[:, ::-1], np.rot90(photo(seed)) // 2 + 40, cv2.resize(photo(seed), (70, 70))]
        for index, copy in enumerate(copies):
            save(tmp_path / "train" / "images" / f"{index}-{seed}.jpg", np.ascontiguousarray(copy), quality=80)
            save(tmp_path / "train" / "masks" / f"{index}-{seed}.png", stripes(size=copy.shape[:2]))
    found = splits(tmp_path)
    assert "val" in found.values()
    assert all(len({found[f"{index}-{seed}"] for index in range(4)}) == 1 for seed in range(10))
    for name, seed in (("leak", 3), ("fresh", 99)):
        save(tmp_path / "test" / "images" / f"{name}.png", photo(seed))
        save(tmp_path / "test" / "masks" / f"{name}.png", stripes((0, 0, 1), (96, 96)) * (name == "leak"))
    result = check(tmp_path)
    (leak,) = problems(result, "duplicate-across-splits")
    assert set(leak.files) == {"test/images/leak.png", *(f"train/images/{index}-3.jpg" for index in range(4))}
    assert problems(result, "empty-mask")[0].files == ("test/masks/fresh.png",)
    assert "test labels lack these classes: 2" in problems(result, "class-missing-from-split")[0].message


@pytest.mark.parametrize(("first", "second"), [("traincrop", "testcrop"), ("SET-TR", "SET-TE"), ("train", "holdout")])
def test_split_folders_are_known_by_their_twins(tmp_path, first, second):
    for folder, numbers in ((first, (1, 2)), (second, (3,))):
        lay_out(tmp_path / folder, "images/{n}.jpg", "masks/{n}.png", numbers)
    assert splits(tmp_path) == {"1": "train", "2": "train", "3": "test"}


def test_one_of_several_folds_can_be_chosen(tmp_path):
    with_masks(tmp_path, stripes(), stripes(), stripes())
    for fold, (train, val) in enumerate((("0\n1", "2"), ("2", "0\n1"))):
        write(tmp_path / f"fold{fold}" / "train.txt", train)
        write(tmp_path / f"fold{fold}" / "val.txt", val)
    with pytest.raises(MaskwrightError, match="--split-lists"):
        check(tmp_path)
    assert check(tmp_path, split_lists="fold1").splits == {"train": 1, "val": 2}
    assert check(tmp_path, split_lists="none").splits == {"train": 2, "val": 1}


@pytest.mark.parametrize("words", [("train", "train", "val", "tset"), ("A", "A", "A", "tset")])
def test_an_unknown_word_in_a_column_of_splits_is_named(tmp_path, words):
    lay_out(tmp_path, "images/p{n}.png", "masks/p{n}.png", range(1, 5))
    write(tmp_path / "table.csv", "image,split\n" + "\n".join(f"p{n},{word}" for n, word in enumerate(words, 1)))
    warning = problems(check(tmp_path), "split")[0]
    assert "'tset'" in warning.message
    assert warning.files == ("table.csv",)
