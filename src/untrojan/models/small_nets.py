"""The networks for small images that no library provides."""

from collections import OrderedDict

from torch import Tensor, nn

from untrojan.triggers.base import shrink


def two_conv_net(channels: int, height: int, width: int, classes: int) -> nn.Module:
    """Two convolutions and two dense layers, as in the Scalable Trojan Scanner paper."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(32 * (height // 4) * (width // 4), 128), nn.ReLU()),
        nn.Linear(128, classes),
    )


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_conv_norm(width, width), nn.ReLU(), *_conv_norm(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.branch(x)).relu()


class _Quarters(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return shrink(x, 2)


def residual_net(channels: int, height: int, width: int, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(*_conv_norm(16, 32, 2), nn.ReLU(), _Residual(32)),
        *(*_conv_norm(32, 64, 2), nn.ReLU(), _Residual(64)),
        *(_Quarters(), nn.Flatten(), nn.Linear(256, classes)),
    )


class _PreActivation(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False)) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        return self.conv2(self.bn2(self.conv1(active)).relu()) + (self.shortcut(active) if self.shortcut else x)


def preact_resnet18(channels: int, height: int, width: int, classes: int) -> nn.Module:
    """With the parameter names of BackdoorBench's checkpoints."""
    layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(channels, 64, 3, 1, 1, bias=False)}
    for stage, (inputs, outputs) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), 1):
        layers[f"layer{stage}"] = nn.Sequential(_PreActivation(inputs, outputs), _PreActivation(outputs, outputs))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "linear": nn.Linear(512, classes)}
    return nn.Sequential(OrderedDict(layers))
