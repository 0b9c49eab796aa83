import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from maskwright import MaskwrightError, kit


def network(seed, classes=2):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Linear(4, classes)).eval()


def draws(objects):
    own = torch.rand(1, generator=objects["torch"]).item(), objects["numpy"].random()
    return (*own, random.random(), np.random.rand(), torch.rand(1).item())


def everything(seed):
    model = network(seed)
    objects = {"model": model, "teacher": network(seed + 1), "optimizer": torch.optim.Adam(model.parameters())}
    generators = {"torch": torch.Generator().manual_seed(seed), "numpy": np.random.default_rng(seed)}
    return objects | generators | {"random": kit.RandomState(), "meter": kit.Meter()}


@pytest.mark.slow
def test_every_kind_of_object_comes_back_and_the_file_needs_no_unpickling(tmp_path):
    saved = everything(0)
    saved["model"](torch.ones(2, 3)).sum().backward()
    saved["optimizer"].step()
    saved["meter"].update(np.array([1.5, 2]))
    settings = {"rate": np.float32(0.5), "folder": Path("a/b")}
    path = kit.Checkpoints(tmp_path).save(
        7, {**saved, "epoch": np.int64(2), "settings": settings}, score=np.float64(0.3)
    )
    expected = draws(saved)
    fresh = everything(5)
    restored = kit.restore(path, fresh)
    assert restored.step == 7
    assert restored.best == 0.3
    assert restored.values == {"epoch": 2, "settings": {"rate": 0.5, "folder": str(Path("a/b"))}}
    assert draws(fresh) == expected
    assert fresh["meter"].mean.tolist() == [1.5, 2]
    for name in ("model", "teacher"):
        torch.testing.assert_close(fresh[name].state_dict(), saved[name].state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(fresh["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])
    load = "import sys, torch; [torch.load(path, weights_only=True) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", load, *tmp_path.iterdir()], check=True)


def test_the_best_and_the_last_few_are_kept_across_restarts(tmp_path):
    for step, score in enumerate([0.1, 0.8, 0.5, None, 0.6], 1):
        kit.Checkpoints(tmp_path, keep=2).save(step, {}, score=score)
    assert sorted(os.listdir(tmp_path)) == ["best.pt", "step-00000004.pt", "step-00000005.pt"]
    assert kit.restore(tmp_path / "best.pt", {}).step == 2
    assert kit.Checkpoints(tmp_path).restore({}).best == 0.8


def test_no_path_and_an_empty_folder_are_a_fresh_start(tmp_path):
    assert kit.restore(None, {"model": network(0)}) == kit.Checkpoints(tmp_path).restore({}) == kit.Restored()
    with pytest.raises(MaskwrightError, match="not a file"):
        kit.restore(tmp_path / "typo.pt", {})


def test_a_failed_write_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    checkpoints = kit.Checkpoints(tmp_path, keep=1)
    checkpoints.save(1, {})

    def disk_full(_, stream):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(2, {})
    assert checkpoints.restore({}).step == 1
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"\0\0\x80?" * 4, b"\1" * 16)]
)
def test_a_damaged_checkpoint_is_named_and_never_a_fresh_start(tmp_path, damage):
    checkpoints, lines = kit.Checkpoints(tmp_path), []
    first, second = (checkpoints.save(step, {"model": network(0)}) for step in (1, 2))
    second.write_bytes(damage(second.read_bytes()))
    assert checkpoints.restore({"model": network(1)}, log=lines.append).step == 1
    assert second.name in lines[0]
    first.write_bytes(b"")
    with pytest.raises(MaskwrightError, match="Every checkpoint is damaged"):
        checkpoints.restore({})


@pytest.mark.parametrize("form", ["module.{}", "_orig_mod.{}", "module._orig_mod.{}", "_orig_mod.module.{}", "mid"])
@pytest.mark.parametrize("container", [None, "state_dict"])
def test_wrapper_prefixes_do_not_matter(tmp_path, form, container):
    source, target = network(0), network(1)
    state = {
        k.replace(".", "._orig_mod.", 1) if form == "mid" else form.format(k): v for k, v in source.state_dict().items()
    }
    torch.save({container: state, "epoch": 3} if container else state, tmp_path / "theirs.pt")
    assert not kit.restore(tmp_path / "theirs.pt", {"model": target}).mismatches
    assert torch.equal(source(torch.ones(1, 3)), target(torch.ones(1, 3)))


def test_own_files_have_clean_keys(tmp_path):
    wrapped = nn.DataParallel(network(0))
    path = kit.Checkpoints(tmp_path).save(1, {"model": wrapped})
    assert list(torch.load(path, weights_only=True)["objects"]["model"]) == list(network(0).state_dict())
    assert not kit.restore(path, {"model": wrapped}).mismatches


def test_keys_that_do_not_fit_are_reported_and_no_fit_is_an_error(tmp_path):
    state = {**network(0, classes=5).state_dict(), "extra": torch.ones(1)}
    del state["0.0.bias"]
    torch.save(state, path := tmp_path / "theirs.pt")
    mismatch = kit.restore(path, {"model": network(1)}).mismatches["model"]
    assert mismatch.missing == ("0.0.bias",)
    assert mismatch.unexpected == ("extra",)
    assert mismatch.misshapen == ("1.weight", "1.bias")
    with pytest.raises(MaskwrightError, match="does not fit"):
        kit.restore(path, {"model": network(1)}, strict=True)
    torch.save({"other.weight": torch.ones(1)}, path)
    with pytest.raises(MaskwrightError, match="does not fit"):
        kit.restore(path, {"model": network(1)})


def test_a_file_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(MaskwrightError, match="could run code"):
        kit.restore(tmp_path / "trap.pt", {"model": network(0)})
    assert not (tmp_path / "ran").exists()


def test_a_rolled_back_run_goes_on_from_its_own_steps(tmp_path):
    checkpoints = kit.Checkpoints(tmp_path)
    for step in (10, 100, 20):
        checkpoints.save(step, {"epoch": step})
    assert checkpoints.restore({"epoch": 0}).values == {"epoch": 20}


def test_a_step_schedule_goes_on_after_a_restore(tmp_path):
    optimizer = torch.optim.SGD(network(0).parameters(), 1.0)
    state = {"schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])}
    kit.restore(kit.Checkpoints(tmp_path).save(0, state), state)
    assert list(state["schedule"].milestones.elements()) == [1]
