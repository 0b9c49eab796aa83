"""Files of a few bytes that would take gigabytes, for `serve` and for `predict`."""

import gzip
import struct
import tracemalloc
import zlib

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from helpers import ROOT, cli
from starlette.testclient import TestClient
from volume_files import save_nifti

from maskwright.apps.serve.answers import Answerer
from maskwright.apps.serve.app import make_app
from maskwright.inference.model import ModelOptions, open_model
from maskwright.io.opening import open_raster

OF_VOLUMES = ROOT / "tests/promises/format2/volumes/model"


def coarse_voxels(folder):
    return save_nifti(folder / "a.nii.gz", np.zeros((32, 32, 32), np.uint8), np.diag([30, 30, 30, 1]))


def one_huge_tile(folder):
    tiles, options = iter([zlib.compress(bytes(1000))]), {"compression": "zlib", "tile": (24_576, 24_576)}
    tifffile.imwrite(folder / "a.tif", tiles, shape=(64, 64, 3), dtype=np.uint8, **options)
    return folder / "a.tif"


def with_header(folder, shape, offset, rest=b""):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.uint8)
    header.set_data_offset(offset)
    (folder / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + rest))
    return folder / "a.nii.gz"


def huge_extension(folder):
    return with_header(folder, (8, 8, 8), 1 << 30, struct.pack("<4B2i", 1, 0, 0, 0, (1 << 30) - 352, 6))


def huge_slice(folder):
    return with_header(folder, (30_000, 30_000, 1), 352)


def uploaded(model, path):
    app = make_app(Answerer(open_model(model, torch.device("cpu"), ModelOptions()).predictor), None)
    return TestClient(app, "http://127.0.0.1").post("/predict", files={"image": (path.name, path.read_bytes())})


@pytest.mark.parametrize(
    ("make", "cause"), [(coarse_voxels, "--spacing"), (one_huge_tile, "tiles of 24576"), (huge_extension, "extensions")]
)
def test_both_refuse_it_unread(trained, tmp_path, capsys, make, cause):
    path = make(tmp_path)
    model = trained[1] if path.suffix == ".tif" else OF_VOLUMES
    answer = uploaded(model, path)
    assert (answer.status_code, cause in answer.json()["detail"]) == (413, True)
    tracemalloc.start()
    code, _, said = cli(capsys, "predict", model, path, "--out", tmp_path / "out")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (code, cause in said, peak < 100e6) == (2, True, True)


def test_the_servers_limit_holds_before_anything_is_decoded_or_resampled(trained, tmp_path, monkeypatch):
    assert uploaded(trained[1], huge_slice(tmp_path)).status_code == 413
    monkeypatch.setattr("maskwright.support.memory.MAX_UPLOAD_PIXELS", 5000)
    coarse = save_nifti(tmp_path / "b.nii.gz", np.zeros((16, 16, 16), np.uint8), np.diag([4, 4, 4, 1]))
    assert "once it is resampled" in uploaded(OF_VOLUMES, coarse).json()["detail"]


def test_an_extension_that_overstates_its_size_is_not_read(tmp_path):
    extension = struct.pack("<4B2i", 1, 0, 0, 0, 1 << 30, 6) + bytes(8)
    with open_raster(with_header(tmp_path, (2, 2, 2), 368, extension + bytes(range(8)))) as volume:
        assert sorted(volume.read().ravel()) == list(range(8))
