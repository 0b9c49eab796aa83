"""`train` with a user's own augmentation, and with models as other libraries build them."""

import numpy as np
import pytest
from helpers import same, stop_at, weights
from torch import nn

import maskwright
from maskwright import MaskwrightError
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Augment
from maskwright.support.cache import ArrayCache
from maskwright.training import store as pixels
from maskwright.training.augmentation import CustomAugment
from maskwright.training.feeds import Feeds
from maskwright.training.views import grid_views


def shaken(image, mask, generator):
    turns, shift = generator.integers(4), generator.integers(-9, 10)
    return tuple(np.roll(np.rot90(array, turns), shift, 1) for array in (image, mask))


def with_swapped_classes(image, mask, _):
    return image, np.where(mask > 0, 3 - mask, mask)


@pytest.mark.slow
def test_an_augmented_run_resumes_exactly_and_only_with_its_function(trained, tmp_path):
    options = {"model": "tiny", "steps": 8, "checkpoint_every": 2, "score": False}
    whole = maskwright.train(trained[0], out=tmp_path / "whole", augment=shaken, **options)
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(trained[0], out=tmp_path / "broken", augment=shaken, sink=stop_at(5), **options)
    with pytest.raises(MaskwrightError, match="augment= was your own"):
        maskwright.resume(tmp_path / "broken")
    maskwright.resume(tmp_path / "broken", augment=shaken, score=False)
    assert same(weights(whole.run), weights(tmp_path / "broken"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"model": "tiny"}, {"set": {"model.blocks": 3}}], ids=["pixels", "tokens"])
def test_every_stage_learns_from_the_function_and_scores_do_not(trained, tmp_path, options):
    scores = maskwright.train(trained[0], out=tmp_path, steps=40, augment=with_swapped_classes, **options).scores
    (_, _, _), (_, right, swapped), _ = scores.confusion
    assert swapped > 5 * right


@pytest.mark.slow
def test_a_run_with_a_head_alone_learns_from_the_users_loss(trained, tmp_path):
    def swapped(logits, target):
        return nn.functional.cross_entropy(logits, (3 - target).where(target > 0, target), ignore_index=-1)

    result = maskwright.train(trained[0], out=tmp_path, steps=30, loss=swapped, set={"model.blocks": 3})
    (_, _, _), (_, right, wrong), _ = result.scores.confusion
    assert ([stage.kind for stage in result.plan.stages], wrong > 5 * right) == (["head"], True)


def test_the_answers_of_a_head_move_with_the_pixels_that_the_function_moves(trained, tmp_path, monkeypatch):
    """The head is replaced by one that answers with the image's own red."""
    import torch

    batches, real = [], Feeds.batches

    def red(_, tile):
        return torch.tensor(tile[..., 0]).float().expand(1, 3, -1, -1)

    def first_of_detail(feeds, stage, start):
        if stage.kind == "head":
            return real(feeds, stage, start)
        batches.append(next(real(feeds, stage, start)))
        raise KeyboardInterrupt

    monkeypatch.setattr(Feeds, "context", red)
    monkeypatch.setattr(Feeds, "batches", first_of_detail)
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(
            trained[0],
            out=tmp_path,
            steps=4,
            augment=shaken,
            set={"model.blocks": 3, "model.detail": [8], "validations": 0},
        )
    (batch,) = batches
    halved = nn.functional.avg_pool2d(batch.pixels[:, :1].float(), 2)
    assert np.corrcoef(halved.ravel(), batch.context[:, :1].ravel())[0, 1] > 0.9


def test_a_function_with_randomness_of_its_own_cannot_part_tokens_from_their_labels(trained, monkeypatch):
    monkeypatch.setattr(pixels, "_IN_MEMORY", 0)
    catalog, own = read_catalog(trained[0], DataOptions()), np.random.default_rng(0)
    custom = CustomAugment(lambda image, mask, _: shaken(image, mask, own), 3)
    store = pixels.PixelStore(catalog, ArrayCache(), custom)
    view = next(grid_views(catalog.samples, store, 512, Augment()))
    view.read(store)
    with pytest.raises(MaskwrightError, match="two results"):
        view.read(store)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda image, mask, _: image, "Return \\(image, mask\\)"),
        (lambda image, mask, _: (image[::2], mask), "shape"),
        (lambda image, mask, _: (image / 255, mask), "normalised"),
        (lambda image, mask, _: (image, mask + 0.5), "fractions"),
        (lambda image, mask, _: (image, mask * 0 + 255), "holds 255"),
        ("flip", "must be a function"),
    ],
)
def test_a_mistake_of_the_function_is_named(trained, tmp_path, function, cause):
    with pytest.raises(MaskwrightError, match=cause):
        maskwright.train(trained[0], out=tmp_path, model="tiny", steps=1, augment=function)


@pytest.mark.slow
def test_a_hugging_face_model_trains_and_loads(trained, tmp_path):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    def network():
        small = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 32}
        return SegformerForSemanticSegmentation(SegformerConfig(num_labels=3, sr_ratios=[2, 2, 1, 1], **small))

    result = maskwright.train(trained[0], out=tmp_path, model=network(), steps=40, set={"stages.whole.rate": 0.01})
    assert result.scores.miou > 0.6
    assert maskwright.evaluate(result, module=network()).confusion == result.scores.confusion


def test_a_model_with_one_channel_learns_two_classes(trained, tmp_path):
    options = {"steps": 30, "ignore": 7, "set": {"stages.whole.rate": 0.1}}
    assert maskwright.train(trained[0], out=tmp_path, model=nn.Conv2d(3, 1, 1), **options).scores.miou > 0.9


@pytest.mark.parametrize("wrong", [{"model": nn.Linear}, {"model": 3}, {"loss": "dice"}, {"sink": []}, {"set": "a=1"}])
def test_a_wrong_argument_is_named(trained, tmp_path, wrong):
    with pytest.raises(MaskwrightError, match="must be"):
        maskwright.train(trained[0], out=tmp_path / "run", steps=1, **wrong)
    assert not (tmp_path / "run").exists()
