import pytest
import torch
import torch.nn.functional as F
from segmentation_models_pytorch import losses as reference
from torchvision.ops import sigmoid_focal_loss

from maskwright import kit

LOSSES = [kit.cross_entropy, kit.dice_loss, kit.focal_loss, kit.lovasz_loss]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    target = torch.randint(4, (2, 6, 7))
    target[0, :2] = 255
    return torch.randn(2, 4, 6, 7), target


def test_losses_equal_other_libraries(batch):
    logits, target = batch
    weight = torch.tensor([1.0, 2, 3, 0.5])
    close = torch.testing.assert_close
    close(kit.cross_entropy(*batch, weight=weight), F.cross_entropy(*batch, weight, ignore_index=255))
    close(kit.focal_loss(*batch, gamma=0), F.cross_entropy(*batch, ignore_index=255))
    close(kit.dice_loss(*batch), reference.DiceLoss("multiclass", ignore_index=255)(*batch))
    close(kit.lovasz_loss(*batch), reference.LovaszLoss("multiclass", ignore_index=255)(*batch))
    two = target % 2
    close(
        kit.focal_loss(logits[:, :2], two),
        sigmoid_focal_loss(logits[:, 1] - logits[:, 0], two.float(), -1, reduction="mean"),
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_a_wholly_ignored_batch_adds_nothing(loss, batch):
    logits = batch[0].requires_grad_()
    value = loss(logits, torch.full_like(batch[1], 255))
    value.backward()
    assert value == 0
    assert not logits.grad.any()


@pytest.mark.parametrize("loss", LOSSES)
def test_logits_at_ignored_pixels_change_nothing(loss, batch):
    logits, target = batch
    changed = logits.clone()
    changed[0, :, :2] = torch.nan
    assert loss(changed, target) == loss(logits, target)


@pytest.mark.parametrize("loss", LOSSES)
def test_half_precision_stays_finite_on_large_confident_crops(loss):
    logits = torch.tensor([-8.0, 8.0]).view(1, 2, 1, 1).repeat(1, 1, 512, 512)
    target, half = torch.ones(1, 512, 512, dtype=torch.uint8), logits.half().requires_grad_()
    value = loss(half, target)
    value.backward()
    assert half.grad.isfinite().all()
    assert abs(value - loss(logits, target)) < 1e-3


@pytest.mark.parametrize("loss", LOSSES)
def test_no_loss_reads_a_value(loss, batch):
    assert loss(*(tensor.to("meta") for tensor in batch)).shape == ()


def test_a_label_that_is_no_class_is_an_error(batch):
    with pytest.raises(ValueError, match="holds 255, but the classes are 0 to 3"):
        kit.cross_entropy(*batch, ignore_index=None)


def test_weights_follow_their_schedules(batch):
    loss = kit.WeightedLoss(ce=(kit.cross_entropy, 2.0), dice=(kit.dice_loss, kit.ramp(0, 0.5, 10, 1)))
    ce, dice = kit.cross_entropy(*batch), kit.dice_loss(*batch)
    assert loss(*batch) == 2 * ce
    loss.step = 10
    assert loss(*batch) == 2 * ce + dice / 2
    assert loss.parts == {"ce": ce, "dice": dice}


def test_dice_is_accurate_on_a_large_image():
    logits, target = (
        torch.tensor([-2.0, 2.0]).view(1, 2, 1, 1).expand(1, 2, 1024, 2048),
        torch.ones(1, 1024, 2048).long(),
    )
    assert kit.dice_loss(logits, target).item() == pytest.approx(
        kit.dice_loss(logits.double(), target).item(), abs=1e-4
    )
