"""The whole model, from raw pixels to logits, and its folder on disk."""

import time
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save as serialise
from torch import Tensor, nn

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.compact import Compact
from maskwright.models.detail import Detail
from maskwright.models.encoder import TokenEncoder, band_mix
from maskwright.models.heads import AttentionHead, TokenHead
from maskwright.models.hub import cached_weights, weights_file
from maskwright.models.presets import TRANSFORMERS
from maskwright.models.standard import Standard, repository_of
from maskwright.schema.card import CARD_FILE, Card
from maskwright.schema.plan import ModelSpec
from maskwright.support.files import atomic

_WEIGHTS = "model.safetensors"
_MOST_DEVIATIONS = 12.0
_LEAST_LOG_PROBABILITY = -8.0


class Segmenter(nn.Module):
    """Raw pixels [batch, bands, height, width], of any dtype and size and NaN where missing, to logits of that size.

    It is either one `network`, or a `head` on an `encoder`, or a `detail` network, or the last two together.
    With `load`, pretrained weights are loaded. A `custom` network takes normalised pixels.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, card: Card, *, load: bool = False, custom: nn.Module | None = None) -> None:
        super().__init__()
        self.card = card
        spec, bands, classes = card.model, len(card.bands.chosen), len(card.classes)
        self.register_buffer("mean", torch.tensor(card.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).view(-1, 1, 1), persistent=False)
        self.network: nn.Module | None = None
        self.encoder: TokenEncoder | None = None
        self.head: TokenHead | AttentionHead | None = None
        if spec.head == "custom":
            if custom is None:
                raise MaskwrightError(
                    "This model is a torch module of your own, and its code is not stored. "
                    "Use it from Python, and pass a fresh one as `module=`."
                )
            self.network = custom
        elif spec.has_tokens:
            self.encoder = TokenEncoder(spec, band_mix(bands, card.bands.chosen_names), load=load)
            self.head = (TokenHead if spec.head == "tokens" else AttentionHead)(self.encoder.width, classes)
        elif spec.head == "compact":
            self.network = Compact(spec, bands, classes, load=load)
        elif spec.head:
            self.network = Standard(spec, bands, classes, load=load)
        self.detail = Detail(bands, classes, spec.detail, context=spec.has_tokens) if spec.detail else None

    @property
    def backbone(self) -> nn.Module | None:
        """The part that `encoder_rate` applies to."""
        if isinstance(self.network, Compact):
            return self.network.encoder
        return self.network.net.encoder if isinstance(self.network, Standard) else self.encoder

    def normalise(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() - self.mean) / self.std).nan_to_num(0.0).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def context(self, tokens: Tensor) -> Tensor:
        """The head's log-probabilities for each cell."""
        assert self.head is not None
        log_p = self.head(tokens).float().log_softmax(1)
        return log_p if self.detail is None else log_p.clamp(min=_LEAST_LOG_PROBABILITY)

    def forward(self, pixels: Tensor, context: Tensor | None = None) -> Tensor:
        """`context`, if it is known already, saves running the encoder and the head."""
        x = self.normalise(pixels)
        if self.network is not None:
            height, width = x.shape[2:]
            least = 128 if self.card.model.head == "pan" else 64
            multiple = 16 if self.card.model.head == "compact" else 32
            below, right = (
                max((size + multiple - 1) // multiple, least // multiple) * multiple - size for size in (height, width)
            )
            x = F.pad(x, (0, right, 0, below), mode="replicate")  # Skip connections need sides that halve evenly.
            return self._checked(self.network(x), x)[:, :, :height, :width]
        if context is None and self.encoder is not None:
            context = self.context(self.encoder(x))
        if self.detail is not None:
            return self.detail(x, context)
        assert context is not None
        return F.interpolate(context, x.shape[2:], mode="bilinear")

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """The encoder's features, [batch, width, y, x] for each level, each covering the whole of `pixels`."""
        x = self.normalise(pixels)
        if self.encoder is not None:
            return [self.encoder(x).permute(0, 3, 1, 2)]
        x = F.interpolate(x, [max(32, round(side / 32) * 32) for side in x.shape[2:]], mode="bilinear")
        if isinstance(self.network, Standard):
            return self.network.net.encoder(x)[2:]
        if isinstance(self.network, Compact):
            return self.network.encoder(x)
        assert self.detail is not None
        return self.detail.levels(self.detail.stem(x))

    def _checked(self, output: Tensor | Mapping[str, Tensor], pixels: Tensor) -> Tensor:
        logits = output.get("out") if isinstance(output, Mapping) else output
        if not isinstance(logits, Tensor) or logits.ndim != 4 or logits.shape[1] != len(self.card.classes):
            raise MaskwrightError(
                f"The model must return logits [batch, {len(self.card.classes)}, height, width], one channel for each "
                f"class, or a dict with them under 'out'. It returned {getattr(logits, 'shape', type(output).__name__)}."
            )
        same = self.card.model.head != "custom" or logits.shape[2:] == pixels.shape[2:]
        return logits if same else F.interpolate(logits.float(), pixels.shape[2:], mode="bilinear")

    def save(self, folder: Path) -> None:
        """Write a new model folder, whole or not at all."""
        weights = {
            key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in self.state_dict().items()
        }
        with atomic(folder) as temporary:
            temporary.mkdir()
            (temporary / _WEIGHTS).write_bytes(serialise(weights))
            self.card.save(temporary / CARD_FILE)


def place(model: Segmenter, device: torch.device) -> Segmenter:
    # A user's module may call `view` on what channels-last makes non-contiguous.
    layout = torch.contiguous_format if model.card.model.head == "custom" else torch.channels_last
    return model.to(device, memory_format=layout)  # type: ignore[call-overload]


def find_model(path: Path) -> Path:
    """The model folder of a run, or `path` if it is one."""
    for folder in (path / "model", path):
        if (folder / CARD_FILE).is_file():
            return folder
    if (path / "plan.json").is_file():
        raise FileError(path, "has not finished training. Go on with `maskwright resume`.")
    raise FileError(path, "is not a run or a model folder. Pass the folder that was given to `train --out`.")


def load_segmenter(path: Path, custom: nn.Module | None = None) -> Segmenter:
    folder = find_model(path)
    with torch.random.fork_rng([]):
        model = Segmenter(Card.in_folder(folder), custom=custom)
    kit.restore(folder / _WEIGHTS, {"model": model}, strict=True)
    return model.eval()


def download(spec: ModelSpec) -> float:
    """Make sure that the pretrained weights are in the cache. Gives the seconds that a download took."""
    if spec.pretrained and spec.encoder:
        known = TRANSFORMERS.get(spec.encoder)
        repository = known.repository if known else repository_of(spec.encoder)
        if repository and cached_weights(repository) is None:
            started = time.monotonic()
            weights_file(repository)
            return time.monotonic() - started
    return 0.0
