"""A whole segmentation loop from the kit alone. Run it again and it goes on from its last checkpoint.

python examples/segmentation_loop.py runs/example
torchrun --nproc-per-node 2 examples/segmentation_loop.py runs/example
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from maskwright import kit

STEPS = 60


def batch(seed: int) -> dict[str, torch.Tensor]:
    """Smooth blobs, labelled by their brightest channel. Put your own data here."""
    coarse = torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    images = F.interpolate(coarse, size=32, mode="bilinear")
    return {"image": images, "mask": images.argmax(1)}


def main(folder: Path) -> None:
    with kit.process_group() as device:
        kit.seed_everything(0)
        model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 1)).to(
            device
        )
        parallel = nn.parallel.DistributedDataParallel(model) if kit.world_size() > 1 else model
        optimizer = torch.optim.AdamW(model.parameters())
        loss = kit.WeightedLoss(ce=(kit.cross_entropy, 1.0), dice=(kit.dice_loss, kit.ramp(0, 0.25, 10, 1)))
        steps = kit.Steps(parallel, loss, optimizer, clip_norm=1.0)
        rate = kit.warmup(kit.cosine(0.05, STEPS), 5)
        meters = kit.Meters(kit.Meter("loss", format=".3f"), total=STEPS)

        state = {"model": model, "optimizer": optimizer, "steps": steps, "random": kit.RandomState()}
        checkpoints = kit.Checkpoints(folder / "checkpoints")
        start = checkpoints.restore(state).step
        with kit.Logger(folder, every=20, settings={"steps": STEPS}, resume_from=start) as logger:
            for step in range(start + 1, STEPS + 1):
                kit.set_rate(optimizer, rate(step - 1))
                result = steps.train(batch(step * kit.world_size() + kit.rank()))
                meters.update({"loss": result.loss}, result.weight)
                if logger.due(step):
                    matrix = kit.ConfusionMatrix(num_classes=3)
                    for seed in kit.shard(range(10_000, 10_005)):
                        steps.validate(batch(seed), metric=matrix)
                    miou = matrix.compute().miou
                    logger.info(meters.line(step))
                    logger.log(step, {"loss": meters.reduce()["loss"].mean, "miou": miou})
                    checkpoints.save(step, state, score=miou)
                    meters.reset()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
