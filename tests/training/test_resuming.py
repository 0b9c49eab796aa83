"""Kills, signals, full disks and second writers."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import faults
import pytest
import torch
from helpers import blob_set, cli, logged, same, save, stop_at, stripes, weights, write
from sharing import shared_fixture
from torch import nn

from maskwright import MaskwrightError, kit, resume, train
from maskwright.schema.plan import ModelSpec, Plan
from maskwright.support import lock
from maskwright.training.validation import Validator

pytestmark = pytest.mark.slow

TINY = {"model": "tiny", "steps": 12, "checkpoint_every": 2, "score": False, "set": {"stages.detail.batch": 2}}


@shared_fixture
def unbroken(folder):
    train(blob_set(folder / "data", 6), out=folder / "run", **TINY)
    return folder / "data", folder / "run"


@pytest.fixture
def broken(unbroken, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(unbroken[0], out=tmp_path / "run", sink=stop_at(7), **TINY)
    return tmp_path / "run"


def assert_ends_alike(run, reference):
    assert same(weights(run), weights(reference))
    assert faults.logged(run) == faults.logged(reference)


def test_a_killed_run_with_loader_workers_ends_bit_identical(unbroken, tmp_path):
    plan = faults.PLAN.override({"model.blocks": 3})
    assert faults.check(unbroken[0], tmp_path, 1, 2, "--workers", 2, plan=plan).total() == 2


def test_a_killed_run_on_three_processes_ends_bit_identical(unbroken, tmp_path):
    stages = tuple(stage for stage in faults.PLAN.stages if stage.kind == "detail")
    plan = faults.PLAN.replace(model=ModelSpec(detail=(8, 16)), stages=stages)
    assert faults.check(unbroken[0], tmp_path, 1, 1, "--processes", 3, "--workers", 0, plan=plan, seed=7).total() == 1


@pytest.mark.lowest
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_at_the_next_step(unbroken, tmp_path, number):
    before = signal.getsignal(number)
    with pytest.raises((KeyboardInterrupt, SystemExit)) as caught:
        train(unbroken[0], out=tmp_path, sink=lambda step, _: step == 3 and os.kill(os.getpid(), number), **TINY)
    assert getattr(caught.value, "code", 130) == 128 + number
    assert signal.getsignal(number) == before
    assert resume(tmp_path, score=False).resumed_from == 3
    assert_ends_alike(tmp_path, unbroken[1])


def test_a_signal_to_a_whole_job_saves_and_the_run_goes_on_with_fewer_processes(unbroken, tmp_path):
    run, flags = tmp_path / "run", ["--model", "tiny", "--steps", 50, "--processes", 2, "--workers", 1, "--json"]
    job = faults.start("train", unbroken[0], "--out", run, *flags)
    faults.wait_for_step(job, run, 2)
    os.killpg(job.pid, signal.SIGTERM)
    printed, said = job.communicate(timeout=120)
    assert job.returncode == 143, said
    assert "Traceback" not in said, said
    assert "error" in json.loads(printed), said
    stopped = logged(run)[-1]["step"]
    assert resume(run, score=False).resumed_from == stopped < 50
    alone = train(unbroken[0], out=tmp_path / "alone", **TINY | {"steps": 50})
    assert [row["rate"] for row in logged(run)] == [row["rate"] for row in logged(alone.run)]


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(unbroken, broken, capsys):
    newest = kit.Checkpoints(broken / "checkpoints").paths()[-1]
    os.truncate(newest, newest.stat().st_size // 2)
    code, result, said = cli(capsys, "resume", broken, "--no-score")
    assert code == 0
    assert result["resumed_from"] == 4
    assert newest.name in said
    assert_ends_alike(broken, unbroken[1])


def test_a_full_disk_fails_and_loses_nothing(unbroken, broken, capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        code, result, _ = cli(capsys, "resume", broken)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1
    assert os.strerror(errno.EFBIG) in result["error"]
    assert "checkpoints" in result["error"]
    assert resume(broken, score=False).resumed_from == 6
    assert_ends_alike(broken, unbroken[1])


def test_two_commands_cannot_write_one_run(unbroken, broken, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE", 0)
    program = "import sys, pathlib, maskwright.support.lock as m\nwith m.locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program, broken], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        for second in (lambda: resume(broken), lambda: train(unbroken[0], out=broken, overwrite=True, **TINY)):
            with pytest.raises(MaskwrightError, match="in use by another command"):
                second()
        holder.kill()
    assert resume(broken, score=False).resumed_from == 6


def test_moved_data_goes_on_and_changed_data_is_refused(unbroken, broken, tmp_path):
    changed = shutil.copytree(unbroken[0], tmp_path / "changed")
    save(changed / "masks" / "s0n2.png", stripes(size=(40, 48)))
    with pytest.raises(MaskwrightError, match="changed: images/s0n2"):
        resume(broken, changed)
    write(shutil.copytree(unbroken[0], tmp_path / "renamed") / "classes.txt", "a\nc\nb")
    with pytest.raises(MaskwrightError, match="the classes"):
        resume(broken, tmp_path / "renamed")
    scores = resume(broken, shutil.copytree(unbroken[0], tmp_path / "moved")).scores
    assert_ends_alike(broken, unbroken[1])
    assert resume(broken).scores == scores
    assert resume(broken).resumed_from == 12


def test_the_best_score_outlives_a_resume(unbroken, tmp_path, monkeypatch):
    scripted = iter([0.8, 0.5, 0.6, 0.4])
    monkeypatch.setattr(Validator, "score", lambda *_, **__: next(scripted))
    with pytest.raises(KeyboardInterrupt):
        train(unbroken[0], out=tmp_path, sink=stop_at(5), **TINY | {"set": TINY["set"] | {"validations": 4}})
    best = (tmp_path / "checkpoints" / "best.pt").read_bytes()
    resume(tmp_path, score=False)
    assert (tmp_path / "checkpoints" / "best.pt").read_bytes() == best
    assert [row["val_miou"] for row in logged(tmp_path) if "val_miou" in row] == [0.8, 0.5, 0.6, 0.4]


class Hungry(nn.Conv2d):
    """Has memory for two crops."""

    def forward(self, pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(pixels)


def test_out_of_memory_advises_a_micro_batch_that_gives_the_same_gradients(unbroken, tmp_path):
    options = {"steps": 3, "score": False, "set": {"stages.whole.dice": 0}}
    hungry, fed = Hungry(3, 3, 1), nn.Conv2d(3, 3, 1)
    fed.load_state_dict(hungry.state_dict())
    with pytest.raises(MaskwrightError, match=r"Out of memory.*--micro-batch"):
        train(unbroken[0], out=tmp_path / "a", model=hungry, **options)
    resume(tmp_path / "a", module=Hungry(3, 3, 1), micro_batch=2, score=False)
    train(unbroken[0], out=tmp_path / "b", model=fed, **options)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_a_run_that_diverges_leaves_weights_to_start_from(unbroken, tmp_path):
    calls = iter(range(99))

    def loss(logits, target):
        return kit.cross_entropy(logits, target, ignore_index=-1) * (torch.nan if next(calls) == 5 else 1)

    with pytest.raises(MaskwrightError, match=r"not finite at step 6.*--init"):
        train(unbroken[0], out=tmp_path / "a", loss=loss, **TINY)
    with pytest.raises(MaskwrightError, match="loss= was your own"):
        resume(tmp_path / "a")
    train(unbroken[0], out=tmp_path / "b", init=tmp_path / "a", **TINY)
    assert all(value.isfinite().all() for value in weights(tmp_path / "b").values())


@pytest.mark.skipif(sys.platform != "linux", reason="needs the proportional set size")
def test_memory_and_open_files_level_off(tmp_path):
    """In a process of its own, since forked workers slowly copy whatever earlier tests have left in this one."""
    program = "import pathlib, sys, soak; print([*map(list, soak.soak(pathlib.Path(sys.argv[1]), 30, 400).values())])"
    beside_soak = os.path.dirname(faults.__file__)
    readings = json.loads(subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=beside_soak))
    (early, early_files), (late, late_files) = readings[20], readings[-3]
    assert late < early + 40
    assert late_files < early_files + 12


def test_a_plan_edited_during_the_run_is_refused_by_name(broken):
    Plan.load(broken / "plan.json").override({"stages.detail.weight_decay": 0.9}).save(broken / "plan.json")
    with pytest.raises(MaskwrightError, match=r"edited during the run: stages.detail.weight_decay, "):
        resume(broken)
