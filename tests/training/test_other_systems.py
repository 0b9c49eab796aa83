"""CUDA, Apple's GPUs and Windows, as far as mocks can stand in for them."""

import json
import os
import signal
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exports import untrained
from helpers import blobs, cli, save
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import maskwright
from maskwright import MaskwrightError, kit
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import PaintFolder
from maskwright.kit import devices, processes
from maskwright.models import backends
from maskwright.models.networks.resizing import features_at, pool_by_products
from maskwright.models.segmenter import Segmenter, place
from maskwright.schema.painting import Painting
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.files import below_common_folder
from maskwright.support.signals import StopRequest
from maskwright.training import interruptions, probes
from maskwright.training.distributed import launcher

CUDA, MPS = torch.device("cuda"), torch.device("mps")


def test_the_device_and_the_precision_are_printed_and_stored(trained, tmp_path, capsys):
    _, result, said = cli(capsys, "train", trained[0], "--out", tmp_path, "--model", "tiny", "--steps", 1)
    plan = result["plan"]
    assert "CPU core" in plan["device"]
    assert all(text in said for text in (f"Plan, for {plan['device']}", plan["precision"]))
    assert plan["device"] in (tmp_path / "plan.json").read_text()
    assert f"on {plan['device']}, in float32" in cli(capsys, "evaluate", tmp_path, "--precision", "fp32")[2]


@pytest.mark.parametrize(("build", "cause"), [(None, "built without CUDA"), ("13.0", "needs CUDA 13.0")])
def test_a_gpu_that_cannot_be_used_is_named(monkeypatch, capsys, build, cause):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(devices, "_gpu_and_driver", lambda: "RTX 3060, driver 470.57")
    assert devices.find_device("auto").type == "cpu"
    said = capsys.readouterr().err
    assert all(text in said for text in ("warning", "RTX 3060, driver 470.57", cause))
    with pytest.raises(MaskwrightError, match=cause):
        devices.find_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.find_device("auto")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("built", "capability", "age"),
    [
        (["sm_75", "sm_90a"], (6, 1), "old"),
        (["sm_75", "sm_90"], (12, 0), "new"),
        (["sm_90a", "compute_90a", "sm_100"], (12, 0), "new"),
        (["sm_75", "sm_90", "compute_90"], (12, 0), None),
        (["sm_75", "sm_86", "sm_90"], (8, 9), None),
        (["gfx90a"], (9, 0), None),
    ],
)
def test_a_gpu_that_no_kernel_runs_on_is_passed_over(monkeypatch, capsys, built, capability, age):
    facts = {"is_available": True, "get_arch_list": built, "get_device_capability": capability, "device_count": 1}
    for name, value in (facts | {"get_device_name": "This one", "set_device": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert devices.find_device("auto").type == ("cpu" if age else "cuda")
    assert (f"(This one), but this PyTorch has no kernels for one so {age}" in capsys.readouterr().err) == bool(age)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        self.seen.append((function.__name__, arguments))
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", ["tiny", "dinov2-small", "compact", "pspnet", "upernet"])
def test_on_mps_nothing_is_channels_last_or_pooled_unevenly(name, monkeypatch):
    """The CPU stands in, and is called `mps` wherever a layout is chosen."""
    for module in [module for key, module in sys.modules.items() if key.startswith("maskwright")]:
        if hasattr(module, "takes_channels_last"):
            monkeypatch.setattr(module, "takes_channels_last", lambda _, real=backends.takes_channels_last: real(MPS))
    move = Segmenter.to
    monkeypatch.setattr(Segmenter, "to", lambda model, _, **options: move(model, "cpu", **options))
    model = place(untrained(name), MPS).train()
    with Operations() as operations:
        model(torch.zeros(2, 70, 45, 3).permute(0, 3, 1, 2))
    maps = [given[0] for called, given in operations.seen if called.startswith(("convolution", "native_batch_norm"))]
    assert maps
    assert all(given.is_contiguous() for given in maps)
    assert not [called for called, _ in operations.seen if "adaptive" in called]


def test_pooling_by_products_equals_torchs():
    pool, maps = nn.Sequential(nn.AdaptiveAvgPool2d(3)), torch.randn(2, 4, 7, 11)
    expected = pool(maps)
    pool_by_products(pool)
    torch.testing.assert_close(pool(maps), expected)


def test_points_are_sampled_as_with_a_border_but_without_asking_for_one():
    level, every_pixel = torch.randn(1, 4, 5, 7), torch.ones(20, 35).nonzero()
    expected = F.interpolate(level, (20, 35), mode="bilinear")[0].flatten(1).T.half()
    with Operations() as operations:
        torch.testing.assert_close(features_at(level, every_pixel, (20, 35)), expected, atol=2e-3, rtol=2e-3)
    assert [given[3] for called, given in operations.seen if "grid_sampler" in called] == [0]


def test_without_nccl_gpus_work_together_through_gloo(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    assert processes._backend(CUDA) == "gloo"
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert "nccl" in processes._backend(CUDA)


def test_on_windows_ctrl_c_is_not_sent_on_and_no_worker_reads_its_input(monkeypatch):
    started = []

    class Child:
        def __init__(self, _, stdin, env):
            started.append((stdin, env["USE_LIBUV"]))

        def send_signal(self, number):
            raise ValueError(f"Unsupported signal: {number}")

        def poll(self):
            return 1

        kill = wait = poll

    def wait(_):
        os.kill(os.getpid(), signal.SIGINT)
        return [1, 1]

    monkeypatch.setattr(launcher, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    monkeypatch.setattr(launcher.subprocess, "Popen", Child)
    monkeypatch.setattr(launcher, "_wait", wait)
    with pytest.raises(KeyboardInterrupt):
        maskwright.evaluate("run", processes=2)
    assert started == [(launcher.subprocess.DEVNULL, "0")] * 2


def test_a_cache_file_that_is_mapped_and_so_locked_stops_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "3e-5")
    cache, array = ArrayCache(), np.arange(1000)
    held, *others = map(cache_key, range(7))
    cache.put(held, array)

    def unless_held(action):
        def guarded(*paths, **options):
            if held in str(paths[-1]):
                raise PermissionError(13, "The process cannot access the file", str(paths[-1]))
            return action(*paths, **options)

        return guarded

    monkeypatch.setattr(os, "replace", unless_held(os.replace))
    monkeypatch.setattr(Path, "unlink", unless_held(Path.unlink))
    for key in (held, *others):
        cache.put(key, array)
    assert np.array_equal(cache.get(others[-1]), array)
    assert cache.get(others[0]) is None
    assert not capsys.readouterr().err


def test_processes_vote_on_stopping_twice_a_second_and_not_at_each_step(monkeypatch):
    now, votes, request = [0.0], [], StopRequest()
    monkeypatch.setattr(interruptions, "monotonic", lambda: now[0])
    monkeypatch.setattr(kit, "world_size", lambda: 8)
    monkeypatch.setattr(kit, "gather", lambda value: votes.append(now[0]) or [value])
    vote = interruptions.StopVote(request)
    while not vote.after_step():
        now[0] += 0.01
        request.number = signal.SIGTERM if now[0] > 10 else 0
    assert len(votes) < 30
    assert 10 < now[0] < 10.55


def test_float32_switches_tf32_off_and_gives_the_caller_its_settings_back():
    cudnn = torch.backends.cudnn
    assert cudnn.allow_tf32
    with backends.training_kernels(CUDA, "fp32", deterministic=False):
        assert not cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
    assert cudnn.allow_tf32
    with backends.training_kernels(CUDA, "bf16", deterministic=False):
        assert cudnn.allow_tf32


def test_the_probe_runs_on_the_kernels_and_cublas_setting_of_a_deterministic_run(trained, monkeypatch):
    seen = set()

    def probe(*_):
        seen.add((os.environ.get("CUBLAS_WORKSPACE_CONFIG"), torch.are_deterministic_algorithms_enabled()))
        return 0.1

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    monkeypatch.setattr(probes.MeasuredSpeed, "step", probe)
    maskwright.train(trained[0], model="tiny", time=60, deterministic=True, dry_run=True)
    assert seen == {(":4096:8", True)}
    assert not torch.are_deterministic_algorithms_enabled()


def test_on_windows_images_and_results_can_lie_on_two_drives(trained, tmp_path, monkeypatch):
    image, relpath = save(tmp_path / "D" / "a.png", blobs(0)[0]), os.path.relpath

    def on_two_drives(path, start=os.curdir):
        if Path(path).is_relative_to(image.parent) != Path(start).is_relative_to(image.parent):
            raise ValueError("path is on mount 'D:', start on mount 'C:'")
        return relpath(path, start)

    monkeypatch.setattr(os.path, "relpath", on_two_drives)
    maskwright.predict(trained[1], image, out=tmp_path / "C/masks", format="labelme")
    assert json.loads((tmp_path / "C/masks/labelme/a.json").read_text())["imagePath"] == image.as_posix()
    store, copy = Store(PaintFolder(tmp_path / "C/painted"), Gallery(image.parent)), PaintFolder(tmp_path / "C/copy")
    store.copy_to(copy)
    assert store.folder.images(store.painting) == copy.images(Painting.load(copy.painting)) == image.parent

    paths = [PureWindowsPath(name) for name in ("C:/a/1.png", "D:/a/1.png")]
    assert below_common_folder(paths) == [Path("C/a/1.png"), Path("D/a/1.png")]
