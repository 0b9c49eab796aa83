"""The recipes of docs/kit.md beside other frameworks, on two processes and a set that they cannot share evenly."""

import re

import pytest
from helpers import ROOT, torchrun, write

START = """
import os
from maskwright import kit

os.chdir(os.path.dirname(__file__))
os.environ["ACCELERATE_USE_CPU"] = "1"
counted, compute = [], kit.ConfusionMatrix.compute
kit.ConfusionMatrix.compute = lambda matrix: counted.append(compute(matrix)) or counted[-1]
"""
CHECK = """
assert kit.world_size() == 2 and len(data) % 2
assert counted.pop().target_area.tolist() == masks.flatten().bincount().tolist()
counted.clear()
"""
END = """
torch.distributed.barrier()
torch.distributed.destroy_process_group()  # Gloo's threads can abort a process that exits under them.
"""


@pytest.mark.slow
def test_each_recipe_counts_every_pixel_once_on_two_processes(tmp_path):
    section = (ROOT / "docs/kit.md").read_text().partition("## Beside Lightning")[2]
    common, *recipes = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    assert len(recipes) == 3
    recipes[0] = recipes[0].replace("Trainer(", "Trainer(accelerator='cpu', devices=2, strategy='ddp', ")
    torchrun(2, write(tmp_path / "recipes.py", START + common + "".join(recipe + CHECK for recipe in recipes) + END))
