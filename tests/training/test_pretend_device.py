"""Every command on a pretend GPU, and the faults that this device finds."""

import io

import numpy as np
import pytest
import torch
from helpers import blob_set, blobs, same, save, stop_at, weights
from object_files import cell_set
from paint_client import Client
from PIL import Image
from pretend_device import DeviceFault
from starlette.testclient import TestClient
from volume_files import volume_set

import maskwright
from maskwright import train
from maskwright.inference import predictor
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import ClassTarget
from maskwright.training import graphs, optimizers

pytestmark = pytest.mark.slow
KINDS = pytest.mark.parametrize("kind", ["cuda", "mps"])
TINY = {"model": "tiny", "score": False, "set": {"precision": "fp32", "stages.detail.batch": 2, "validation_tiles": 1}}
TOKENS = {"model.scale": 1, "model.blocks": 3, "validation_tiles": 1, "cached_views": 3}


def shortened(plan, steps=5):
    """A graph is replayed from the fifth step on."""

    def small(stage):
        return (
            stage.replace(steps=steps, window=2, batch=16)
            if stage.is_on_tokens
            else stage.replace(steps=steps, batch=2)
        )

    return plan.replace(stages=tuple(map(small, plan.stages)))


def train_briefly(data, out, steps=5, change=lambda plan: plan, **options):
    plan = maskwright.train(data, steps=400, dry_run=True, **options).plan
    change(shortened(plan, steps)).save(out.with_suffix(".json"))
    return train(data, out=out, plan=out.with_suffix(".json"), unlabelled=options.get("unlabelled"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss * torch.ones(1), "on cuda:0 and on the CPU"),
        (lambda loss: loss * float(loss.detach() > 0), "waits for the device: _local_scalar_dense"),
        (lambda loss: loss * torch.tensor(1.0, device=loss.device), "waits for the device: a copy from memory"),
        (lambda loss: loss[None][loss[None] > 0].sum(), "waits for the device: an index of booleans"),
        (lambda loss: loss + loss.detach().numpy(), "no NumPy array"),
    ],
    ids=["mixed", "item", "upload", "mask", "numpy"],
)
def test_a_deliberate_fault_in_a_step_is_found(trained, tmp_path, cuda, monkeypatch, fault, message):
    loss = ClassTarget.class_loss
    monkeypatch.setattr(ClassTarget, "class_loss", lambda *given: fault(loss(*given)))
    with pytest.raises(DeviceFault, match=message):
        train(trained[0], out=tmp_path, steps=2, **TINY)


def test_a_copy_to_the_host_holds_nonsense_until_it_is_waited_for(cuda):
    copy, done = torch.arange(3, device="cuda").to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()
    assert copy.tolist() != [0, 1, 2]
    done.synchronize()
    assert copy.tolist() == [0, 1, 2]


def test_mps_has_no_float64(pretend):
    pretend("mps")
    with pytest.raises(DeviceFault, match="float64"):
        torch.ones(1, device="mps").double()


@KINDS
def test_the_default_model_trains_in_all_stages_and_scores_as_on_the_cpu(trained, tmp_path, pretend, kind):
    device = pretend(kind)

    def in_all_stages(plan):
        head = plan.stages[0]
        detail = head.replace(name="detail", kind="detail", batch=2, crop=32, window=1, optimizer="muon")
        return plan.replace(
            stages=(head, detail, detail.replace(name="whole", kind="whole", steps=1, encoder_rate=1e-5))
        )

    changes = TOKENS | {"model.detail": [8, 8]}
    result = train_briefly(trained[0], tmp_path / "run", change=in_all_stages, model="dinov2-small", set=changes)
    assert result.plan.device in ("Pretend GPU", "Apple's GPU (MPS)")
    assert device.replays == (4 if kind == "cuda" else 0)
    assert maskwright.evaluate(result, device="cpu").miou == pytest.approx(result.scores.miou, abs=0.002)
    assert maskwright.embed(result, out=tmp_path / "embedded.npz", probe=True, points=8).rows


@KINDS
def test_unlabelled_images_objects_volumes_and_a_student_train(trained, tmp_path, pretend, kind):
    device = pretend(kind)
    pool, volumes = blob_set(tmp_path / "new", 3, seed=9) / "images", volume_set(tmp_path / "volumes")
    few = {"model": "dinov2-small", "set": TOKENS | {"model.detail": [], "unlabelled_views": 2}, "unlabelled": pool}
    for name, data, options in (
        ("unlabelled", trained[0], few),
        ("objects", cell_set(tmp_path / "cells", range(4)), {"model": "tiny"}),
        ("3d", volumes, {"model": "tiny-3d", "set": {"precision": "fp32"}}),
        ("slices", volumes, {"model": "tiny"}),
    ):
        device.launches = 0
        assert train_briefly(data, tmp_path / name, steps=2, **options).scores.images
        assert device.launches > 500
    assert maskwright.distill(trained[1], pool, out=tmp_path / "student", steps=2, model="tiny").scores.images


@KINDS
def test_a_time_budget_is_probed_and_a_users_own_parts_run(trained, tmp_path, pretend, kind, monkeypatch):
    pretend(kind)
    monkeypatch.setattr("maskwright.training.probes._MIN_PROBE", 0)
    assert train(trained[0], model="tiny", time=30, dry_run=True, set={"precision": "fp32"}).plan.steps > 1
    own = {"loss": maskwright.kit.cross_entropy, "augment": lambda image, mask, _: (image, mask), "workers": 0}
    assert train(trained[0], out=tmp_path, steps=2, model=torch.nn.Conv2d(3, 3, 1), **own).scores.images == 3


@KINDS
def test_a_trained_model_predicts_serves_and_reviews_as_on_the_cpu(trained, tmp_path, pretend, kind, monkeypatch):
    images, flags = trained[0] / "test/images", {"confidence": True, "threshold": 0.6, "tta": True, "objects": True}
    on_cpu = maskwright.predict(trained[1], images, out=tmp_path / "cpu", **flags).masks
    scores, device, apps = maskwright.evaluate(trained[1]), pretend(kind), []
    masks = maskwright.predict(trained[1], images, out=tmp_path / "gpu", **flags).masks
    assert device.launches
    for first, second in zip(on_cpu, masks, strict=True):
        np.testing.assert_array_equal(Image.open(first), Image.open(second))
    assert maskwright.evaluate(trained[1]).confusion == scores.confusion

    image = next(images.iterdir())
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _: apps.append(server.config.app))
    maskwright.serve(trained[1], port=0)
    answer = TestClient(apps[0], "http://127.0.0.1").post("/predict", files={"image": ("a.png", image.read_bytes())})
    np.testing.assert_array_equal(Image.open(io.BytesIO(answer.content)), maskwright.load(trained[1]).predict(image))

    run = train(blob_set(tmp_path / "data"), out=tmp_path / "run", steps=2, group=".+", **TINY)
    assert maskwright.review(run, folds=2).suspects


@KINDS
def test_painting_learns_from_strokes(tmp_path, pretend, kind):
    image, labels = blobs(0, (60, 72))
    device, client = pretend(kind), Client(save(tmp_path / "images/a.png", image).parent, tmp_path / "out", device=kind)
    for index in range(3):
        client.act("new-class")
        y, x = np.argwhere(labels == index)[(labels == index).sum() // 2 + 6].tolist()
        client.stroke(index + 1, (x, y))
    assert (client.raster("GET /overlay", tile=0)[0] + client.ink() - 1 == labels).mean() > 0.8
    client.ask("POST /spot")
    assert client.status == 200
    assert device.launches


@pytest.mark.parametrize("tile", [512, 32], ids=["whole", "in tiles"])
def test_small_images_share_batches_with_one_wait_each_and_a_bad_one_fails_alone(
    trained, tmp_path, request, monkeypatch, tile
):
    changes = {"model.tile": tile, "model.overlap": 8, "init": str(trained[1])}
    run = train(trained[0], out=tmp_path / "run", steps=2, score=False, set=changes)
    for index in range(12):
        save(tmp_path / "new" / f"{index:02}.png", blobs(index, (40, 48) if index % 3 else (50, 44))[0])
    save(tmp_path / "new" / "large.png", blobs(0, (130, 140))[0])
    on_cpu = maskwright.predict(run, tmp_path / "new", out=tmp_path / "cpu").masks
    save(tmp_path / "new" / "05 has 16 bits.png", np.zeros((40, 48), np.uint16))

    cuda, batches, forward = request.getfixturevalue("cuda"), [], Segmenter.forward
    monkeypatch.setattr(predictor, "_BATCH_PIXELS", 6 * 40 * 48)
    monkeypatch.setattr(Segmenter, "forward", lambda *given, **rest: batches.append(1) or forward(*given, **rest))
    with pytest.raises(maskwright.MaskwrightError, match=r"(?s)1 file could not be predicted.*05 has 16 bits"):
        maskwright.predict(run, tmp_path / "new", out=tmp_path / "gpu")
    for mask in on_cpu:
        assert (np.array(Image.open(mask)) == Image.open(tmp_path / "gpu" / mask.name)).mean() > 0.999
    assert cuda.waits.count("an event") <= len(batches) <= 10
    assert set(cuda.waits) == {"an event", "a copy from memory that is not pinned, or that blocks"}  # Of the weights.


@pytest.fixture
def plain(trained, tmp_path, cuda, monkeypatch):
    """The weights of a run without a graph."""
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "_WARMUP_STEPS", 99)
        train(trained[0], out=tmp_path / "plain", steps=8, **TINY)
    assert not cuda.replays
    return weights(tmp_path / "plain")


def test_replays_of_a_graph_train_as_plain_steps_and_resume_on_the_cpu(trained, tmp_path, cuda, plain):
    train(trained[0], out=tmp_path / "graph", steps=8, **TINY)
    assert cuda.replays == 5
    torch.testing.assert_close(weights(tmp_path / "graph"), plain, atol=2e-3, rtol=2e-3)
    with pytest.raises(KeyboardInterrupt):
        train(trained[0], out=tmp_path / "stopped", steps=8, checkpoint_every=1, sink=stop_at(7), **TINY)
    maskwright.resume(tmp_path / "stopped", device="cpu", score=False)
    torch.testing.assert_close(weights(tmp_path / "stopped"), plain, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("fault", ["not permitted when stream is capturing", "its replay gives other weights"])
def test_a_graph_that_fails_or_computes_wrongly_gives_way_to_plain_steps(
    trained, tmp_path, cuda, plain, monkeypatch, capsys, fault
):
    update = optimizers.Muon._update

    def spoiled(optimizer, weights, lr, decay):
        if isinstance(lr, torch.Tensor):
            lr = float(lr) if "capturing" in fault else 0.0
        update(optimizer, weights, lr, decay)

    monkeypatch.setattr(optimizers.Muon, "_update", spoiled)
    train(trained[0], out=tmp_path / "run", steps=8, **TINY)
    assert fault in capsys.readouterr().err
    assert cuda.replays <= 1
    assert same(weights(tmp_path / "run"), plain)
