"""Runs under `--time` and `--fps`. Nothing here depends on how long they take: benchmarks/ measures that."""

import os
import signal

import pytest
from helpers import blob_set, cli, same, weights

import maskwright
from maskwright import MaskwrightError
from maskwright.planning.pacing import Pace
from maskwright.schema.plan import Plan
from maskwright.schema.results import Throughput
from maskwright.training import schedule
from maskwright.training.checkpoints import TrainingState
from maskwright.training.fitting import Clock
from maskwright.training.validation import Validator

pytestmark = pytest.mark.slow

SMALL = {"stages.detail.batch": 2, "model.detail": [8, 16]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return blob_set(tmp_path_factory.mktemp("budgets"), 6)


@pytest.fixture
def steady_clock(monkeypatch):
    """The budget's clock moves only with the steps, by a second for each."""
    ticks = [0]

    def tick():
        ticks[0] += 1
        return ticks[0]

    monkeypatch.setattr("maskwright.training.probes._MIN_PROBE", 0)
    monkeypatch.setattr(schedule, "perf_counter", tick)
    monkeypatch.setattr(Clock, "elapsed", lambda _: ticks[0])


def assert_its_plan_repeats_it(data, run):
    again = maskwright.train(data, out=run.with_name("again"), plan=run / "plan.json", score=False)
    assert same(weights(run), weights(again.run))


def test_the_default_model_trains_for_a_time_and_its_plan_repeats_it(data, tmp_path, capsys, steady_clock):
    run = tmp_path / "run"
    small = "--set", "model.blocks=3", "--set", "model.detail=[8,16]"
    code, result, said = cli(capsys, "train", data, "--out", run, "--time", "70s", *small)
    plan = Plan.load(run / "plan.json")
    assert code == 0
    assert plan.model.encoder == "dinov2-small"
    assert result["plan"] == plan.model_dump(mode="json")
    assert all(stage.hold for stage in plan.stages), "Each length was fixed by the clock."
    assert result["scores"]["miou"] > 0.45  # All background scores 0.26.
    rate = Throughput.load(run / "rate.json")
    assert result["fps"] == rate.fps > 0
    assert rate.pace in said
    assert rate.pace in (run / "report.html").read_text()
    assert_its_plan_repeats_it(data, run)


@pytest.mark.parametrize("stop", [2, 20])
def test_a_run_that_is_stopped_before_or_after_its_length_is_fixed_ends_as_its_plan_does(
    data, tmp_path, steady_clock, monkeypatch, stop
):
    fitted = Pace.fitted

    def stopping(pace, stage, progress):
        if progress.steps == stop < 5:
            os.kill(os.getpid(), signal.SIGINT)
        return fitted(pace, stage, progress)

    def sink(step, _):
        if step == stop > 5:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Pace, "fitted", stopping)
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        maskwright.train(data, out=run, time=50, model="tiny", sink=sink, set=SMALL)
    shorten_the_refit(run)
    assert maskwright.resume(run, score=False).resumed_from == stop
    assert_its_plan_repeats_it(data, run)


def shorten_the_refit(run):
    """It has the probe's length, which would take a third of the budget in real seconds."""
    plan = Plan.load(run / "plan.json")
    plan = plan.with_stage(plan.stages[-1].replace(steps=3))
    plan.save(run / "plan.json")
    with pytest.raises(MaskwrightError, match="was edited"):
        maskwright.resume(run)
    plan.save(run / "checkpoints" / "plan.json")


def test_a_kill_between_a_new_length_and_its_checkpoint_loses_nothing(data, tmp_path, steady_clock, monkeypatch):
    record = TrainingState.record

    def dying(state, plan):
        record(state, plan)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(TrainingState, "record", dying)
        with pytest.raises(SystemExit):
            maskwright.train(
                data, out=tmp_path / "run", time=50, model="tiny", set=SMALL | {"stages.detail-refit.steps": 3}
            )
    assert maskwright.resume(tmp_path / "run", score=False).resumed_from == 0
    assert_its_plan_repeats_it(data, tmp_path / "run")


def test_a_run_that_is_out_of_time_has_no_refit_and_says_by_how_much(data, tmp_path, steady_clock, monkeypatch, capsys):
    monkeypatch.setattr(Validator, "score", lambda *_: monkeypatch.setattr(Clock, "elapsed", lambda _: 80))
    result = maskwright.train(data, out=tmp_path / "run", time=50, model="tiny", set=SMALL, score=False)
    assert [stage.name for stage in result.plan.stages] == ["detail"]
    assert not (result.run / "model-before-refit").exists()
    assert "30 s over the budget of 50 s" in capsys.readouterr().err
    assert_its_plan_repeats_it(data, result.run)


def test_a_rate_out_of_reach_is_refused_before_anything_is_written(data, tmp_path, capsys):
    code, result, _ = cli(capsys, "train", data, "--out", tmp_path / "run", "--steps", 5, "--fps", 1e7)
    assert code == 2
    assert "cannot be met" in result["error"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf")])
def test_a_rate_must_be_a_positive_number(data, fps):
    with pytest.raises(MaskwrightError, match="above 0"):
        maskwright.train(data, fps=fps, dry_run=True)


@pytest.mark.parametrize(("after_tuning", "is_kept"), [(0.79, False), (0.81, True)])
def test_fine_tuning_the_encoder_is_kept_only_if_it_validates_better(
    data, tmp_path, monkeypatch, after_tuning, is_kept
):
    import faults

    stages = {stage.name: stage.replace(steps=2) for stage in faults.PLAN.stages}
    refit = stages["whole"].replace(name="whole-refit", refit=True)
    plan = faults.PLAN.replace(
        model=faults.PLAN.model.replace(blocks=3),
        stages=(stages["head"], *(stage.replace(encoder_rate=1e-3) for stage in (stages["whole"], refit))),
    )
    plan.save(tmp_path / "tuned.json")
    plan.replace(stages=plan.stages[:1]).save(tmp_path / "frozen.json")
    monkeypatch.setattr(Validator, "score", lambda _, stage: after_tuning if stage.kind == "whole" else 0.8)
    tuned, frozen = (
        weights(maskwright.train(data, out=tmp_path / name, plan=tmp_path / f"{name}.json", score=False).run)
        for name in ("tuned", "frozen")
    )
    encoder = {key: value for key, value in frozen.items() if key.startswith("encoder.")}
    assert same(encoder, tuned) != is_kept
