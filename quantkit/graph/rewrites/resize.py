"""The 1 by 1 convolutions after a Resize and a Concat do that Resize's share before it.

There it is a quarter of the work, and fewer channels are enlarged. An Add also reads the result
where it is, whereas TensorRT has to copy a Resize's result into a Concat.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, kind, only_reader, operand, variables
from quantkit.graph.layers import Layer
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat, set_inputs
from quantkit.graph.shapes import Shapes


def convolve_before_resize(editor: Rewriter, node: ir.Node) -> bool:
    shapes, joined, parts = editor.shapes, node.outputs[0], variables(node)
    if not is_channel_concat(node, shapes) or joined.is_graph_output():
        return False
    enlarged = [x for x in parts if _only_enlarges(x, shapes) and only_reader(x)]
    if len(enlarged) != 1 or not 1 < len(parts) == len(node.inputs):
        return False
    layers = [x for x in map(editor.conv, joined.consumers()) if x and _is_per_pixel(x)]
    if len(layers) < len(joined.consumers()) or not all(map(shapes.of, parts)):
        return False
    moved = np.concatenate([np.full(shapes.of(x)[1], x in enlarged) for x in parts])
    if sum(layer.out_channels for layer in layers) > moved.sum():
        return False
    rest = [x for x in parts if x not in enlarged]
    set_inputs(node, rest)
    editor.set_channels(joined, (~moved).sum())
    for layer in layers:
        _as_sum(editor, layer, enlarged[0], joined if len(rest) > 1 else rest[0], moved)
    return True


def _as_sum(
    editor: Rewriter, layer: Layer, enlarged: ir.Value, rest: ir.Value, moved: np.ndarray
) -> None:
    """`moved` marks the input channels that came from `enlarged`."""
    resize, result = enlarged.producer(), layer.node.outputs[0]
    assert resize is not None
    small, op = operand(resize, 0), editor.before(layer.node).op
    share = editor.derive(layer, small, layer.weight[:, moved], np.zeros_like(layer.bias))
    others: list[Any] = list(resize.inputs[1:])
    if len(others) > 2 and (sizes := others[2]) is not None:
        channels = (np.arange(layer.weight.ndim) == 1).astype(np.int64)
        others[2] = op("Add", op("Mul", sizes, 1 - channels), channels * layer.out_channels)
    terms = [
        op("Resize", share, *others, **resize.attributes),
        editor.derive(layer, rest, layer.weight[:, ~moved], layer.bias),
    ]
    for value, like in ((share, small), *((term, result) for term in terms)):
        editor.set_channels(value, layer.out_channels, like)
    editor.replace(result, op("Add", *terms))


def _only_enlarges(value: ir.Value, shapes: Shapes) -> bool:
    """Whether `value` is another feature map with its pixels repeated."""
    node = value.producer()
    if node is None or kind(node) != "Resize" or attribute(node, "mode", "nearest") != "nearest":
        return False
    plain = attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    plain &= attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    small, large = shapes.of(node.inputs[0]), shapes.of(value)
    return plain and "axes" not in node.attributes and small[:2] == large[:2] and small < large


def _is_per_pixel(layer: Layer) -> bool:
    strided = set(attribute(layer.node, "strides", [1])) != {1}
    return layer.taps == 1 and layer.sees_only_its_input and not strided
