"""StarDist from scratch, as its 2-D training notebook has it, with thresholds fitted on 15% of the images.

For so short a run the patches are smaller, and the learning rate is higher and follows the clock.
"""

from pathlib import Path

import keras
import numpy as np
import tifffile
from csbdeep.utils import normalize
from job import Job, lr_factor
from PIL import Image
from stardist import fill_label_holes
from stardist.models import Config2D, StarDist2D

job = Job()
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)


def read(path: Path) -> np.ndarray:
    return normalize(np.asarray(Image.open(path).convert("RGB")), 1, 99.8, axis=(0, 1))


def augment(*pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    turns, direction = rng.integers(4), rng.choice([-1, 1])
    image, numbers = (np.rot90(array, turns)[::direction] for array in pair)
    noise = rng.normal(0, rng.uniform(0, 0.02), image.shape)
    return image * rng.uniform(0.6, 2) + rng.uniform(-0.2, 0.2) + noise, numbers


class Schedule(keras.callbacks.Callback):
    """The clock starts after the first step, which builds the graph."""

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        spent = job.tick()
        self.model.optimizer.learning_rate = job.settings["lr"] * lr_factor(spent)
        self.model.stop_training = spent >= 1


def predict(image: Path, mask: Path) -> None:
    tifffile.imwrite(mask.with_suffix(".tif"), model.predict_instances(read(image))[0].astype(np.uint16))


order = rng.permutation(len(job.pairs))
images = [read(job.pairs[index][0]) for index in order]
labels = [fill_label_holes(np.asarray(Image.open(job.pairs[index][1]))) for index in order]
held = round(0.15 * len(images))
config = Config2D(
    n_rays=32,
    grid=(2, 2),
    n_channel_in=3,
    train_patch_size=job.settings["patch"],
    train_learning_rate=job.settings["lr"] * lr_factor(0),
    train_reduce_lr=None,
    train_tensorboard=False,
)
model = StarDist2D(config, basedir=None)
model.prepare_for_training()
model.callbacks.append(Schedule())
validation = images[:held], labels[:held]
model.train(images[held:], labels[held:], validation, augmenter=augment, epochs=1, steps_per_epoch=1_000_000)
model.optimize_thresholds(*validation, iou_threshs=[0.5])  # That at which objects are scored.
job.finish(predict)
