"""Tracing models with free sizes."""

import pytest
import torch
from exports import untrained

from maskwright.inference.onnx_export import check_export, portable, to_onnx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("pspnet", {}),
        ("compact", {"scale": 0.35}),
        ("dinov2-small", {"encoder": "vit-256", "blocks": 3, "scale": 0.59, "guided": True}),
    ],
)
def test_pooling_transformers_and_the_guided_filter_export_with_free_sizes(name, changes):
    model = untrained(name, **changes)
    agreement, difference = check_export(model, to_onnx(model).SerializeToString())
    assert agreement >= 0.999
    assert difference < 1e-4


@pytest.mark.parametrize("scale", [0.25, 1.0, 1.41])
def test_the_portable_encoder_equals_timms(scale):
    model, pixels = untrained("vit-256", scale=scale), torch.randn(1, 3, 75, 131)
    with torch.no_grad():
        torch.testing.assert_close(portable(model).encoder(pixels), model.encoder(pixels), atol=1e-4, rtol=1e-4)
