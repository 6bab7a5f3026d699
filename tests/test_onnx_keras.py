"""ONNX and Keras files as their exporters write them."""

import json
from pathlib import Path

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import untrojan
from tests.helpers import pixels
from tests.test_formats import same_logits
from untrojan import UntrojanError
from untrojan.formats.inventory import inventory
from untrojan.formats.keras_files import _keras

WEIGHTS = np.random.default_rng(0).normal(size=(3072, 5)).astype(np.float32) / 50


def dense_graph(path, first=(), kind=TensorProto.FLOAT, properties=None, **parts):
    """Input x, then the nodes `first`, which may define w and y, then a matrix product."""
    source = "y" if any("y" in node.output for node in first) else "x"
    nodes = [*first, helper.make_node("Flatten", [source], ["f"]), helper.make_node("MatMul", ["f", "w"], ["scores"])]
    ends = [[helper.make_tensor_value_info(*end)] for end in (("x", kind, ["n", 3, 32, 32]), ("scores", 1, ["n", 5]))]
    parts = parts or {"initializer": [numpy_helper.from_array(WEIGHTS, "w")]}
    graph = helper.make_graph(nodes, "graph", *ends, **parts)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, properties or {})
    path.write_bytes(model.SerializeToString())
    return path


def stored_in(name, dims):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=name)
    return tensor


def test_external_data_anywhere_in_a_graph_is_hashed_and_is_no_model_of_its_own(tmp_path):
    constant = helper.make_node("Constant", [], ["w"], value=stored_in("k.bin", WEIGHTS.shape))
    path, hashes = dense_graph(tmp_path / "m.onnx", [constant], initializer=[]), set()
    for weights in (WEIGHTS, 2 * WEIGHTS):
        weights.tofile(tmp_path / "k.bin")
        hashes.add(untrojan.load(path, mean=0, std=1).sha256)
    assert len(hashes) == 2 and inventory(tmp_path) == [path]


@pytest.mark.parametrize("location", ["outside.bin", "../outside.bin"])
def test_a_sparse_tensor_reaches_nothing_outside_the_model(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    WEIGHTS.tofile("outside.bin")
    Path("model").mkdir()
    places = numpy_helper.from_array(np.arange(WEIGHTS.size), "places")
    sparse = helper.make_sparse_tensor(stored_in(location, [WEIGHTS.size]), places, WEIGHTS.shape)
    with pytest.raises(UntrojanError, match="cannot be read"):
        untrojan.load(dense_graph(Path("model/m.onnx"), sparse_initializer=[sparse]), mean=0, std=1)


def test_bytes_and_bgr_are_read_from_the_graph(tmp_path):
    cast = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)
    path = dense_graph(tmp_path / "m.onnx", [cast], TensorProto.UINT8, {"Image.BitmapPixelFormat": "Bgr8"})
    classifier, shown = untrojan.load(path), (pixels() * 255).byte()
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": shown.flip(1).numpy()})
    torch.testing.assert_close(classifier(shown / 255), torch.from_numpy(expected), atol=1e-2, rtol=1e-4)
    assert classifier.differentiable


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3600, 5)), torch.half),
        (lambda: timm.create_model("test_vit", img_size=32, depth=2, num_classes=5), torch.float),
    ],
)
def test_a_half_graph_and_a_vit_fixed_at_two_images_give_gradients(tmp_path, build, dtype):
    torch.manual_seed(0)
    network = build().eval().to(dtype)
    torch.onnx.export(network, (pixels(2).to(dtype),), tmp_path / "m.onnx", dynamo=False, opset_version=17)
    classifier = untrojan.load(tmp_path / "m.onnx", mean=0, std=1)
    assert classifier.differentiable and onnx.load(tmp_path / "m.onnx")
    same_logits(classifier, network.float(), 1e-3)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("m.tflite", "TensorFlow Lite"),
        ("m.xml", "OpenVINO"),
        ("m.mlmodel", "Core ML"),
        ("m/saved_model.pb", "SavedModel"),
    ],
)
def test_another_format_is_named_with_the_way_to_onnx(tmp_path, cli, name, kind):
    (tmp_path / "m").mkdir()
    (tmp_path / name).write_bytes(b"x" * 99)
    cli("scan", tmp_path / name.partition("/")[0]).refused(kind, "ONNX")


def operation(name, function, source, /, **arguments):
    kind = "SlicingOpLambda" if function.endswith("getitem") else "TFOpLambda"
    config = {"name": name, "trainable": True, "dtype": "float32", "function": function}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": [[source, 0, 0, arguments]]}


@pytest.fixture
def keras2(tmp_path):
    """A file with what Keras 2 writes and Keras 3 refuses, and the function that it computes."""
    keras = _keras()
    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((32, 32, 3), name="image")
    head = keras.Sequential([keras.Input((30, 30, 3)), layers.Flatten(), layers.Dense(5)], name="head")
    model = keras.Model(image, head(layers.DepthwiseConv2D(3, name="depthwise")(image)))
    model.save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        first, depthwise, nested = config["config"]["layers"]
        depthwise["config"] |= {
            "groups": 1,
            "bias_initializer": {"class_name": "Zeros", "config": {"dtype": "float32"}},
        }
        depthwise["inbound_nodes"], nested["inbound_nodes"] = [[["both", 0, 0, {}]]], [[["depthwise", 0, 0, {}]]]
        backwards = [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}]
        operations = [
            operation(
                "bgr", "__operators__.getitem", "image", slice_spec={"class_name": "__tuple__", "items": backwards}
            ),
            operation("scaled", "math.truediv", "bgr", y=0.5, name=None),
            operation("centred", "math.subtract", "scaled", y=1.0, name=None),
            operation("both", "__operators__.add", "centred", y=["image", 0, 0], name=None),
        ]
        config["config"] |= {"layers": [first, *operations, depthwise, nested], "output_layers": [["head", 1, 0]]}
        file.attrs.update(model_config=json.dumps(config), keras_version="2.15.0")
    return tmp_path / "m.h5", lambda x: model((x.flip(1) / 0.5 - 1 + x).permute(0, 2, 3, 1)).detach()


def test_a_keras_2_file_loads_with_gradients(keras2):
    path, expected = keras2
    classifier = untrojan.load(path, mean=0, std=1)
    same_logits(classifier, expected)
    assert classifier.differentiable


def test_a_keras_2_file_is_saved_as_one(keras2, tmp_path):
    edited = untrojan.load(keras2[0], mean=0, std=1).edited(
        lambda draft: [one.mul_(2) for one in draft.network.parameters()]
    )
    edited.origin.save(edited.network, tmp_path / "out.h5")
    same_logits(untrojan.load(tmp_path / "out.h5", mean=0, std=1), edited)
    with h5py.File(keras2[0]) as before, h5py.File(tmp_path / "out.h5") as after:
        assert dict(before.attrs) == dict(after.attrs)


def test_the_layers_of_a_graph_with_dots_in_its_names_can_be_read(tmp_path):
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1))
    network = nn.Sequential(nn.Sequential(block), nn.Flatten(), nn.Linear(4, 5)).eval()
    batch = {"input_names": ["in.1"], "output_names": ["out.1"], "dynamic_axes": {"in.1": {0: "batch"}}}
    torch.onnx.export(network, (pixels(2),), tmp_path / "m.onnx", dynamo=False, **batch)
    assert any("." in node.output[0] for node in onnx.load(tmp_path / "m.onnx").graph.node[:-1])
    model = untrojan.load(tmp_path / "m.onnx", mean=0, std=1)
    assert len(model.layers) == 3
    torch.testing.assert_close(model.pooled(pixels(4))[1]["last"], block(pixels(4)).flatten(1), atol=0.02, rtol=0.05)
