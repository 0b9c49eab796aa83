"""What can be checked of the GPU path, and of loading, without a GPU."""

import shutil
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exports import untrained
from helpers import save_tiff, stripes
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader

from maskwright import kit, train
from maskwright.data.reading import read_catalog
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import Truth, target_of
from maskwright.planning.profile import model_config_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Augment, ModelSpec, Stage
from maskwright.support.cache import ArrayCache
from maskwright.training import loader
from maskwright.training.loader import CropFeed, fit_workers
from maskwright.training.sampler import Batch, CropSampler, pixel_sources
from maskwright.training.step import fit_micro_batch, make_objective, micro_batch_size, micro_batches
from maskwright.training.store import PixelStore

pytestmark = pytest.mark.slow

STAGE = Stage(name="s", kind="whole", steps=1, batch=2, crop=32, rate=1e-3, encoder_rate=1e-4, balance=0.3)


def batch(size=2, side=32):
    pixels = torch.zeros(size, 3, side, side, dtype=torch.uint8)
    return Batch(pixels=pixels, labels=torch.zeros(size, side, side, dtype=torch.int16))


@pytest.mark.parametrize("name", ["tiny", "dinov2-small", "compact", "fpn"])
def test_a_step_stays_on_its_device_and_reads_nothing_back(name, monkeypatch):
    """Fake tensors refuse to mix devices, and have no values to read."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It knows no meta device.
    model, device = untrained(name).train().to("meta"), torch.device("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        objective = make_objective(target_of(model.config), STAGE, np.ones(3), device)
        steps = kit.Steps(
            model,
            objective.loss,
            torch.optim.SGD(model.parameters(), 0.1),
            device=device,
            clip_norm=1.0,
            weigh=objective.weigh,
        )
        result = steps.train(*[(part.pixels, Truth(part.labels)) for part in micro_batches(batch(4), 2)])
        kit.Meter().update(result.loss, result.weight)
    assert (
        {weight.grad.device for weight in model.parameters() if weight.grad is not None}
        == {result.loss.device}
        == {device}
    )


def test_many_classes_bound_the_micro_batch_on_apples_gpus():
    def size(classes):
        facts = {"config": SimpleNamespace(channels=3), "target": SimpleNamespace(channels=classes)}
        model = SimpleNamespace(device=torch.device("mps"), **facts)
        return micro_batch_size(model, STAGE.replace(crop=128), None, "fp32", batch(), asked=None)

    assert size(2) > 64 > size(150) > size(1000) == 1


def test_cudnn_tunes_in_training_steps_and_not_in_validation(trained, tmp_path, monkeypatch):
    seen, forward = set(), Segmenter.forward

    def noted(model, *given, **options):
        seen.add((model.training, torch.backends.cudnn.benchmark))
        return forward(model, *given, **options)

    monkeypatch.setattr(Segmenter, "forward", noted)
    train(trained[0], out=tmp_path, model="tiny", steps=2)
    assert seen == {(True, True), (False, False)}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_the_micro_batch_is_halved_until_it_fits_and_the_model_is_untouched(error):
    def limit(_, inputs):
        if len(inputs[0]) > 3:
            raise error

    model = untrained("tiny")
    model.detail.register_forward_pre_hook(limit)
    before = [value.clone() for value in model.state_dict().values()]
    objective = make_objective(target_of(model.config), STAGE, np.ones(3), model.device)
    assert fit_micro_batch(model, STAGE, objective, "fp32", batch(11)) == 3
    assert all(map(torch.equal, before, model.state_dict().values()))
    assert [len(part) for part in micro_batches(batch(5), 1, least=2)] == [3, 2]


def test_workers_are_cut_to_what_shared_memory_holds(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(loader, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    large = Batch(pixels=torch.empty(8, 3, 512, 512), labels=torch.empty(8, 512, 512, dtype=torch.int16))
    assert fit_workers(2, large) == 0
    assert fit_workers(2, batch()) == 2
    assert "--shm-size" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_a_tiled_tiff_as_one_process_does(tmp_path, monkeypatch, start):
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "0")
    monkeypatch.setattr("maskwright.training.store._IN_MEMORY", 0)
    ramp = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
    save_tiff(tmp_path / "images" / "a.tif", ramp, tiled=True, blockxsize=64, blockysize=64, compress="deflate")
    save_tiff(tmp_path / "masks" / "a.tif", stripes(size=ramp.shape))
    catalog = read_catalog(tmp_path, DataOptions())
    config, store = model_config_of(catalog, ModelSpec(detail=(8,))), PixelStore(catalog, ArrayCache())
    feed = CropFeed(CropSampler(pixel_sources(catalog.samples), store, config, Augment(), (32, 32), (0,)), 2, [0, 1])
    alone = [feed[step].pixels for step in range(20)]
    loaded = DataLoader(range(20), None, num_workers=2, collate_fn=feed.batch_or_error, multiprocessing_context=start)
    assert all(map(torch.equal, alone, (batch.pixels for batch in loaded)))


def test_the_profile_says_whether_loading_is_the_bottleneck(trained, tmp_path, capsys, monkeypatch):
    make, options = CropSampler.batch, {"model": "tiny", "steps": 3, "score": False, "profile": True}
    monkeypatch.setattr(CropSampler, "batch", lambda *given: time.sleep(0.5) or make(*given))
    train(trained[0], out=tmp_path, **options)
    said = capsys.readouterr().err
    assert all(text in said for text in ("forward", "optimizer", "Loading is the bottleneck"))


def test_compile_is_given_the_trained_module_and_the_saved_keys_stay_plain(trained, tmp_path, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    result = train(trained[0], out=tmp_path, model="tiny", steps=2, compile=True, deterministic=True)
    assert bool(graphs)
    assert result.scores.images == 3
    assert not (torch.are_deterministic_algorithms_enabled())
