"""The models, metrics and mistakes that people bring to the kit."""

import inspect
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from helpers import noise, save, save_tiff
from PIL import Image
from sklearn.metrics import confusion_matrix, jaccard_score
from torch import nn

from maskwright import MaskwrightError, kit

LOSSES = [kit.cross_entropy, kit.focal_loss, kit.dice_loss, kit.lovasz_loss]
IGNORED = (255, -100, 7)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def steps_of(model, loss=kit.cross_entropy, **options):
    return kit.Steps(model, loss, torch.optim.SGD(model.parameters(), 0.1), **options)


class Quarter(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Conv2d(3, 3, 4, 4), wrap

    def forward(self, pixels):
        return self.wrap(logits=self.layer(pixels))


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace])
def test_logits_are_resized_to_the_target_or_else_to_the_input(wrap):
    model, images, masks = Quarter(wrap), torch.randn(2, 3, 16, 24), torch.randint(3, (2, 16, 24))
    expected = F.cross_entropy(F.interpolate(model.layer(images), (16, 24), mode="bilinear"), masks)
    steps = steps_of(model)
    assert steps.predict(images).prediction.shape == (2, 16, 24)
    assert kit.cross_entropy(model(images), masks).item() == pytest.approx(expected.item())
    assert steps.train((images, masks)).loss.item() == pytest.approx(expected.item())


def test_a_plain_tensor_reaches_the_loss_at_its_own_size():
    steps = steps_of(nn.Conv2d(3, 3, 4, 4), lambda logits, target: F.cross_entropy(logits, target[:, ::4, ::4]))
    assert steps.train((torch.randn(2, 3, 16, 24), torch.randint(3, (2, 16, 24)))).output.shape == (2, 3, 4, 6)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.float()[:, None], lambda x: x.bool()])
def test_one_channel_is_binary_cross_entropy_and_counts_as_two_classes(form):
    model, images, masks = nn.Conv2d(3, 1, 1), torch.randn(2, 3, 8, 8), torch.randint(2, (2, 8, 8))
    logits, matrix = model(images).detach(), kit.ConfusionMatrix(2)
    result = steps_of(model).train((images, form(masks)), metric=matrix)
    assert result.loss.item() == pytest.approx(F.binary_cross_entropy_with_logits(logits[:, 0], masks.float()).item())
    assert matrix.counts.tolist() == confusion_matrix(masks.ravel(), (logits > 0).ravel()).tolist()


@pytest.mark.parametrize("loss", LOSSES)
def test_one_channel_equals_two_and_a_soft_target_is_refused(loss):
    logits, masks = torch.randn(2, 1, 8, 8), torch.randint(2, (2, 8, 8))
    masks[0, :2] = 255
    assert loss(logits, masks.float()).item() == pytest.approx(loss(torch.cat([-logits, logits], 1) / 2, masks).item())
    with pytest.raises(ValueError, match="fractions"):
        loss(logits, masks / 2)


def with_ignored_values():
    masks = torch.randint(3, (2, 8, 8))
    for row, value in enumerate(IGNORED):
        masks[:, row] = value
    return masks


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_ignores_several_values(loss):
    logits, masks = torch.randn(2, 3, 8, 8), with_ignored_values()
    expected = loss(logits[:, :, 3:], masks[:, 3:]).item()
    assert loss(logits, masks, ignore_index=IGNORED).item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="target holds 7"):
        loss(logits, masks)


class OnDevice(torch.Tensor):
    """Takes the way of a GPU's tensors."""


@pytest.mark.parametrize("kind", [torch.Tensor, OnDevice])
def test_metrics_ignore_several_values(kind):
    predicted, masks = torch.randint(3, (2, 8, 8)), with_ignored_values()
    matrix, per_image = kit.ConfusionMatrix(3, IGNORED), kit.PerImageIoU(3, IGNORED)
    for metric in (matrix, per_image):
        metric.update(predicted.as_subclass(kind), masks.as_subclass(kind))
    pairs = list(zip(masks[:, 3:].flatten(1), predicted[:, 3:].flatten(1), strict=True))
    assert matrix.counts.tolist() == sum(confusion_matrix(*pair) for pair in pairs).tolist()
    assert per_image.compute() == pytest.approx(np.mean([jaccard_score(*pair, average="macro") for pair in pairs]))


@pytest.mark.parametrize(
    "loss", [kit.cross_entropy, F.cross_entropy, nn.CrossEntropyLoss(), kit.WeightedLoss(ce=(kit.cross_entropy, 1))]
)
def test_values_that_steps_ignores_are_ignored_by_its_loss_and_its_metric(loss):
    model, images, masks = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 8, 8), with_ignored_values()
    matrix = kit.ConfusionMatrix(3)
    result = kit.Steps(model, loss, ignore_index=IGNORED).validate((images, masks), metric=matrix)
    assert result.loss.item() == pytest.approx(F.cross_entropy(model(images)[:, :, 3:], masks[:, 3:]).item())
    assert result.weight == matrix.counts.sum() == 2 * 5 * 8


def test_validate_takes_functions_and_several_metrics():
    def accuracy(prediction, target):
        return (prediction == target).float().mean()

    steps, batch = kit.Steps(nn.Conv2d(3, 3, 1)), (torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8)))
    matrix, theirs = kit.ConfusionMatrix(3), torchmetrics.Accuracy("multiclass", num_classes=3)
    result = steps.validate(batch, metric=[matrix, accuracy, theirs, accuracy])
    assert list(result.metrics) == ["accuracy", "accuracy_3"]
    assert result.metrics["accuracy"] == theirs.compute() == pytest.approx(matrix.compute().accuracy)
    assert steps.validate(batch, metric={"right": accuracy}).metrics == {"right": theirs.compute()}
    assert steps.validate(batch, metric=accuracy).metrics == {"accuracy": theirs.compute()}


def test_plain_values_come_back_from_any_checkpoint_and_are_the_defaults_of_a_fresh_start(tmp_path):
    state = {"model": nn.Linear(2, 1), "epoch": 0, "losses": []}
    checkpoints = kit.Checkpoints(tmp_path / "ours")
    assert checkpoints.restore(state).values == {"epoch": 0, "losses": []}
    checkpoints.save(9, state | {"epoch": 3, "losses": [0.5]})
    assert checkpoints.restore(state).values == {"epoch": 3, "losses": [0.5]}
    torch.save({"state_dict": state["model"].state_dict(), "epoch": 4, "losses": [0.25]}, tmp_path / "theirs.pt")
    assert kit.restore(tmp_path / "theirs.pt", state).values == {"epoch": 4, "losses": [0.25]}
    with pytest.raises(MaskwrightError, match=r"nothing for best.*epoch"):
        kit.restore(tmp_path / "theirs.pt", {"best": 0.0}, strict=True)
    with pytest.raises(TypeError, match="model is None"):
        checkpoints.restore({"model": None})


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("tile", [24, 512])
def test_tiles_give_what_a_pixelwise_model_gives_whole_from_every_kind_of_image(tmp_path, channels, tile):
    model, array = nn.Sequential(nn.Conv2d(3, channels, 1), nn.Dropout()), noise(size=(50, 70))
    tensor = torch.tensor(array).permute(2, 0, 1) / 255
    logits = model[0](2 * tensor - 1).detach()
    expected = torch.cat([-logits, logits]).sigmoid() if channels == 1 else logits.softmax(0)
    predict = partial(kit.predict_tiled, model, tile=tile, overlap=8, preprocess=lambda x: 2 * x - 1)
    for image in (tensor, array, Image.fromarray(array), save(tmp_path / "a.png", array)):
        torch.testing.assert_close(predict(image, probabilities=True), expected)
    assert torch.equal(predict(tensor), expected.argmax(0))
    assert model.training


def test_tiled_prediction_refuses_output_that_is_not_finite():
    model = nn.Conv2d(3, 2, 1)
    nn.init.constant_(model.bias, torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        kit.predict_tiled(model, torch.zeros(3, 9, 9))


def test_tiled_prediction_pads_resizes_and_marks_missing_data(tmp_path):
    pixels = np.ones((50, 70, 3), np.float32)
    pixels[:5] = np.nan
    mask = kit.predict_tiled(Quarter(dict), save_tiff(tmp_path / "a.tif", pixels), tile=40, overlap=8)
    assert (mask[:5] == -1).all()
    assert (mask[5:] >= 0).all()
    with pytest.raises(ValueError, match="may not cover"):
        kit.predict_tiled(nn.Conv2d(3, 2, 5), pixels)


def sound_calls(folder):
    """Each part with arguments that are right."""
    model, images, masks = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    steps, checkpoints = kit.Steps(model, kit.cross_entropy, optimizer), kit.Checkpoints(folder)
    path = checkpoints.save(1, {"model": model})

    def then(kind, use):
        built = lambda *given, **named: use(kind(*given, **named))  # noqa: E731
        built.__signature__ = inspect.signature(kind)
        return built

    return [
        *((loss, images, masks) for loss in LOSSES),
        *((part, model) for part in (kit.freeze_batchnorm, kit.freeze, kit.unfreeze)),
        (then(kit.Steps, lambda made: made.train((images, masks))), model, kit.cross_entropy, optimizer),
        (lambda term: kit.WeightedLoss(a=term)(images, masks), (kit.dice_loss, 1)),
        (lambda batch, metric=None: steps.train(batch, metric=metric), (images, masks)),
        (steps.validate, (images, masks)),
        (steps.predict, images),
        (then(kit.ConfusionMatrix, lambda made: made.update(masks, masks)), 3),
        (then(kit.PerImageIoU, lambda made: made.update(masks, masks)), 3),
        (kit.ConfusionMatrix(3).update, masks, masks),
        (then(kit.Meter, str),),
        (lambda value, weight=1: kit.Meter().update(value, weight), 1.0),
        (lambda meter: kit.Meters(meter).line(1), kit.Meter()),
        (kit.Meters().update, {"loss": 1.0}),
        (kit.set_rate, optimizer, 0.1),
        (then(kit.Plateau, lambda made: [made.update(0), made.update(0)]), optimizer, 1),
        (kit.restore, path, {"model": model}),
        (kit.Checkpoints(folder / "other").save, 1, {"model": model}),
        (checkpoints.restore, {"model": model}),
        (kit.Logger(sinks=print).log, 1, {"loss": 1.0}),
        (lambda sinks, settings=None: kit.Logger(sinks=sinks, settings=settings).log(1, {}), [print]),
        (kit.collect_features, model, [images]),
        (kit.linear_probe, torch.randn(4, 2), torch.tensor([0, 1, 0, 1])),
        (kit.predict_tiled, model, images[0]),
        (kit.to_device, images, "cpu"),
    ]


def test_no_wrong_argument_gives_a_bare_attribute_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistakes = [None, "text", 3, [0.5], {"a": 1}, np.zeros(2), nn.Linear, object(), len]
    bare, refused = [], 0
    for part, *sound in sound_calls(tmp_path):
        signature = inspect.signature(part)
        arguments = signature.bind(*sound).arguments
        part(**arguments)
        for name in signature.parameters:
            for mistake in mistakes:
                try:
                    part(**arguments | {name: mistake})
                except AttributeError as error:
                    bare.append((part, name, mistake, error))
                except Exception:
                    refused += 1
    assert not bare
    assert refused > 500
