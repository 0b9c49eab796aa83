"""The bands that a set of images has in common, and the choice among them."""

from collections import Counter
from collections.abc import Sequence

from maskwright.datasets.scan.samples import PairFacts
from maskwright.datasets.text import fold, whole_number
from maskwright.errors import count
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes


def chosen_positions(wanted: Sequence[str], total: int, names: Sequence[str]) -> list[int]:
    """From 0, and -1 for what is no band."""
    places = {fold(name): at for at, name in enumerate(names)}
    numbers = ((whole_number(text) or 0, fold(text)) for text in wanted)
    return [number - 1 if 1 <= number <= total else places.get(name, -1) for number, name in numbers]


def choose_bands(pairs: Sequence[PairFacts], wanted: Sequence[str], notes: Notes) -> Bands:
    """The commonest kind of image, with the bands that `--bands` names or numbers from 1."""
    dtype = Counter(pair.dtype for pair in pairs).most_common(1)[0][0]
    typed = [pair for pair in pairs if pair.dtype == dtype]
    counts = Counter(pair.bands for pair in typed)
    if dtype == "uint8" and counts[1] and counts[3]:
        notes.assume(f"{count(counts[1], 'grey image')} among colour ones are read as colour.")
        counts[3] += counts.pop(1)
    total = counts.most_common(1)[0][0]
    described = Counter(pair.band_names for pair in typed if pair.bands == total)
    names = next((names for names, _ in described.most_common() if names), ())
    if len({frozenset(names) for names in described}) > 2:
        notes.assume("Band descriptions differ from file to file, so bands are taken by position.")
        names = ()
    elif len(described) > 1 and names:
        notes.assume(f"Bands are put in the order {', '.join(names)}, by their descriptions where files have them.")
    chosen = chosen_positions(wanted, total, names)
    for text, position in zip(wanted, chosen, strict=True):
        if position < 0:
            choices = f"1 to {total}" + (f", or {', '.join(names)}" if names else "")
            raise notes.stop("bands", f"--bands {text} is not a band of these images. Choose from {choices}.")
    bands = Bands(count=total, dtype=dtype, names=names, chosen=tuple(chosen or range(total)))
    if not bands.is_photo or chosen:
        notes.assume(
            f"Images have {count(total, 'band')} of {dtype}; {len(bands.chosen)} used, normalised from the data."
        )
    return bands
