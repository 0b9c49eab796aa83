"""Notes go to the innermost collection of their own thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import noise, save, stripes

from maskwright import check
from maskwright.data import notes


def test_an_inner_collection_is_apart_until_it_is_adopted(noted):
    with notes.collecting() as inner:
        notes.warn("size", "Too small.", noted.root / "a" / "b.png")
    assert not noted.problems
    notes.adopt(inner)
    assert [problem.files for problem in noted.problems] == [("a/b.png",)]


def test_readings_on_two_threads_do_not_mix():
    both_are_open = threading.Barrier(2, timeout=10)

    def read(name):
        with notes.collecting(Path(name)) as noted:
            both_are_open.wait()
            notes.assume(name)
        return noted.assumptions

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, "ab")) == [["a"], ["b"]]


def test_a_note_outside_a_collection_is_not_lost_silently():
    with pytest.raises(LookupError):
        notes.assume("Nobody listens.")


def test_the_faults_that_workers_find_come_in_the_order_of_their_files(tmp_path):
    for index in range(40):
        save(tmp_path / f"masks/{index:02}.png", stripes())
        image = save(tmp_path / f"images/{index:02}.png", noise(index))
        if index % 3 == 2:
            image.write_bytes(image.read_bytes()[:100])
    errors = [problem.files for problem in check(tmp_path).problems if problem.kind == "unreadable"]
    assert errors == [(f"images/{index:02}.png",) for index in range(2, 40, 3)]


@pytest.mark.parametrize(("path", "name"), [("/d/a/b", "a/b"), ("/d", "d"), ("/d2/a", "/d2/a")])
def test_files_are_named_from_the_root(path, name):
    assert notes.name(Path(path), Path("/d")) == name
