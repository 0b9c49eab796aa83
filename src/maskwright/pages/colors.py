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


@cache
def class_colors(number: int) -> np.ndarray:
    """uint8 [number, 3]. Each is as far as can be from those before it, for whoever sees them closest."""
    levels = np.linspace(0, 255, 11).round()
    colors = np.concatenate([_OKABE_ITO, np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)])
    linear = np.where(colors > 10, ((colors / 255 + 0.055) / 1.055) ** 2.4, colors / 255 / 12.92)
    seen = cv2.cvtColor((linear @ _SIGHT.transpose(0, 2, 1)).clip(0, 1).astype(np.float32), cv2.COLOR_LRGB2Lab)
    # Near black, white or grey, a colour would be lost over a photo or on the page.
    room = np.where((seen[0, :, 0] > 18) & (seen[0, :, 0] < 95) & (np.hypot(*seen[0, :, 1:].T) > 28), np.inf, 0)
    chosen: list[int] = []
    while len(chosen) < number:
        chosen.append(len(chosen) if len(chosen) < len(_OKABE_ITO) else int(room.argmax()))
        room = np.minimum(room, np.linalg.norm(seen - seen[:, chosen[-1], None], axis=2).min(0))
    return colors[chosen].astype(np.uint8)
