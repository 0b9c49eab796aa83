"""A linear classifier on fixed features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.kit.arguments import require


def linear_probe(
    features: Tensor, labels: Tensor, *, num_classes: int | None = None, l2: float = 1e-3, iterations: int = 100
) -> nn.Linear:
    """Fit multinomial logistic regression to features [rows, width] and class ids [rows], by L-BFGS.

    It minimises mean cross-entropy plus `l2 / 2` times the squared weights, on standardised features.
    The standardisation is folded into the layer, which takes the features as they are, in float32.
    """
    require("features", features, Tensor, "a tensor [rows, width], such as collect_features(...).features")
    require("labels", labels, Tensor, "a tensor of class ids")
    if features.ndim != 2 or labels.shape != features.shape[:1] or not len(labels):
        raise ValueError(
            f"features {tuple(features.shape)} and labels {tuple(labels.shape)} are not [n, width] and [n]"
        )
    x, y = features.detach().to(torch.float32, copy=True), labels.long().to(features.device)
    mean, spread = x.mean(0), x.std(0, correction=0)
    spread = torch.where(spread > 1e-6 * mean.abs(), spread, 1)
    x.sub_(mean).div_(spread)
    layer = nn.utils.skip_init(nn.Linear, x.shape[1], num_classes or int(y.max()) + 1, device=x.device)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=iterations, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(layer(x), y) + l2 / 2 * layer.weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    layer.requires_grad_(False).zero_grad()
    layer.weight.div_(spread)
    layer.bias.sub_(layer.weight @ mean)
    return layer
