"""A Keras model rewritten with torch's own layers, which can be made as fast as any. Other layers run in Keras."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

type Operation = Callable[..., Tensor]


class KerasInTorch(nn.Module):
    """`layers` begins with those that stand for `with_kernels`, so that their names are the same in both models."""

    def __init__(self, model: Any, with_kernels: list[Any], on_device: Callable) -> None:
        super().__init__()
        self.on_device = on_device
        self.layers = nn.ModuleList(map(_weighted, with_kernels))
        # Each step reads the results of earlier ones. A number in place of its operation is one of the layers.
        self.steps: list[tuple[Operation | int, list[int]]] = []
        self._add_model(model, [-1], {id(layer): number for number, layer in enumerate(with_kernels)})
        self.last_read = {source: at for at, (_, sources) in enumerate(self.steps) for source in sources}

    def forward(self, images: Tensor) -> Tensor:
        results = {-1: _channels_first(images)}
        with self.on_device(str(images.device)):
            for at, (step, sources) in enumerate(self.steps):
                result = (self.layers[step] if isinstance(step, int) else step)(*map(results.get, sources))
                results = {source: one for source, one in results.items() if self.last_read[source] > at} | {at: result}
        return result

    def _add_model(self, model: Any, sources: list[int], numbers: dict[int, int]) -> int:
        """Append a model's steps, and return the last."""
        graph = getattr(model, "_functional", model)
        made = dict(zip(map(id, graph.inputs), sources, strict=True))
        for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
            for node in (node for node in nodes if not node.is_input):
                (output,), inputs = node.outputs, [made[id(one)] for one in node.input_tensors]
                if _kind(node.operation) in ("Functional", "Sequential"):
                    inputs = [self._add_model(node.operation, inputs, numbers)]
                else:
                    for operation in self._operations(node, numbers):
                        self.steps.append((operation, inputs))
                        inputs = [len(self.steps) - 1]
                made[id(output)] = inputs[0]
        (output,) = graph.outputs
        return made[id(output)]

    def _operations(self, node: Any, numbers: dict[int, int]) -> list[Operation | int]:
        layer = node.operation
        if id(layer) in numbers:
            weighted = [numbers[id(layer)], layer.activation]
            uneven = getattr(layer, "padding", None) == "same" and not _pads_evenly(layer)
            return [partial(_padded_as_same, layer.kernel_size, layer.strides), *weighted] if uneven else weighted
        if _kind(layer) == "BatchNormalization" and layer.axis in (-1, 3) and node.outputs[0].ndim == 4:
            self.layers.append(_batch_norm(layer))
            return [len(self.layers) - 1]
        return [_plain(layer) or _through_keras(node)]


def _kind(layer: Any) -> str | None:
    return type(layer).__name__ if type(layer).__module__.startswith(("keras.src.layers", "keras.src.models")) else None


def _channels_first(values: Tensor) -> Tensor:
    return values.permute(0, 3, 1, 2) if values.ndim == 4 else values


def _through_keras(node: Any) -> Operation:
    def run(*inputs: Tensor) -> Tensor:
        given = [(one.permute(0, 2, 3, 1) if one.ndim == 4 else one).float() for one in inputs]
        arguments, keywords = node.arguments.fill_in(dict(zip(map(id, node.input_tensors), given, strict=True)))
        return _channels_first(node.operation(*arguments, **keywords))

    return run


def _plain(layer: Any) -> Operation | None:
    match kind := _kind(layer):
        case "Activation":
            return layer.activation
        case "ReLU" if not (layer.negative_slope or layer.threshold):
            return F.relu if layer.max_value is None else partial(F.hardtanh, min_val=0, max_val=float(layer.max_value))
        case "Add" | "Multiply":
            return lambda *inputs: reduce(torch.add if kind == "Add" else torch.mul, inputs)
        case "ZeroPadding2D":
            return partial(F.pad, pad=(*layer.padding[1], *layer.padding[0]))
    return None


def _pads_evenly(layer: Any) -> bool:
    return max(layer.strides) == 1 and all(side % 2 for side in layer.kernel_size)


def _padded_as_same(kernel: tuple[int, int], strides: tuple[int, int], images: Tensor) -> Tensor:
    sides = zip(images.shape[2:], kernel, strides, strict=True)
    down, across = (max(reach - 1 - (side - 1) % stride, 0) for side, reach, stride in sides)
    return F.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))


def _weighted(layer: Any) -> nn.Module:
    kernel, module = getattr(layer.kernel, "value", layer.kernel).detach(), nn.Module()
    match type(layer).__name__:
        case "Dense":
            module, weight = nn.Linear(1, 1, device="meta"), kernel.T
        case "Conv2D":
            groups, weight = layer.groups, kernel.permute(3, 2, 0, 1)
        case "DepthwiseConv2D":
            groups, weight = kernel.shape[2], kernel.flatten(2)[..., None].permute(2, 3, 0, 1)
        case other:
            raise NotImplementedError(other)
    if weight.ndim == 4:
        reaches = zip(layer.kernel_size, layer.dilation_rate, strict=True)
        padded = layer.padding == "same" and _pads_evenly(layer)
        padding: Any = tuple(side // 2 * dilation * padded for side, dilation in reaches)
        shape = weight.shape[1] * groups, len(weight), layer.kernel_size, layer.strides
        module = nn.Conv2d(*shape, padding, layer.dilation_rate, groups, device="meta")
    module.weight = nn.Parameter(weight.contiguous())
    module.register_parameter("bias", nn.Parameter(layer.bias.value.detach()) if layer.use_bias else None)
    return module


def _batch_norm(layer: Any) -> nn.Module:
    norm = nn.BatchNorm2d(layer.moving_mean.shape[0], layer.epsilon, device=layer.moving_mean.value.device)
    given = {"weight": layer.gamma, "bias": layer.beta, "running_mean": layer.moving_mean}
    given["running_var"] = layer.moving_variance
    norm.load_state_dict({name: one.value for name, one in given.items() if one is not None}, strict=False)
    return norm
