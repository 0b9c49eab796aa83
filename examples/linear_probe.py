"""Train a classifier with the kit, then score a linear probe on one of its layers."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from maskwright import kit


def gratings(number: int) -> TensorDataset:
    """Noisy stripes in one of four directions. Put your own data here."""
    labels = torch.randint(4, (number,))
    angles = (labels * torch.pi / 4).view(-1, 1, 1, 1)
    y, x = torch.meshgrid(torch.arange(16), torch.arange(16), indexing="ij")
    waves = torch.sin(x * angles.cos() + y * angles.sin() + 6 * torch.rand(number, 1, 1, 1))
    return TensorDataset(waves + 0.5 * torch.randn_like(waves), labels)


def main() -> None:
    kit.seed_everything(0)
    train, test = DataLoader(gratings(512), 32, shuffle=True), DataLoader(gratings(128), 64)
    encoder = nn.Sequential(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.Sequential(encoder, nn.Linear(16, 4))
    steps = kit.Steps(model, nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 0.01))
    meters, timer = kit.Meters(total=3), kit.Timer("step", warmup=2)
    for epoch in range(1, 4):
        for batch in train:
            with timer:
                result = steps.train(batch)
            meters.update({"loss": result.loss}, result.weight)
        print(meters.line(epoch))
    print(timer)

    known, new = (kit.collect_features(model, loader, layer=encoder) for loader in (train, test))
    probe = kit.linear_probe(known.features, known.labels)
    matrix = kit.ConfusionMatrix(num_classes=4)
    matrix.update(probe(new.features).argmax(1), new.labels)
    print(f"probe accuracy {matrix.compute().accuracy:.3f}")


if __name__ == "__main__":
    main()
