"""`demo`."""

import pytest
from helpers import cli

import maskwright
from maskwright.io.colors import palette
from maskwright.models import hub
from maskwright.schema.classes import Classes


@pytest.mark.slow
def test_the_demo_falls_back_to_the_tiny_model_without_a_network(tmp_path, capsys, monkeypatch):
    import huggingface_hub

    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "cached_weights", lambda _: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    code, result, said = cli(capsys, "demo", "--out", tmp_path, "--time", "3s")
    assert code == 0
    assert result["plan"]["model"]["encoder"] is None
    assert result["scores"]["images"] == 12
    assert all(text in said for text in ("no route", "falls back to --model tiny", "synthetic"))
    assert len(list(tmp_path.glob("predicted/*.png"))) == 12

    classes = Classes(items=maskwright.load(tmp_path).classes, table={})
    red, green, blue = palette(classes)[classes.names.index("pond"), :3]
    assert blue > green > red
