"""Any decoder of segmentation-models-pytorch on any timm encoder."""

from torch import Tensor, nn

from maskwright.errors import MaskwrightError
from maskwright.models.hub import WeightsUnavailable, weights_file
from maskwright.models.presets import DECODERS
from maskwright.schema.plan import ModelSpec


def repository_of(encoder: str) -> str:
    import timm

    require_known(encoder)
    try:
        repository = getattr(timm.get_pretrained_cfg(encoder), "hf_hub_id", None)
    except RuntimeError:
        repository = None
    if not repository:
        raise WeightsUnavailable(f"timm has no weights for {encoder}. Use --set model.pretrained=false.")
    return str(repository)


def require_known(encoder: str) -> None:
    import timm

    # timm would take a name with a prefix as an address or a folder to load from.
    if ":" in encoder or not timm.is_model(encoder):
        raise MaskwrightError(f"timm has no encoder {encoder!r}. `timm.list_models()` gives the choices.")


class Standard(nn.Module):
    """Takes normalised pixels whose sides are multiples of 32."""

    def __init__(self, spec: ModelSpec, bands: int, classes: int, *, load: bool) -> None:
        import segmentation_models_pytorch as smp

        super().__init__()
        assert spec.encoder is not None
        if spec.head not in DECODERS:
            raise MaskwrightError(
                f"Unknown head {spec.head!r}. Choose tokens, attention, compact, {', '.join(DECODERS)}."
            )
        require_known(spec.encoder)
        weights: dict[str, object] = {"encoder_weights": None}
        if load and spec.pretrained:
            file = str(weights_file(repository_of(spec.encoder)))
            weights = {"encoder_weights": True, "pretrained_cfg_overlay": {"file": file}}
        try:
            self.net = smp.create_model(spec.head, f"tu-{spec.encoder}", in_channels=bands, classes=classes, **weights)
        except (ValueError, RuntimeError, TypeError, AssertionError) as error:
            raise MaskwrightError(
                f"{spec.head} does not fit {spec.encoder} ({error}). Choose another --model."
            ) from None

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels)
