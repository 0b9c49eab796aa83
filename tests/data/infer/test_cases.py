"""A folder for each case, whatever the files in it are called, and the advice where that leaves a choice."""

import random
import re
from typing import NamedTuple

import nibabel
import numpy as np
import pytest
from helpers import noise, problems, save, stripes, understood

from maskwright import MaskwrightError, check
from maskwright.api.flags import data_options
from maskwright.data.infer.images import list_new_images
from maskwright.data.reading import read_catalog

SIZE = (16, 16)
PEOPLE = ["smith", "jones", "miller", "garcia", "lopez", "wilson", "clark"]
CASES = ["patient{n:03}", "{n}", "{who}", "s{n}_{who}", "site/Case {n}", "{luck:x}{luck:x}"]
CHANNELS = [
    ["T2"], ["photo"], ["{n}"], ["IMG_{luck}"], ["{who}_ct"], ["scans/axial"], ["t1", "t2"], ["T2", "ADC", "dwi"],
    ["c{n}_flair", "c{n}_t1ce"], ["pre", "post_contrast", "late"], ["{who}_water", "{who}_fat"], ["ch1", "ch2"],
]  # fmt: skip
LABEL_SETS = [
    ["prostate_mask"], ["consensus_gt"], ["segmentations/liver"], ["mask_{next}"], ["mask_2"], ["outline"], ["seg"],
    ["{who}_lesion"], ["masks/{luck}"], ["rater1_mask", "rater2_mask"], ["mask", "mask_v2"], ["anna/roi", "bob/roi"],
    ["gt_{n}", "gt_{n}_fixed"], ["label1", "label2"],
]  # fmt: skip
SUGGESTION = re.compile(r"--(masks|images) '([^']+)'")


def put(path, plane):
    if path.suffix != ".gz":
        return save(path, plane)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.dstack([plane] * 2), np.eye(4)), path)
    return path


def square(width, shift=0):
    mask = np.zeros(SIZE, np.uint8)
    mask[2 + shift : 12 + shift, 1 : 1 + width] = 1
    return mask


class Case(NamedTuple):
    images: list
    labels: list
    """One of each set."""


def lay_out(folder, case, images, labels, suffix=".nii.gz", number=6, trees=("", "")):
    cases = []
    for n in range(1, number + 1):
        words = {"n": n, "next": n % number + 1, "who": PEOPLE[n % 7], "luck": random.Random(n).randrange(10**5, 10**6)}
        files = [
            [folder / tree / f"{case}/{name}{suffix}".format(**words) for name in names]
            for tree, names in zip(trees, (images, labels), strict=True)
        ]
        for place, path in enumerate(files[0]):
            put(path, noise(10 * n + place, SIZE)[..., 0])
        for place, path in enumerate(files[1]):
            put(path, square(3 + n % 9, place))
        cases.append(Case(*files))
    return cases


def readings(folder, flags):
    """Each reading to which the suggested flags lead, with those flags."""
    try:
        catalog = read_catalog(folder, data_options(folder, flags))
    except MaskwrightError as error:
        question = str(error)
    else:
        yield flags, catalog
        question = " ".join(problem.message for problem in catalog.problems)
    suggested = SUGGESTION.findall(question)
    assert question.count("\n") <= 2
    assert suggested or "spec" in question or not question.startswith("Cannot read")
    for flag, pattern in suggested:
        assert flag not in flags, "The same question again."
        yield from readings(folder, flags | {flag: pattern})


@pytest.mark.parametrize("seed", range(20))
def test_every_suggested_flag_leads_to_the_labels_of_each_case(tmp_path, seed):
    luck = random.Random(seed)
    layout = luck.choice(CASES), luck.choice(CHANNELS), luck.choice(LABEL_SETS), luck.choice([".png", ".nii.gz"])
    trees = luck.choice([("", ""), ("", ""), ("train", "train"), ("images", "labels")])
    cases = lay_out(tmp_path, *layout, number=luck.choice([2, 3, 7]), trees=trees)
    if len(cases) > 3 and luck.random() < 0.5:
        for path in luck.choice(cases.pop(2)):
            path.unlink()
    print(layout, trees, len(cases))
    reached = set()
    for flags, catalog in readings(tmp_path, {}):
        found = {sample.sources.label.files: set(sample.sources.images) for sample in catalog.samples}
        (chosen,) = (at for at, label in enumerate(cases[0].labels) if (label,) in found)
        reached.add(chosen)
        assert set(found) == {(case.labels[chosen],) for case in cases}
        for case in cases:
            images = found[case.labels[chosen],]
            assert images <= set(case.images) if "images" in flags else images == set(case.images)
    assert len(reached) == len(layout[2]) or len(layout[1]) == len(layout[2]) == 2  # Each may have its own.


@pytest.mark.parametrize("images", [["T2"], ["pre", "post_contrast"]])
def test_any_number_of_cases_on_one_grid_keep_their_own_labels(tmp_path, images):
    cases = lay_out(tmp_path, "p{n}", images, ["tumor_mask"], number=34)
    catalog = read_catalog(tmp_path, data_options(tmp_path, {}))
    assert {(frozenset(one.sources.images), one.sources.label.path) for one in catalog.samples} == {
        (frozenset(case.images), *case.labels) for case in cases
    }
    new = list_new_images([tmp_path], catalog.bands.names, volumes=True)
    assert {one.sources.images for one in catalog.samples} <= {sources.images for sources, _ in new}


@pytest.mark.parametrize("folders", [["."], ["train", "val"]])
def test_one_image_and_one_label_are_a_pair_at_the_top_too(tmp_path, folders):
    for n, folder in enumerate(folders):
        save(tmp_path / folder / f"DSC_{n}.jpg", noise(n))
        save(tmp_path / folder / "lesion_mask.png", stripes())
    assert check(tmp_path).pairs == len(folders)


def test_a_label_that_has_lost_its_image_does_not_go_to_the_case_of_its_number(tmp_path):
    lay_out(tmp_path, "case {n}", ["{n}"], ["mask_{next}"], ".png", number=4)[1].images[0].unlink()
    result = check(tmp_path)
    assert (result.pairs, problems(result, "unpaired")[0].files) == (3, ("case 2/mask_3.png",))


def test_a_chosen_mask_does_not_label_other_cases_on_its_grid(tmp_path):
    lay_out(tmp_path, "p{n}", ["T2"], ["tumor_mask"], number=3)
    assert check(tmp_path, images="p*/T2*", masks="p2/tumor_mask.nii.gz").pairs == 1
    assert check(tmp_path, images="p2/T2*").pairs == 1


def test_slices_and_masks_that_share_only_a_folder_are_not_paired(tmp_path):
    lay_out(tmp_path, "p{n}", ["scan/i31", "scan/i32"], ["gt/liver_7", "gt/liver_8"], ".png", number=2)
    with pytest.raises(MaskwrightError, match="list the pairs in a spec"):
        check(tmp_path)


def test_a_fault_of_many_cases_is_one_line(tmp_path):
    for case in lay_out(tmp_path, "p{n}", ["t1", "t2", "flair"], ["seg"], ".png", number=7)[:3]:
        case.images[0].unlink()
    (problem,) = problems(check(tmp_path), "bands")
    assert len(problem.files) == 6


def test_labels_with_other_leading_zeros_are_offered_with_the_rest(tmp_path):
    lay_out(tmp_path, ".", ["raw/{n:02}"], ["labels/labels{n:08}", "masks/{n:02}"], ".png", number=3)
    assert {flags["masks"] for flags, _ in readings(tmp_path, {})} == {"labels/labels*.png", "masks/*.png"}


def test_grey_files_that_were_saved_as_colour_are_bands(tmp_path):
    for n in range(2):
        save(tmp_path / "masks" / f"a{n}.png", stripes())
        for place, band in enumerate(["red", "nir"]):
            save(tmp_path / "images" / f"a{n}_{band}.jpg", noise(2 * n + place)[..., [0, 0, 0]])
    result = check(tmp_path)
    assert (result.pairs, result.bands, result.ok) == (2, 2, True)


def test_a_pickle_is_not_opened_and_an_array_of_that_name_is_a_mask(tmp_path):
    save(tmp_path / "a.png", noise())
    np.save(tmp_path / "a_seg.npy", {"masks": stripes()})
    for flags in ({}, {"masks": "*.npy"}):
        with pytest.raises(MaskwrightError, match=r"pickle.*PNG or TIFF"):
            check(tmp_path, **flags)
    np.save(tmp_path / "a_seg.npy", stripes())
    assert check(tmp_path).pairs == 1


def test_smaller_masks_of_the_same_aspect_are_enlarged(tmp_path):
    data, masks = tmp_path / "data", [stripes(size=(32 // factor, 48 // factor)) for factor in (1, 2, 4)]
    for n, mask in enumerate(masks):
        save(data / "images" / f"{n}.png", noise(n, (32, 48)))
        save(data / "masks" / f"{n}.png", mask)
    result, written = understood(data)
    assert sum("2 masks" in text and "enlarged" in text for text in result.assumptions) == 1
    np.testing.assert_array_equal(written["images/2"], masks[2].repeat(4, 0).repeat(4, 1))

    save(data / "masks" / "1.png", stripes(size=(16, 16)))
    assert [problem.files[0] for problem in problems(check(data), "size")] == ["masks/1.png"]


def test_one_small_mask_among_full_size_ones_is_an_error(tmp_path):
    for n in range(5):
        save(tmp_path / "images" / f"{n}.png", noise(n, (32, 48)))
        save(tmp_path / "masks" / f"{n}.png", stripes(size=(32, 48) if n else (16, 24)))
    (problem,) = problems(check(tmp_path), "size")
    assert (problem.severity, problem.files[0]) == ("error", "masks/0.png")
