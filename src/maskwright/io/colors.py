"""The colours of classes on maps, overlays and pages, and their legend. They suit colour-blind readers."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from maskwright.io.codes import channels
from maskwright.schema.classes import Classes, code_of, display_color

OPAQUE = 255
_OPACITY = 0.6
_MIN_DIFFERENCE = 48
"""In one channel, for two colours to be told apart."""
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
_MIN_LIGHTNESS = 28
_MAX_LIGHTNESS = 95
_MIN_CHROMA = 28
_MAX_NUMBERED = 10_000
_MIN_DIGITS, _MAX_DIGITS = 8, 32
"""Their height, in pixels."""
_MIN_TEXT = 10
"""In pixels."""
_LINES_PER_SIDE = 40
_LINE_SPACING = 1.4
_MAX_CHARACTERS = 28
_MAX_FRACTION = 0.45
"""Of the image's height, and of its width."""


def own_colors(classes: Classes) -> np.ndarray:
    """RGB [classes, 3], as they are stored."""
    return channels(np.array([code_of(item.color) for item in classes.items]))


def palette(classes: Classes, *, of_volumes: bool = False) -> np.ndarray:
    """uint8 RGBA by class. A class keeps the colour that the data gave it, if that shows. A background is clear."""
    table = np.zeros((len(classes), 4), np.uint8)
    table[:, :3] = own_colors(classes)
    may_be_sky = len(classes) != 2 and not of_volumes  # The value 0, among several numbered classes of an image.
    is_painted = np.isin(range(len(classes)), classes.shown(with_unnamed_zero=may_be_sky))
    first = int(classes.overlap)  # They got their colours after a background.
    is_own = np.array([item.color != display_color(index) for index, item in enumerate(classes.items, first)], bool)
    is_a_choice = _shows(table[:, :3], is_grey_scale=not np.ptp(table[:, :3], axis=1).any()) | bool(classes.drawn)
    is_kept = is_painted & is_own & is_a_choice
    needs_color = is_painted & ~is_kept

    spare = class_colors(int(is_painted.sum() + is_kept.sum()))
    is_taken = (np.abs(spare[:, None].astype(int) - table[is_kept, :3]).max(2) < _MIN_DIFFERENCE).any(1)
    table[needs_color, :3] = spare[np.argsort(is_taken, kind="stable")][: needs_color.sum()]
    table[is_painted, 3] = OPAQUE
    table[~is_painted] = 0
    return table


def _shows(colors: np.ndarray, *, is_grey_scale: bool) -> np.ndarray:
    """Not black. Levels of grey alone are an encoding, and no choice of colours."""
    return np.asarray(colors.max(1) >= _MIN_DIFFERENCE) & (not is_grey_scale)


def colored(indices: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """RGBA from a `palette`, and clear where there is no class."""
    return np.pad(colors, [(0, 1), (0, 0)])[indices]  # The last row is for IGNORE, which is -1.


def seams(numbers: np.ndarray) -> np.ndarray:
    """The pixels at which an object touches another."""
    padded = np.pad(numbers, [(0, 1), (0, 1)])
    touching = [(numbers > 0) & (beside > 0) & (beside != numbers) for beside in (padded[1:, :-1], padded[:-1, 1:])]
    return np.logical_or(*touching)


def with_numbers(rgb: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each object's number at its deepest pixel, in type of about half the usual object's width."""
    from scipy import ndimage

    boxes = {number: box for number, box in enumerate(ndimage.find_objects(numbers.clip(min=0)), 1) if box}
    if not 0 < len(boxes) <= _MAX_NUMBERED:
        return rgb
    widths = [columns.stop - columns.start for _, columns in boxes.values()]
    image, font = (
        Image.fromarray(rgb),
        ImageFont.load_default(int(np.clip(np.median(widths) / 2, _MIN_DIGITS, _MAX_DIGITS))),
    )
    draw = ImageDraw.Draw(image)
    for number, (rows, columns) in boxes.items():
        depths = cv2.distanceTransform(np.pad(numbers[rows, columns] == number, 1).view(np.uint8), cv2.DIST_L2, 3)
        across, down = cv2.minMaxLoc(depths)[3]
        place = columns.start + across - 1, rows.start + down - 1
        draw.text(place, str(number), "white", font, anchor="mm", stroke_width=1, stroke_fill="black")
    return np.asarray(image)


def over_photo(photo: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    return np.where(rgba[..., 3:] > 0, cv2.addWeighted(photo, 1 - _OPACITY, rgba[..., :3].copy(), _OPACITY, 0), photo)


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
    return (lightness > _MIN_LIGHTNESS) & (lightness < _MAX_LIGHTNESS) & (np.hypot(a, b) > _MIN_CHROMA)


def with_legend(rgb: np.ndarray, entries: Sequence[tuple[str, Sequence[int]]], painted: np.ndarray) -> np.ndarray:
    """Names and colours, as many of the first as fit, in the corner where it hides least of what is `painted`.

    The image keeps its size, so a tiny one gets none. One colour alone is not worth hiding anything.
    """
    height, width, _ = rgb.shape
    size = max(_MIN_TEXT, min(height, width) // _LINES_PER_SIDE)
    font, line = ImageFont.load_default(size), round(_LINE_SPACING * size)
    margin, room = size // 2, int(_MAX_FRACTION * height) // line
    if len(entries) > room > 1:
        entries = [*entries[: room - 1], (f"and {len(entries) - room + 1} more", (255, 255, 255))]
    texts = [" ".join(name.split())[:_MAX_CHARACTERS] for name, _ in entries]
    box_width = 2 * margin + line + round(max(map(font.getlength, texts), default=0))
    if not 0 < len(entries) <= room or box_width > 2 * _MAX_FRACTION * width:
        return rgb

    box_height = len(entries) * line + 2 * margin
    corners = ((top, left) for top in (height - box_height, 0) for left in (0, width - box_width))
    hidden = {(top, left): painted[top : top + box_height, left : left + box_width].sum() for top, left in corners}
    top, left = min(hidden, key=hidden.__getitem__)
    if len(entries) == 1 and hidden[top, left]:
        return rgb

    image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(image)
    draw.rectangle((left, top, left + box_width - 1, top + box_height - 1), fill="white")
    top, left = top + margin, left + margin
    for text, (_, color) in zip(texts, entries, strict=True):
        draw.rectangle((left, top + 1, left + size, top + size + 1), fill=tuple(color[:3]))
        draw.text((left + line, top), text, fill="black", font=font)
        top += line
    return np.asarray(image)
