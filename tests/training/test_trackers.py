"""The recipes in examples/, against the trackers' own clients. Both keep everything in a local folder."""

import json
import runpy

import pytest
from helpers import ROOT, logged


def run_example(name, data, folder):
    runpy.run_path(str(ROOT / "examples" / name))["main"](data, folder, model="tiny", steps=6)
    return {row["step"]: row["loss"] for row in logged(folder / "run")}


@pytest.mark.slow
def test_mlflow_gets_each_logged_step_and_the_report(trained, tmp_path):
    losses = run_example("mlflow_sink.py", trained[0], tmp_path)
    from mlflow import MlflowClient

    client = MlflowClient((tmp_path / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("segmentation").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert {item.step: item.value for item in history} == pytest.approx(losses)
    assert len(losses) == 6
    assert run.data.metrics["miou"] == json.loads((tmp_path / "run" / "scores.json").read_text())["miou"]
    assert [item.path for item in client.list_artifacts(run.info.run_id)] == ["report.html"]


@pytest.mark.slow
def test_weights_and_biases_gets_each_logged_step(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    losses = run_example("wandb_sink.py", trained[0], tmp_path)
    import wandb

    wandb.teardown()
    (stored,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    content = stored.read_bytes()
    assert len(losses) == 6
    assert all(f"{loss:.12f}"[:8].encode() in content for loss in losses.values())
