"""Keras 2's .h5 files: their configs in Keras 3's terms, and new weights written back in Keras 2's."""

import shutil
from pathlib import Path
from typing import Any

from untrojan.core.errors import require

_DROPPED = {
    "DepthwiseConv2D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv2D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "Conv2DTranspose": ("groups",),
    "BatchNormalization": ("renorm_clipping", "renorm_momentum"),
}
_MERGES = {"add": "Add", "subtract": "Subtract", "multiply": "Multiply"}
_ACTIVATIONS = ("relu", "relu6", "sigmoid", "softmax", "tanh", "silu", "gelu")
_REVERSED_CHANNELS = [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}]
REVERSE = "untrojan>ReverseChannels"


def modernise(config: Any) -> None:
    """Change a Keras 2 model's config in place."""
    if isinstance(config, list):
        for part in config:
            modernise(part)
    elif isinstance(config, dict):
        kind, settings = config.get("class_name"), config.get("config")
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            _replace_operation(config)
        elif isinstance(settings, dict):
            for key in _DROPPED.get(str(kind), ()):
                settings.pop(key, None)
            for key, value in settings.items():
                if key.endswith("_initializer") and isinstance(value, dict):
                    value.get("config", {}).pop("dtype", None)
            _rewire(settings)
            modernise(settings.get("layers") or settings.get("layer"))


def _replace_operation(layer: dict[str, Any]) -> None:
    """A bare TensorFlow call, such as the `x / 127.5` of a preprocess_input, becomes the layer that does the same."""
    function = layer["config"]["function"].rpartition(".")[2]
    *source, arguments = (layer.get("inbound_nodes") or [[{}]])[0]
    operand = arguments.get("y", arguments.get("bias", 1.0 if function in ("multiply", "truediv") else 0.0))
    inputs: list[list[Any]] = [[*source, {}]]
    settings: dict[str, Any] = {}
    if isinstance(operand, list) and isinstance(operand[0], str) and function in _MERGES:
        kind, inputs = _MERGES[function], [*inputs, [*operand, {}]]
    elif function in ("add", "bias_add", "multiply"):
        kind, settings = (
            "Rescaling",
            {"scale": operand} if function == "multiply" else {"offset": operand},
        )
    elif function in ("subtract", "truediv"):
        numbers = operand if isinstance(operand, list) else [operand]
        inverse = [-one if function == "subtract" else 1 / one for one in numbers]
        kind, settings = "Rescaling", {"scale": inverse} if function == "truediv" else {"offset": inverse}
    elif function in _ACTIVATIONS:
        kind, settings = "Activation", {"activation": function}
    elif function == "getitem" and _tuple(arguments.get("slice_spec")) == _REVERSED_CHANNELS:
        kind = REVERSE
    else:
        raise ValueError(f"it calls TensorFlow's {function}, which has no equivalent here")
    if kind == "Rescaling":
        settings = {"scale": 1.0, "offset": 0.0} | settings
    layer.update(class_name=kind, config={"name": layer["config"]["name"], **settings})
    if source:
        layer["inbound_nodes"] = [inputs]


def _tuple(encoded: Any) -> Any:
    return encoded.get("items") if isinstance(encoded, dict) else encoded


def _rewire(settings: dict[str, Any]) -> None:
    """Fix a functional model's ends, and its nested Sequentials, whose own input Keras 2 counts as a call."""
    layers = settings.get("layers")
    if not isinstance(layers, list) or "output_layers" not in settings:
        return
    for ends in ("input_layers", "output_layers"):  # a list of one is a bare tensor in Keras 2, and a list in Keras 3
        if isinstance(settings[ends], list) and len(settings[ends]) == 1:
            settings[ends] = settings[ends][0]
    nested = {layer["name"] for layer in layers if layer["class_name"] == "Sequential"}

    def renumber(part: Any) -> None:
        if isinstance(part, list) and len(part) > 2 and isinstance(part[0], str) and part[0] in nested:
            part[1] = max(part[1] - 1, 0)
        elif isinstance(part, list | dict):
            for inner in part.values() if isinstance(part, dict) else part:
                renumber(inner)

    renumber([settings["output_layers"], *(layer["inbound_nodes"] for layer in layers)])


def save_like(original: Path, model: Any, path: Path) -> None:
    """A copy of the original file with this model's weights, so that Keras 2 still reads it."""
    shutil.copyfile(original, path)
    with require("h5py", "keras").File(path, "r+") as file:
        for layer in model.layers:
            if weights := layer.trainable_weights + layer.non_trainable_weights:
                group = file["model_weights"][layer.name]
                for name, weight in zip(group.attrs["weight_names"], weights, strict=True):
                    group[name][...] = weight.numpy()
