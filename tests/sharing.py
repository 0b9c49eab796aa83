"""Fixtures that are made once for all the workers that run side by side, such as trained models."""

import inspect
import pickle
import shutil

import pytest
from filelock import FileLock

NAMES = set()


def shared_fixture(make):
    """`make` takes a new `folder` and then other fixtures. Its result is pickled, and no test may change its files."""

    def fixture(common_folder, **others):
        folder = common_folder / f"{make.__module__}.{make.__name__}".replace(".", "-")
        with FileLock(folder.with_suffix(".lock")):
            if not (result := folder.with_suffix(".pickle")).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                result.write_bytes(pickle.dumps(make(folder, **others)))
        return pickle.loads(result.read_bytes())

    NAMES.add(make.__name__)
    first, *others = inspect.signature(make).parameters.values()
    fixture.__signature__ = inspect.Signature([first.replace(name="common_folder"), *others])
    return pytest.fixture(fixture, scope="session", name=make.__name__)
