"""ONNX files: converted to torch where the conversion agrees with ONNX Runtime, else run forward only."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained, require
from untrojan.core.seeding import seeded
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.onnx_graphs import free_batch, read_graph, tidied
from untrojan.formats.weights import hashed
from untrojan.models.origin import Origin
from untrojan.models.outputs import score_tables
from untrojan.models.preprocessing import PRESETS
from untrojan.models.wrappers import ChannelsLastInput, FixedBatch, input_layout

_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}
_RANGES = {"nominalrange_0_255": "0-255", "normalized_0_1": "0-1", "normalized_1_1": "-1 to 1"}
_MOST_BATCH = 1024


class _Runtime(nn.Module):
    def __init__(self, session: Any) -> None:
        super().__init__()
        self.session = session

    def forward(self, images: Tensor) -> dict[str, Tensor | None]:
        (declared,) = self.session.get_inputs()
        whole = images.round().clamp(0, 255) if declared.type == "tensor(uint8)" else images
        array: np.ndarray = whole.detach().cpu().numpy().astype(_TYPES.get(declared.type, np.float32))
        feed = {declared.name: array}
        return {
            output.name: torch.from_numpy(one).to(images.device)
            if getattr(one, "dtype", np.dtype("O")).kind == "f"
            else None
            for output, one in zip(self.session.get_outputs(), self.session.run(None, feed), strict=True)
        }


class _Converted(nn.Module):
    """A converted graph, with the names of its outputs."""

    def __init__(self, graph: Any, names: list[str]) -> None:
        super().__init__()
        self.graph, self.names = graph, names

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs, names = self.graph(images), self.names
        return dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))


class _LayerNorm(nn.LayerNorm):
    """In one pass over the tokens, where the converter's own takes seven."""

    def forward(self, tokens: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:], scale, bias, self.eps)


def _with_fused_norms(converted: Any) -> nn.Module:
    stored = {tensor.name: tensor for tensor in converted.onnx_model.graph.initializer}
    for node in converted.onnx_model.graph.node:
        if node.op_type == "LayerNormalization" and len(node.output) == 1:
            norm = getattr(converted, name := converted.mapping[node.output[0]])
            if norm.axis == -1 and all(one in stored and len(stored[one].dims) == 1 for one in node.input[1:]):
                setattr(converted, name, _LayerNorm(1, norm.eps, elementwise_affine=False))
    return converted


def load_onnx(path: Path, request: Request) -> list[Loaded]:
    runtime = require("onnxruntime", "onnx")
    with explained(
        f"{path} cannot be read as an ONNX image classifier", "check that it is complete, or export it again"
    ):
        proto, stored_apart = read_graph(path)
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
        (declared,) = session.get_inputs()
        batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in declared.shape)
        limits.check(batch or 1, _MOST_BATCH, "The model's fixed batch")
        channels_last, channels, size = input_layout(sides)
        stated = Stated(size=size, channels=channels).over(_stated_by_metadata(proto, declared.type))
        given = request.stated.over(stated)

        def adapted(network: nn.Module) -> nn.Module:
            return ChannelsLastInput(network, len(sides) == 2) if channels_last else network

        reference = adapted(FixedBatch(_Runtime(session), batch) if batch else _Runtime(session))
        with seeded(0):
            sample = torch.randn(3, given.channels or 3, *(given.size or (224, 224)))
        sample = (128 + 40 * sample).round().clamp(0, 255) if declared.type == "tensor(uint8)" else sample
        expected = score_tables(reference(sample), len(sample))

    sha256, digests = hashed([path, *stored_apart], [])
    origin = Origin("ONNX, forward only", sha256, partial(_save, proto, {}), (".onnx",), files=digests, native=False)
    halved = any(tensor.data_type == tensor.FLOAT16 for tensor in proto.graph.initializer)
    for network in map(adapted, _conversions(proto, batch or 1) if expected else ()):
        if _agrees(network, sample, expected, 2e-2 if halved else 1e-3):
            saver = partial(_save, proto, copy.deepcopy(network.state_dict()))
            return [Loaded(network, replace(origin, format="ONNX", save=saver), stated)]
    return [Loaded(reference, origin, stated)]


def _stated_by_metadata(proto: Any, input_type: str) -> Stated:
    """ONNX's own keys for images. Bytes can only be 0-255."""
    said = {entry.key.lower(): entry.value.lower() for entry in proto.metadata_props}
    preset = "0-255" if input_type == "tensor(uint8)" else _RANGES.get(said.get("image.nominalpixelrange", ""))
    mean, std = PRESETS[preset] if preset else (None, None)
    return Stated(mean, std, bgr=said.get("image.bitmappixelformat", "").startswith("bgr") or None)


def _conversions(proto: Any, batch: int) -> Iterator[nn.Module]:
    """Fastest first."""
    converter, names = require("onnx2pytorch", "onnx"), [output.name for output in proto.graph.output]
    for freed, vectorise in ((False, None), (True, None), (False, True), (False, False)):
        # It fails in every way on operators that it lacks.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            plain = tidied(proto)
            if freed:
                free_batch(plain.graph, batch)
            network = _Converted(_with_fused_norms(converter.ConvertModel(plain, experimental=True)), names).eval()
            yield network if vectorise is None else FixedBatch(network, batch, vectorise)


def _agrees(network: nn.Module, sample: Tensor, expected: dict[str, Tensor], tolerance: float) -> bool:
    """In batches of several sizes: one that was exported for two may work for three by chance."""
    try:
        with torch.enable_grad():
            for count in (3, 2, 1):
                tables = score_tables(network(sample[:count].clone().requires_grad_()), count)
                torch.stack([table.sum() for table in tables.values()]).sum().backward()
                for name, table in expected.items():
                    slack = tolerance * table.abs().max().item()
                    torch.testing.assert_close(tables[name], table[:count].float(), rtol=tolerance, atol=slack)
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
