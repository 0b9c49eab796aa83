"""Colours that stay apart for colour-blind readers."""

from functools import cache

import cv2
import numpy as np

_OKABE_ITO = ((0, 114, 178), (230, 159, 0))
_SIGHT = np.array(
    [
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        # Protanopia, deuteranopia and tritanopia on linear RGB, after Machado, Oliveira and Fernandes (2009).
        [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
        [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
        [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
    ]
)

_LEVELS = 11
"""Of each channel, in the grid that colours are chosen from."""
# In CIELAB. Near black, white or grey, a colour would be lost over a photo or on the page.
_LEAST_LIGHTNESS = 18
_MOST_LIGHTNESS = 95
_LEAST_CHROMA = 28


@cache
def class_colors(number: int) -> np.ndarray:
    """uint8 [number, 3]. Each is as far as can be from those before it, for whoever sees them closest."""
    candidates = _candidates()
    lab = _as_seen(candidates)
    normal_sight = lab[0]
    distance_to_chosen = np.where(_is_vivid(normal_sight), np.inf, 0)
    chosen: list[int] = []
    for place in range(number):
        pick = place if place < len(_OKABE_ITO) else int(distance_to_chosen.argmax())
        chosen.append(pick)
        distance_to_pick = np.linalg.norm(lab - lab[:, pick, None], axis=2).min(0)
        distance_to_chosen = np.minimum(distance_to_chosen, distance_to_pick)
    return candidates[chosen].astype(np.uint8)


def _candidates() -> np.ndarray:
    """[colours, 3]: the fixed first colours, and then a grid over all of RGB."""
    levels = np.linspace(0, 255, _LEVELS).round()
    grid = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    return np.concatenate([_OKABE_ITO, grid])


def _as_seen(srgb: np.ndarray) -> np.ndarray:
    """CIELAB [kinds of sight, colours, 3]."""
    linear = np.where(srgb > 10, ((srgb / 255 + 0.055) / 1.055) ** 2.4, srgb / 255 / 12.92)  # The sRGB curve.
    simulated = (linear @ _SIGHT.transpose(0, 2, 1)).clip(0, 1)
    return cv2.cvtColor(simulated.astype(np.float32), cv2.COLOR_LRGB2Lab)


def _is_vivid(lab: np.ndarray) -> np.ndarray:
    lightness, a, b = lab.T
    return (lightness > _LEAST_LIGHTNESS) & (lightness < _MOST_LIGHTNESS) & (np.hypot(a, b) > _LEAST_CHROMA)
