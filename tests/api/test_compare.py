"""`compare`."""

import pytest
from helpers import blob_set, cli

import maskwright
from maskwright import MaskwrightError


@pytest.mark.slow
def test_compare_tells_a_real_difference_from_none_and_refuses_other_data(trained, tmp_path, capsys):
    blob_set(tmp_path / "data" / "train", 3)
    blob_set(tmp_path / "data" / "test", 8, seed=1)
    good, poor = (maskwright.train(tmp_path / "data", out=tmp_path / str(n), model="tiny", steps=n) for n in (40, 1))
    worse, itself = cli(capsys, "compare", good.run, poor.run, good.run)[1]["differences"]
    assert worse["difference"] == pytest.approx(poor.scores.miou - good.scores.miou)
    assert worse["interval"][0] < worse["difference"] < worse["interval"][1] < 0
    assert worse["clear"] is True
    assert itself["clear"] is False
    assert itself["interval"] == [0, 0]
    assert good.scores.interval[0] < good.scores.miou < good.scores.interval[1]
    with pytest.raises(MaskwrightError, match=r"scored on different data.*test/images"):
        maskwright.compare(good, trained[1])
