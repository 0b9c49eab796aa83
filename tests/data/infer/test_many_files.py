"""The time that a layout takes grows with its files, and not with their square."""

import time

from maskwright.data.infer import layout
from maskwright.data.infer.layout import _yolo_backgrounds
from maskwright.schema.sample import Label

MAX_SECONDS = 2


def test_many_yolo_backgrounds_are_found_quickly(tmp_path):
    images = [tmp_path / "images" / f"{number}.jpg" for number in range(30_000)]
    labels = {image: Label(tmp_path / "labels" / f"{image.stem}.txt", shapes=()) for image in images[::2]}
    files = [*images, *(label.path for label in labels.values())]
    start = time.process_time()
    assert len(_yolo_backgrounds(images[1::2], labels, files)) == 15_000
    assert time.process_time() - start < MAX_SECONDS


def test_many_predictions_that_are_chosen_as_labels_are_kept_quickly(tmp_path, monkeypatch, noted):
    masks = [tmp_path / f"{number}.png" for number in range(8_000)]
    monkeypatch.setattr(layout, "_from_predict", lambda *_: (set(masks), []))
    start = time.process_time()
    assert layout.without_own_predictions(masks, masks) == masks
    assert time.process_time() - start < MAX_SECONDS
