import copy
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from maskwright import kit


def uneven_batch():
    torch.manual_seed(0)
    images, masks = torch.randn(3, 3, 8, 8), torch.randint(2, (3, 8, 8))
    masks[0].view(-1)[1:] = 255
    return nn.Conv2d(3, 2, 1), images, masks


def stepper(model, loss=kit.cross_entropy, **options):
    return kit.Steps(model, loss, torch.optim.SGD(model.parameters(), 0.1), **options)


def test_accumulated_gradients_equal_one_large_batch_also_in_a_short_last_group():
    model, images, masks = uneven_batch()
    steps = stepper(model)
    for part, group in zip(
        [slice(0, 2), slice(2, 3)], kit.groups(zip(images[:, None], masks[:, None], strict=True), 2), strict=True
    ):
        twin = copy.deepcopy(model)
        twin.zero_grad()
        expected = F.cross_entropy(twin(images[part]), masks[part], ignore_index=255)
        expected.backward()
        result = steps.train(*group)
        torch.testing.assert_close(model.weight.grad, twin.weight.grad, atol=1e-6, rtol=0)
        torch.testing.assert_close(result.loss, expected)
    assert steps.step == 2


@pytest.mark.parametrize("loss", [kit.cross_entropy, nn.CrossEntropyLoss(ignore_index=255)])
def test_an_ignored_batch_between_others_leaves_all_finite(loss):
    model, images, masks = uneven_batch()
    steps, meter = stepper(model, loss), kit.Meter()
    for target in (masks, torch.full_like(masks, 255), masks):
        result = steps.train((images, target))
        meter.update(result.loss, result.weight)
        assert (result.loss == 0) == (target == 255).all()
    assert model.weight.isfinite().all()
    assert 0 < meter.mean < 5


def test_clipping_bounds_the_gradient():
    model, images, masks = uneven_batch()
    assert stepper(model, clip_norm=0.01).train((images * 100, masks)).gradient_norm > 1
    assert torch.cat([p.grad.flatten() for p in model.parameters()]).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_learns(precision, dtype):
    model, images, _ = uneven_batch()
    steps, batch = stepper(model, precision=precision), (images, (images[:, 0] > 0).long())
    results = [steps.train(batch) for _ in range(20)]
    assert results[0].output.dtype == dtype
    assert results[-1].loss < 0.8 * results[0].loss


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Dropout(0.5)), nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return {"out": self.main(x), "aux": self.aux(x)}


def test_dict_outputs_metrics_and_ids():
    _, images, masks = uneven_batch()
    model, matrix, batch = TwoHeads(), kit.ConfusionMatrix(2, 255), {"image": images, "mask": masks, "id": list("abc")}
    steps = stepper(
        model, lambda output, y: sum(kit.cross_entropy(part, y) for part in output.values()), whole_output=True
    )
    steps.train(batch)
    assert model.aux.weight.grad.any()
    validated, predicted = steps.validate(batch, metric=matrix), steps.predict(batch)
    assert matrix.counts.sum() == validated.weight == 129
    assert torch.equal(validated.output, predicted.output)
    assert predicted.ids == list("abc")
    assert predicted.prediction.shape == masks.shape
    assert not predicted.output.requires_grad
    steps.train(batch)
    assert model.training


def test_a_train_step_reads_no_value():
    model, images, masks = uneven_batch()
    assert stepper(model.to("meta"), clip_norm=1.0).train((images, masks), (images, masks)).loss.is_meta


def test_nested_batches_move_and_keep_their_types():
    @dataclass(frozen=True)
    class Item:
        pixels: torch.Tensor
        name: str

    Pair = namedtuple("Pair", "left right")
    one = torch.ones(1)
    batch = {"a": [one, (one, 3)], "b": Item(one, "x"), "c": Pair(one, None)}
    moved = kit.to_device(batch, "meta")
    assert all(tensor.is_meta for tensor in (moved["a"][0], moved["a"][1][0], moved["b"].pixels, moved["c"].left))
    assert moved["a"][1][1] == 3
    assert moved["b"].name == "x"
    assert not batch["b"].pixels.is_meta


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout()), nn.Conv2d(4, 2, 1))


def test_a_frozen_encoder_stays_bit_identical_through_validation_and_resume(tmp_path):
    _, *batch = uneven_batch()
    model = network()
    steps = stepper(model)
    steps.train(batch)
    kit.freeze(model[0])
    before, head = copy.deepcopy(model[0].state_dict()), model[1].weight.clone()
    for action in (steps.train, steps.validate, steps.train):
        action(batch)
    kit.restore(kit.Checkpoints(tmp_path).save(1, {"model": model}), {"model": model.train()})
    steps.train(batch)
    torch.testing.assert_close(model[0].state_dict(), before, atol=0, rtol=0)
    assert not model[0][2].training
    assert not torch.equal(model[1].weight, head)
    kit.unfreeze(model[0])
    steps.train(batch)
    assert all(not torch.equal(model[0].state_dict()[key], before[key]) for key in ("0.weight", "1.running_mean"))


def test_freezing_only_batchnorm_survives_train_and_copying():
    model = network()
    kit.freeze_batchnorm(model, affine=False)
    twin = copy.deepcopy(model).train()
    assert [part.training for part in twin[0]] == [True, False, True]
    assert twin[0][1].weight.requires_grad
    kit.unfreeze(twin)
    assert twin[0][1].training
    assert not model.train()[0][1].training


def test_validation_never_trains_a_part_that_was_unfrozen():
    _, *batch = uneven_batch()
    model = network()
    kit.freeze(model)
    kit.unfreeze(model[0])
    steps = stepper(model)
    steps.train(batch)
    assert steps.validate(batch).loss == steps.validate(batch).loss


def test_a_callers_masked_mean_over_nothing_leaves_the_weights_finite():
    model, images, masks = uneven_batch()
    stepper(model, lambda logits, y: (logits[:, 0] * (y != 255)).sum() / (y != 255).sum()).train(
        (images, masks * 0 + 255)
    )
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(("loss", "ignore"), [(nn.CrossEntropyLoss(), -100), (nn.CrossEntropyLoss(ignore_index=7), 7)])
def test_the_ignore_value_is_taken_from_the_loss(loss, ignore):
    model, images, masks = uneven_batch()
    assert stepper(model, loss).train((images, masks.where(masks != 255, ignore))).weight == 129
