"""Where the cache is."""

import sys

import pytest

from maskwright.support.cache import cache_folder


def test_the_variable_names_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "system"))
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "mine"))
    assert cache_folder() == tmp_path / "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have other places")
def test_without_it_the_folder_is_among_the_users_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("MASKWRIGHT_CACHE")
    assert cache_folder() == tmp_path / "maskwright"
