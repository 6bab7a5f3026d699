"""Telling from names what kind of model is meant, without loading anything."""

import re
from pathlib import Path

from untrojan.core.errors import UntrojanError

FLAGGED = "flagged.npz"  # in a trace's folder
MANIFEST, CONFIG, ADAPTER_CONFIG = "untrojan.json", "config.json", "adapter_config.json"
WEIGHTS = "model.safetensors"
FOLDER_WEIGHTS = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRIGGER_FILE = r"trigger(-\d+)?\.(safetensors|png)"
KERAS_ENDINGS = (".h5", ".hdf5", ".keras")
MODEL_ENDINGS = (
    ".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".pkl", ".pt2", ".torchscript", ".safetensors", ".onnx",
    *KERAS_ENDINGS,
)  # fmt: skip
_TF2ONNX, _FROM_SOURCE = "convert it to ONNX with tf2onnx", "export the model that it was made from to ONNX"
_OTHER_FORMATS = {
    ".tflite": ("a TensorFlow Lite model", _TF2ONNX),
    ".pb": ("a TensorFlow graph or SavedModel", _TF2ONNX),
    ".xml": ("an OpenVINO model", _FROM_SOURCE),
    ".mlmodel": ("a Core ML model", _FROM_SOURCE),
    ".mlpackage": ("a Core ML model", _FROM_SOURCE),
    ".engine": ("a TensorRT engine", _FROM_SOURCE),
    ".plan": ("a TensorRT engine", _FROM_SOURCE),
    ".trt": ("a TensorRT engine", _FROM_SOURCE),
    ".ort": ("an ONNX Runtime model", _FROM_SOURCE),
    ".ptl": ("a PyTorch Mobile model", _FROM_SOURCE),
    ".pte": ("an ExecuTorch model", _FROM_SOURCE),
    ".caffemodel": ("a Caffe model", _FROM_SOURCE),
    ".gguf": ("a GGUF model", _FROM_SOURCE),
    ".msgpack": ("a Flax checkpoint", _FROM_SOURCE),
}


def hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and revision that a name means. A mistyped path should not be sent to the Hub."""
    found = re.fullmatch(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", name)
    if not found or name.lower().endswith((*MODEL_ENDINGS, *_OTHER_FORMATS)) or Path(name).exists():
        return None
    return found[1], found[2]


def other_format(path: Path) -> UntrojanError | None:
    """Why this model cannot be read, if it is in a format that untrojan knows only by name."""
    ending = ".pb" if (path / "saved_model.pb").is_file() else path.suffix.lower()
    if ending == ".bin" and path.with_suffix(".xml").is_file():
        ending = ".xml"
    if ending not in _OTHER_FORMATS:
        return None
    kind, way = _OTHER_FORMATS[ending]
    return UntrojanError(f"{path} is {kind}, which untrojan cannot read; {way}, and scan that.")
