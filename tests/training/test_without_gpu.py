"""Micro-batches, kernel tuning, `--profile` and `--compile`, as far as they can be checked without a GPU."""

import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exports import untrained

from maskwright import train
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import target_of
from maskwright.schema.plan import Stage
from maskwright.training.batch import Batch
from maskwright.training.sampler import CropSampler
from maskwright.training.step import fit_micro_batch, make_objective, micro_batch_size, micro_batches

pytestmark = pytest.mark.slow

STAGE = Stage(name="s", kind="whole", steps=1, batch=2, crop=32, rate=1e-3, encoder_rate=1e-4, balance=0.3)


def batch(size=2, side=32):
    pixels = torch.zeros(size, 3, side, side, dtype=torch.uint8)
    return Batch(pixels=pixels, labels=torch.zeros(size, side, side, dtype=torch.int16))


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


def test_the_profile_says_whether_loading_is_the_bottleneck(trained, tmp_path, capsys, monkeypatch):
    make, options = CropSampler._cut, {"model": "tiny", "steps": 3, "score": False, "profile": True}
    monkeypatch.setattr(CropSampler, "_cut", lambda *given: time.sleep(0.5) or make(*given))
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
