"""The feature cache: a frozen encoder's tokens, computed once."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.models.inference import Arithmetic, frozen_encoder
from maskwright.models.inputs import as_batch
from maskwright.models.segmenter import Segmenter
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.views import View
from maskwright.schema.plan import Precision
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.console import progress


class FeatureStore:
    """Tokens of the encoder as it is now, keyed by the pixels, the weights and every setting that shapes them.

    The model must be of a family that has tokens.
    """

    def __init__(self, model: Segmenter, cache: ArrayCache | None, precision: Precision) -> None:
        self._model = model
        self._cache = cache
        encoder, card, device = model.token_encoder, model.card, model.device
        self.spec = card.model
        self.width = encoder.info.width
        if cache:
            weights = (value.cpu().numpy() for value in encoder.state_dict().values())
            settings = repr(encoder.info), self.spec.scale, card.mean, card.std, precision, device.type
            self._identity = cache_key(*settings, *weights)
        self._encoder = frozen_encoder(model, Arithmetic.in_training(model, precision))

    def tokens(self, pixels: np.ndarray) -> Tensor:
        """float16 [rows, columns, width] on the CPU, for pixels [height, width, bands]."""
        if not self._cache:
            return self._encode(pixels)
        key = cache_key(self._identity, pixels)
        cached = self._cache.get(key)
        if cached is not None:
            return torch.tensor(cached)
        tokens = self._encode(pixels)
        self._cache.put(key, tokens.numpy())
        return tokens

    def _encode(self, pixels: np.ndarray) -> Tensor:
        normalised = self._model.normalise(self._as_batch(pixels))
        return self._encoder(normalised)[0].to("cpu", torch.float16)

    def _as_batch(self, pixels: np.ndarray) -> Tensor:
        return as_batch(pixels).to(self._model.device)

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> Tensor:
        """The whole model's [outputs, height, width], from cached tokens."""
        tokens = self.tokens(pixels).to(self._model.device)
        context = self._model.eval().context(tokens[None])
        return self._model(self._as_batch(pixels), context, with_depth=True)[0]

    def fill(
        self, views: Iterable[View], store: PixelStore, expected: int, enough: Callable[[int], bool] = lambda _: False
    ) -> list[View]:
        """Encode what is not cached yet, until so many are `enough`. Gives those views. Every process must call."""
        done: list[View] = []
        with progress("Encoding", expected) as advance:
            for one_for_each_process in kit.groups(views, kit.world_size()):
                for view in kit.shard(one_for_each_process):
                    pixels, _ = view.read(store)
                    self.tokens(pixels)
                done += one_for_each_process
                advance(by=len(one_for_each_process))
                if any(kit.gather(enough(len(done)))):
                    break
        return done
