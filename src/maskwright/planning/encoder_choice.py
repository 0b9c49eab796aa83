"""How large an encoder the data repays. A short trial on training tiles decides, since no rule of thumb can.

Streets need all of an encoder's blocks, while fields seen from above are told apart as well by the first half.
"""

from dataclasses import replace

from maskwright.models.encoders import encoder_of
from maskwright.models.families import family_of
from maskwright.planning.budget import usable
from maskwright.planning.draft import Given
from maskwright.planning.machine import Trial
from maskwright.planning.measures import tile_sizes
from maskwright.planning.model_choice import ModelChoice, pretrained_reason
from maskwright.planning.scale import at_finest_scale, at_least_scale, encoder_work
from maskwright.planning.shares import most_shares
from maskwright.schema.plan import ModelSpec

TRIAL_TILES = 14
_LEAST_TRIAL_TILES = 8
_TRIAL_TILE_TOKENS = 26
"""The side of a trial's tiles. Many small ones tell more than a few large ones."""
_TRIAL_SLOWDOWN = 2.0
"""Against encoding alone: a trial runs without int8, and fits classifiers."""
_MOST_TRIAL_SHARE = 0.03
SHARES_OF_BLOCKS = (0.75, 0.5)
_FREE_LOSS = 0.005
"""In mIoU. The time that fewer blocks save wins back more than this."""
_BASE = "dinov2-base"
_BASE_COST = 3.0
"""Against DINOv2-small."""
_BASE_LEAD = 0.01
"""In mIoU. A smaller lead is not worth a model that predicts so much slower."""


def choose_encoder(given: Given, model: ModelChoice, trial: Trial, *, for_speed: bool) -> ModelChoice:
    """Fewer blocks if time is short or the model must be fast, and a larger encoder if there is time to spare."""
    spec = model.spec
    if not family_of(spec).trains_on_tokens or not spec.pretrained or "blocks" in model.fixed:
        return model
    encoder = encoder_of(spec)
    if not encoder.blocks:
        return model
    least = at_least_scale(given, spec)
    side = int(_TRIAL_TILE_TOKENS * encoder.stride / least.spec.scale)
    tried = least.spec.replace(tile=min(side, least.spec.tile), overlap=0)
    trial_seconds = _TRIAL_SLOWDOWN * TRIAL_TILES * least.cost.seconds_per_work * encoder_work(_TRIAL_TILE_TOKENS**2)
    spare_for_trials = _MOST_TRIAL_SHARE * given.speed.left()
    if (
        trial_seconds > spare_for_trials
        or len(tile_sizes(given.profile.sizes, tried.tile, given.profile.bands)) < _LEAST_TRIAL_TILES
    ):
        return model

    finest = at_finest_scale(given, spec)
    seconds_for_all = (
        len(tile_sizes(given.profile.sizes, finest.tile, given.profile.bands))
        * least.cost.of_tile(given.profile, finest).seconds
    )
    encoding_share, _ = most_shares(objects=given.profile.has_objects)
    times_over = encoding_share * usable(given.speed.left()) / seconds_for_all
    if for_speed or times_over < 1:
        return _with_fewest_blocks(model, tried, trial)
    if model.is_automatic and times_over >= _BASE_COST and (1 + _BASE_COST) * trial_seconds <= spare_for_trials:
        return _with_base_if_better(model, tried, trial)
    return model


def _with_fewest_blocks(model: ModelChoice, tried: ModelSpec, trial: Trial) -> ModelChoice:
    depth = encoder_of(tried).blocks
    scores = trial(tried, (depth, *(round(share * depth) for share in SHARES_OF_BLOCKS)))
    if not scores:
        return model
    blocks = min(blocks for blocks, score in scores.items() if score >= scores[depth] - _FREE_LOSS)
    if blocks == depth:
        return replace(
            model, reason=f"{model.reason} A short trial showed that all {depth} of the encoder's layers help."
        )
    why = f"In a short trial the first {blocks} of the encoder's {depth} layers did as well as all, so the rest are left out."
    return replace(model, spec=model.spec.replace(blocks=blocks), reason=f"{model.reason} {why}")


def _with_base_if_better(model: ModelChoice, tried: ModelSpec, trial: Trial) -> ModelChoice:
    depth = encoder_of(tried).blocks
    small, base = trial(tried, (depth,)), trial(tried.replace(encoder=_BASE), (depth,))
    if not small or not base:
        return model
    lead = base[depth] - small[depth]
    if lead < _BASE_LEAD:
        return replace(model, reason=f"{model.reason} In a short trial a larger encoder did not do clearly better.")
    why = (
        f"There is time for this larger encoder, and in a short trial it led by {100 * lead:.1f} points. "
        f"--model dinov2-small predicts about {_BASE_COST:g} times as fast."
    )
    return replace(model, spec=model.spec.replace(encoder=_BASE), reason=f"{pretrained_reason('DINOv2-base')} {why}")
