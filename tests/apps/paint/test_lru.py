"""The cache that the parts of `paint` share."""

from maskwright.apps.paint.lru import LruCache


def test_what_was_used_longest_ago_is_dropped():
    dropped = []
    cache = LruCache(2, dropped.append)
    cache["a"], cache["b"] = 1, 2
    cache["c"] = cache["a"] + 2
    assert (list(cache), dropped) == (["a", "c"], [2])
