"""What `predict` can write.

A new output is a class in this package, listed in OUTPUTS, and a flag in `commands/predict.py` and in
`cli/subcommands.py`.
"""

from maskwright.prediction.outputs.base import FileOutput, Output
from maskwright.prediction.outputs.for_tools import CocoOutput, CvatOutput, LabelMeOutput, LabelStudioOutput
from maskwright.prediction.outputs.of_masks import (
    AreaOutput,
    ConfidenceOutput,
    MaskOutput,
    OverlayOutput,
    PolygonOutput,
)
from maskwright.prediction.outputs.of_objects import (
    CountTable,
    NumberedOutput,
    ObjectOverlayOutput,
    ObjectPolygonOutput,
    ObjectTable,
)

_FOR_TOOLS: tuple[type[Output], ...] = (CocoOutput, LabelMeOutput, CvatOutput, LabelStudioOutput)
FORMATS = tuple(output.name for output in _FOR_TOOLS)
"""Of --format."""
OUTPUTS: dict[type[Output], str] = {
    MaskOutput: "mask",
    ConfidenceOutput: "confidence",
    OverlayOutput: "overlays",
    PolygonOutput: "polygons",
    AreaOutput: "areas",
    NumberedOutput: "objects",
    ObjectTable: "objects",
    CountTable: "objects",
    **{output: output.name for output in _FOR_TOOLS},
}
"""Each with its flag."""
OF_OBJECTS: dict[type[Output], type[FileOutput]] = {
    OverlayOutput: ObjectOverlayOutput,
    PolygonOutput: ObjectPolygonOutput,
}
"""What stands in for these when objects are asked for."""


def outputs_named(**flags: bool) -> list[type[Output]]:
    """The outputs whose flags are set."""
    asked = [output for output, flag in OUTPUTS.items() if flags.get(flag)]
    return [OF_OBJECTS.get(output, output) for output in asked] if flags.get("objects") else asked
