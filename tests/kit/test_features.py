import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from maskwright import kit


@pytest.fixture
def parts():
    torch.manual_seed(0)
    inputs = torch.randn(7, 3)
    loader = DataLoader(TensorDataset(inputs, torch.arange(7), torch.arange(7) + 10), 3, shuffle=True, drop_last=True)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 2)), inputs, loader


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_layers_features_come_in_data_order(parts, tmp_path, on_disk):
    model, inputs, loader = parts
    found = kit.collect_features(model, loader, layer="0", out=tmp_path / "f.npy" if on_disk else None)
    torch.testing.assert_close(found.features, model[0](inputs).detach())
    assert found.labels.tolist() == list(range(7))
    assert found.ids == list(range(10, 17))
    assert model.training
    assert [np.load(path).shape for path in tmp_path.iterdir()] == [(7, 4)] * on_disk


def test_a_forward_function_can_adapt_the_model(parts):
    model, _, loader = parts

    def adapt(model, inputs):
        model(inputs).sum().backward()
        return model[0](inputs)

    assert not kit.collect_features(model, loader, forward=adapt, gradients=True).features.requires_grad
    assert model[0].weight.grad.any()
    with pytest.raises(RuntimeError, match="grad"):
        kit.collect_features(model, loader, forward=adapt)


def test_an_unknown_layer_lists_the_choices(parts):
    with pytest.raises(ValueError, match="0, 1, 2, 3"):
        kit.collect_features(parts[0], parts[2], layer="pool")


def test_the_probe_equals_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    features = (rng.normal(size=(200, 5)) + labels[:, None] * [1, -1, 0, 0, 0]) * [1, 10, 100, 1, 0] + 5
    layer = kit.linear_probe(torch.tensor(features), torch.tensor(labels), l2=0.01)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (0.01 * 200), tol=1e-8)).fit(features, labels)
    np.testing.assert_allclose(
        layer(torch.tensor(features).float()).softmax(1), theirs.predict_proba(features), atol=2e-3
    )
