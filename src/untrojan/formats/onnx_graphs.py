"""Reading and tidying ONNX graphs."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from untrojan.core import limits
from untrojan.core.errors import require


def _messages(message: Any, kind: str) -> Iterator[Any]:
    """All parts of that type, however deep: tensors also lie in constants, sparse tensors, branches and functions."""
    if message.DESCRIPTOR.name == kind:
        yield message
    elif message.DESCRIPTOR.name != "TensorProto":
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "DESCRIPTOR") else value:
                    yield from _messages(part, kind)


def _stored_apart(path: Path) -> tuple[Any, list[tuple[Any, Path]]]:
    """The graph without its external data, and each tensor that has some, with its file."""
    onnx = require("onnx", "onnx")
    proto = onnx.load(path, "protobuf", load_external_data=False)
    apart = [one for one in _messages(proto, "TensorProto") if one.data_location == onnx.TensorProto.EXTERNAL]
    return proto, [
        (one, path.parent / {item.key: item.value for item in one.external_data}["location"]) for one in apart
    ]


def external_files(path: Path) -> list[Path]:
    return sorted({file for _, file in _stored_apart(path)[1]})


def read_graph(path: Path) -> tuple[Any, list[Path]]:
    """With all its data inside it, so that nothing else opens a file; and the files that the data came from."""
    onnx, (proto, apart) = require("onnx", "onnx"), _stored_apart(path)
    tensors = [*_messages(proto, "SparseTensorProto"), *_messages(proto, "TensorProto")]
    limits.check(sum(math.prod(one.dims) for one in tensors), limits.TENSOR_VALUES, f"The number of weights in {path}")
    for tensor, _ in apart:
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))  # refuses files elsewhere
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return proto, sorted({file for _, file in apart})


def tidied(proto: Any) -> Any:
    """A float32 copy for the converter, which changes its argument and knows no aliased weights or `training_mode`."""
    onnx, proto = require("onnx", "onnx"), copy.deepcopy(proto)
    kinds, arrays = onnx.TensorProto, onnx.numpy_helper
    for tensor in _messages(proto, "TensorProto"):
        if tensor.data_type in (kinds.FLOAT16, kinds.DOUBLE):
            tensor.CopyFrom(arrays.from_array(arrays.to_array(tensor).astype("float32"), tensor.name))
    graph, stored = proto.graph, {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            alias = graph.initializer.add()
            alias.CopyFrom(stored[node.input[0]])
            alias.name = node.output[0]
            graph.node.remove(node)
        for attribute in list(node.attribute):
            if attribute.name == "training_mode":
                node.attribute.remove(attribute)
            elif node.op_type == "Cast" and attribute.name == "to" and attribute.i in (kinds.FLOAT16, kinds.DOUBLE):
                attribute.i = kinds.FLOAT
    _escape_dots(graph)
    return proto


def _escape_dots(graph: Any) -> None:
    """The converter names each layer after its output, and torch would read a dot there as a step into a submodule."""

    def escaped(name: str) -> str:
        return name.replace("%", "%25").replace(".", "%2E")

    for node in _messages(graph, "NodeProto"):
        node.input[:], node.output[:] = [*map(escaped, node.input)], [*map(escaped, node.output)]
    for named in (*_messages(graph, "ValueInfoProto"), *_messages(graph, "TensorProto")):
        named.name = escaped(named.name)


def free_batch(graph: Any, batch: int) -> None:
    """Exporters write the example's batch size into each reshape."""
    arrays = require("onnx", "onnx").numpy_helper
    shapes = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    for tensor in graph.initializer:
        if tensor.name in shapes and (shape := arrays.to_array(tensor).copy())[0] == batch and -1 not in shape:
            shape[0] = -1
            tensor.CopyFrom(arrays.from_array(shape, tensor.name))
