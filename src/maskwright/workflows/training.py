"""What `train`, `resume` and `distill` share: starting a run or going on with it, and its closing scores."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from maskwright import kit
from maskwright.datasets.reading import split_counts
from maskwright.datasets.splits.selection import held_out_split, samples_of
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.models.segmenter import load_segmenter
from maskwright.pages.examples import save_examples
from maskwright.pages.rendering import write_report
from maskwright.prediction.model import Predictor
from maskwright.runs.folder import DataRecord, Run
from maskwright.runs.history import described, model_to_score, seen_by
from maskwright.runs.ownership import Claim, relink
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.results import TrainResult
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples
from maskwright.support.cache import cache_key
from maskwright.support.console import listening, say
from maskwright.support.files import write_csv
from maskwright.workflows.folds import cross_validate
from maskwright.workflows.session import Session


@dataclass
class Job:
    """Every process must call each method."""

    session: Session
    claim: Claim
    folds: int | None
    score: bool
    lines: list[str] = field(default_factory=list)
    """What was said before the run had a log."""

    def read(self, read: Callable[[], Catalog]) -> Catalog:
        with listening(self.lines.append):
            catalog = _trainable(read(), self.folds)
        if len(set(kit.gather(cache_key([(sample.digest, sample.split) for sample in catalog.samples])))) > 1:
            raise FileError(catalog.root, "differs between the hosts. Give all of them the same data.")
        return catalog

    def plan(self, catalog: Catalog, make: Callable[[], Plan]) -> Plan:
        with listening(self.lines.append):
            plan = kit.gather(_without_refit(make()) if catalog.own_validation else make())[0]
            say("Plan:")
            for topic, reason in plan.reasons.items():
                say(f"  {topic}: {reason}")
        return plan

    def start(self, catalog: Catalog, record: DataRecord, plan: Plan) -> TrainResult:
        run = self.claim.run
        with listening(self.lines.append):
            model = self.session.build(catalog, plan)
        teacher = plan.teacher and load_segmenter(Path(plan.teacher.model))
        if teacher and teacher.card.classes.names != catalog.classes.names:
            raise MaskwrightError("The plan's teacher has other classes than this data. Use --set teacher=null.")
        earlier = filter(None, [plan.init, plan.teacher.model if plan.teacher else None])
        inherited = set().union(*(seen_by(Path(source)) for source in earlier))

        def write() -> None:
            self.claim.start(record.replace(inherited=tuple(sorted(inherited))))
            if plan.init:
                model.save(run.initial_model)
            if teacher:
                teacher.save(run.teacher)
            plan.save(run.plan)

        kit.on_first(write)
        if not all(kit.gather(_appears(run.plan))):
            raise FileError(run.folder, "is not seen by every host. Put it on a disk that all of them share.")
        return self._finish(catalog, plan, self.session.fit(run, catalog, plan, model, self.lines))

    def go_on(self, catalog: Catalog, record: DataRecord) -> TrainResult:
        run = self.claim.run
        kit.on_first(lambda: relink(run, record))
        plan = Plan.load(run.plan)
        if kit.on_first(run.model.exists):
            return self._finish(catalog, plan, plan.steps)
        model = self.session.build(catalog, plan, run)
        return self._finish(catalog, plan, self.session.fit(run, catalog, plan, model, self.lines))

    def _finish(self, catalog: Catalog, plan: Plan, start: int) -> TrainResult:
        run, taken = self.claim.run, time.monotonic() - self.session.started
        scores = self._score(run, catalog, plan) if self.score else None
        return TrainResult(
            run=run.folder, plan=plan, steps=plan.steps, resumed_from=start, seconds=taken, scores=scores
        )

    def _score(self, run: Run, catalog: Catalog, plan: Plan) -> Scores:
        session = self.session
        with _appending(run):
            if self.folds:
                scores, tally = cross_validate(session, run, catalog, plan, self.folds)
            if not self.folds or catalog.split("test"):
                samples = samples_of(catalog, held_out_split(catalog))
                folder = model_to_score(run.model, samples)
                predictor = Predictor.of(load_segmenter(folder, copy.deepcopy(session.custom)), session.device)
                tally = count_samples(predictor, samples, catalog.classes, examples=True)
                scores = described(tally.scores(), folder, samples, DataRecord.load(run.data))
                say(str(scores))
            kit.on_first(lambda: _close(run, scores, tally))
        return scores


def _close(run: Run, scores: Scores, tally: ScoreAccumulator) -> None:
    """The run counts as finished once `scores.json` is there."""
    tally.by_image().save(run.images)
    write_csv(run.table, tally.by_image().table())
    save_examples(run.examples, tally.examples)
    write_report(run, run.report, scores)
    scores.save(run.scores)
    say(f"The report is {run.report}.")


def _appears(path: Path) -> bool:
    """A network disk can take a while to show a new file."""
    for _ in range(60):
        if path.parent.is_dir() and path in path.parent.iterdir():
            return True
        time.sleep(0.5)
    return False


def _trainable(catalog: Catalog, folds: int | None) -> Catalog:
    if folds and not catalog.own_validation:  # The folds give the held-out score, so the model can have every image.
        samples = (replace(s, split="train") if s.split == "val" else s for s in catalog.samples)
        catalog = replace(catalog, samples=tuple(samples))
    if not any(sample.pixels.any() for sample in catalog.split("train")):
        raise MaskwrightError(f"{catalog.root} has no labelled training image. Check --ignore and the split folders.")
    if folds and len(groups := {sample.group for sample in catalog.split("train")}) < folds:
        raise MaskwrightError(f"--folds {folds} needs as many distinct training images, and there are {len(groups)}.")
    say(f"{split_counts(catalog.splits)}; {count(len(catalog.classes), 'class')}: {some(catalog.classes.names, 20)}.")
    return catalog


def _without_refit(plan: Plan) -> Plan:
    """A validation split that the data brought is never trained on, whatever data the plan was made for."""
    reasons = {topic: reason for topic, reason in plan.reasons.items() if topic != "refit"}
    return plan.replace(stages=tuple(stage.replace(refit=False) for stage in plan.stages), reasons=reasons)


@contextmanager
def _appending(run: Run) -> Iterator[None]:
    with run.log.open("a", encoding="utf-8") as log, listening(lambda line: print(line, file=log, flush=True)):
        yield
