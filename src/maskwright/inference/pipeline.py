"""Images to outputs on three threads: one opens the next image, the caller's runs the model, and one writes."""

import errno
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.errors import FileError
from maskwright.inference.layers import in_layer
from maskwright.inference.output_folder import Job, OutputFolder
from maskwright.inference.outputs import FileOutput, JointOutput, MaskOutput, Output, feed, feed_layers
from maskwright.inference.postprocessing import Part, Wanted
from maskwright.inference.predictor import Predictor
from maskwright.inference.slide_outputs import output_for
from maskwright.inference.slides import for_model, scale_in_words
from maskwright.io.images import from_side_files, open_image
from maskwright.io.ledger import Origin
from maskwright.io.masks import read_indices
from maskwright.io.opening import content_digest
from maskwright.io.pyramid import Level
from maskwright.io.raster import Raster
from maskwright.io.writing import mask_suffix
from maskwright.schema.classes import Classes
from maskwright.schema.window import blocks
from maskwright.support.busy_cores import yielding_busy_cores
from maskwright.support.console import say
from maskwright.support.threads import hand_over, prefetch

_QUEUE_LENGTH = 4
"""How many parts the model may be ahead of the writer. This keeps memory flat when writing is slow."""
_END_OF_IMAGE = object()

Advance = Callable[..., None]


class _Opened(NamedTuple):
    job: Job
    image: Raster | None
    """None if the job has failed already."""


def run_jobs(jobs: Iterable[Job], predictor: Predictor, identity: str, folder: OutputFolder, advance: Advance) -> None:
    """Write each job's outputs. A file that cannot be used gives its job an `error`, and the rest go on.

    `identity` differs whenever the same image could get another mask.
    """
    pipeline = _Pipeline(predictor, identity, folder)

    def write_all(stream: Iterator[Any]) -> None:
        for job, image in stream:
            rest_of_image = takewhile(lambda message: message is not _END_OF_IMAGE, stream)
            messages = _with_progress(rest_of_image, job, advance)
            if image is not None:
                with _failing_alone(job):
                    pipeline.write(job, image, _parts_or_raise(messages))
            for _ in messages:  # What a failure left over is not the next image's.
                pass

    with yielding_busy_cores(), closing(pipeline.predict(jobs)) as predicted:
        hand_over(predicted, write_all, _QUEUE_LENGTH)


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """A fault of this image's own files becomes its `error`. A full disk stops all."""
    try:
        yield
    except FileError as error:
        job.error = str(error)
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.ELOOP):
            raise
        job.error = f"{job.path}: gives an output whose path cannot be used ({error.strerror}). Rename it."


@dataclass
class _Pipeline:
    predictor: Predictor
    identity: str
    folder: OutputFolder
    said: set[str] = field(default_factory=set)

    def open(self, job: Job) -> _Opened:
        """The first thread: open the image, and find out what it needs."""
        with _failing_alone(job):
            with ExitStack() as stack:
                image = stack.enter_context(open_image(job.sources.images, job.sources.band_names, job.sources.spacing))
                config = self.predictor.config
                suffix = mask_suffix(for_model(image, config, job.pixel_size), config.classes)
                job.mask = self.folder.path / job.file_name(suffix)
                job.masks = self.folder.files(MaskOutput, job, suffix)
                job.pixel_size = job.pixel_size or self.folder.kept_pixel_size(job)
                image = for_model(image, config, job.pixel_size)
                job.is_slide = isinstance(image, Level)
                content = _image_identity(job, image)
                if not job.is_earlier:
                    job.origin = Origin(self.identity, content, os.path.abspath(job.path))
                    job.stale = self.folder.stale_files(job, suffix)
                elif content != job.origin.image:
                    raise FileError(job.path, "has changed since its mask was written.")
                job.measurements = self.folder.kept_measurements(job)
                job.needed = [*job.stale, *(one.kind for one in self.folder.tables if one.kind not in job.measurements)]
                if isinstance(image, Level):
                    self._announce(job, image)
                stack.pop_all()  # The second thread closes it.
            return _Opened(job, image)
        return _Opened(job, None)

    def _announce(self, job: Job, level: Level) -> None:
        """What cannot take a slide is refused before any work. A scale that is only assumed becomes a warning."""
        for kind in job.needed:
            output_for(kind, level, self.predictor.config)
        scale, is_assumed = scale_in_words(level, self.predictor.config)
        if not is_assumed and scale not in self.said:
            self.said.add(scale)
            say(scale)

    def predict(self, jobs: Iterable[Job]) -> Generator[Any, None, None]:
        """The second thread. For each job: an _Opened, its Parts, a FileError if they break off, and _END_OF_IMAGE."""
        with closing(prefetch(map(self.open, jobs))) as opened_jobs:
            for opened in self.predictor.ahead(opened_jobs, self._image_for_model):
                yield opened
                if opened.image is not None:
                    try:
                        with opened.image:
                            yield from self._predicted_parts(opened.job, opened.image)
                    except FileError as error:
                        yield error
                yield _END_OF_IMAGE

    def _image_for_model(self, opened: _Opened) -> Raster | None:
        return opened.image if self._fed_by_model(opened.job) else None

    def _predicted_parts(self, job: Job, image: Raster) -> Iterator[Part]:
        wishes = [output_for(kind, image, self.predictor.config).wanted for kind in self._fed_by_model(job)]
        job.is_unfamiliar = bool(self.predictor.unfamiliar(image, to_predict=bool(wishes)))
        job.area = self.predictor.area_to_predict(image)
        if wishes:
            yield from self.predictor.masks(image, Wanted.by_any(wishes))

    def _fed_by_model(self, job: Job) -> list[type[Output]]:
        return [output for output in job.needed if output.mask_block is None or job.is_slide]

    def write(self, job: Job, image: Raster, parts: Iterable[Part]) -> None:
        """The third thread: first the outputs that the model feeds, and then those that read the written mask."""
        self.folder.make_subfolders(job)
        self.folder.ledger.add_model(self.identity, self.predictor.config.classes)
        with self._started(job, self._fed_by_model(job), image) as outputs:
            feed(outputs, parts)
        for output in job.needed:
            if output.mask_block is not None and not job.is_slide:
                with self._written(job, job.masks.paths[-1]) as mask, self._started(job, [output], mask) as outputs:
                    feed_layers(outputs, self._layers(job, mask, output.mask_block))

    def _written(self, job: Job, path: Path) -> Raster:
        return open_image([path], spacing=job.sources.spacing)

    def _layers(self, job: Job, mask: Raster, side: int) -> Iterator[Iterator[Part]]:
        classes = self.predictor.config.classes
        if not classes.overlap:
            yield _mask_parts(mask, classes, side)
        for index, path in enumerate(job.masks.of_classes):
            with self._written(job, path) as own:
                yield (in_layer(part, index) for part in _mask_parts(own, classes.binary(index), side))

    @contextmanager
    def _started(self, job: Job, kinds: Sequence[type[Output]], raster: Raster) -> Iterator[list[Output]]:
        """No file gets its name until all of these outputs have closed, so a failure leaves none of them."""
        config, outputs, tables = self.predictor.config, [], {}
        with ExitStack() as stack:
            for kind in kinds:
                if issubclass(kind, FileOutput):
                    files = self.folder.temporary(kind, job, stack)
                    outputs += output_for(kind, raster, config).start(files, raster, config, stack)
                elif issubclass(kind, JointOutput):
                    tables[kind] = stack.enter_context(output_for(kind, raster, config)(raster, config))
            yield [*outputs, *tables.values()]
        job.measurements |= {kind: table.measurement for kind, table in tables.items()}


def _mask_parts(mask: Raster, classes: Classes, side: int) -> Iterator[Part]:
    for window in blocks(mask.height, mask.width, side):
        yield Part(window, read_indices(mask, classes.as_written(), window))


def _image_identity(job: Job, image: Raster) -> str:
    """Differs whenever the image's content or its place on the map does, or a slide's pixel size."""
    transform = image.geo.transform if image.geo else image.pixel_size if isinstance(image, Level) else None
    return content_digest(*job.sources.images) + from_side_files(image) + repr(job.sources.spacing or transform)


def _parts_or_raise(messages: Iterator[Part | FileError]) -> Iterator[Part]:
    for message in messages:
        if isinstance(message, FileError):
            raise message
        yield message


def _with_progress(messages: Iterator[Any], job: Job, advance: Advance) -> Iterator[Part | FileError]:
    """Move the progress bar by one in all, and within a large scene as its parts arrive."""
    done = 0.0
    for message in messages:
        if isinstance(message, Part):
            fraction = min(message.window.area / job.area, 1 - done)
            advance(by=fraction)
            done += fraction
        yield message
    advance(by=1 - done)
