"""OME-Zarr images, as the specification lays them out."""

import numpy as np
import zarr

_TYPES = {"t": "time", "c": "channel"}


def write_zarr(path, pixels, axes="cyx", version="0.5", **attributes):
    """`pixels` are [y, x, c] or [z, y, x, c], of half a micron. There are two levels."""
    group = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)
    own = "zyxc"[-pixels.ndim :]
    order = [axis for axis in axes if axis not in own] + list(own)
    datasets = []
    for level, step in enumerate((1, 2)):
        values = np.expand_dims(pixels[..., ::step, ::step, :], tuple(range(len(order) - len(own))))
        values = values.transpose([order.index(axis) for axis in axes])
        chunks = tuple(max(16, side // 2) if axis in "yx" else 1 for axis, side in zip(axes, values.shape, strict=True))
        group.create_array(str(level), shape=values.shape, dtype=values.dtype, chunks=chunks)[:] = values
        scale = [step / 2 if axis in "yx" else 0.5 if axis == "z" else 1 for axis in axes]
        datasets.append({"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    stated = [
        {"name": axis, "type": _TYPES[axis]}
        if axis in _TYPES
        else {"name": axis, "type": "space", "unit": "micrometer"}
        for axis in axes
    ]
    content = {"multiscales": [{"axes": stated, "datasets": datasets}], **attributes}
    group.attrs.update({"ome": {"version": version, **content}} if version == "0.5" else content)
    return path
