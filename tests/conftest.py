import gc
import hashlib
import multiprocessing
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from sharing import NAMES, shared_fixture

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run side by side.
if "MASKWRIGHT_TEST_START_METHOD" in os.environ:  # As on macOS and Windows, with `spawn`.
    multiprocessing.set_start_method(os.environ["MASKWRIGHT_TEST_START_METHOD"], force=True)
gc.set_threshold(100_000)  # With so many modules loaded, each full collection is slow.
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """Of all the workers that run side by side."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def _without_waiting(common_folder):
    """No test cuts the power, or needs more than a rough throughput. Processes that a test starts do both in full."""
    os.environ["MASKWRIGHT_CACHE"] = str(common_folder / "cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr("maskwright.inference.predictor._ENOUGH_SECONDS", 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def _tracing_each_model_once(common_folder):
    """Several tests export the same weights, and tracing them takes seconds."""
    from maskwright.inference import onnx_export

    trace = onnx_export._trace

    def once(model):
        import onnx

        digest = hashlib.sha256(model.config.model_dump_json().encode())
        for tensor in model.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        file = common_folder / f"{digest.hexdigest()}.onnx"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                onnx.save(trace(model), file)
        return onnx.load(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_export, "_trace", once)
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MASKWRIGHT_TEST_DATA")
    if not folder:
        pytest.skip("MASKWRIGHT_TEST_DATA does not name the folder of real data sets")
    return Path(folder)


@shared_fixture
def trained(folder):
    """A small data set with splits, and a finished run of the tiny model on it."""
    from helpers import blob_set

    import maskwright

    for seed, (split, number) in enumerate({"train": 6, "val": 2, "test": 3}.items()):
        blob_set(folder / "data" / split, number, seed=seed, values=(0, 3, 7))
    maskwright.train(folder / "data", out=folder / "run", model="tiny", steps=60)
    return folder / "data", folder / "run"


@pytest.fixture
def config(trained):
    """Of the trained run's model."""
    from maskwright.schema.model_config import ModelConfig

    return ModelConfig.in_folder(trained[1] / "model")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs a shared model beyond `trained` is slow. Those come first, so that the workers end together."""
    for item in items:
        if (NAMES - {"trained"}) & set(item.fixturenames):
            item.add_marker("slow")
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    gc.freeze()  # So that no later collection goes through all that was imported.


@pytest.fixture
def noted(tmp_path):
    """The notes of a reader that a test calls by itself."""
    from maskwright.data import notes

    with notes.collecting(tmp_path) as collected:
        yield collected


@pytest.fixture
def pretend(monkeypatch):
    """Call it with `cuda` or `mps`. From then on there is such a device, on which no training step may wait."""
    from pretend_device import PretendDevice

    from maskwright.training.checkpoints import TrainingState
    from maskwright.training.graphs import GraphedSteps
    from maskwright.training.loop import Loop

    def start(kind):
        device = stack.enter_context(PretendDevice(kind).installed(monkeypatch))
        monkeypatch.setattr(Loop, "_take_steps", device.waiting(allowed=False)(Loop._take_steps))
        between_steps = (Loop, "_validate"), (Loop, "_checkpoint"), (TrainingState, "mean_loss")
        for holder, name in (*between_steps, (GraphedSteps, "_record")):
            monkeypatch.setattr(holder, name, device.waiting(allowed=True)(getattr(holder, name)))
        return device

    with ExitStack() as stack:
        yield start


@pytest.fixture
def cuda(pretend):
    return pretend("cuda")
