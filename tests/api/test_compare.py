"""`compare`."""

import numpy as np
import pytest
from helpers import blob_set, cli
from scipy.stats import mannwhitneyu

import maskwright
from maskwright import MaskwrightError
from maskwright.schema.results import Difference
from maskwright.scoring.verdict_differences import Judged, verdict_differences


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
    assert maskwright.compare(poor, good).best == good.run
    assert good.scores.interval[0] < good.scores.miou < good.scores.interval[1]
    with pytest.raises(MaskwrightError, match=r"scored on different data.*test/images"):
        maskwright.compare(good, trained[1])


def test_verdicts_are_compared_by_misses_false_alarms_and_auroc():
    rng, holds = np.random.default_rng(0), np.arange(120) < 50
    weak, strong = ((rng.normal(size=120) + apart * holds).round(1) for apart in (0.5, 3))
    judged = Judged(weak > 1.5, weak), Judged(strong > 1.5, strong)
    misses, alarms, auroc = verdict_differences(*judged, holds, list(map(str, range(120))))
    assert (misses.first, alarms.value) == ((weak[holds] <= 1.5).mean(), (strong[~holds] > 1.5).mean())
    areas = [mannwhitneyu(one[holds], one[~holds]).statistic / (50 * 70) for one in (weak, strong)]
    assert [auroc.first, auroc.value] == pytest.approx(areas)
    assert auroc.interval[0] < areas[1] - areas[0] < auroc.interval[1]
    assert [one.in_words.split(": ")[-1] for one in (misses, alarms, auroc)] == [
        "better",
        "no clear difference",
        "better",
    ]


@pytest.mark.parametrize(
    ("interval", "words"),
    [((-0.0, -0.0), "the same"), ((-1e-4, 1e-3), "+0.0 (95%: +0.0 to +0.1): no clear difference")],
)
def test_no_difference_is_printed_as_minus_zero(interval, words):
    assert Difference(run="b", miou=0.5, difference=-0.0, interval=interval, clear=False).in_words == words
