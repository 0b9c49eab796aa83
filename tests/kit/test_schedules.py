import pytest
import torch
from torch.optim import lr_scheduler

from maskwright import kit


def optimizer(rate=1.0):
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], rate)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kit.cosine(1.0, 10, end=0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 10, 0.1)),
        (kit.polynomial(1.0, 10), lambda o: lr_scheduler.PolynomialLR(o, 10, 0.9)),
        (kit.warmup(1.0, 4), lambda o: lr_scheduler.LinearLR(o, 0.25, total_iters=3)),
    ],
)
def test_schedules_equal_pytorchs(ours, theirs):
    scheduler = theirs(sgd := optimizer())
    for step in range(11):
        assert ours(step) == pytest.approx(scheduler.get_last_lr()[0])
        sgd.step()
        scheduler.step()
    assert ours(1000) == ours(10)


def test_a_ramp_rises_or_falls_in_steps_and_stops_at_its_end():
    assert [kit.ramp(0, 2, 2, 5)(step) for step in range(8)] == [0, 0, 2, 2, 4, 4, 5, 5]
    assert [kit.ramp(5, -2, 1, 0)(step) for step in range(5)] == [5, 3, 1, 0, 0]
    with pytest.raises(ValueError, match="never leads"):
        kit.ramp(0, -1, 1, 5)


def test_set_rate_keeps_each_groups_scale():
    sgd, lines = optimizer(), []
    sgd.add_param_group({"params": [torch.nn.Parameter(torch.zeros(1))], "lr_scale": 0.1})
    kit.set_rate(sgd, 0.5, log=lines.append)
    assert [group["lr"] for group in sgd.param_groups] == [0.5, 0.05]
    assert "0.5" in lines[0]


def test_a_plateau_divides_the_rate_down_to_its_floor():
    sgd, lines, rates = optimizer(), [], []
    plateau = kit.Plateau(sgd, 2, factor=10, floor=0.05, log=lines.append)
    for score in (0.5, 0.6, 0.6, 0.5, 0.5, 0.5, 0.5, 0.5):
        plateau.update(score)
        rates.append(sgd.param_groups[0]["lr"])
    assert rates == [1, 1, 1, 0.1, 0.1, 0.05, 0.05, 0.05]
    assert len(lines) == 2


def test_early_stopping_goes_on_from_its_state():
    first, second = (kit.EarlyStopping(2, mode="min", min_delta=0.1) for _ in range(2))
    assert [first.update(loss) for loss in (1.0, 0.95)] == [False, False]
    second.load_state_dict(first.state_dict())
    assert second.update(float("nan"))


def test_a_level_ramp_stays_at_its_start_and_swapped_arguments_are_refused():
    assert kit.ramp(0.5, 0, 10, 1.0)(10**6) == 0.5
    assert kit.ramp(0, 0.1, 1e3, 1)(2000) == pytest.approx(0.2)
    for end in (1.0, 2.5):
        with pytest.raises(ValueError, match="comes before end"):
            kit.ramp(0.0, 0.1, end, 100)
