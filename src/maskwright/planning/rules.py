"""The planner. Each rule reads the profile and the speed, and notes its reason. docs/benchmarks.md has the evidence."""

import math
from dataclasses import dataclass, field

import numpy as np

from maskwright.errors import count
from maskwright.models.presets import PRESETS, TRANSFORMERS
from maskwright.planning.budget import Speed
from maskwright.schema.plan import PATCH, Augment, ModelSpec, Plan, Precision, Stage
from maskwright.schema.profile import Profile
from maskwright.schema.window import blocks, tiles
from maskwright.support.console import duration

_TILE_TOKENS = 37
_SCALES = tuple(round(2 ** (step / 4), 2) for step in range(-12, 7))
"""Few and fixed, so that runs with other budgets often find each other's features in the cache."""
_ENCODING_SHARE = 0.5
_PLENTY_OF_TOKENS = 50_000
_CONTEXT_BYTES = 700e6
_FEW_IMAGES = 200
_REFIT_SHARE = 0.35
_FINE_TUNING_STEPS = 2500
_UPRIGHT = 0.02


def _widths(profile: Profile) -> list[float]:
    """Of the regions of each class but the largest."""
    largest = int(np.argmax(profile.shares))
    return [w for index, w in enumerate(profile.thickness) if w and profile.shares[index] and index != largest]


def typical_thickness(profile: Profile) -> float:
    """How wide the thinner classes are: the lower quartile."""
    return float(np.percentile(_widths(profile) or [32.0], 25))


def _side(profile: Profile) -> float:
    return float(np.median([math.sqrt(height * width) for height, width in profile.sizes]))


def choose_model(profile: Profile) -> tuple[ModelSpec, str]:
    """The model for `--model auto`, and why."""
    widest = max(_widths(profile), default=math.inf)
    if widest < min(9.0, _side(profile) / 32) or widest < min(16.0, _side(profile) / 200):
        return PRESETS["tiny"], (
            f"a detail network alone: the labelled structures are about {widest:.0f} pixels wide, "
            f"and an encoder's {PATCH}-pixel tokens cannot draw them."
        )
    return PRESETS["dinov2-small"], "frozen DINOv2-small with a token head for context, and a detail network for edges."


@dataclass
class Planner:
    """Build one, and call `plan` once."""

    profile: Profile
    spec: ModelSpec
    speed: Speed
    precision: Precision
    cache_bytes: int
    reasons: dict[str, str] = field(default_factory=dict)
    fixed: frozenset[str] = frozenset()
    """The fields of `spec` that the user has set."""

    def plan(self) -> Plan:
        self.augment = self._augment()
        self.views = 0
        self.refit = (
            self.profile.may_refit and len(self.profile.validation_sizes) > 0 and len(self.profile.sizes) < _FEW_IMAGES
        )
        self.validations = 1 if self.speed.left() < 100 else 4
        stages = self._on_features() if self.spec.head == "tokens" else self._on_pixels()
        if self.refit:
            self.reasons["refit"] = (
                f"with {count(len(self.profile.sizes), 'training image')}, the last steps also use the validation "
                "images. Held-out scores come from the model before those steps."
            )
        slowest = max(self.speed.step(self.spec, stage) for stage in stages)
        return Plan(
            model=self.spec,
            stages=tuple(stages),
            augment=self.augment,
            cached_views=self.views,
            validation_tiles=self.validation_tiles,
            validations=self.validations,
            checkpoint_every=10 * math.ceil(6 / slowest),
            precision=self.precision,
            reasons=self.reasons,
        )

    def _augment(self) -> Augment:
        turn = self.profile.upright < _UPRIGHT
        self.reasons["augment"] = (
            "mirror, turn, zoom and light: the labels do not depend on which way is up."
            if turn
            else "mirror, zoom and light, but no turns: the labels differ between top and bottom."
        ) + " Half of the crops aim at a class drawn evenly, so rare ones are seen."
        return Augment(turn=turn, light=0.08 if self.spec.detail or self.spec.head == "compact" else 0.2)

    def _crop(self, wanted: float) -> int:
        return max(32, 32 * math.ceil(min(wanted, _side(self.profile)) / 32 - 0.01))

    def _windows(self, sizes: tuple[tuple[int, int], ...]) -> list[tuple[int, int]]:
        every = (tile for size in sizes for block in blocks(*size) for tile in tiles(*block[2:], self.spec.tile))
        return [(tile.height, tile.width) for tile in every]

    def _validation_seconds(self, once: float, each_time: float) -> float:
        """Set how many tiles are validated, from what one costs, and give the cost of all."""
        each = once + (self.validations + 1) * each_time
        available = len(self._windows(self.profile.validation_sizes))
        self.validation_tiles = min(available, 64, max(2, int(0.03 * self.speed.left() / each)))
        if available:
            self.reasons["validation"] = (
                f"{self.validation_tiles} of {count(available, 'tile')} watched in training, to spend little time "
                "on it. The final scores use whole images."
            )
        return self.validation_tiles * each

    def _timed(self, stage: Stage, seconds: float, why: str) -> list[Stage]:
        """The stage with the steps that fit, and its refit if there is one."""
        steps = max(2 + self.refit, int(seconds / self.speed.step(self.spec, stage)))
        self.reasons[stage.name] = f"{steps:,} steps of {stage.batch}, about {duration(max(seconds, 1))}: {why}"
        if not self.refit:
            return [stage.replace(steps=steps)]
        later = max(1, round(steps * _REFIT_SHARE))
        return [
            stage.replace(steps=steps - later, end_rate=0.3),
            stage.replace(name=f"{stage.name}-refit", steps=later, rate=stage.rate * 0.4, encoder_rate=stage.encoder_rate * 0.4, refit=True),
        ]  # fmt: skip

    def _detail_stage(self) -> Stage:
        long = self.speed.left() > 600  # Many steps settle better at a lower rate, and can afford more context.
        crop, batch, rate = (128, 8, 1e-2) if long else (96, 12, 1.5e-2)
        return Stage(
            name="detail", kind="detail", steps=1, batch=batch, crop=self._crop(crop), rate=rate, optimizer="muon"
        )

    def _on_pixels(self) -> list[Stage]:
        spec = self.spec
        if spec.head is None:
            stage = self._detail_stage().replace(dice=2.0)
            self._widen(stage, self.speed.left(), ((9000, (32, 64, 96, 128)), (60000, (48, 96, 128, 192, 256))))
            self.spec = self.spec.replace(tile=1024, overlap=64)
        elif spec.head == "compact":
            crop = max(64, self._crop(160))
            stage = Stage(
                name="whole",
                kind="whole",
                steps=1,
                batch=6,
                crop=crop,
                rate=6e-3,
                encoder_rate=2e-3,  # timm's ResNets have large weights, which a usual rate hardly moves.
                balance=0.15,
                optimizer="muon",
            )
            self.spec = spec.replace(tile=1024, overlap=64)
        else:
            rate = 3e-4 if spec.has_tokens else 1e-3
            crop = min(224, max(PATCH * 2, round(_side(self.profile)))) if spec.has_tokens else max(64, self._crop(256))
            stage = Stage(
                name="whole", kind="whole", steps=1, batch=4, crop=crop, rate=rate, encoder_rate=rate, balance=0.15
            )
            self.spec = spec.replace(tile=max(2 * crop, 64), overlap=crop // 4)
        stage = self._fill_batch(stage, self.speed.left())
        step = self.speed.step(self.spec, stage)
        area = np.mean([height * width for height, width in self._windows(self.profile.sizes[:200])])
        validation = self._validation_seconds(0.01, 0.4 * step * area / (stage.batch * stage.crop**2))
        decoding = 1.5e-8 * min(
            sum(h * w for h, w in self.profile.sizes), area * stage.batch * self.speed.left() / step
        )
        why = f"crops of {stage.crop} pixels, with cross-entropy and Dice."
        return self._timed(stage, _usable(self.speed.left()) - validation - decoding, why)

    def _widen(self, stage: Stage, seconds: float, ladder: tuple[tuple[int, tuple[int, ...]], ...]) -> None:
        """A larger detail network pays only when there are many steps to train it."""
        steps = seconds / self.speed.step(self.spec, stage)
        for least, widths in ladder:
            if steps >= least and "detail" not in self.fixed:
                self.spec = self.spec.replace(detail=widths)
        self.reasons["detail width"] = (
            f"{', '.join(map(str, self.spec.detail))} channels, as many as the time can train."
        )

    def _fill_batch(self, stage: Stage, seconds: float) -> Stage:
        """Past some ten thousand steps, larger batches use the time better, above all on a GPU."""
        steps = seconds / self.speed.step(self.spec, stage)
        return stage.replace(batch=stage.batch * (4 if steps > 80000 else 2 if steps > 20000 else 1))

    def _set_scale(self, scale: float) -> None:
        tile = min(int(_TILE_TOKENS * PATCH / scale), 2048)
        self.spec = self.spec.replace(scale=scale, tile=tile, overlap=min(round(2 * PATCH / scale), tile // 4))

    def _measure_encoder(self) -> None:
        window = sorted(self._windows(self.profile.sizes), key=math.prod)
        typical = window[len(window) // 2]
        self._per_work = self.speed.encode(self.spec, *typical) / _work(math.prod(self.spec.grid(*typical)))

    def _tile_seconds(self, windows: list[tuple[int, int]]) -> tuple[float, float]:
        """The mean time to encode one of these windows, and their mean count of tokens."""
        counts = [math.prod(self.spec.grid(*window)) for window in windows]
        return self._per_work * float(np.mean([_work(tokens) for tokens in counts])), float(np.mean(counts))

    def _scale_range(self) -> tuple[float, float]:
        if "scale" in self.fixed:
            return self.spec.scale, self.spec.scale
        least = max(math.sqrt(8 / typical_thickness(self.profile)), 14 * PATCH / _side(self.profile))
        low, high = (min(_SCALES, key=lambda scale: abs(math.log(scale / goal))) for goal in (least, 1.8 * least))
        return low, high

    def _choose_scale(self, seconds: float) -> None:
        """Enlarge the images as far as enough of them can still be encoded, within what their structures call for."""
        profile, thickness = self.profile, typical_thickness(self.profile)
        low, high = self._scale_range()
        per_tile, tokens = self._tile_seconds(self._windows(profile.sizes))
        pixels = sum(h * w for h, w in profile.sizes + (profile.validation_sizes if self.refit else ()))
        # In a large set, a finer view of the most varied tiles is worth more than a coarse view of all.
        enough = min(pixels, math.sqrt(pixels * _PLENTY_OF_TOKENS) * PATCH / low)
        affordable = PATCH * math.sqrt(seconds / per_tile * tokens / enough)
        self._set_scale(max([low, *(scale for scale in _SCALES if scale <= min(high, affordable))]))
        if self.spec.scale != low and seconds > 50:
            self._measure_encoder()
        self.reasons["scale"] = (
            f"the encoder sees the images at {self.spec.scale} times their size: the thinner classes are about "
            f"{thickness:.0f} pixels wide, which calls for {low} to {high}, and the time decides between those."
        )

    def _choose_views(self, seconds: float) -> tuple[float, float, float]:
        """Set how many views are cached. Gives the time for all, the time for one, and the count of tokens."""
        windows = self._windows(self.profile.sizes)
        per_tile, tokens = self._tile_seconds(windows)
        assert self.spec.encoder is not None
        on_disk = 0.7 * self.cache_bytes / (tokens * 6 * TRANSFORMERS[self.spec.encoder].width)
        in_memory = _CONTEXT_BYTES / (tokens * 32 * len(self.profile.shares))
        most = max(2, min(seconds / per_tile, on_disk, in_memory))
        # Validation images are worth a refit only when every training image, and most tiles, are in use.
        growth = 1 + len(self._windows(self.profile.validation_sizes)) / len(windows)
        self.refit = self.refit and most >= growth * max(0.6 * len(windows), 0.95 * len(self.profile.sizes))
        growth = growth if self.refit else 1
        self.views = max(1, int(min(most / growth, len(windows) * (4 if self.augment.turn else 2))))
        self.reasons["cached views"] = f"{self.views:,} for {count(len(windows), 'training tile')}: " + (
            "the most varied first, as many as time and space allow."
            if self.views < len(windows)
            else "every tile, and mirrored or turned copies as far as time and space allow."
        )
        return self.views * growth * per_tile, per_tile, self.views * growth * tokens

    def _on_features(self) -> list[Stage]:
        total = _usable(self.speed.left())
        detail = self._detail_stage()
        self._set_scale(self._scale_range()[0])
        self._measure_encoder()
        tuning = self._fine_tuning(total)
        frozen = 0.4 * total if tuning else total
        self._choose_scale(_ENCODING_SHARE * frozen)
        encoding, per_tile, tokens = self._choose_views(_ENCODING_SHARE * frozen)
        head = Stage(name="head", kind="head", steps=1, batch=512, rate=3e-3, weight_decay=0.5, dice=0, balance=0.3)
        head_step = self.speed.step(self.spec, head)
        head_seconds = min(
            head_step * max(600, 10 * tokens / head.batch), max(0.1 * frozen, min(0.2 * frozen, 700 * head_step))
        )
        # Tokens are read for the pool and again for the head's answers, in the refit once more.
        handling = tokens * (1.5e-5 + 0.4 * head_step / head.batch) * (1.9 if self.refit else 1)
        rest = frozen - encoding - head_seconds - handling
        if self.spec.detail:
            self._widen(detail, rest, ((1500, (32, 64, 96, 128)), (20000, (48, 96, 128, 192))))
            detail = self._fill_batch(detail, rest)
        area = np.mean([height * width for height, width in self._windows(self.profile.sizes[:200])])
        forward = (
            0.4 * self.speed.step(self.spec, detail) * area / (detail.batch * detail.crop**2) if self.spec.detail else 0
        )
        rest -= self._validation_seconds(per_tile, forward + (per_tile if tuning else 0))
        rest -= total - _usable(self.speed.left())  # What the probes have taken meanwhile.

        stages = self._timed(head, head_seconds, "tokens drawn at random, with rare classes weighted up.")
        if self.spec.detail:
            stages += self._timed(detail, rest, f"crops of {detail.crop} pixels, with cross-entropy and Dice.")
        if tuning:
            tuning = self._fill_batch(tuning.replace(crop=self._crop(20 * PATCH / self.spec.scale)), total - frozen)
            why = "the time is enough to fine-tune the encoder too, its lower blocks more gently."
            stages = [stage.replace(end_rate=0) for stage in stages if not stage.refit] + self._timed(
                tuning, total - frozen + (head_seconds + rest) * _REFIT_SHARE * self.refit, why
            )
        return sorted(stages, key=lambda stage: stage.refit)

    def _fine_tuning(self, seconds: float) -> Stage | None:
        stage = Stage(name="whole", kind="whole", steps=1, batch=4, crop=self._crop(280), rate=3e-4, encoder_rate=3e-5)
        # A step costs about three passes of the encoder, which is enough to rule most budgets out without a probe.
        steps = 0.6 * seconds / (3 * stage.batch * self._per_work * _work(20**2))
        return stage if steps >= _FINE_TUNING_STEPS else None


def _work(tokens: int) -> float:
    """The encoder's cost for one tile, in no unit. The second term is attention."""
    return tokens * (1 + tokens / 1500)


def _usable(seconds: float) -> float:
    """Less what building the model, checkpoints and saving take."""
    return max(0.98 * seconds - 1.5, 0.5)
