"""Whether, and how much, a head learns from unlabelled images."""

from maskwright.errors import count
from maskwright.models.families import family_of
from maskwright.planning.scale import view_side
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.profile import Profile

STAGE = "unlabelled"
FIRST_STAGE_FRACTION = 0.25
"""Of a head's or a student's time, for the labels alone. A few labelled images need no more, and that is the score to beat."""
VALIDATION_TILES = 48
"""They decide whether the unlabelled images help."""
KEPT = (
    "The unlabelled images' pseudo-labels beat the short first stage on validation, so they stay in use. "
    "To know whether they help, train without them too, and `compare`."
)
UNDONE = "The unlabelled images' pseudo-labels did not improve the validation score, so their stage is undone."
_UNLABELLED_PER_LABELLED = 0.75
"""In a batch."""
_MAX_VIEWS = 2000
_MIN_VIEWS = 8
_LABELLED_FIRST = 2.5
"""A labelled view is worth more than an unlabelled one, until the labelled images are covered this often."""


def why_unused(profile: Profile, spec: ModelSpec) -> str | None:
    """Why this model cannot learn from unlabelled images, if it cannot."""
    family = family_of(spec)
    if not profile.validation_sizes:
        return "no labelled image is held out, so validation cannot show whether they help."
    if not family.trains_on_tokens:
        if family.can_be_student() and spec.pretrained:
            return "a teacher helps only with few, fully labelled images and more unlabelled ones. `maskwright distill` can use them afterwards."
        return "this model has neither a frozen encoder nor a teacher. `maskwright distill` can use them afterwards."
    if profile.is_sparse or family.recipe().stage.window == 1:
        return "with sparse labels, the rest of each labelled image gets pseudo-labels instead."
    return None


def useful_views(profile: Profile, spec: ModelSpec) -> float:
    """As many as cover the unlabelled images once."""
    side = view_side(profile, spec)
    if not profile.unlabelled_pixels or side is None or why_unused(profile, spec):
        return 0
    return min(max(profile.unlabelled_pixels / side**2, _MIN_VIEWS), _MAX_VIEWS)


def affordable_views(useful: float, views: float, covering: float, most_labelled: float) -> int:
    """Of all `views` that there is time for. `covering` of them cover the labelled images once."""
    number = min(useful, views - min(most_labelled, _LABELLED_FIRST * covering))
    return int(number) if number >= _MIN_VIEWS else 0


def stage_after(head: Stage) -> Stage:
    windows = round(_UNLABELLED_PER_LABELLED * head.windows)
    batch = head.batch + windows * head.window**2
    return head.replace(name=STAGE, batch=batch, unlabelled=1 - head.batch / batch)


def stage_reason(views: int) -> str:
    return (
        f"semi-supervised: the head adds pseudo-labels for {count(views, 'crop')} of the unlabelled images. "
        "It is kept only if validation improves."
    )


def reason_without(profile: Profile, spec: ModelSpec) -> str:
    why = why_unused(profile, spec) or "the labelled images take the whole budget. A larger one would use them."
    return f"the unlabelled images are not used: {why}"
