"""A model's throughput."""

from maskwright.schema.record import Record


class Rate(Record):
    """`rate.json`: on the machine that trained it, from pixels in memory to a mask."""

    fps: float
    height: int
    width: int
    """Of the training image of median size."""
    slices: int | None = None
    hardware: str
    arithmetic: str

    @property
    def pace(self) -> str:
        """Such as `12 images a second`, or `an image in 3.5 s`."""
        text = images_a_second(self.fps)
        return text.replace("an image", "a volume").replace("images", "volumes") if self.slices else text

    def __str__(self) -> str:
        size = f"{self.width} x {self.height} pixels"
        if self.slices:
            size = f"{self.slices} x {self.height} x {self.width} voxels, without resampling"
        return f"{self.pace} at {size}, on {self.hardware}, in {self.arithmetic}"


def images_a_second(fps: float) -> str:
    if fps < 1:
        return f"an image in {1 / fps:,.1f} s"
    return f"{fps:,.{0 if fps >= 20 else 1}f} images a second"
