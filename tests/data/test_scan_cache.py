"""A file is decoded once, and a changed file is never answered from the cache."""

import os
import shutil
import threading

import numpy as np
import pytest
from helpers import noise, problems, save, stripes, write

from maskwright import check
from maskwright.data import scan
from maskwright.data.facts import MaskFacts, _moments
from maskwright.data.reading import read_catalog
from maskwright.io import masks
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions
from maskwright.support import forks


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(folder))
    return folder


def calls_of(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def pairs(folder, number, suffix="png"):
    for index in range(number):
        save(folder / f"images/{index}.png", noise(index))
        save(folder / f"masks/{index}.{suffix}", stripes())
    return folder


def replace_unnoticeably(path, array):
    """With the same size and times."""
    before = path.stat()
    save(path, array)
    assert path.stat().st_size == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_a_changed_pair_is_read_again(tmp_path, monkeypatch, cache):
    first = check(pairs(tmp_path, 6, "bmp"))
    scans = calls_of(monkeypatch, scan, "_scan")
    assert check(tmp_path) == first
    assert not scans
    replace_unnoticeably(tmp_path / "masks/3.bmp", stripes((0, 0, 1)))
    warm = check(tmp_path)
    assert len(scans) == 1
    shutil.rmtree(cache)
    assert first != warm == check(tmp_path)


def test_a_side_file_that_appears_is_read(tmp_path):
    assert check(pairs(tmp_path, 3)).ok
    write(tmp_path / "images/1.PGW", "no numbers")
    assert problems(check(tmp_path), "unreadable")[0].files == ("images/1.PGW",)


def test_a_damaged_cache_only_costs_time(tmp_path, cache):
    first = check(pairs(tmp_path, 3))
    (entry,) = cache.rglob("*.npy")
    assert b"32, 32, 3" in entry.read_bytes()
    entry.write_bytes(entry.read_bytes().replace(b"32, 32, 3", b"31, 32, 3"))
    assert check(tmp_path) == first


def test_a_file_for_each_object_is_decoded_once_for_the_scan_and_for_training(tmp_path, monkeypatch):
    def square(at):
        return np.pad(np.full((4, 4), 255, np.uint8), (at, 28 - at))

    def numbers():
        catalog = read_catalog(tmp_path, DataOptions(objects=True))
        with SampleReader.of(catalog.samples[0], catalog.classes, catalog.bands) as reader:
            return reader.numbers(reader.image.whole, reader.labels())

    for image in range(2):
        save(tmp_path / f"case{image}/image.png", noise(image))
        for number in range(5):
            save(tmp_path / f"case{image}/masks/{number}.bmp", square(5 * number + image))
    decoded = calls_of(monkeypatch, masks, "_layer_region")
    expected = sum((square(5 * number) > 0) * (number + 1) for number in range(5))
    np.testing.assert_array_equal(numbers(), expected)
    assert len(decoded) == 10
    replace_unnoticeably(tmp_path / "case0/masks/4.bmp", square(27))
    np.testing.assert_array_equal(numbers() == 5, square(27) > 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_read_what_threads_read(tmp_path, monkeypatch, cache):
    pairs(tmp_path, 12)
    save(tmp_path / "masks/4.png", stripes()[1:])
    write(tmp_path / "images/7.png", "no image")
    by_threads = check(tmp_path)
    shutil.rmtree(cache)
    monkeypatch.setattr(forks, "_MIN_ITEMS", 2)
    monkeypatch.setattr(forks, "usable_cores", lambda: 2)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert check(tmp_path) == by_threads
    assert len(by_threads.problems) >= 2


@pytest.mark.parametrize("size", [1, 2, 499, 500, 4096])
def test_the_moments_of_bytes_are_those_of_any_numbers(size):
    values = np.random.default_rng(size).integers(256, size=(size, 3))
    np.testing.assert_allclose(_moments(values.astype(np.uint8)), _moments(values.astype(np.float32)), atol=1e-9)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (9, 1), (30, 17)])
def test_the_counts_of_a_mask_are_those_of_an_erosion(tmp_path, dtype, shape):
    from scipy.ndimage import binary_erosion

    blocks = np.random.default_rng(0).choice(np.array([0, 7, 255], dtype), (2, *shape), p=(0.8, 0.15, 0.05))
    facts = MaskFacts(tmp_path)
    for block in blocks:
        facts.add(block)
    codes, counts = np.unique(blocks, return_counts=True)
    interior = [sum(binary_erosion(block == code).sum() for block in blocks) for code in codes]
    np.testing.assert_array_equal([facts.codes, facts.counts, facts.interior], [codes, counts, interior])
