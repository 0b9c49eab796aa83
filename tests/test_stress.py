"""Faults of files, pipes and processes. benchmarks/memory.py measures what many classes and bands take."""

import base64
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc
import zlib
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, blob_set, blobs, cli, noise, same, save, save_tiff, stop_at, stripes, torchrun, weights, write
from PIL import Image

import maskwright
from maskwright import MaskwrightError
from maskwright.data import listing
from maskwright.io.gdal import GdalRaster
from maskwright.schema import window
from maskwright.support.cache import ArrayCache
from maskwright.support.files import atomic, check_new_file

QUICK = {"model": "tiny", "steps": 4}


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "run")


@pytest.mark.slow
def test_no_read_and_no_tile_grows_with_the_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(window, "_MAX_VALUES", 100_000)
    save_tiff(tmp_path / "data" / "images" / "a.tif", noise(size=(150, 150), bands=20).astype(np.uint16))
    save(tmp_path / "data" / "masks" / "a.png", stripes(size=(150, 150)))
    sizes, read = [], GdalRaster.read
    monkeypatch.setattr("maskwright.tiler._READ_VALUES", 50_000)
    monkeypatch.setattr(GdalRaster, "read", lambda *given: sizes.append((found := read(*given)).size) or found)
    result = maskwright.train(tmp_path / "data", out=tmp_path / "run", **QUICK)
    maskwright.predict(result, tmp_path / "data" / "images", out=tmp_path / "masks")
    assert sum(item.pixels for item in maskwright.evaluate(result, tmp_path / "data").classes) == 150**2
    assert max(sizes) <= 50_000


def nested_aliases(folder):
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    lines += [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 14)]
    write(folder / "data.yaml", "\n".join([*lines, "names: *a13", "train: *a13", "val: *a13", "nc: *a13"]))


def cut_json(folder):
    for name in ("annotations.json", "classes.json", "images/s0n0.json"):
        write(folder / name, '{"images": [], "annotations": [], "shapes": "' + '\\"' * 48_000)


def linked_folders(folder):
    for number in range(10):
        (folder / f"part{number}").mkdir()
    for one, other in permutations(range(10), 2):
        (folder / f"part{one}" / f"to{other}").symlink_to(folder / f"part{other}")
        (folder / f"part{one}" / f"images{other}").symlink_to(folder / "images")


def chain_of_double_links(folder):
    for number in range(30):
        (folder / f"level{number}").mkdir()
        for name in "ab":
            (folder / f"level{number}" / name).symlink_to(folder / f"level{number + 1}")


@pytest.mark.parametrize("spoil", [nested_aliases, cut_json, linked_folders, chain_of_double_links])
def test_small_files_and_links_cannot_hang_check(tmp_path, capsys, spoil):
    spoil(blob_set(tmp_path))
    started = time.process_time()
    code, result, _ = cli(capsys, "check", tmp_path)
    assert code == 2 or result["pairs"] == 4
    assert time.process_time() - started < 20  # Far from the usual tenth of a second, and from the hours of a hang.
    if "links" in spoil.__name__ or "linked" in spoil.__name__:
        assert code == 0


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_names_that_are_not_unicode_work_throughout(tmp_path, capsys, suffix):
    data, run = tmp_path / os.fsdecode(b"donn\xe9es"), tmp_path / os.fsdecode(b"essai\xe9")
    names = [os.fsdecode(name) for name in (b"caf\xe9", b"caf\xe8", b"caf\xea", b"th\xe9", b"th\xe8")]
    for seed, name in enumerate(names):
        image, labels = blobs(seed)
        save(data / "images" / f"{name}{suffix}", image)
        save(data / "masks" / f"{name}.png", labels)
    assert cli(capsys, "check", data, "--report", tmp_path / "check.html")[1]["pairs"] == 5
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(data, out=run, checkpoint_every=1, sink=stop_at(2), **QUICK)
    assert cli(capsys, "resume", run)[0] == 0
    assert cli(capsys, "evaluate", run, "--per-image", tmp_path / "each.csv")[1]["held_out"]
    assert cli(capsys, "compare", run, run)[0] == cli(capsys, "report", run)[0] == 0
    for _ in range(2):
        code, result, _ = cli(capsys, "predict", run, data / "images", "--out", run / "masks", "--areas", "--overlays")
    assert (code, result["skipped"]) == (0, 5)
    assert sorted(path.stem for path in (run / "masks").glob("*.png")) == sorted(names)
    assert cli(capsys, "score", run / "masks", data)[1]["images"] == 5
    assert len({line.partition(",")[0] for line in (run / "masks" / "areas.csv").read_text().splitlines()[1:]}) == 5


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("stored", [False, True], ids=["now", "format 1"])
def test_weights_with_zeros_are_refused(run, tmp_path, stored):
    if stored:
        run = shutil.copytree(ROOT / "tests" / "promises" / "format1" / "finished", tmp_path / "old")
    zero_second_half(run / "model" / "model.safetensors")
    with pytest.raises(MaskwrightError, match=r"model\.safetensors: is damaged"):
        maskwright.load(run)


def test_one_changed_byte_of_the_weights_is_refused(run):
    path = run / "model" / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(MaskwrightError, match="checksum"):
        maskwright.load(run)


@pytest.mark.slow
def test_damaged_cache_entries_are_made_again(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "cache"))
    maskwright.train(trained[0], out=tmp_path / "first", score=False, **QUICK)
    entries = {path: path.read_bytes() for path in ArrayCache().folder.iterdir()}
    for path in entries:
        zero_second_half(path)
    maskwright.train(trained[0], out=tmp_path / "second", score=False, **QUICK)
    assert same(weights(tmp_path / "first"), weights(tmp_path / "second"))
    assert entries
    assert all(path.read_bytes() == content for path, content in entries.items())


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("classes", "items", 1, "value"), 7, "the same value, 7"),
        (("classes", "void"), 3, r"classes\.void and the class '3' have the same value"),
        (("classes", "table", "3"), 3, "the index 3"),
        (("classes", "table", "3"), -2, "the index -2"),
        (("classes", "items", 1, "value"), "#102030", "does not fit"),
        (("classes", "items", 1, "color"), "red", "color"),
        (("bands", "chosen"), [0, 1, 3], r"bands\.chosen holds 3"),
        (("bands", "chosen"), [-1, 1, 2], r"bands\.chosen holds -1"),
        (("bands", "names"), ["red"], r"bands\.names"),
        (("bands", "dtype"), "byte", r"bands\.dtype"),
    ],
)
def test_a_card_that_contradicts_itself_is_refused_by_name(run, keys, value, cause):
    path = run / "model" / "model.json"
    holder = config = json.loads(path.read_text())
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    write(path, config)
    with pytest.raises(MaskwrightError, match=rf"model\.json.*{cause}"):
        maskwright.load(run)


def shell(line, **names):
    command = f"set -o pipefail; {sys.executable} -m maskwright {line}"
    environment = os.environ | {name: str(value) for name, value in names.items()}
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment, timeout=200)


@pytest.mark.slow
def test_training_goes_on_when_its_reader_has_gone(trained, tmp_path):
    done = shell('train "$D" --out "$R" --model tiny --steps 4 --json 2>&1 | head -3', D=trained[0], R=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "mIoU" in (tmp_path / "log.txt").read_text()
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("line", ['check "$D" --json | true', "--help | true", 'check "$D" --json >&- 2>&-'])
def test_a_closed_pipe_gives_a_quiet_end(trained, line):
    done = shell(line, D=trained[0])
    assert done.returncode == 0
    assert "Error" not in done.stderr


@pytest.mark.slow
def test_without_standard_error_the_json_stands_alone(trained):
    assert json.loads(shell('check "$D" --json 2>&-', D=trained[0]).stdout)["pairs"] == 11


@pytest.mark.slow
def test_overwriting_keeps_the_users_own_files(trained, run):
    folders = ["", "model", "model-before-refit", "checkpoints", "tensorboard", "folds/1/model", "review"]
    own = [write(run / folder / "model.onnx", "mine") for folder in folders]
    before = weights(run)
    result = maskwright.train(trained[0], out=run, overwrite=True, **QUICK)
    assert [path.read_text() for path in own] == ["mine"] * len(own)
    assert not same(before, weights(run))
    assert result.scores.note == "Held out."
    assert len(list(run.glob("tensorboard/events*"))) == 1


def test_bad_links_are_named_and_the_rest_is_done(trained, tmp_path, capsys):
    data = blob_set(tmp_path / "data")
    (data / "images" / "loop.png").symlink_to("loop.png")
    (data / "images" / "gone.png").symlink_to("nowhere.png")
    for name in ("loop", "gone"):
        save(data / "masks" / f"{name}.png", blobs(0)[1])
    code, result, said = cli(capsys, "check", data, "--skip-bad")
    assert (code, result["pairs"]) == (0, 4)
    assert said.count("leads to no file") == 2
    code, result, _ = cli(capsys, "predict", trained[1], data / "images", "--out", tmp_path / "out")
    assert code == 2
    assert sorted(Path(problem["files"][0]).name for problem in result["problems"]) == ["gone.png", "loop.png"]
    assert len(list((tmp_path / "out").glob("*.png"))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_name_of_255_bytes_is_read_and_predicted(trained, tmp_path, capsys, suffix):
    data, name = blob_set(tmp_path / "data"), "n" * 251
    for folder, array in zip(("images", "masks"), blobs(9), strict=True):
        save(data / folder / f"{name}{suffix}", array)
    assert cli(capsys, "check", data)[1]["pairs"] == 5
    assert len(maskwright.predict(trained[1], data / "images", out=tmp_path / "a").masks) == 5
    code, result, _ = cli(capsys, "predict", trained[1], data / "images", "--out", tmp_path / "b", "--polygons")
    assert code == 2
    assert [Path(problem["files"][0]).stem for problem in result["problems"]] == [name]
    assert len(list((tmp_path / "b" / "polygons").glob("*.geojson"))) == 4


def huge_labelme(folder):
    stream = io.BytesIO()
    Image.new("1", (8, 8)).save(stream, "PNG")
    png = bytearray(stream.getvalue())
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    shape = {"label": "a", "shape_type": "mask", "points": [[0, 0], [7, 7]], "mask": base64.b64encode(png).decode()}
    return write(folder / "a.json", {"shapes": [shape]})


def huge_cvat(folder, side=100_000):
    size = f'width="{side}" height="{side}"'
    mask = f'<mask label="a" rle="0, {side**2}" left="0" top="0" {size}/>'
    return write(folder / "annotations.xml", f'<annotations><image name="a.png" {size}>{mask}</image></annotations>')


@pytest.mark.parametrize("label", [huge_labelme, huge_cvat, lambda folder: huge_cvat(folder, 40_000)])
def test_a_mask_that_claims_a_huge_size_is_refused_unread(tmp_path, capsys, label):
    save(tmp_path / "a.png", noise())
    path = label(tmp_path)
    tracemalloc.start()
    code, result, _ = cli(capsys, "check", tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert code == 2
    assert path.name in result["error"]
    assert "the limit is" in result["error"]
    assert peak < 100e6


def test_the_limit_on_files_holds_within_one_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 20)
    for number in range(21):
        write(tmp_path / f"{number}.png", "")
    with pytest.raises(MaskwrightError, match="over 20 files"):
        maskwright.check(tmp_path)


def test_what_a_killed_predict_left_is_removed_but_not_what_another_is_writing(trained, tmp_path):
    program = "import os, sys, pathlib; from maskwright.support.files import atomic\n"
    program += "with atomic(pathlib.Path(sys.argv[1])) as path: path.touch(); os.kill(os.getpid(), 9)"
    for target in ("a.png", "overlays/a.jpg"):
        subprocess.run([sys.executable, "-c", program, tmp_path / target])
    assert len(list(tmp_path.rglob(".partial-*"))) == 2
    with atomic(tmp_path / "other.txt") as live:
        live.touch()
        maskwright.predict(trained[1], trained[0] / "test" / "images", out=tmp_path)
        assert list(tmp_path.rglob(".partial-*")) == [live]


def test_a_renamed_model_folder_gets_one_true_message(trained, run, capsys):
    (run / "model").rename(run / "mine")
    calls = [("resume", run), ("evaluate", run), ("predict", run, trained[0], "--out", run / "masks")]
    errors = {cli(capsys, *call)[1]["error"] for call in calls}
    assert len(errors) == 1
    assert "has finished, but its model is gone" in errors.pop()
    assert maskwright.evaluate(run / "mine").images == 3


@pytest.mark.slow
def test_two_commands_in_one_torchrun_script_survive_a_late_process(trained, tmp_path):
    script = f"""
import os, time, maskwright
run = maskwright.train({str(trained[0])!r}, out={str(tmp_path / "run")!r}, model="tiny", steps=2)
for late in "01":
    time.sleep(os.environ["RANK"] == late)
    assert maskwright.evaluate(run).confusion == run.scores.confusion
print("done")
"""
    done = torchrun(2, write(tmp_path / "script.py", script), rendezvous="static")
    assert done.stdout.count("done") == 2


@pytest.mark.slow
def test_a_script_without_a_main_guard_can_have_workers_that_are_not_forked(trained, tmp_path):
    script = f"""
import multiprocessing, maskwright
print("started")
options = dict(model="tiny", steps=2, workers=1, score=False, set={{"augment.light": 0}})
for method in ("spawn", "forkserver"):
    multiprocessing.set_start_method(method, force=True)
    maskwright.train({str(trained[0])!r}, out=method, **options)
maskwright.train({str(trained[0])!r}, out="own", augment=lambda image, mask, _: (image, mask), **options)
"""
    done = subprocess.run(
        [sys.executable, write(tmp_path / "a.py", script)], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert done.stderr.count("none are used") == 1
    assert same(weights(tmp_path / "spawn"), weights(tmp_path / "own"))
    assert same(weights(tmp_path / "forkserver"), weights(tmp_path / "own"))


@pytest.mark.slow
def test_a_users_files_that_are_named_like_our_temporary_ones_stay(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "0.0001")
    folders = ["", "masks", "masks/overlays", "run", "run/model", "run/checkpoints", "cache/arrays"]
    maskwright.predict(trained[1], trained[0] / "test" / "images", out=tmp_path / "masks", overlays=True)
    shutil.copytree(trained[1], tmp_path / "run")
    names = (".partial-upload/a.txt", ".partial-notes.txt", ".lock", "mine.npy")
    own = [write(tmp_path / folder / name, "mine" * 30_000) for folder in folders for name in names]
    maskwright.predict(trained[1], trained[0] / "test" / "images", out=tmp_path / "masks", overlays=True)
    maskwright.train(trained[0], out=tmp_path / "run", overwrite=True, checkpoint_every=1, **QUICK)
    check_new_file(tmp_path / "model.onnx", overwrite=False)
    assert [path for path in own if not path.is_file() or path.stat().st_size != 120_000] == []
