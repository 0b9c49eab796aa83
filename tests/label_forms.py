"""One generated set of scenes, written in every form that labels can have."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tifffile
from helpers import noise, save, save_tiff, write

SIZE = (48, 64)
COLORS = np.array([[0, 0, 0], [250, 0, 0], [0, 250, 0], [0, 0, 250], [250, 250, 0]], np.uint8)


class Box(NamedTuple):
    name: str
    left: int
    top: int
    right: int
    bottom: int

    @property
    def area(self):
        return (self.right - self.left) * (self.bottom - self.top)

    def corners(self, inset=0):
        right, bottom = self.right - inset, self.bottom - inset
        return [[self.left, self.top], [right, self.top], [right, bottom], [self.left, bottom]]


@dataclass
class Scenes:
    """Boxes that do not overlap. `names` is the order in which this form numbers the classes."""

    boxes: list[list[Box]]
    names: list[str]
    seed: int

    @classmethod
    def random(cls, seed, names, images=4):
        """Each class is in the first image, and then where chance puts it. Boxes lie on JPEG's grid."""
        rng = np.random.default_rng(seed)
        cells = [(left, top) for left in range(0, SIZE[1], 16) for top in range(0, SIZE[0], 16)]
        boxes = []
        for image in range(images):
            drawn = list(names) if image == 0 else rng.choice(names, rng.integers(1, 6)).tolist()
            places = rng.permutation(cells)[: len(drawn)].tolist()
            sides = rng.choice([8, 16], (len(drawn), 2)).tolist()
            boxes.append([Box(n, x, y, x + w, y + h) for n, (x, y), (w, h) in zip(drawn, places, sides, strict=True)])
        return cls(boxes, list(names), seed)

    def in_order(self, names):
        return Scenes(self.boxes, list(names), self.seed)

    def mask(self, boxes, names=None):
        mask = np.zeros(SIZE, np.uint8)
        for box in boxes:
            mask[box.top : box.bottom, box.left : box.right] = (names or self.names).index(box.name) + 1
        return mask

    def pixels(self):
        """By name."""
        every = [box for boxes in self.boxes for box in boxes]
        areas = {name: sum(box.area for box in every if box.name == name) for name in self.names}
        return {"background": len(self.boxes) * SIZE[0] * SIZE[1] - sum(areas.values()), **areas}

    def each(self, folder, pattern="images/p{}.png"):
        """Write each image, and yield its stem and boxes."""
        for index, boxes in enumerate(self.boxes):
            save(folder / pattern.format(index), noise(1000 * self.seed + index, SIZE))
            yield f"p{index}", boxes

    def list_names(self, path, background=("background",)):
        write(path, "\n".join([*background, *self.names]))


def index_masks(scenes, folder):
    scenes.list_names(folder / "classes.txt")
    for stem, boxes in scenes.each(folder):
        save(folder / "masks" / f"{stem}.png", scenes.mask(boxes))


def palette_masks(scenes, folder):
    scenes.list_names(folder / "classes.txt")
    for stem, boxes in scenes.each(folder):
        save(folder / "masks" / f"{stem}.png", scenes.mask(boxes), COLORS)


def grey_masks(scenes, folder):
    levels = np.linspace(0, 255, len(scenes.names) + 1).astype(np.uint8)
    rows = zip(levels, ["background", *scenes.names], strict=True)
    write(folder / "classes.txt", "\n".join(f"{level} {name}" for level, name in rows))
    for stem, boxes in scenes.each(folder):
        save(folder / "masks" / f"{stem}.png", levels[scenes.mask(boxes)])


def _color_masks(scenes, folder, suffix, **options):
    rows = (f"{name},{r},{g},{b}" for name, (r, g, b) in zip(["background", *scenes.names], COLORS, strict=False))
    write(folder / "class_dict.csv", "\n".join(["name,r,g,b", *rows]))
    for stem, boxes in scenes.each(folder):
        save(folder / "masks" / f"{stem}{suffix}", COLORS[scenes.mask(boxes)], **options)


def color_masks(scenes, folder):
    _color_masks(scenes, folder, ".png")


def jpeg_masks(scenes, folder):
    _color_masks(scenes, folder, ".jpg", quality=100, subsampling=0)


def planes(scenes, folder):
    scenes.list_names(folder / "classes.txt", ())
    for stem, boxes in scenes.each(folder):
        one_hot = scenes.mask(boxes)[..., None] == np.arange(1, len(scenes.names) + 1)
        save_tiff(folder / "masks" / f"{stem}.tif", one_hot.astype(np.uint8))


def planes_with_background(scenes, folder):
    scenes.list_names(folder / "classes.txt")
    for stem, boxes in scenes.each(folder):
        save(folder / "masks" / f"{stem}.npy", np.eye(len(scenes.names) + 1, dtype=np.float32)[scenes.mask(boxes)])


def planes_as_pages(scenes, folder):
    scenes.list_names(folder / "classes.txt")
    (folder / "masks").mkdir(parents=True)
    for stem, boxes in scenes.each(folder):
        pages = scenes.mask(boxes) == np.arange(len(scenes.names) + 1)[:, None, None]
        tifffile.imwrite(folder / "masks" / f"{stem}.tif", pages.astype(np.uint8), photometric="minisblack")


def file_for_each_class(scenes, folder):
    for stem, boxes in scenes.each(folder):
        for value, name in enumerate(scenes.names, 1):
            save(folder / "masks" / name / f"{stem}.png", (scenes.mask(boxes) == value) * np.uint8(255))


def file_for_each_class_present(scenes, folder):
    for stem, boxes in scenes.each(folder):
        for name in {box.name for box in boxes}:
            save(folder / "masks" / f"{stem}_{name}.png", scenes.mask([box for box in boxes if box.name == name]) > 0)


def file_for_each_object(scenes, folder):
    for stem, boxes in scenes.each(folder):
        for number, box in enumerate(boxes):
            save(folder / "masks" / stem / f"{box.name}_{number}.png", scenes.mask([box]) > 0)


def folders_with_own_numbering(scenes, folder):
    for stem, boxes in scenes.each(folder, "p{}_json/img.png"):
        names = list(dict.fromkeys(box.name for box in boxes))
        save(folder / f"{stem}_json" / "label.png", scenes.mask(boxes, names), COLORS)
        write(folder / f"{stem}_json" / "label_names.txt", "\n".join(["_background_", *names]))


def labelme(scenes, folder):
    for stem, boxes in scenes.each(folder):
        shapes = [{"label": box.name, "points": box.corners(1)} for box in boxes]
        write(folder / "images" / f"{stem}.json", {"shapes": shapes})


def yolo(scenes, folder):
    write(folder / "data.yaml", f"names: {scenes.names}")
    for stem, boxes in scenes.each(folder):
        rows = ([scenes.names.index(box.name), *(np.array(box.corners()) / SIZE[::-1]).ravel()] for box in boxes)
        write(folder / "labels" / f"{stem}.txt", "\n".join(" ".join(map(str, row)) for row in rows))


def coco(scenes, folder):
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": n} for i, n in enumerate(scenes.names)],
    }
    for stem, boxes in scenes.each(folder):
        content["images"].append({"id": stem, "file_name": f"{stem}.png"})
        for box in boxes:
            outline = [np.ravel(box.corners()).tolist()]
            annotation = {"image_id": stem, "category_id": scenes.names.index(box.name), "segmentation": outline}
            content["annotations"].append(annotation)
    write(folder / "coco.json", content)


def cvat(scenes, folder):
    images = []
    for stem, boxes in scenes.each(folder):
        points = [";".join(f"{x},{y}" for x, y in box.corners()) for box in boxes]
        shapes = "".join(f'<polygon label="{box.name}" points="{p}"/>' for box, p in zip(boxes, points, strict=True))
        images.append(f'<image name="{stem}.png" width="{SIZE[1]}" height="{SIZE[0]}">{shapes}</image>')
    write(folder / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")


def _features(boxes, column):
    polygons = [{"type": "Polygon", "coordinates": [(box.corners() * 2)[:5]]} for box in boxes]
    properties = [{column: box.name} if column else {} for box in boxes]
    features = [{"type": "Feature", "properties": p, "geometry": g} for p, g in zip(properties, polygons, strict=True)]
    return {"type": "FeatureCollection", "features": features}


def geojson(scenes, folder, column="class"):
    for stem, boxes in scenes.each(folder):
        write(folder / "labels" / f"{stem}.geojson", _features(boxes, column))


def geojson_for_each_class(scenes, folder):
    for stem, boxes in scenes.each(folder):
        for name in scenes.names:
            write(folder / "labels" / name / f"{stem}.geojson", _features([b for b in boxes if b.name == name], None))


def via(scenes, folder):
    content = {}
    for stem, boxes in scenes.each(folder):
        regions = []
        for box in boxes:
            xs, ys = np.array(box.corners()).T.tolist()
            outline = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
            regions.append({"shape_attributes": outline, "region_attributes": {"class": box.name}})
        content[f"{stem}.png1"] = {"filename": f"{stem}.png", "size": 1, "regions": regions, "file_attributes": {}}
    write(folder / "images" / "via_region_data.json", content)


def label_studio(scenes, folder):
    tasks = []
    for stem, boxes in scenes.each(folder):
        results = []
        for box in boxes:
            value = {"points": (100 * np.array(box.corners()) / SIZE[::-1]).tolist(), "polygonlabels": [box.name]}
            sizes = {"original_height": SIZE[0], "original_width": SIZE[1]}
            results.append({"type": "polygonlabels", "from_name": "label", "to_name": "image", "value": value, **sizes})
        image = f"/data/upload/1/0a1b2c3d-{stem}.png"
        tasks.append({"id": len(tasks), "data": {"image": image}, "annotations": [{"id": 1, "result": results}]})
    write(folder / "export.json", tasks)


def run_lengths(scenes, folder):
    rows = ["ImageId,class,EncodedPixels"]
    for stem, boxes in scenes.each(folder):
        for value, name in enumerate(scenes.names, 1):
            edges = np.flatnonzero(np.diff((scenes.mask(boxes) == value).T.ravel(), prepend=False, append=False))
            runs = np.column_stack([edges[::2] + 1, edges[1::2] - edges[::2]])
            rows.append(f"{stem}.png,{name},{' '.join(map(str, runs.ravel()))}")
    write(folder / "train.csv", "\n".join(rows))


NAMED_FORMS = [
    index_masks,
    palette_masks,
    grey_masks,
    color_masks,
    jpeg_masks,
    planes,
    planes_with_background,
    planes_as_pages,
    file_for_each_class,
    file_for_each_class_present,
    file_for_each_object,
    folders_with_own_numbering,
    labelme,
    yolo,
    coco,
    cvat,
    geojson,
    geojson_for_each_class,
    via,
    label_studio,
    run_lengths,
]


def _binary(value, suffix, **options):
    def form(scenes, folder):
        for stem, boxes in scenes.each(folder):
            region = scenes.mask(boxes) > 0
            save(folder / "masks" / f"{stem}{suffix}", np.multiply.outer(region, np.array(value, np.uint8)), **options)

    form.__name__ = f"0_and_{value}{suffix}"
    return form


def numbered_objects(scenes, folder):
    for stem, boxes in scenes.each(folder):
        mask = sum((scenes.mask([box]) > 0) * np.uint16(number) for number, box in enumerate(boxes, 1))
        save(folder / "masks" / f"{stem}.png", mask)


UNNAMED_BINARY_FORMS = [
    _binary(1, ".png"),
    _binary(255, ".png"),
    _binary(255, ".jpg", quality=100),
    _binary((200, 30, 30), ".png"),
    _binary(1, ".png", palette=COLORS),
]
