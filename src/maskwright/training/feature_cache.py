"""The feature cache: the tokens of a frozen encoder."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.models.encoders import token_grid
from maskwright.models.fast_model import CPU_BATCH_TOKENS, frozen_encoder
from maskwright.models.segmenter import Segmenter, as_batch
from maskwright.schema.plan import Precision
from maskwright.support.arrays import fetch, one_behind, to_device
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.console import progress
from maskwright.training.store import PixelStore
from maskwright.training.views import View

_MAX_BATCH_TOKENS = 20_000


class FeatureStore:
    """Tokens of the encoder as it is now, keyed by the pixels, the weights and every setting that shapes them.

    The model must be of a family that has tokens.
    """

    def __init__(self, model: Segmenter, cache: ArrayCache | None, precision: Precision) -> None:
        self._model = model
        self._cache = cache
        encoder, config, device = model.token_encoder, model.config, model.device
        self.spec = config.model
        self.width = encoder.info.width
        tokens = CPU_BATCH_TOKENS if device.type == "cpu" else _MAX_BATCH_TOKENS
        self.batch_size = max(1, tokens // math.prod(token_grid(self.spec, self.spec.tile, self.spec.tile)))
        """How many views this process encodes at once."""
        if cache:
            weights = (value.cpu().numpy() for value in encoder.state_dict().values())
            settings = repr(encoder.info), self.spec.scale, config.mean, config.std, precision, device.type
            self._identity = cache_key(*settings, *weights)
        self._encoder = frozen_encoder(model, precision)

    def tokens(self, pixels: np.ndarray) -> Tensor:
        """float16 [rows, columns, width] on the CPU, for pixels [height, width, bands]."""
        if not self._cache:
            return self.encode([pixels])[0]
        key = cache_key(self._identity, pixels)
        cached = self._cache.get(key)
        if cached is not None:
            return torch.tensor(cached)
        (tokens,) = self.encode([pixels])
        self._cache.put(key, tokens.numpy())
        return tokens

    def encode(self, tiles: Sequence[np.ndarray]) -> Tensor:
        """The tokens of tiles of one shape, without the cache."""
        return self._encoded(tiles).cpu()

    def _encoded(self, tiles: Sequence[np.ndarray]) -> Tensor:
        return self._encoder(self.normalised(np.stack(tiles))).half()

    def _start_missing(self, tiles: Iterable[np.ndarray]) -> Callable[[], None]:
        """Start to encode those that are not cached. Calling the result waits for their tokens, and caches them."""
        cache = self._cache
        assert cache
        by_shape: dict[tuple[int, ...], dict[str, np.ndarray]] = defaultdict(dict)
        for pixels in tiles:
            key = cache_key(self._identity, pixels)
            if cache.get(key) is None:
                by_shape[pixels.shape][key] = pixels
        fetched = fetch([self._encoded(list(missing.values())) for missing in by_shape.values()])

        def finish() -> None:
            for keys, batch in zip(by_shape.values(), fetched(), strict=True):
                for key, tokens in zip(keys, batch, strict=True):
                    cache.put(key, tokens)

        return finish

    def normalised(self, pixels: np.ndarray) -> Tensor:
        """[tiles, bands, height, width], on the model's device."""
        return self._model.normalise(self._as_batch(pixels))

    def _as_batch(self, pixels: np.ndarray) -> Tensor:
        return to_device(as_batch(pixels), self._model.device)

    @torch.no_grad()
    def context(self, pixels: np.ndarray) -> Tensor:
        """The head's log-probabilities [1, classes, y, x], from cached tokens."""
        return self._model.context(to_device(self.tokens(pixels), self._model.device)[None], self.normalised(pixels))

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> Tensor:
        """The whole model's [outputs, height, width], from cached tokens."""
        self._model.eval()
        return self._model(self._as_batch(pixels), self.context(pixels), all_channels=True)[0]

    def fill(
        self, views: Iterable[View], store: PixelStore, expected: int, enough: Callable[[int], bool] | None = None
    ) -> list[View]:
        """Encode what is not cached yet, until so many are `enough`. Gives those views. Every process must call.

        While a GPU encodes one batch, the host caches the last and reads the next.
        """

        def until_enough() -> Iterator[Sequence[View]]:
            started = 0
            for batch in kit.groups(views, sum(kit.gather(self.batch_size))):
                yield batch
                started += len(batch)
                advance(by=len(batch))
                if any(kit.gather(bool(enough and enough(started)))):
                    return

        def start(batch: Sequence[View]) -> Callable[[], None]:
            return self._start_missing(view.read(store)[0] for view in kit.shard(batch))

        with progress("Encoding", expected) as advance:
            done = list(one_behind(until_enough(), start))
        kit.gather(None)  # Each waits for the others' tokens.
        return done
