import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, torchrun

from maskwright import kit

pytestmark = pytest.mark.slow


def test_the_kit_in_real_processes_one_without_data(tmp_path):
    processes = 3
    torchrun(processes, Path(__file__).with_name("in_processes.py"), tmp_path)
    assert len(list(tmp_path.glob("passed-*"))) == processes
    alone = kit.ConfusionMatrix(2)
    kit.Checkpoints(tmp_path / "checkpoints").restore({"matrix": alone})
    assert alone.counts.sum() == 128


def test_the_segmentation_example_learns_under_torchrun(tmp_path):
    done = torchrun(2, ROOT / "examples" / "segmentation_loop.py", tmp_path)
    assert float(re.findall(r"miou ([\d.]+)", done.stderr)[-1]) > 0.8


def test_the_classifier_example_learns_with_the_kit_alone():
    run = f"import runpy, sys; runpy.run_path({str(ROOT / 'examples' / 'linear_probe.py')!r}, run_name='__main__')"
    alone = "assert not {'timm', 'segmentation_models_pytorch', 'maskwright.schema'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", f"{run}; {alone}"], capture_output=True, text=True, check=True)
    assert float(re.findall(r"probe accuracy ([\d.]+)", done.stdout)[0]) > 0.8
