"""The time that a layout takes grows with its files, and not with their square."""

import time

from maskwright.datasets.layout import own_predictions
from maskwright.datasets.layout.missing import _yolo_backgrounds
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label

MOST_SECONDS = 2


def test_many_yolo_backgrounds_are_found_quickly(tmp_path):
    images = [tmp_path / "images" / f"{number}.jpg" for number in range(30_000)]
    labels = {image: Label(tmp_path / "labels" / f"{image.stem}.txt", shapes=()) for image in images[::2]}
    files = [*images, *(label.path for label in labels.values())]
    start = time.process_time()
    assert len(_yolo_backgrounds(images[1::2], labels, files)) == 15_000
    assert time.process_time() - start < MOST_SECONDS


def test_many_predictions_that_are_chosen_as_labels_are_kept_quickly(tmp_path, monkeypatch):
    masks = [tmp_path / f"{number}.png" for number in range(8_000)]
    monkeypatch.setattr(own_predictions, "_from_predict", lambda *_: (set(masks), []))
    start = time.process_time()
    assert own_predictions.without_own_predictions(masks, masks, Notes(tmp_path)) == masks
    assert time.process_time() - start < MOST_SECONDS
