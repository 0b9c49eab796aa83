import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from maskwright.confusion import count_on_host
from maskwright.kit import ConfusionMatrix, PerImageIoU, metrics


def scored(prediction, target, classes, ignore=None, **options):
    matrix = ConfusionMatrix(classes, ignore)
    matrix.update(torch.as_tensor(prediction), torch.as_tensor(target))
    return matrix.compute(**options)


def floats(scores):
    return np.array(scores, float)


@pytest.mark.slow
@given(
    st.integers(0, 999),
    st.integers(2, 7),
    st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]),
    st.integers(1, 9),
)
def test_scores_equal_scikit_learn(seed, classes, dtype, run):
    rng = np.random.default_rng(seed)
    prediction, target = (np.repeat(rng.choice([*range(classes), 255], 60), run) for _ in range(2))
    inputs = [torch.tensor(values, dtype=dtype).view(6, -1).T for values in (prediction, target)]
    before = [tensor.clone() for tensor in inputs]
    found = scored(*inputs, classes, 255)
    assert all(map(torch.equal, inputs, before))
    pair, labels = (target[target != 255], prediction[target != 255]), list(range(classes))
    present = [label for label in labels if label in np.concatenate(pair)]
    np.testing.assert_array_equal(found.counts, reference.confusion_matrix(*pair, labels=labels))
    assert found.miou == pytest.approx(reference.jaccard_score(*pair, labels=present, average="macro"))
    assert found.ciou == pytest.approx(reference.jaccard_score(*pair, labels=present, average="micro"))
    assert found.frequency_weighted_iou == pytest.approx(
        reference.jaccard_score(*pair, labels=present, average="weighted")
    )
    assert found.accuracy == pytest.approx(reference.accuracy_score(*pair))
    expected = reference.precision_recall_fscore_support(*pair, labels=labels, zero_division=np.nan)
    for ours, theirs in zip(
        (found.precision, found.recall, found.dice, found.target_area.tolist()), expected, strict=True
    ):
        np.testing.assert_allclose(floats(ours), theirs)


@given(st.integers(0, 999), st.sampled_from([None, 0, 2, 4, 255, -1]))
def test_the_accelerator_path_counts_like_the_host(seed, ignore):
    values = [0, 1, 2, 3] + [ignore] * (ignore is not None)
    prediction, target = np.random.default_rng(seed).choice(values, (2, 200))
    ignore = () if ignore is None else (ignore,)
    flat = metrics.count_on_device(torch.tensor(prediction), torch.tensor(target), 4, ignore)
    assert flat.tolist() == [*count_on_host(prediction, target, 4, ignore).ravel(), 0]
    prediction[0], target[1] = 9, -7
    assert metrics.count_on_device(torch.tensor(prediction), torch.tensor(target), 4, ignore)[-1] == 2


def test_an_update_on_a_device_reads_no_value():
    labels = torch.zeros(2, 4, 4, dtype=torch.int64, device="meta")
    matrix = ConfusionMatrix(3, 255)
    matrix.update(labels, labels)
    PerImageIoU(3, 255).update(labels, labels)
    with pytest.raises(NotImplementedError, match="meta"):
        matrix.compute()


def test_a_class_in_neither_truth_nor_prediction_is_left_out():
    found = scored([0, 1, 1, 1], [0, 0, 1, 1], 3)
    assert found.iou == (1 / 2, 2 / 3, None)
    assert found.miou == pytest.approx(7 / 12)
    assert scored([0, 2], [0, 0], 3).iou == (0.5, None, 0.0)
    assert scored([0, 1, 1, 1], [0, 0, 1, 1], 3, background=0).miou == 2 / 3


@pytest.mark.parametrize("ignore", [0, 3, 255, -1])
def test_ignored_pixels_count_nowhere_and_predicting_the_ignore_value_is_a_miss(ignore):
    found = scored([1, 1, 2, ignore], [ignore, 1, 2, 2], 3, ignore)
    assert found.iou == (None, 1.0, 0.5)
    assert found.miou == 0.75
    assert found.intersection.tolist() == [0, 1, 1]
    assert found.union.tolist() == [0, 1, 2]
    assert found.target_area.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("prediction", "target"), [([3], [0]), ([0], [3]), ([-1], [0]), ([256], [0]), ([0], [511])])
def test_other_values_out_of_range_are_an_error(prediction, target):
    with pytest.raises(ValueError, match="classes are 0 to 2"):
        scored(prediction, target, 3, 255)


def test_logits_and_misshapen_inputs_are_refused():
    with pytest.raises(TypeError, match="argmax"):
        scored([0.5], [0], 2)
    with pytest.raises(ValueError, match="shape"):
        scored([[0, 1]], [0, 1], 2)


@pytest.mark.parametrize("batch", [1, 2])
def test_batch_size_changes_nothing_and_the_per_image_mean_has_its_own_name(batch):
    target, prediction = torch.zeros(2, 2, 10, 10, dtype=torch.bool)
    target[0] = prediction[0] = target[1, 0, 0] = True
    matrix, per_image = ConfusionMatrix(2), PerImageIoU(2, background=0)
    for pair in zip(prediction.split(batch), target.split(batch), strict=True):
        matrix.update(*pair)
        per_image.update(*pair)
    assert matrix.compute().iou[1] == 100 / 101
    assert matrix.compute(background=0).ciou == pytest.approx(100 / 101)
    assert per_image.compute() == 0.5


@pytest.mark.parametrize(("empty", "expected"), [(None, 0.0), (1.0, 0.5)])
def test_an_image_without_an_object_is_left_out_or_given_a_score(empty, expected):
    per_image = PerImageIoU(2, 255, background=0, empty=empty)
    per_image.update(np.zeros((3, 1, 1), int), np.array([0, 1, 255]).reshape(3, 1, 1))
    assert per_image.compute() == expected


def test_counts_are_exact_past_float32():
    mask = torch.zeros(4097, 4097, dtype=torch.uint8)
    counts = scored(mask, mask, 1).counts
    assert counts.dtype == torch.int64
    assert counts.item() == 16_785_409


@pytest.mark.parametrize("classes", [59, 150, 255])
def test_many_classes_give_an_identity_matrix(classes):
    labels = torch.arange(classes).to(torch.uint8)
    assert torch.equal(scored(labels, labels, classes, 255).counts, torch.eye(classes, dtype=torch.int64))


def test_noise_longer_than_a_chunk_is_counted_once():
    prediction, target = np.random.default_rng(0).integers(5, size=(2, 300_001))
    np.testing.assert_array_equal(scored(prediction, target, 5).counts, reference.confusion_matrix(target, prediction))


@pytest.mark.parametrize("kind", [ConfusionMatrix, PerImageIoU])
def test_masks_whose_objects_are_all_ignored_get_a_warning(kind, recwarn):
    metric, nothing = kind(2, ignore_index=255), torch.zeros(1, 4, 4, dtype=torch.int64)
    for target in nothing, torch.tensor([0, 1, 255, 255]).expand(1, 4, 4):
        metric.update(nothing, target)
        metric.compute()
    assert not recwarn
    metric.reset()
    metric.update(nothing, 255 * torch.eye(4, dtype=torch.int64)[None])
    with pytest.warns(UserWarning, match="mask == 255"):
        metric.compute()


def test_an_images_pooled_foreground_iou_is_scikit_learns_micro_average():
    prediction, target = torch.randint(4, (2, 5, 6, 6), generator=torch.Generator().manual_seed(0))
    prediction[0] = target[0] = 0
    metric = PerImageIoU(4, background=0, empty=1.0, average="micro")
    metric.update(prediction, target)
    options = {"labels": [1, 2, 3], "average": "micro", "zero_division": 1}
    pairs = zip(target.flatten(1), prediction.flatten(1), strict=True)
    assert metric.compute() == pytest.approx(sum(reference.jaccard_score(*pair, **options) for pair in pairs) / 5)
