"""Several processes: the same counts and weights on each, and a quick end when one fails."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, blob_set, torchrun, weights
from PIL import Image
from safetensors.torch import load_file

import maskwright
from maskwright import MaskwrightError
from maskwright.errors import ProcessFailed

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tests" / "training" / "distributed" / "in_processes.py"


def test_three_processes_agree_with_one_on_two_images_and_unfreeze_alike(trained, tmp_path):
    data, run = trained
    blob_set(tmp_path / "data", 6)
    torchrun(3, SCRIPT, "agree", run, tmp_path)
    alone = maskwright.evaluate(run, split="val")
    assert (tmp_path / "scores.json").read_text() == alone.model_dump_json()
    for path in maskwright.predict(run, data / "test" / "images", out=tmp_path / "alone").masks:
        np.testing.assert_array_equal(Image.open(path), Image.open(tmp_path / "masks" / path.name))
    key = "encoder.vit.blocks.0.mlp.fc1.weight"
    assert not weights(tmp_path / "run")[key].equal(load_file(tmp_path / "before.safetensors")[key])


@pytest.mark.lowest
def test_the_processes_option_scores_like_one_process(trained):
    assert maskwright.evaluate(trained[1], processes=2) == maskwright.evaluate(trained[1])


def test_when_one_process_fails_all_end_with_its_cause(trained, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    from in_processes import failing_loss

    with pytest.raises(ProcessFailed, match=r"Process 1 failed.*the second is unwell"):
        maskwright.train(trained[0], out=tmp_path, model="tiny", steps=5, loss=failing_loss, processes=2)


def test_without_a_common_launcher_the_others_name_the_first_cause_too(trained, tmp_path):
    from maskwright.training.distributed.launcher import LAUNCHED, _environment

    shared = {key: value for key, value in _environment(2).items() if key != LAUNCHED}
    command = [sys.executable, SCRIPT, "fail", trained[0], tmp_path]
    jobs = [subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=-1, text=True) for rank in "01"]
    said = [job.communicate(timeout=120)[1] for job in jobs]
    assert all(job.returncode for job in jobs)
    assert "Process 1 failed first: ValueError('the second is unwell')" in said[0]


def test_what_cannot_reach_other_processes_is_refused(trained, tmp_path, monkeypatch):
    with pytest.raises(MaskwrightError, match="torchrun"):
        maskwright.train(trained[0], out=tmp_path, steps=1, sink=lambda *_: None, processes=2)
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "2")
    with pytest.raises(MaskwrightError, match="Leave out --processes"):
        maskwright.evaluate(trained[1], processes=2)
