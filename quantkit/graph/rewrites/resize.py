"""The 1 by 1 convolutions after a Resize and a Concat do that Resize's share before it.

There it is a quarter of the work, and fewer channels are enlarged. An Add also reads the result
where it is, whereas TensorRT has to copy a Resize's result into a Concat.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, kind, only_reader, operand, variables
from quantkit.graph.layers import Layer
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat, set_inputs
from quantkit.graph.shapes import Shapes


def convolve_before_resize(editor: Rewriter, node: ir.Node) -> bool:
    shapes, joined, parts = editor.shapes, node.outputs[0], variables(node)
    enlarged = _enlarged_part(node, shapes)
    if enlarged is None or not (layers := _per_pixel_readers(editor, joined)):
        return False
    moved = np.concatenate([np.full(shapes.of(x)[1], x is enlarged) for x in parts])
    if sum(layer.out_channels for layer in layers) > moved.sum():
        return False
    rest = [x for x in parts if x is not enlarged]
    set_inputs(node, rest)
    editor.set_channels(joined, (~moved).sum())
    editor.before(node)
    shares = _shares(editor, layers, enlarged, moved)
    for layer, share in zip(layers, shares, strict=True):
        result, source = layer.node.outputs[0], joined if len(rest) > 1 else rest[0]
        editor.before(layer.node)
        other = editor.derive(layer, source, layer.weight[:, ~moved], layer.bias)
        for term in (share, other):
            editor.set_channels(term, layer.out_channels, result)
        editor.replace(result, editor.op("Add", share, other))
    return True


def _enlarged_part(concat: ir.Node, shapes: Shapes) -> ir.Value | None:
    """The one input that a Resize makes for this Concat alone."""
    parts = variables(concat)
    if not is_channel_concat(concat, shapes) or not 1 < len(parts) == len(concat.inputs):
        return None
    found = [x for x in parts if _only_enlarges(x, shapes) and only_reader(x)]
    return found[0] if len(found) == 1 and all(map(shapes.of, parts)) else None


def _per_pixel_readers(editor: Rewriter, value: ir.Value) -> list[Layer]:
    """The 1 by 1 convolutions that read `value`; empty if anything else reads it too."""
    layers = [x for x in map(editor.conv, value.consumers()) if x and _is_per_pixel(x)]
    return [] if value.is_graph_output() or len(layers) < len(value.consumers()) else layers


def _shares(
    editor: Rewriter, layers: Sequence[Layer], enlarged: ir.Value, moved: np.ndarray
) -> Sequence[ir.Value]:
    """What each layer makes of `enlarged`, the input channels that `moved` marks.

    One convolution and one Resize serve all layers, since a Split of their result is no kernel.
    """
    resize, op = enlarged.producer(), editor.op
    assert resize is not None
    small, weight = operand(resize, 0), np.concatenate([x.weight[:, moved] for x in layers])
    product = editor.derive(layers[0], small, weight, np.zeros(len(weight)))
    others: list[Any] = list(resize.inputs[1:])
    if len(others) > 2 and (sizes := others[2]) is not None:
        channels = (np.arange(weight.ndim) == 1).astype(np.int64)
        others[2] = op("Add", op("Mul", sizes, 1 - channels), channels * len(weight))
    whole = op("Resize", product, *others, **resize.attributes)
    editor.set_channels(product, len(weight), small)
    editor.set_channels(whole, len(weight), enlarged)
    return editor.split(whole, [x.out_channels for x in layers]) if len(layers) > 1 else [whole]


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
    return layer.taps == 1 and layer.sees_only_its_input and set(layer.strides) == {1}
