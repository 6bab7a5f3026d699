"""What happens to pixels in [0, 1] before the network sees them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.images.geometry import Geometry

type Numbers = tuple[float, ...]

PRESETS: dict[str, tuple[Numbers, Numbers]] = {
    "0-1": ((0.0,), (1.0,)),
    "-1 to 1": ((0.5,), (0.5,)),
    "ImageNet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10": ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)),
    "CIFAR-10, narrow": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "CIFAR-100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "Tiny-ImageNet": ((0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262)),
    "GTSRB": ((0.3337, 0.3064, 0.3171), (0.2672, 0.2564, 0.2629)),
    "MNIST": ((0.1307,), (0.3081,)),
    "0-255": ((0.0,), (1 / 255,)),
    "Caffe": ((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,)),
}


@dataclass(frozen=True)
class Preprocessing:
    geometry: Geometry
    mean: Numbers
    std: Numbers
    origin: str = "stated by the user"
    upsample: int | None = None  # side that the network itself works at, where that is larger than the images
    bgr: bool = False  # the network takes blue first; `mean` and `std` are still in RGB order

    def __post_init__(self) -> None:
        for name, numbers in (("mean", self.mean), ("std", self.std)):
            if len(numbers) not in (1, self.geometry.channels):
                raise UntrojanError(
                    f"{option(name)} has {len(numbers)} numbers; give one, or {self.geometry.channels}."
                )
        if not all(0 < value <= 2 for value in self.std) or not all(abs(value) <= 2 for value in self.mean):
            raise UntrojanError(
                f"{option('mean')} and {option('std')} are on the 0-1 scale and {option('std')} is above 0; "
                f"divide 0-255 figures by 255."
            )
        Geometry(*self.network_shape)

    @property
    def network_shape(self) -> tuple[int, int, int]:
        return (self.geometry.channels, self.upsample, self.upsample) if self.upsample else self.geometry.shape


class Preprocess(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.upsample, self.bgr = preprocessing.upsample, preprocessing.bgr
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        normalised = (pixels.to(self.mean.device) - self.mean) / self.std
        normalised = normalised.flip(-3) if self.bgr else normalised
        return F.interpolate(normalised, self.upsample, mode="bilinear") if self.upsample else normalised
