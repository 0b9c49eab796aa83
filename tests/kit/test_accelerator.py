"""These run where there is a CUDA or MPS device."""

import pytest
import torch
from torch import nn

from maskwright import kit

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="there is no CUDA or MPS device")


def test_a_step_with_meters_and_counts_never_waits_and_agrees_with_the_cpu():
    torch.manual_seed(0)
    model, batch = nn.Conv2d(3, 3, 1).to(DEVICE), (torch.randn(2, 3, 16, 16), torch.randint(3, (2, 16, 16)))
    loss = kit.WeightedLoss(ce=(kit.cross_entropy, 1), dice=(kit.dice_loss, 1), lovasz=(kit.lovasz_loss, 1))
    steps = kit.Steps(model, loss, torch.optim.SGD(model.parameters(), 0.1), clip_norm=1.0)
    meter, matrix, on_cpu, timer = kit.Meter(), kit.ConfusionMatrix(3), kit.ConfusionMatrix(3), kit.Timer(device=DEVICE)
    batch = kit.to_device(batch, DEVICE)
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with timer:
            result = steps.train(batch, metric=matrix)
            meter.update(result.loss, result.weight)
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    on_cpu.update(result.prediction.cpu(), batch[1].cpu())
    assert torch.equal(matrix.counts, on_cpu.counts)
    assert meter.mean == pytest.approx(result.loss.item())
    assert timer.mean > 0
