"""Seeds, logs, the monitor and the timer."""

import json
import random
import time
from argparse import Namespace
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, Dataset

from maskwright import kit


class Draws(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, _):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


def test_a_seed_repeats_every_generator_and_workers_differ():
    def epochs():
        kit.seed_everything(3)
        loader = DataLoader(Draws(), num_workers=2, worker_init_fn=kit.seed_worker, multiprocessing_context="fork")
        return torch.cat([Draws()[0][None], *loader, *loader])

    first = epochs()
    assert torch.equal(first, epochs())
    assert first.unique().numel() == first.numel()


def test_deterministic_mode_refuses_an_operation_that_is_not(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    try:
        kit.seed_everything(0, deterministic=True)
        assert not torch.backends.cudnn.benchmark
        with pytest.raises(RuntimeError, match="deterministic"):
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)


def test_logs_reach_every_place_at_the_interval(tmp_path, capsys):
    seen = []
    with kit.Logger(tmp_path, every=2, settings={"rate": 0.1}, sinks=[lambda *call: seen.append(call)]) as logger:
        logger.log(1, {"loss": torch.ones((), device="meta")})
        logger.log(2, {"loss": torch.tensor(0.5)})
        logger.log(3, {"loss": float("nan")}, force=True)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert lines == [{"step": 2, "loss": 0.5}, {"step": 3, "loss": None}]
    assert seen[0] == (2, {"loss": 0.5})
    assert all(
        text in (tmp_path / "log.txt").read_text()
        for text in ("Command:", torch.__version__, '"rate": 0.1', "loss 0.5")
    )
    assert "loss 0.5" in capsys.readouterr().err
    assert EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")[0].value == 0.5


def test_a_resumed_log_repeats_no_step(tmp_path):
    for start, end in ((0, 4), (2, 5)):
        with kit.Logger(tmp_path, resume_from=start, tensorboard=False) as logger:
            for step in range(start + 1, end + 1):
                logger.log(step, {"loss": 1})
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_jobs_that_start_together_get_their_own_folders(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: kit.make_run_folder(tmp_path / "runs", "a"), range(16)))) == 16


def test_the_monitor_samples_in_the_background():
    with kit.SystemMonitor(interval=0.01) as monitor:
        first = monitor.latest
        for _ in range(500):
            if monitor.latest is not first:
                break
            time.sleep(0.01)
    assert monitor.latest is not first
    assert 0 < monitor.latest["ram_percent"] < 100


def test_the_timer_leaves_out_warm_up(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 100, 0, 1, 0, 2, 0, 6]).__next__)
    lines = []
    timer = kit.Timer("load", warmup=1, log=lines.append)
    for _ in range(3):
        with timer:
            pass
    timer.start().stop()
    with kit.Timer(enabled=False) as off:
        pass
    monkeypatch.undo()
    assert timer.times == [1, 2, 6]
    assert timer.mean == 3
    assert timer.percentile(50) == 2
    assert off.times == []
    assert lines == ["load: 1.00 s", "load: 2.00 s", "load: 6.00 s"]


def test_the_timer_waits_for_cuda_events_only_when_read(monkeypatch):
    waits = []

    class Event:
        def __init__(self, enable_timing):
            self.record = lambda stream: None
            self.query = lambda: False
            self.synchronize = lambda: waits.append(self)
            self.elapsed_time = lambda end: 250.0

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    timer = kit.Timer(device="cuda")
    for _ in range(3):
        timer.start().stop()
    assert not waits
    assert timer.times == [0.25] * 3


@pytest.mark.parametrize("kind", [dict, Namespace, make_dataclass("Settings", ["lr"]), namedtuple("Settings", "lr")])
def test_settings_are_logged_from_arguments_and_dataclasses(tmp_path, kind):
    kit.Logger(tmp_path, settings=kind(lr=0.5), tensorboard=False).close()
    assert 'Settings: {"lr": 0.5}' in (tmp_path / "log.txt").read_text()
