"""Nothing that is measured on the test split reaches a plan or a model."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import blob_set, noise, same, save, stripes, weights
from hypothesis import given, settings
from hypothesis import strategies as st

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.planning.inputs import Machine, NominalSpeed
from maskwright.planning.model_choice import choose_model
from maskwright.planning.planner import make_plan
from maskwright.planning.profile import model_config_of, profile_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.request import Request


def with_test_split(folder, number, side, stripe_width, brightest):
    blob_set(folder / "train", 4)
    for index in range(number):
        save(folder / "test" / "images" / f"t{index}.png", noise(index, (side, side)).clip(max=brightest))
        mask = stripes(np.arange(side // stripe_width) % 3, (side, side))
        save(folder / "test" / "masks" / f"t{index}.png", mask.T.copy())
    return folder


def planned(model, *test_split):
    with tempfile.TemporaryDirectory() as folder:
        catalog = read_catalog(with_test_split(Path(folder), *test_split), DataOptions())
        profile, request = profile_of(catalog), Request(model=model, steps=100)
    machine = Machine(NominalSpeed(100), "fp32", 10**10, 1, predict=None)
    plan = make_plan(profile, choose_model(profile, request, None), request, machine)
    return profile, plan, model_config_of(catalog, plan.model)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.sampled_from(["auto", "tiny", "unet"]),
    st.tuples(st.integers(1, 12), st.integers(48, 200), st.integers(1, 16), st.integers(40, 255)),
)
def test_the_plan_and_the_card_do_not_depend_on_the_test_split(model, test_split):
    assert planned(model, *test_split) == planned(model, 1, 48, 16, 255)


@pytest.mark.slow
def test_a_model_and_its_student_do_not_depend_on_the_test_split(tmp_path):
    for name, test_split in {"thick": (1, 48, 16, 255), "thin": (3, 96, 1, 60)}.items():
        data = with_test_split(tmp_path / name / "data", *test_split)
        maskwright.train(data, out=tmp_path / name / "teacher", model="tiny", steps=2, score=False)
        maskwright.distill(tmp_path / name / "teacher", out=tmp_path / name / "student", steps=2, score=False)
    for run in ("teacher", "student"):
        thick, thin = tmp_path / "thick" / run, tmp_path / "thin" / run
        assert ModelConfig.in_folder(thick / "model") == ModelConfig.in_folder(thin / "model")
        assert same(weights(thick), weights(thin))
