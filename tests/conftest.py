import gc
import multiprocessing
import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run side by side.
if "MASKWRIGHT_TEST_START_METHOD" in os.environ:  # As on macOS and Windows, with `spawn`.
    multiprocessing.set_start_method(os.environ["MASKWRIGHT_TEST_START_METHOD"], force=True)
gc.set_threshold(100_000)  # With so many modules loaded, each full collection is slow.
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MASKWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MASKWRIGHT_TEST_DATA")
    if not folder:
        pytest.skip("MASKWRIGHT_TEST_DATA does not name the folder of real data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small data set with splits, and a finished run of the tiny model on it."""
    from helpers import blob_set

    import maskwright

    folder = tmp_path_factory.mktemp("trained")
    for seed, (split, number) in enumerate({"train": 6, "val": 2, "test": 3}.items()):
        blob_set(folder / "data" / split, number, seed=seed, values=(0, 3, 7))
    maskwright.train(folder / "data", out=folder / "run", model="tiny", steps=60)
    return folder / "data", folder / "run"


@pytest.fixture
def card(trained):
    """Of the trained run's model."""
    from maskwright.schema.card import Card

    return Card.in_folder(trained[1] / "model")
