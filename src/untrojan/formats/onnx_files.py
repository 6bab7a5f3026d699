"""ONNX files: converted to torch where the conversion agrees with ONNX Runtime, else run forward only."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from untrojan.core import files
from untrojan.core.errors import UntrojanError, explained, require
from untrojan.core.seeding import seeded
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.models.origin import Origin
from untrojan.models.outputs import class_scores
from untrojan.models.wrappers import ChannelsLastInput, FixedBatch, input_layout

_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}


class _Runtime(nn.Module):
    def __init__(self, session: Any) -> None:
        super().__init__()
        self.session = session

    def forward(self, images: Tensor) -> list[Tensor]:
        (declared,) = self.session.get_inputs()
        feed = {declared.name: images.detach().cpu().numpy().astype(_TYPES.get(declared.type, np.float32))}
        outputs = [torch.from_numpy(one) for one in self.session.run(None, feed) if isinstance(one, np.ndarray)]
        return [one.to(images.device) for one in outputs if one.is_floating_point()]


def load_onnx(path: Path, request: Request) -> Loaded:
    onnx, runtime = require("onnx", "onnx"), require("onnxruntime", "onnx")
    with explained(
        f"{path} cannot be read as an ONNX image classifier", "check that it is complete, or export it again"
    ):
        proto = onnx.load(path, "protobuf", load_external_data=False)
        stored_apart = {
            entry.value
            for tensor in proto.graph.initializer
            for entry in tensor.external_data
            if entry.key == "location"
        }
        onnx.load_external_data_for_model(proto, str(path.parent))
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
        (declared,) = session.get_inputs()
        batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in declared.shape)
        channels_last, channels, size = input_layout(sides)
        stated = Stated(size=size, channels=channels)
        given = request.stated.over(stated)

        def adapted(network: nn.Module) -> nn.Module:
            return ChannelsLastInput(network, len(sides) == 2) if channels_last else network

        reference = adapted(FixedBatch(_Runtime(session), batch) if batch else _Runtime(session))
        with seeded(0):
            sample = torch.randn(3, given.channels or 3, *(given.size or (224, 224)))
        expected = class_scores(reference(sample), len(sample))

    sha256 = files.sha256(path, *(path.parent / name for name in sorted(stored_apart)))
    for network in map(adapted, _conversions(proto, batch or 1)):
        if _agrees(network, sample, expected):
            saver = partial(_save, proto, copy.deepcopy(network.state_dict()))
            return Loaded(network, Origin("ONNX", sha256, saver, (".onnx",), native=False), stated)
    return Loaded(
        reference, Origin("ONNX, forward only", sha256, partial(_save, proto, {}), (".onnx",), native=False), stated
    )


def _conversions(proto: Any, batch: int) -> Iterator[nn.Module]:
    """Fastest first."""
    converter = require("onnx2pytorch", "onnx")
    for freed, vectorise in ((False, None), (True, None), (False, True), (False, False)):
        # It fails in every way on operators that it lacks.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            plain = _tidied(proto)
            if freed:
                _free_batch(plain.graph, batch)
            network = converter.ConvertModel(plain, experimental=True).eval()
            yield network if vectorise is None else FixedBatch(network, batch, vectorise)


def _tidied(proto: Any) -> Any:
    """A copy for the converter, which changes its argument, and knows neither aliased weights nor `training_mode`."""
    proto = copy.deepcopy(proto)
    graph, stored = proto.graph, {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            alias = graph.initializer.add()
            alias.CopyFrom(stored[node.input[0]])
            alias.name = node.output[0]
            graph.node.remove(node)
        for attribute in [one for one in node.attribute if one.name == "training_mode"]:
            node.attribute.remove(attribute)
    return proto


def _free_batch(graph: Any, batch: int) -> None:
    """Exporters write the example's batch size into each reshape."""
    arrays = require("onnx", "onnx").numpy_helper
    shapes = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    for tensor in graph.initializer:
        if tensor.name in shapes and (shape := arrays.to_array(tensor).copy())[0] == batch and -1 not in shape:
            shape[0] = -1
            tensor.CopyFrom(arrays.from_array(shape, tensor.name))


def _agrees(network: nn.Module, sample: Tensor, expected: Tensor) -> bool:
    try:
        with torch.enable_grad():
            for count in (len(sample), 1):
                scores = class_scores(network(sample[:count].clone().requires_grad_()), count)
                scores.sum().backward()
                torch.testing.assert_close(scores, expected[:count], rtol=1e-3, atol=1e-3 * expected.abs().max().item())
    except Exception:
        return False
    return True


def _save(proto: Any, original: dict[str, Tensor], network: nn.Module, path: Path) -> None:
    """The same graph with new weights. The converter keeps no names, so tensors are recognised by their values."""
    onnx = require("onnx", "onnx")
    proto = copy.deepcopy(proto)
    stored = [
        *proto.graph.initializer,
        *(node.attribute[0].t for node in proto.graph.node if node.op_type == "Constant"),
    ]
    values = [(tensor, onnx.numpy_helper.to_array(tensor)) for tensor in stored if tensor.dims]
    for key, tensor in network.state_dict().items():
        old, new = original[key].numpy(), tensor.cpu().numpy()
        if np.array_equal(old, new):
            continue
        homes = [
            (home, turn(new).astype(value.dtype))
            for home, value in values
            for turn in (np.asarray, np.transpose)[: 1 + (old.ndim == 2)]
            if np.array_equal(value, turn(old))
        ]
        if len(homes) != 1:
            raise UntrojanError(f"The weight {key} cannot be traced back into the ONNX graph; repair the source model.")
        home, array = homes[0]
        home.CopyFrom(onnx.numpy_helper.from_array(array, home.name))
    onnx.save(proto, path)
