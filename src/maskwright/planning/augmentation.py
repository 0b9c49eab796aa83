"""How training images are varied: whether they may be mirrored and turned, and how much their light changes."""

from typing import NamedTuple

import numpy as np

from maskwright.models.families import family_of
from maskwright.planning.upright import UPRIGHT
from maskwright.schema.plan import Augment, ModelSpec
from maskwright.schema.profile import Imagery, Profile, VolumeProfile

_FAINT_LIGHT = 0.08
"""For small networks, which lean on colour and would spend their few steps on unlearning it."""
_USUAL_LIGHT = 0.2
_TILT_OF_PATIENTS = 15.0
_CROPS_AT_OBJECTS = 0.8
_PASSES_TO_LEARN_BY_HEART = (10, 100)
"""Below the first, new patches are variety enough, and changing them only costs time and sharpness."""
_LEFT_TO_RIGHT = 2
"""The axis of a volume."""

_USUALLY: dict[Imagery, str] = {
    "map": "maps have no right way up",
    "grey": "grey images, such as those of a microscope, often have no right way up",
    "multi-band": "images with special bands, such as those of a satellite, seldom have a right way up",
    "photo": "colour photographs usually have a right way up",
}


class _Poses(NamedTuple):
    mirror: bool
    turn: bool
    why: str


def choose_augment(profile: Profile, spec: ModelSpec) -> tuple[Augment, str]:
    """The augmentation, and why. `--set` is applied later, so the reason is worded to stay true beside it."""
    mirror, turn, why = _choose_poses(profile)
    is_small = bool(spec.detail) or family_of(spec).recipe().is_small
    augment = Augment(mirror=mirror, turn=turn, light=_FAINT_LIGHT if is_small else _USUAL_LIGHT)
    if profile.volume:
        augment = augment.replace(light=_USUAL_LIGHT, tilt=_TILT_OF_PATIENTS)
    elif profile.has_objects:
        augment = augment.replace(rare=_CROPS_AT_OBJECTS)
    poses = "mirrored and turned" if turn else "mirrored but not turned" if mirror else "neither mirrored nor turned"
    return augment, (
        f"{why}. So, unless you set otherwise, training images are {poses}. "
        "For variety they are zoomed and made lighter or darker, and rare classes are shown more often."
    )


def for_passes(augment: Augment, passes: float) -> Augment:
    """`augment`, made milder for a run that sees its data only a few times."""
    strength = float(np.interp(passes, _PASSES_TO_LEARN_BY_HEART, (0, 1)))
    light = _FAINT_LIGHT + strength * (augment.light - _FAINT_LIGHT)
    return augment.replace(warp=round(strength * augment.warp, 2), light=round(light, 2))


def _choose_poses(profile: Profile) -> _Poses:
    """Half a turn swaps left and right as a mirror does, so nothing is turned that may not be mirrored."""
    if profile.named_sides:
        why = f"{_both(profile.named_sides)} are a left and a right, which a mirror or a turn would mix up"
        return _Poses(mirror=False, turn=False, why=why)
    if profile.volume:
        return _poses_of_volumes(profile.volume)
    if profile.side_by_side:
        why = (
            f"{_both(profile.side_by_side)} are of like size and nearly always on the same sides of each other, "
            "like a left and a right, which a mirror or a turn would mix up"
        )
        return _Poses(mirror=False, turn=False, why=why)
    turn, why = _choose_turns(profile)
    return _Poses(mirror=True, turn=turn, why=why)


def _poses_of_volumes(volume: VolumeProfile) -> _Poses:
    if volume.keeps_a_side:
        why = f"the class '{volume.keeps_a_side}' nearly always lies to the same side, so left and right matter"
        return _Poses(mirror=False, turn=False, why=why)
    if not volume.spec.is_placed:
        return _Poses(mirror=True, turn=True, why="stacks, such as those of a microscope, have no right way up")
    if _LEFT_TO_RIGHT in volume.spec.thick_axes:
        return _Poses(mirror=False, turn=False, why="slices show patients from the side, and all face one way")
    return _Poses(mirror=True, turn=False, why="patients all lie the same way up, and no class keeps to one side")


def _choose_turns(profile: Profile) -> tuple[bool, str]:
    if profile.upright is not None and profile.upright >= UPRIGHT:
        return False, "the labels differ between the top and the bottom of the images, so it matters which way is up"
    if profile.stacked:
        return False, f"{_both(profile.stacked)} nearly always lie one above the other, in the same order"
    if profile.upright is None:
        why = f"there are too few images to tell whether it matters which way is up, but {_USUALLY[profile.imagery]}"
        return profile.imagery != "photo", why
    if profile.imagery == "map":
        return True, "the images are maps, which have no right way up"
    return True, "the labels show no clear difference between the top and the bottom of the images"


def _both(names: tuple[str, str]) -> str:
    return f"the classes '{names[0]}' and '{names[1]}'"
