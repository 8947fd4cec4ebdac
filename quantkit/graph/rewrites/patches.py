"""A vision transformer's patch embedding, as the matrix product that it is.

As a convolution it has three channels and a large kernel, which tensor cores run slowly.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, kind, only_reader
from quantkit.graph.layers import Layer
from quantkit.graph.rewrites.base import Rewriter
from quantkit.graph.shapes import Shapes


def multiply_patches(editor: Rewriter, node: ir.Node) -> bool:
    layer = editor.conv(node)
    if layer is None or not _embeds_patches(layer) or not editor.has_fixed_sizes:
        return False
    if (tokens := _as_tokens(node.outputs[0], editor.shapes)) is None:
        return False
    (channels, height, width), sides = layer.weight.shape[1:], editor.shapes.of(layer.input)[2:]
    rows, columns = editor.shapes.of(node.outputs[0])[2:]
    if tuple(sides) != (rows * height, columns * width):
        return False
    op = editor.before(node).op
    grid = op("Reshape", layer.input, [0, channels, rows, height, columns, width])
    patches = op("Transpose", grid, perm=[0, 2, 4, 1, 3, 5])
    flat = op("Reshape", patches, [0, rows * columns, channels * height * width])
    product = op("MatMul", flat, np.ascontiguousarray(layer.matrix.reshape(len(layer.bias), -1).T))
    editor.name_as_part(layer)
    editor.replace(tokens, op("Add", product, layer.bias))
    return True


def _embeds_patches(layer: Layer) -> bool:
    tiles = layer.strides == layer.weight.shape[2:] and layer.dilations == (1, 1)
    return tiles and layer.sees_only_its_input and layer.reads_image and layer.has_large_kernel


def _as_tokens(features: ir.Value, shapes: Shapes) -> ir.Value | None:
    """The feature map as [batch, position, channel], if it is read in no other form."""
    reshape = only_reader(features, of_data=True)
    if reshape is None or kind(reshape) != "Reshape" or not shapes.of(features):
        return None
    if not _reaches_only(features, reshape):  # its shape would keep the convolution in the graph
        return None
    batch, channels, rows, columns = shapes.of(features)
    transpose = only_reader(reshape.outputs[0])
    if transpose is None or shapes.of(reshape.outputs[0]) != (batch, channels, rows * columns):
        return None
    swaps = kind(transpose) == "Transpose" and list(attribute(transpose, "perm", ())) == [0, 2, 1]
    return transpose.outputs[0] if swaps else None


def _reaches_only(value: ir.Value, end: ir.Node, steps: int = 8) -> bool:
    """Whether all that is computed from `value` goes into `end`, within a few steps."""
    results = [x for node in value.consumers() if node is not end for x in node.outputs]
    if value.is_graph_output() or (results and not steps):
        return False
    return all(_reaches_only(x, end, steps - 1) for x in results)
