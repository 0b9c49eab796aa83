"""Perceptual hashes of images, by which a run knows its training images again."""

from collections.abc import Sequence

import cv2
import numpy as np

LEAST_COPY_LIKENESS = 0.92
"""The correlation of two textures from which they show one picture."""
_PRINTED_FREQUENCIES = slice(4, 20)
_PRINT_SIDE = _PRINTED_FREQUENCIES.stop - _PRINTED_FREQUENCIES.start
_LEAST_CONTRAST = 0.005
_LEAST_NORM = 4.0
"""The texture of a flat picture stays shorter than 1, and so matches nothing."""


def fingerprint(thumbnail: np.ndarray) -> str:
    """256 bits in hexadecimal, of which a copy in the same pose has nearly all. Runs store it. Empty if it is flat."""
    texture = texture_of(thumbnail)
    if np.linalg.norm(texture) < LEAST_COPY_LIKENESS:
        return ""
    return np.packbits(cv2.dct(texture)[_PRINTED_FREQUENCIES, _PRINTED_FREQUENCIES] > 0).tobytes().hex()


def as_bytes(fingerprints: Sequence[str]) -> np.ndarray:
    return np.array([list(bytes.fromhex(one) or bytes(_PRINT_SIDE**2 // 8)) for one in fingerprints], np.uint8)


def bits_apart(one: str, others: np.ndarray) -> np.ndarray:
    """[poses, others], from a fingerprint in each flip and turn, the plain one first. A flat picture has no poses.

    A flip turns the signs of the odd frequencies along its axis.
    """
    if not one:
        return np.zeros((0, len(others)), int)
    bits = np.unpackbits(as_bytes([one])).reshape(_PRINT_SIDE, _PRINT_SIDE)
    odd = np.arange(_PRINTED_FREQUENCIES.start, _PRINTED_FREQUENCIES.stop, dtype=np.uint8) % 2
    poses = [side ^ down ^ across for side in (bits, bits.T) for down in (0, odd[:, None]) for across in (0, odd)]
    return np.array([np.bitwise_count(others ^ np.packbits(pose)).sum(1) for pose in poses])


def texture_of(thumbnail: np.ndarray) -> np.ndarray:
    """Fine structure with its contrast evened out, so that a shared frame or vignette does not make a match."""
    plane = thumbnail.astype(np.float32)
    detail = plane - cv2.blur(plane, (3, 3))
    detail = np.tanh(detail / (np.median(np.abs(detail)) + _LEAST_CONTRAST))
    return detail / max(float(np.linalg.norm(detail)), _LEAST_NORM)
