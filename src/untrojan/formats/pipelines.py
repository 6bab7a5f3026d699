"""What a library's own pipeline does to a picture. It is asked, not imitated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from untrojan.formats.loaded import Stated

type Pipeline = Callable[[Image.Image], Tensor]  # from a picture to the network's input
_PROBE_SIDE = 320


@dataclass(frozen=True)
class _Undone:
    """A pipeline's resizing and cropping alone: triggers go on the pixels before they are normalised."""

    pipeline: Pipeline
    mean: Tensor
    std: Tensor
    bgr: bool

    def __call__(self, picture: Image.Image) -> Tensor:
        prepared = self.pipeline(picture)
        return (prepared.flip(0) if self.bgr else prepared) * self.std + self.mean


def stated_by(pipeline: Pipeline, channels: int = 3) -> Stated:
    """Size, normalisation and channel order, read off what the pipeline makes of plain colours."""

    def prepared(colour: str, width: int = _PROBE_SIDE) -> Tensor:
        return pipeline(Image.new("L" if channels == 1 else "RGB", (width, _PROBE_SIDE), colour))

    _, height, width = prepared("black").shape
    black, white, grey, red = (
        prepared(colour)[:, height // 2, width // 2].double() for colour in ("black", "white", "#333", "red")
    )
    if not torch.allclose(grey, torch.lerp(black, white, 0.2), atol=1e-3 * (white - black).abs().max().item()):
        raise ValueError("its image processor does more to the colours than scale them")
    bgr = bool(((red - black) / (white - black)).argmax() == 2)
    black, white = (black.flip(0), white.flip(0)) if bgr else (black, white)
    mean, std = -black / (white - black), 1 / (white - black)
    undone = _Undone(pipeline, mean.float().view(-1, 1, 1), std.float().view(-1, 1, 1), bgr)
    mean_shown, std_shown = (tuple(float(f"{one:.6g}") + 0.0 for one in part.tolist()) for part in (mean, std))
    if prepared("black", 2 * _PROBE_SIDE).shape[1:] != (height, width):  # it leaves the size to the picture
        return Stated(mean_shown, std_shown, channels=len(black), bgr=bgr)
    return Stated(mean_shown, std_shown, (height, width), len(black), bgr=bgr, resizer=undone)


def stated_by_timm(settings: dict[str, Any]) -> Stated:
    """Only what the settings say, because timm itself fills their gaps with ImageNet's figures in silence."""
    from timm.data import create_transform, resolve_data_config

    mean, std = (tuple(settings[key]) if settings.get(key) else None for key in ("mean", "std"))
    if not settings.get("input_size"):
        return Stated(mean, std)
    channels, height, width = settings["input_size"]
    config = resolve_data_config(pretrained_cfg=settings)
    config |= {key: config[key][:channels] for key in ("mean", "std")}
    resizer = stated_by(create_transform(**config), channels).resizer
    crop = None if config["crop_mode"] == "squash" else config["crop_pct"]
    mean, std = mean and mean[:channels], std and std[:channels]
    return Stated(
        mean, std, (height, width), channels, crop=crop, interpolation=config["interpolation"], resizer=resizer
    )


def declared_size(network: torch.nn.Module) -> tuple[int, int] | None:
    """The one resolution that a transformer was built for."""
    side = getattr(getattr(network, "patch_embed", None), "img_size", None) or getattr(network, "image_size", None)
    return (side, side) if isinstance(side, int) else side
