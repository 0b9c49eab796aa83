"""Peak memory of `check`, `train` and `predict` with very many classes or bands, on generated scenes."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sets import timed, write_geotiff

CASES = {
    "150 classes, 8 megapixels": (150, 3, 2448, 3264),
    "1,000 classes, 1024 x 1024": (1000, 3, 1024, 1024),
    "200 bands, 2048 x 2048": (4, 200, 2048, 2048),
}
FIELD = 32


def write_scene(folder: Path, classes: int, bands: int, height: int, width: int) -> None:
    """Square fields, each with the colour of its class."""
    rng = np.random.default_rng(0)
    side = FIELD * int(np.ceil(classes**0.5)) if bands == 3 else 8 * FIELD
    fields = np.arange((side // FIELD) ** 2).reshape(side // FIELD, -1) % classes
    pattern = np.kron(fields, np.ones((FIELD, FIELD), int))
    labels = np.tile(pattern, (height // side + 1, width // side + 1))[:height, :width]
    colors = rng.integers(256, size=(classes, bands))
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    Image.fromarray(labels.astype(np.uint16)).save(folder / "masks" / "a.png")
    if bands == 3:
        Image.fromarray(colors.astype(np.uint8)[labels]).save(folder / "images" / "a.png")
    else:
        write_geotiff(folder / "images" / "a.tif", colors.astype(np.uint16)[pattern], height, width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="auto")
    parser.add_argument("--only", default="", help="do just the cases whose name holds this text")
    given = parser.parse_args()
    print("| Data | `check` | `train` | `predict` |\n|---|---|---|---|")
    for name, case in CASES.items():
        if given.only not in name:
            continue
        with tempfile.TemporaryDirectory() as temporary:
            data, run = Path(temporary, "data"), Path(temporary, "run")
            write_scene(data, *case)
            calls = [
                ("check", data, "--no-objects"),
                ("train", data, "--no-objects", "--out", run, "--model", given.model, "--time", "30s"),
                ("predict", run, data / "images", "--out", run / "masks", "--confidence"),
            ]
            print(f"| {name} | " + " | ".join(f"{timed(*call)[2]:.1f} GB" for call in calls) + " |", flush=True)


if __name__ == "__main__":
    main()
