"""A scene of boxes, written in every format of shapes.

A writer takes a folder and a scene, and writes only the labels, for the images `images/STEM.tif` that `write_images`
makes. A scene gives each stem its boxes, as (class, (left, top, right, bottom)). Boxes should not overlap.
"""

import csv
import io
import itertools
import json
import struct
import warnings
import zipfile

import numpy as np
import roifile
from helpers import UTM, noise, save_tiff, write
from pyogrio import raw

from maskwright import check

SIZE = (32, 40)
SCENE = {
    "a": [("bush", (2, 3, 12, 20)), ("pond", (15, 8, 38, 28))],
    "b": [("pond", (1, 1, 9, 7)), ("bush", (20, 10, 30, 30)), ("bush", (3, 20, 8, 26))],
}


def write_images(folder, scene=SCENE, size=SIZE):
    for seed, stem in enumerate(scene):
        save_tiff(folder / "images" / f"{stem}.tif", noise(seed, size), **UTM)
    return folder


def pixels(folder, **options):
    """By the name of each class but the background."""
    return {item.name: item.pixels for item in check(folder, **options).classes[1:]}


def class_names(scene):
    return sorted({name for boxes in scene.values() for name, _ in boxes})


def mask_of(boxes, names, size=SIZE):
    mask = np.zeros(size, np.uint8)
    for name, (left, top, right, bottom) in boxes:
        mask[top:bottom, left:right] = names.index(name) + 1
    return mask


def corners(box, inset=0):
    left, top, right, bottom = box
    return [[left, top], [right - inset, top], [right - inset, bottom - inset], [left, bottom - inset]]


def on_map(x, y):
    return [500000 + 2 * x, 5000000 - 2 * y]


def ring_on_map(box):
    return [on_map(*point) for point in (corners(box) * 2)[:5]]


def table(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def polygon_wkb(*rings, heights=False):
    data = struct.pack("<BII", 1, 1003 if heights else 3, len(rings))
    for ring in rings:
        points = [[*point, 7] for point in ring] if heights else ring
        data += struct.pack("<I", len(ring)) + np.array(points, "<f8").tobytes()
    return data


def write_layer(path, geometries, columns, crs=UTM["crs"], geometry_type="Polygon", **options):
    """A shapefile, or a layer of a GeoPackage, from WKB geometries."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = [
        np.array(column, object if str in map(type, column) or not column else None) for column in columns.values()
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        geometries = np.array(geometries, object)
        raw.write(path, geometries, values, list(columns), crs=crs, geometry_type=geometry_type, **options)
    return path


def _layers(folder, scene, suffix):
    for stem, boxes in scene.items():
        geometries = [polygon_wkb(ring_on_map(box)) for _, box in boxes]
        write_layer(folder / "labels" / f"{stem}{suffix}", geometries, {"class": [name for name, _ in boxes]})


def shapefile(folder, scene=SCENE, size=SIZE):
    _layers(folder, scene, ".shp")


def zipped_shapefile(folder, scene=SCENE, size=SIZE):
    shapefile(folder, scene)
    for stem in scene:
        parts = list((folder / "labels").glob(f"{stem}.*"))
        with zipfile.ZipFile(folder / "labels" / f"{stem}.zip", "w") as archive:
            for part in parts:
                archive.write(part, f"export/{part.name}")
                part.unlink()


def geopackage(folder, scene=SCENE, size=SIZE):
    _layers(folder, scene, ".gpkg")


def feature(properties, *rings):
    return {"type": "Feature", "properties": properties, "geometry": {"type": "Polygon", "coordinates": list(rings)}}


def geojson(folder, scene=SCENE, size=SIZE):
    for stem, boxes in scene.items():
        features = [feature({"class": name}, ring_on_map(box)) for name, box in boxes]
        crs = {"type": "name", "properties": {"name": UTM["crs"]}}
        write(folder / "labels" / f"{stem}.geojson", {"type": "FeatureCollection", "crs": crs, "features": features})


def coco(folder, scene=SCENE, size=SIZE):
    names = class_names(scene)
    content = {
        "images": [{"id": stem, "file_name": f"{stem}.tif", "height": size[0], "width": size[1]} for stem in scene],
        "categories": [{"id": place, "name": name} for place, name in enumerate(names)],
        "annotations": [
            {"image_id": stem, "category_id": names.index(name), "segmentation": [np.ravel(corners(box)).tolist()]}
            for stem, boxes in scene.items()
            for name, box in boxes
        ],
    }
    return write(folder / "coco.json", content)


def labelme(folder, scene=SCENE, size=SIZE):
    for stem, boxes in scene.items():
        shapes = [{"label": name, "points": corners(box, inset=1)} for name, box in boxes]
        write(folder / "labels" / f"{stem}.json", {"shapes": shapes})


def yolo(folder, scene=SCENE, size=SIZE):
    names = class_names(scene)
    write(folder / "classes.txt", "\n".join(names))
    for stem, boxes in scene.items():
        lines = [[names.index(name), *np.ravel(np.divide(corners(box), size[::-1]))] for name, box in boxes]
        write(folder / "labels" / f"{stem}.txt", "\n".join(" ".join(map(str, line)) for line in lines))


def cvat(folder, scene=SCENE, size=SIZE):
    text = ""
    for stem, boxes in scene.items():
        text += f'<image name="{stem}.tif" height="{size[0]}" width="{size[1]}">'
        for name, box in boxes:
            text += f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in corners(box))}"/>'
        text += "</image>"
    return write(folder / "annotations.xml", f"<annotations>{text}</annotations>")


def brush(mask, alpha=255):
    """Label Studio's bits for a mask: a block for each run of equal bytes in its RGBA."""
    values = np.stack([np.full(mask.shape, 9), 0 * mask, 0 * mask, mask * alpha], axis=-1).ravel()
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for value, run in itertools.groupby(values.tolist()):
        bits += f"111{len(list(run)) - 1:016b}{value:08b}"
    return np.packbits(np.array(list(bits), np.uint8)).tolist()


def label_studio_result(value, size=SIZE, control="tag"):
    return {
        "from_name": control,
        "to_name": "image",
        "original_height": size[0],
        "original_width": size[1],
        "value": value,
    }


def label_studio_task(stem, *results):
    return {"data": {"image": f"/data/upload/3/5e2cfa6e-{stem}.tif"}, "annotations": [{"result": list(results)}]}


def label_studio(folder, scene=SCENE, size=SIZE):
    tasks = []
    for stem, boxes in scene.items():
        values = [
            {"points": (100 * np.divide(corners(box), size[::-1])).tolist(), "polygonlabels": [name]}
            for name, box in boxes
        ]
        tasks.append(label_studio_task(stem, *(label_studio_result(value, size) for value in values)))
    return write(folder / "project-3.json", tasks)


def label_studio_min_brush(folder, scene=SCENE, size=SIZE):
    records = []
    for number, (stem, boxes) in enumerate(scene.items(), 1):
        sizes = {"original_height": size[0], "original_width": size[1]}
        regions = [{"rle": brush(mask_of([box], [box[0]], size)), "brushlabels": [box[0]], **sizes} for box in boxes]
        image = f"/data/local-files/?d=images%2F{stem}.tif"
        records.append({"image": image, "tag": regions, "annotator": 1, "annotation_id": number})
    return write(folder / "project-3.json", records)


def _via_geometry(box):
    x, y = np.transpose(corners(box)).tolist()
    return {"name": "polygon", "all_points_x": x, "all_points_y": y}


def via(folder, scene=SCENE, size=SIZE):
    content = {}
    for stem, boxes in scene.items():
        regions = [
            {"shape_attributes": _via_geometry(box), "region_attributes": {"class": name}} for name, box in boxes
        ]
        content[f"{stem}.tif-1"] = {"filename": f"{stem}.tif", "size": -1, "regions": regions}
    return write(folder / "via_region_data.json", content)


def via_csv(folder, scene=SCENE, size=SIZE):
    rows = [["filename", "file_size", "region_count", "region_shape_attributes", "region_attributes"]]
    for stem, boxes in scene.items():
        for name, box in boxes:
            rows.append([f"{stem}.tif", -1, len(boxes), json.dumps(_via_geometry(box)), json.dumps({"class": name})])
    return write(folder / "via_region_data.csv", table(rows))


def roi(kind, box=(0, 0, 0, 0), **fields):
    left, top, right, bottom = box
    return roifile.ImagejRoi(roitype=roifile.ROI_TYPE[kind], left=left, top=top, right=right, bottom=bottom, **fields)


def write_rois(path, *rois):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, item in enumerate(rois):
            archive.writestr(f"0001-{number:04}.roi", item.tobytes())
    return path


def imagej(folder, scene=SCENE, size=SIZE):
    """The names are read as classes only if an image has two of them. Else pass `class_field="kind"`."""
    for stem, boxes in scene.items():
        rois = [roi("RECT", box, name=f"{name}-{number}") for number, (name, box) in enumerate(boxes)]
        write_rois(folder / "labels" / f"{stem}_RoiSet.zip", *rois)


def runs_of(mask, order="F", first=1):
    edges = np.flatnonzero(np.diff(np.pad(mask.ravel(order) > 0, 1)))
    return " ".join(f"{start + first} {end - start}" for start, end in edges.reshape(-1, 2))


def run_lengths(folder, scene=SCENE, size=SIZE):
    rows = [["ImageId", "ClassId", "EncodedPixels"]]
    for stem, boxes in scene.items():
        found = [[f"{stem}.tif", name, runs_of(mask_of([(name, box)], [name], size))] for name, box in boxes]
        rows += found or [[f"{stem}.tif", "", ""]]
    return write(folder / "train.csv", table(rows))


WRITERS = {
    writer.__name__: writer
    for writer in (
        *(coco, labelme, yolo, cvat, geojson, shapefile, zipped_shapefile, geopackage),
        *(label_studio, label_studio_min_brush, via, via_csv, imagej, run_lengths),
    )
}
