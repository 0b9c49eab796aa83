"""`paint`: a local page on which a few strokes give a model."""

import os
import sys
import threading
import webbrowser
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from maskwright import kit
from maskwright.api.flags import DataFlags, data_options
from maskwright.apps.paint.features import FeatureCache
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.jobs import Jobs
from maskwright.apps.paint.live_model import Start
from maskwright.apps.paint.loading import load_labels, numbers_of, read_labels
from maskwright.apps.paint.routes import Routes
from maskwright.apps.paint.server import Server
from maskwright.apps.paint.store import Store, check_folder
from maskwright.data.formats.painting import PaintFolder
from maskwright.errors import FileError, MaskwrightError, Stopped, count, some
from maskwright.inference.model import ModelOptions, is_onnx, open_model
from maskwright.models.hub import on_this_machine
from maskwright.schema.model_config import refuse_overlap, refuse_volumes
from maskwright.schema.results import PaintResult
from maskwright.schema.spec import Bands
from maskwright.support.console import say
from maskwright.support.files import PathLike, optional_path, temporary_beside
from maskwright.support.lock import locked
from maskwright.support.signals import handling, stop_now

_MAX_PORT = 65535
_USUAL_PORT = 8765
"""A page that was left open finds its server there again."""
_FIRST_CLASSES = 2


def paint(
    images: PathLike,
    *,
    out: PathLike,
    port: int | None = None,
    masks: PathLike | Iterable[PathLike] | None = None,
    classes: PathLike | None = None,
    ignore: str | int | Iterable[str | int] | None = None,
    objects: bool | None = None,
    class_field: str | None = None,
    missing_labels: Literal["background", "skip"] | None = None,
    skip_bad: bool = False,
    init: PathLike | None = None,
    device: str = "auto",
) -> PaintResult:
    """Serve the page on loopback until Ctrl+C. `check` and `train` take the folder `out` as it is.

    `masks` are labels to correct, which are read as `check` reads them, with the options from `classes` to `skip_bad`.
    `init` is a run to start from. `port` 0 takes any that is free.
    """
    if port is not None and not 0 <= port <= _MAX_PORT:
        raise MaskwrightError(f"--port must be from 0 to {_MAX_PORT}.")
    flags = DataFlags(masks=masks, classes=classes, ignore=ignore, objects=objects, skip_bad=skip_bad)
    labels = data_options(images, flags | {"class_field": class_field, "missing_labels": missing_labels})
    if not labels.masks and labels.flags():
        passed = some(f"--{name.replace('_', '-')}" for name in labels.flags())
        raise MaskwrightError(f"Without --masks there are no labels to read. Pass that too, or leave out {passed}.")

    init = optional_path(init)
    images, folder = Path(os.path.abspath(images)), PaintFolder(Path(out))
    check_folder(folder, images)
    if init and is_onnx(init):
        raise FileError(init, "cannot be trained further. Give --init the run or the model folder that it came from.")
    catalog = read_labels(images, labels) if labels.masks else None
    if catalog:
        refuse_overlap(catalog.classes, "`paint`", "these labels", "Give --masks those of one class at a time.")
    gallery = Gallery(images, [path for one in catalog.samples for path in one.sources.label_files] if catalog else ())
    with kit.process_group(device) as local_device:
        predictor = open_model(init, local_device, ModelOptions()).predictor if init else None
        if predictor:
            refuse_volumes(predictor.config, "`paint`")
            refuse_overlap(predictor.config.classes, "`paint`", "this model", "Leave out --init.")
            _check_bands(predictor.config.bands, gallery)
        with locked(folder.folder):
            store = Store(folder, gallery)
            start = Start(predictor, numbers_of(predictor.config.classes, store), gallery) if predictor else None
            if catalog:
                load_labels(catalog, store, gallery)
            while len(store.painting.classes) < _FIRST_CLASSES:
                store.add_class()
            for path, warning in store.warnings:
                say(f"  warning: {warning} [{path}]")
            jobs = Jobs(store, gallery, device, init and on_this_machine(init).absolute())
            routes = Routes(store, gallery, FeatureCache(gallery, local_device), start, jobs)
            server = _listen(port, routes)
            with server.socket:
                if gallery.left_out:
                    say(
                        f"Left out {count(len(gallery.left_out), 'image')}, taken for masks or previews: {some(gallery.left_out)}"
                    )
                say(f"{count(len(gallery.sources), 'image')} in {images}. Each stroke is saved in {folder.folder}.")
                _serve(server, jobs, folder)
    painted = store.painted()
    return PaintResult(folder=folder.folder, images=len(painted), strokes=sum(map(len, painted.values())))


def _check_bands(of_init: Bands, gallery: Gallery) -> None:
    for key in gallery.traits.sampled[:1] if gallery.sources else ():
        try:
            gallery.pixels(key, gallery.size(key).whole.centre(1), of_init)
        except FileError as error:
            raise MaskwrightError(
                f"The model of --init cannot read these images. {error} Or leave out --init."
            ) from None


def _listen(port: int | None, routes: Routes) -> Server:
    if port is None:
        with suppress(MaskwrightError):
            return Server(_USUAL_PORT, routes.router())
    return Server(port or 0, routes.router())


def _serve(server: Server, jobs: Jobs, folder: PaintFolder) -> None:
    try:
        with handling(stop_now), suppress(KeyboardInterrupt, Stopped), temporary_beside(folder.painting) as private:
            has_screen = sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
            if has_screen and sys.stderr.isatty():
                _open_in_browser(server.address, private)
            say(f"Paint at {server.address} and stop with Ctrl+C.")
            server.serve_forever()
    finally:
        jobs.cancel()


def _open_in_browser(address: str, new_folder: Path) -> None:
    """Through a page that only this user can read. On the browser's command line, all users would see the token."""
    new_folder.mkdir(0o700)
    page = new_folder / "open.html"
    page.write_text(f'<meta http-equiv="refresh" content="0;url={address}"><a href="{address}">Paint</a>', "utf-8")
    threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
