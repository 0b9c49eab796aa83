"""Sets that are larger than the pixel pool."""

import shutil
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from crops import all_crops, noisy, sampler_of
from helpers import blob_set, noise, same, save, save_tiff, stop_at, stripes, weights

from maskwright import MaskwrightError, kit, resume, train
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Augment, ModelSpec, Stage
from maskwright.training import loader, probes, sampler, stream
from maskwright.training.augmentation import CustomAugment
from maskwright.training.options import Options
from maskwright.training.store import PixelStore

IMAGE_BYTES = 40 * 48 * 5
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return blob_set(tmp_path_factory.mktemp("many"), 90)


@pytest.fixture(params=[1000, 64, 5], ids=["resident", "in turns", "in boxes"])
def room(request, monkeypatch):
    monkeypatch.setattr(stream, "POOL_BYTES", request.param * IMAGE_BYTES)
    monkeypatch.setattr(stream, "_JOB_PIXELS", 5000)
    monkeypatch.setattr(sampler, "_MAX_DRAWN_CROPS", 16)


def equal(first, second):
    return all(torch.equal(tensor, getattr(second, name)) for name, tensor in first.tensors().items())


def test_a_batch_depends_on_its_step_and_not_on_the_start_the_shard_or_the_workers(many, room):
    crops = sampler_of(many, Augment(), (16, 16))
    whole = all_crops(crops, 300)
    assert len(whole.pixels.unique(dim=0)) == 300
    assert equal(all_crops(crops, 300, start=270, shard=[1]), whole.map(lambda tensor: tensor[271::2]))
    assert equal(all_crops(crops, 300, workers=2), whole)


def test_a_gpu_cuts_the_same_batches_and_loads_no_source_twice(many, room, request, monkeypatch):
    on_cpu, loaded, arrays = all_crops(sampler_of(many, Augment(), (16, 16)), 300), [], PixelStore.arrays
    monkeypatch.setattr(PixelStore, "arrays", lambda *given, **rest: loaded.append(given[1]) or arrays(*given, **rest))
    cuda = request.getfixturevalue("cuda")
    with cuda.waiting(allowed=False):
        crops = all_crops(sampler_of(many, Augment(), (16, 16), device="cuda"), 300)
    assert crops.pixels.is_cuda
    assert equal(crops.to(CPU), on_cpu)
    assert len(set(loaded)) == len(loaded)


def test_each_decoded_image_gives_many_crops_and_all_images_come_in_time(many, monkeypatch):
    monkeypatch.setattr(stream, "POOL_BYTES", 64 * IMAGE_BYTES)
    loaded, arrays = [], PixelStore.arrays
    monkeypatch.setattr(PixelStore, "arrays", lambda *given, **rest: loaded.append(given[1]) or arrays(*given, **rest))
    assert sum(map(len, sampler_of(many, Augment(), (16, 16)).batches(range(3000)))) > 10 * len(loaded)
    assert len(set(loaded)) > 85


def test_a_short_run_on_very_many_small_images_does_not_open_them_all(many, monkeypatch):
    monkeypatch.setattr(stream, "_MAX_ARRIVALS", 20)
    loaded, arrays = [], PixelStore.arrays
    monkeypatch.setattr(PixelStore, "arrays", lambda *given, **rest: loaded.append(given[1]) or arrays(*given, **rest))
    batches = sampler_of(many, Augment(), (16, 16)).batches(range(4000))
    next(batches)
    assert len(loaded) <= 20
    assert sum(1 for _ in batches) == 3999
    assert 85 < len(loaded) == len(set(loaded))


def test_a_class_of_one_image_in_many_is_shown_as_often_as_if_all_were_resident(tmp_path, monkeypatch):
    for index in range(200):
        save(tmp_path / "images" / f"{index}.png", noise(index, (16, 16)))
        save(tmp_path / "masks" / f"{index}.png", stripes((0, 1) if index else (2,), (16, 16)))

    def share():
        crops = sampler_of(tmp_path, Augment(), (8, 8))
        return np.mean([(batch.labels == 2).any(2).any(1).float().mean() for batch in crops.batches(range(1500))])

    resident = share()
    monkeypatch.setattr(stream, "POOL_BYTES", 64 * 16 * 16 * 5)
    assert share() == pytest.approx(resident, abs=0.03)
    assert resident == pytest.approx(0.5 / 3, abs=0.03)


def test_only_the_labelled_blocks_of_a_sparse_scene_are_loaded(tmp_path):
    mask = np.full((40, 3000), 255, np.uint8)
    mask[10:20, 2500:2520], mask[25:30, 2600:2620] = 0, 1
    save(tmp_path / "images" / "a.png", noise(size=mask.shape))
    save(tmp_path / "masks" / "a.png", mask)
    crops = sampler_of(tmp_path, Augment(warp=0))
    assert crops.stream.areas.sum() == mask.size / 2
    assert (all_crops(crops, 20).labels >= 0).any(2).any(1).all()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_a_tiled_tiff_and_augment_as_one_process_does(tmp_path, monkeypatch, start):
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "0")
    monkeypatch.setattr(stream, "POOL_BYTES", 100_000)
    monkeypatch.setattr(sampler, "_MAX_DRAWN_CROPS", 16)
    monkeypatch.setattr(loader, "DataLoader", partial(loader.DataLoader, multiprocessing_context=start))
    save_tiff(tmp_path / "images" / "a.tif", noise(size=(256, 256)), tiled=True, blockxsize=64, blockysize=64)
    save_tiff(tmp_path / "masks" / "a.tif", stripes(size=(256, 256)))
    crops = sampler_of(tmp_path, Augment(), custom=CustomAugment(noisy, 3))
    assert equal(all_crops(crops, 80, workers=1), all_crops(crops, 80))


def test_a_file_that_breaks_while_workers_stream_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "0")
    monkeypatch.setattr(stream, "POOL_BYTES", 3 * IMAGE_BYTES)
    batches = sampler_of(blob_set(tmp_path, 6, seed=41), Augment()).batches(range(10_000), workers=1)
    next(batches)
    (tmp_path / "images" / "s41n3.png").write_bytes(b"")
    with pytest.raises(MaskwrightError, match=r"s41n3\.png"):
        list(batches)


@pytest.mark.slow
def test_a_streaming_run_that_is_stopped_ends_with_the_same_bits(many, room, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.training.summary._MAX_IMAGES", 8)
    options = {"model": "tiny", "steps": 12, "checkpoint_every": 1, "score": False, "set": {"stages.detail.crop": 16}}
    train(many, out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(many, out=tmp_path / "stopped", sink=stop_at(6), **options)
    resume(tmp_path / "stopped", score=False)
    assert same(weights(tmp_path / "whole"), weights(tmp_path / "stopped"))


def test_the_probe_counts_the_loading_of_a_set_that_streams_unless_workers_hide_it(many, monkeypatch):
    now, load = [0.0], stream.Stream.load
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(stream.Stream, "load", lambda *given: now.append(now.pop() + 1) or load(*given))
    monkeypatch.setattr(kit.Steps, "train", lambda *_, **__: now.append(now.pop() + 0.1))
    monkeypatch.setattr(loader, "usable_cores", lambda: 8)
    catalog = read_catalog(many, DataOptions())
    stage = Stage(name="s", kind="detail", steps=1, batch=8, crop=32, rate=1)

    def step_seconds(workers):
        options = Options(workers=workers)
        speed = probes.MeasuredSpeed(catalog, CPU, "fp32", options, left=lambda: 0, download=lambda _: None)
        return speed.step(ModelSpec(detail=(4,)), stage)

    assert step_seconds(0) == pytest.approx(0.1, rel=0.05)
    monkeypatch.setattr(stream, "POOL_BYTES", 64 * IMAGE_BYTES)  # Then an image arrives in each step.
    assert [step_seconds(workers) for workers in (0, 4, 99)] == pytest.approx([1.1, 1 / 4, 1 / 8], rel=0.05)


@pytest.mark.parametrize(("cores", "processes", "workers"), [(1, 1, 1), (8, 1, 7), (24, 4, 5), (128, 1, 16)])
def test_workers_follow_the_cores_beside_a_gpu(monkeypatch, cores, processes, workers):
    monkeypatch.setattr(loader, "usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert [loader.loader_workers(Options(), torch.device(name)) for name in ("cuda", "cpu")] == [workers, 0]


def test_workers_are_cut_to_what_shared_memory_holds(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(loader, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert loader.fit_workers(2, 28 << 20) == 0
    assert loader.fit_workers(2, 1 << 20) == 2
    assert "--shm-size" in capsys.readouterr().err
