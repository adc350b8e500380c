"""Rewriting of the ONNX graph to take uint8 pixels, and quantisation of its convolutions to int8."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from countihc.models.network.encoder import PIXEL_MEAN, PIXEL_SCALE, normalise_pixels

INPUT_SCALE, INPUT_ZERO_POINT = np.array(1 / PIXEL_SCALE, np.float32), np.array(PIXEL_MEAN, np.uint8)
INT8_MODULES = ("counter.encoder", "counter.decoder", "counter.quarters", "counter.tumour")
# The oldest that supports the exporter's operators, so that older runtimes load the model.
IR_VERSION = 10


def _fold_stem(nodes: list[onnx.NodeProto], tensors: dict[str, TensorProto], image_name: str) -> int:
    """Rewrite a first int8 convolution of stride s as one of stride 1 over blocks of s x s pixels, and return s.

    The int8 kernels need a multiple of four channels: with three, this layer takes a third of the inference time.
    """
    consumers = [node for node in nodes if image_name in node.input]
    if len(consumers) != 1 or (stem := consumers[0]).op_type != "Conv":
        return 1
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in stem.attribute}
    weight_tensors = [tensors[node.input[0]] for node in nodes if node.output[0] == stem.input[1]]
    if not weight_tensors or options["strides"] not in ([2, 2], [4, 4]) or len(set(options["pads"])) > 1:
        return 1
    stride, pad, weights = options["strides"][0], options["pads"][0], numpy_helper.to_array(weight_tensors[0])
    leading_padding = -pad % stride
    weights = np.pad(
        weights, [(0, 0), (0, 0), *[(leading_padding, -(leading_padding + weights.shape[2]) % stride)] * 2]
    )
    kernel_side, block_padding = weights.shape[2] // stride, (pad + leading_padding) // stride
    weights = weights.reshape(-1, 3, kernel_side, stride, kernel_side, stride).transpose(0, 5, 1, 3, 2, 4)
    weight_tensors[0].CopyFrom(
        numpy_helper.from_array(weights.reshape(len(weights), -1, kernel_side, kernel_side), weight_tensors[0].name)
    )
    del stem.attribute[:]
    pads = [block_padding] * 2 + [kernel_side - 1 - block_padding] * 2
    stem.attribute.extend(
        [helper.make_attribute("pads", pads), helper.make_attribute("kernel_shape", [kernel_side, kernel_side])]
    )
    return stride


def _replace_resize_with_tile(nodes: list[onnx.NodeProto], tensors: dict[str, TensorProto]) -> list[onnx.NodeProto]:
    """Upsample int8 maps with `Tile`, which copies whole pixels and rows; `Resize` copies byte by byte."""
    producers = {node.output[0]: node for node in nodes}
    for quantize_node in [node for node in nodes if node.op_type == "QuantizeLinear"]:
        resize = producers.get(quantize_node.input[0])
        if not resize or resize.op_type != "Resize" or helper.get_node_attr_value(resize, "mode") != b"nearest":
            continue
        dequantize_node, name = producers[resize.input[0]], resize.output[0]
        scales = numpy_helper.to_array(tensors[resize.input[2]]).tolist() if resize.input[2] in tensors else None
        if scales != [1, 1, 2, 2] or dequantize_node.input[1:] != quantize_node.input[1:]:
            continue
        node_index = nodes.index(quantize_node)
        nodes[node_index : node_index + 1] = [
            helper.make_node("Transpose", dequantize_node.input[:1], [f"{name}.small"], perm=[0, 2, 3, 1]),
            helper.make_node("Tile", [f"{name}.small", "last_twice"], [f"{name}.tiled"]),
            helper.make_node("Shape", [f"{name}.small"], [f"{name}.before"]),
            helper.make_node("Mul", [f"{name}.before", "sides_twice"], [f"{name}.after"]),
            helper.make_node("Reshape", [f"{name}.tiled", f"{name}.after"], [f"{name}.large"]),
            helper.make_node("Transpose", [f"{name}.large"], quantize_node.output, perm=[0, 3, 1, 2]),
        ]
        nodes = [node for node in nodes if node is not resize and node is not dequantize_node]
    return nodes


def _redirect_shape_node(node: onnx.NodeProto, image_name: str) -> list[onnx.NodeProto]:
    """Rewrite a `Shape` `node` of the normalised image to read the uint8 input, so that the image is not computed."""
    if node.op_type != "Shape" or node.input[0] not in ("images", image_name):
        return [node]
    axis_range = {attribute.name: attribute.i for attribute in node.attribute}
    name, axes = node.output[0], [0, 3, 1, 2][axis_range.get("start") : axis_range.get("end")]
    return [
        helper.make_node("Shape", ["pixels"], [f"{name}.pixels"]),
        helper.make_node("Constant", [], [f"{name}.axes"], value_ints=axes),
        helper.make_node("Gather", [f"{name}.pixels", f"{name}.axes"], [name]),
    ]


def add_uint8_input(model: onnx.ModelProto) -> bytes:
    """Serialise `model` with the input `pixels` (1, height, width, 3), which is its normalised input in uint8."""
    graph = model.graph
    size = [dim.dim_value or dim.dim_param for dim in graph.input[0].type.tensor_type.shape.dim[2:]]
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    nodes, image_name = list(graph.node), "images"
    for quantize_node in [node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] == "images"]:
        (dequantize_node,) = (node for node in nodes if node.input[:1] == quantize_node.output[:1])
        nodes, image_name = (
            [node for node in nodes if node is not quantize_node and node is not dequantize_node],
            dequantize_node.output[0],
        )
    nodes = [replacement for node in nodes for replacement in _redirect_shape_node(node, image_name)]
    stem_stride = _fold_stem(nodes, tensors, image_name)
    nodes = _replace_resize_with_tile(nodes, tensors)
    constants = {
        "pixel_scale": INPUT_SCALE,
        "pixel_zero": INPUT_ZERO_POINT,
        "row_groups": [1, -1, stem_stride],
        "in_rows": [0, 0, -1],
    }
    constants |= {"in_squares": [0, 0, -1, 3 * stem_stride**2], "last_twice": [1, 1, 2, 2], "sides_twice": [1, 2, 2, 1]}
    tensors |= {name: numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()}
    space_to_depth = [  # Interleaving rows bytewise is five times as fast as transposing pixels.
        helper.make_node("Reshape", ["pixels", "in_rows"], ["runs"]),
        helper.make_node("Shape", ["runs"], ["row_shape"], start=2),
        helper.make_node("Concat", ["row_groups", "row_shape"], ["split_shape"], axis=0),
        helper.make_node("Reshape", ["runs", "split_shape"], ["split"]),
        helper.make_node("Transpose", ["split"], ["gathered"], perm=[0, 1, 3, 2]),
        helper.make_node("Reshape", ["gathered", "in_squares"], ["squares"]),
    ] * (stem_stride > 1)
    nodes = [
        *space_to_depth,
        helper.make_node("Transpose", ["squares" if space_to_depth else "pixels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("DequantizeLinear", ["planes", "pixel_scale", "pixel_zero"], [image_name]),
        *nodes,
    ]
    initializers = [
        tensors[name] for name in dict.fromkeys(name for node in nodes for name in node.input) if name in tensors
    ]
    for item in (*nodes, *initializers, *graph.output):
        del item.metadata_props[:]  # The exporter records stack traces with local paths.
    pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, *size, 3])
    rebuilt = helper.make_graph(nodes, "countihc", [pixels], graph.output, initializers)
    return helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=IR_VERSION).SerializeToString()


@contextlib.contextmanager
def _suppress_root_warnings() -> Iterator[None]:
    """Raise the level of the root logger, which ONNX Runtime's quantiser logs to, and restore it on exit."""
    root_logger = logging.getLogger()
    previous_level = root_logger.level
    root_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root_logger.setLevel(previous_level)


def quantize_to_int8(model: onnx.ModelProto, calibration: np.ndarray) -> bytes:
    """Serialise `model` with int8 convolutions, whose activation ranges come from `calibration` (n, side, side, 3)."""

    class CalibrationReader(quantization.CalibrationDataReader):
        images = iter(normalise_pixels(torch.from_numpy(calibration)).numpy())

        def get_next(self) -> Any:
            return next(({"images": image[None]} for image in self.images), None)

    def is_head_node(node: onnx.NodeProto) -> bool:
        return not any(
            module_name in metadata.value for metadata in node.metadata_props for module_name in INT8_MODULES
        )

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.redirect_stdout(None),
        _suppress_root_warnings(),
    ):
        float_path, int8_path = Path(temporary_directory) / "full.onnx", Path(temporary_directory) / "int8.onnx"
        onnx.save(model, float_path)
        quantization.quantize_static(
            float_path,
            int8_path,
            CalibrationReader(),
            per_channel=True,
            reduce_range=True,  # Matches `rounding.MAX_WEIGHT_LEVEL`.
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod.Percentile,
            extra_options={
                "TensorQuantOverrides": {"images": [{"scale": INPUT_SCALE, "zero_point": INPUT_ZERO_POINT}]}
            },
            nodes_to_exclude=[node.name for node in model.graph.node if is_head_node(node)],
        )
        return add_uint8_input(onnx.load(int8_path))
