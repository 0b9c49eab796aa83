"""These need CUDA: `make gpu-report`."""

import numpy as np
import pytest
import torch
from crops import all_crops, sampler_of
from exports import untrained
from helpers import blob_set, same, stop_at, weights
from PIL import Image

import maskwright
from maskwright import MaskwrightError, kit, train
from maskwright.inference.predictor import Predictor
from maskwright.models.segmenter import place
from maskwright.models.targets import ClassTarget, target_of
from maskwright.schema.plan import Augment, Stage
from maskwright.training.batch import Batch
from maskwright.training.step import make_objective, make_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", ["tiny", "dinov2-small", "fpn"])
def test_a_model_learns_resumes_and_scores_as_on_the_cpu(tmp_path, model, precision):
    data, run = blob_set(tmp_path / "data", 8), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(data, out=run, model=model, steps=80, checkpoint_every=10, set={"precision": precision}, sink=stop_at(35))
    scores = maskwright.resume(run).scores
    assert scores.miou > 0.5
    assert maskwright.evaluate(run, device="cpu").miou == pytest.approx(scores.miou, abs=0.01)


def test_a_step_makes_the_host_wait_for_nothing():
    device = torch.device("cuda")
    stage = Stage(name="s", kind="detail", steps=1, batch=2, rate=1e-3, optimizer="muon", balance=0.3)
    model = place(untrained("tiny"), device)
    steps = make_steps(model, stage, make_objective(target_of(model.config), stage, np.ones(3), device), "bf16")
    meter = kit.Meter()
    pixels = torch.zeros(2, 3, 64, 64, dtype=torch.uint8)
    batch = Batch(pixels=pixels, labels=torch.zeros(2, 64, 64).short()).to(device)
    steps.train(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = steps.train(batch)
        meter.update(result.loss, result.weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert meter.mean > 0


@pytest.mark.parametrize("pool", [1 << 30, 40_000], ids=["resident", "streaming"])
def test_crops_are_those_of_the_cpu_and_need_no_wait(tmp_path, monkeypatch, pool):
    monkeypatch.setattr("maskwright.training.stream.POOL_BYTES", pool)
    monkeypatch.setattr("maskwright.training.stream.room_for_data", lambda _, on_host: on_host)
    data, augment = blob_set(tmp_path, 12), Augment(turn=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        crops = all_crops(sampler_of(data, augment, device="cuda"), 600, workers=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = all_crops(sampler_of(data, augment), 600)
    assert (crops.labels.cpu() == expected.labels).float().mean() > 0.999
    assert (crops.pixels.cpu().float() - expected.pixels).abs().max() <= 1


@pytest.mark.parametrize("model", ["tiny", "dinov2-small", "compact"])
def test_the_steps_of_a_small_network_are_replayed_as_a_graph(tmp_path, monkeypatch, capsys, model):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    result = train(
        blob_set(tmp_path / "data", 8), out=tmp_path / "run", model=model, steps=150, set={"precision": "fp32"}
    )
    assert "cannot run as a CUDA graph" not in capsys.readouterr().err
    assert len(replays) > 100
    assert result.scores.miou > 0.7


def test_training_goes_on_after_a_capture_that_fails(tmp_path, monkeypatch, capsys):
    loss = ClassTarget.class_loss
    monkeypatch.setattr(ClassTarget, "class_loss", lambda *given: (value := loss(*given)) + 0 * value.item())
    result = train(
        blob_set(tmp_path / "data", 8), out=tmp_path / "run", model="tiny", steps=80, set={"precision": "fp32"}
    )
    assert "cannot run as a CUDA graph" in capsys.readouterr().err
    assert result.scores.miou > 0.7
    assert torch.rand(1, device="cuda") < 1  # Its generator is not left in the capture.


def test_images_that_share_batches_get_the_masks_of_the_cpu(trained, tmp_path):
    images = blob_set(tmp_path / "new", 150) / "images"
    on_gpu, on_cpu = (
        maskwright.predict(trained[1], images, out=tmp_path / name, device=name) for name in ("cuda", "cpu")
    )
    pairs = zip(on_gpu.masks, on_cpu.masks, strict=True)
    assert np.mean([np.array(Image.open(first)) == Image.open(second) for first, second in pairs]) > 0.999


@pytest.mark.parametrize("model", ["tiny", "dinov2-small"])
def test_deterministic_runs_are_identical(tmp_path, model):
    data = blob_set(tmp_path / "data", size=(256, 256))
    for name in "ab":
        train(data, out=tmp_path / name, model=model, steps=12, deterministic=True, score=False)
    assert same(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_an_operation_that_cannot_repeat_is_named(tmp_path):
    """torch has no repeatable gradient for adaptive pooling on CUDA."""
    with pytest.raises(MaskwrightError, match=r"adaptive_avg_pool2d.* cannot be repeated"):
        train(blob_set(tmp_path / "data"), out=tmp_path / "run", model="pspnet", steps=2, deterministic=True)


def test_float32_gives_the_logits_of_the_cpu():
    model, pixels = untrained("fpn"), np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
    on_cpu = Predictor.of(model, torch.device("cpu"), "fp32").forward(pixels)
    on_gpu = Predictor.of(model, torch.device("cuda"), "fp32").forward(pixels).cpu()
    assert (on_gpu - on_cpu).abs().max() < 1e-4 * on_cpu.abs().max()  # With TF32 it is about 1e-3.


def test_a_time_budget_names_the_gpu_and_gives_it_whole_batches(tmp_path):
    result = train(blob_set(tmp_path / "data", 8, size=(256, 256)), out=tmp_path / "run", time=40)
    assert result.plan.device == torch.cuda.get_device_name()
    assert result.plan.stages[1].batch >= 8
    assert result.scores.miou > 0.8


def test_a_batch_too_large_for_the_memory_is_accumulated(tmp_path, capsys):
    data = blob_set(tmp_path / "data", 1, size=(512, 512))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        train(data, out=tmp_path / "run", model="unet", steps=2, set={"stages.whole.batch": 128}, score=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "gradients are accumulated" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
def test_two_gpus_train_and_count_as_one(tmp_path):
    result = train(blob_set(tmp_path / "data", 8), out=tmp_path / "run", model="tiny", steps=40, processes=2)
    assert maskwright.evaluate(result).confusion == result.scores.confusion
