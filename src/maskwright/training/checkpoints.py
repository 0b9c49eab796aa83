"""All that a run needs in order to resume, and its checkpoints."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from maskwright import kit
from maskwright.errors import FileError, some
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Plan
from maskwright.schema.run_folder import Run
from maskwright.support.optimizer_state import load_optimizer_state
from maskwright.training.interruptions import diverged

_KEPT_CHECKPOINTS = 2
"""If the newest is damaged, the one before it is used."""


def _plan_in(values: Mapping[str, Any]) -> Plan:
    """Checkpoints up to format 2 do not name theirs."""
    return Plan.model_validate(values["plan"]).migrated(values.get("plan_format", 2))


class _StageState:
    """The optimizer's and the step's state, which are read from a checkpoint before their stage has been set up."""

    def __init__(self) -> None:
        self.steps: kit.Steps | None = None
        self.loaded: Mapping[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        assert self.steps is not None
        assert self.steps.optimizer is not None
        return {"steps": self.steps.state_dict(), "optimizer": self.steps.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loaded = state


class TrainingState:
    """Every process must call each method."""

    def __init__(self, run: Run, plan: Plan, model: Segmenter) -> None:
        self.step = 0
        """Over all stages."""
        self.score: float | None = None
        """Of the last validation."""
        self.keeps_encoder = False
        """Whether validation has shown that fine-tuning the encoder does not pay."""
        self.drops_unlabelled = False
        """Whether it has shown that pseudo-labels of unlabelled images do not."""
        self.loss = kit.Meter("loss")
        """Since it was last logged."""
        self._run = run
        self._plan = plan
        self._config = model.config
        self._weights = model.checkpointed_parts(plan)
        self._stage = _StageState()
        self._objects = {"model": self._weights, "stage": self._stage, "loss": self.loss, "random": kit.RandomState()}
        self._checkpoints = kit.Checkpoints(run.checkpoints, keep=_KEPT_CHECKPOINTS)

    def restore(self) -> None:
        """From the last sound checkpoint, if there is one."""
        restored = self._checkpoints.restore(self._objects)
        self.step = restored.step
        self.score = restored.values.get("score")
        self.keeps_encoder = restored.values.get("keeps_encoder", False)
        self.drops_unlabelled = restored.values.get("drops_unlabelled", False)
        changed = self._edits(_plan_in(restored.values)) if restored.path else []
        if changed:
            raise FileError(
                self._run.plan,
                f"was edited during the run: {some(changed)}. "
                "Undo that, or train into another --out with --plan and --init.",
            )
        if len(set(kit.gather(self.step))) > 1:
            raise FileError(self._run.folder, "differs between the hosts. Put it on a disk that all of them share.")

    def _edits(self, at_checkpoint: Plan) -> list[str]:
        """The keys of the plan that the run has not changed itself."""
        if self._run.paced_plan.exists() and not Plan.load(self._run.paced_plan).differences(self._plan):
            return []
        return at_checkpoint.differences(self._plan)

    def record(self, plan: Plan) -> None:
        """Store a plan with other lengths. The copy comes first: it shows that no user made this change."""

        def save() -> None:
            self._run.checkpoints.mkdir(exist_ok=True)
            plan.save(self._run.paced_plan)
            plan.save(self._run.plan)

        self._plan = plan
        kit.on_first(save)

    def begin_stage(self, steps: kit.Steps, *, resumed: bool) -> None:
        """Checkpoints contain this step and its optimizer from now on. In mid-stage, they get the restored state."""
        if resumed and steps.optimizer:
            steps.load_state_dict(self._stage.loaded["steps"])
            load_optimizer_state(steps.optimizer, self._stage.loaded["optimizer"])
        self._stage.steps = steps
        self._stage.loaded = {}

    def mean_loss(self) -> float:
        """Over all processes. Raises if it is not finite."""
        loss = self.loss.reduce()
        if not math.isfinite(loss.sum):
            raise diverged("The loss", self._run, self.step)
        return loss.mean if loss.count else 0.0

    def save(self, score: float | None = None) -> None:
        """Write a checkpoint, unless the run has diverged. `score` is that of a validation at this very step."""
        self.mean_loss()
        if not torch.stack([weight.isfinite().all() for weight in self._weights.parameters()]).all():
            raise diverged("A weight", self._run, self.step)
        values = {
            "score": self.score,
            "keeps_encoder": self.keeps_encoder,
            "drops_unlabelled": self.drops_unlabelled,
            "card": self._config.model_dump(mode="json", exclude={"training"}),
            "plan": self._plan.model_dump(mode="json"),
            "plan_format": Plan.FORMAT,
        }
        self._checkpoints.save(self.step, {**self._objects, **values}, score=score)

    @property
    def best_score(self) -> float | None:
        return self._checkpoints.best

    def best_step(self) -> int:
        return kit.restore(self._checkpoints.best_path, {}).step

    def load_best_weights(self) -> int:
        """Gives the step that they are from."""
        return kit.restore(self._checkpoints.best_path, {"model": self._weights}, strict=True).step
