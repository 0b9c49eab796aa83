"""Importing torch takes longer than all else that these commands do with a small image."""

import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "promises" / "format1"
PROGRAM = """
import sys
import maskwright

stored, out = sys.argv[1:]
model, test = f"{stored}/model.onnx", f"{stored}/data/test"
masks = maskwright.predict(model, f"{test}/images", out=out).masks
assert maskwright.score(out, test).miou == maskwright.evaluate(model, test).miou > 0.8
maskwright.predict(model, f"{test}/images", out=f"{out}-all", objects=True, confidence=True, threshold=0.6, tta=True)
maskwright.evaluate(model, test, boundaries=True, min_size=5)
assert maskwright.load(model).probabilities(f"{test}/images/{masks[0].name}").sum(2).min() > 0.999
maskwright.serve
assert "torch" not in sys.modules
"""


@pytest.mark.lowest
def test_score_and_onnx_files_import_no_torch(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, STORED, tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_imports_not_even_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "maskwright", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert ("maskwright.cli" in imported, "numpy" in imported) == (True, False)
