import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskwright.kit import Meter, Meters


@pytest.mark.slow
@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 1000)), min_size=1, max_size=20), st.booleans())
def test_mean_is_numpys_weighted_average(pairs, as_tensors):
    meter = Meter()
    for value, weight in pairs:
        meter.update(value, torch.tensor(weight) if as_tensors else weight)
    values, weights = zip(*pairs, strict=True)
    assert meter.mean == pytest.approx(np.average(values, weights=weights), rel=1e-12, abs=1e-9)
    assert meter.last == values[-1]
    assert meter.count == sum(weights)


def test_integer_sums_stay_exact_past_float_precision():
    meter = Meter()
    for value in (2**53, 1):
        meter.update(torch.tensor([value, 1]))
    assert meter.sum.tolist() == [2**53 + 1, 2]


def test_arrays_come_back_as_arrays_and_are_not_shared():
    meter, value = Meter(), np.ones((2, 3), np.float16)
    meter.update(value, 2)
    value += 3
    meter.update(value)
    assert isinstance(meter.mean, np.ndarray)
    np.testing.assert_array_equal(meter.mean, np.full((2, 3), 2.0))
    with pytest.raises(ValueError, match="shape"):
        meter.update(np.ones(3))


def test_update_keeps_no_graph_and_reads_no_value():
    meter = Meter()
    meter.update(torch.ones(2, requires_grad=True) * 2)
    assert not meter.sum.requires_grad
    # A meta tensor has no data, so any wait for the device would raise.
    Meter().update(torch.ones((), device="meta"), torch.ones((), device="meta", dtype=torch.int64))


@pytest.mark.parametrize("zero", [0, torch.tensor(0)])
def test_a_weight_of_zero_adds_nothing(zero):
    meter = Meter()
    assert math.isnan(meter.mean)
    meter.update(torch.tensor(math.nan), zero)
    meter.update(3.0)
    assert meter.mean == 3


def test_progress_line_and_summary():
    kinds = ("none", "sum", "count")
    meters = Meters(Meter("loss", format=":.2f"), *(Meter(kind, format="d", summary=kind) for kind in kinds), total=500)
    for loss in (0.39, 0.31):
        meters.update({"loss": loss, **dict.fromkeys(kinds, 4)})
    assert meters.line(12).startswith("[ 12/500] loss 0.31 (0.35)  none 4 (4)")
    assert meters.summary() == "loss 0.35  sum 8  count 2"


def test_a_restored_meter_goes_on_on_a_device():
    meter = Meter()
    meter.update(torch.ones(3))
    meter.load_state_dict(meter.state_dict())
    meter.update(torch.ones(3, device="meta"))
    assert meter.count == 2
