"""The README of a model folder, as the Hugging Face Hub shows it. It names no file of its user's."""

import re
from pathlib import Path

from maskwright.errors import count
from maskwright.schema.metrics import percent
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.run_folder import MODEL_README, README_START, is_own_readme
from maskwright.schema.scores import Scores
from maskwright.support.files import atomic

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]")
_USE = """## Use

With Maskwright installed, `MODEL` is this folder, or `hf://OWNER/NAME` if it is on the Hugging Face Hub.

```sh
maskwright predict MODEL images/ --out masks/
maskwright serve MODEL
maskwright export MODEL --out model.onnx
```

```python
import maskwright

mask = maskwright.load("MODEL").predict("image")
```

The scores hold for data like its training data. Check it on some of yours before you rely on it.
"""


def write_model_card(folder: Path, scores: Scores | None) -> None:
    """One that its user has written, or has given another head, stays."""
    path, config = folder / MODEL_README, ModelConfig.in_folder(folder)
    if path.exists() and not is_own_readme(path):
        return
    sections = [f"{README_START}pipeline_tag: image-segmentation\n---", "# A segmentation model", _summary(config)]
    sections += ["## Scores", _scores(scores), "## Classes", _class_table(config, scores), _USE]
    with atomic(path) as temporary:
        temporary.write_text("\n\n".join(sections), "utf-8", "replace")


def _text(words: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(words).split()))


def _summary(config: ModelConfig) -> str:
    spec, bands = config.model, config.bands
    start = f"from the pretrained encoder {_text(spec.encoder)}" if spec.pretrained else "from scratch"
    used = ", ".join(bands.chosen_names or [str(band + 1) for band in bands.chosen])
    return (
        f"Trained with Maskwright, {start}. It takes {'volumes' if spec.volume else 'images'} whose files have "
        f"{count(bands.count, 'band')} of {bands.dtype}, and uses these: {_text(used)}."
        + " It is an anomaly detector: it flags what differs from its good training images." * spec.detects_anomalies
        + " It separates touching objects (instance segmentation)." * spec.objects
        + " Its classes may overlap (multi-label), so it gives a mask for each." * config.classes.overlap
        + (f" Its post-processing: {config.postprocessing}" if config.postprocessing else "")
    )


def _class_table(config: ModelConfig, scores: Scores | None) -> str:
    is_scored = scores and scores.held_out and not scores.has_only_verdicts
    metric = "case Dice" if config.model.volume else "IoU"
    scored = scores.classes if scores and is_scored else ()
    values = {item.name: item.case_dice if config.model.volume else item.iou for item in scored}
    classes = config.classes
    heading, cells = "Value in the mask", [f"`{item.value}`" for item in classes.items]
    if classes.overlap:
        heading, cells = "Threshold", [f"{one:g}" for one in config.thresholds or [0.5] * len(classes)]
    columns = [["Class", "---", *map(_text, classes.names)], [heading, "---", *cells]]
    if values:
        columns.append([f"Held-out {metric}", "---", *(percent(values.get(name)) for name in classes.names)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _scores(scores: Scores | None) -> str:
    if scores is None or not scores.held_out:
        return "There is no held-out score."
    text = scores.text
    lines = text.summary, scores.objects, text.verdict_line, scores.leak, text.reach, text.caveat
    return " ".join(_text(line) for line in lines if line)
