"""A YOLOv5 head, one anchor at a time, so that its decoding writes straight into the output.

Each level's predictions are decoded with an axis for the anchors, flattened and joined. TensorRT
copies a flattened tensor into a Concat, and these are the largest in the network.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, kind, operand, variables
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat, set_inputs
from quantkit.graph.shapes import Shapes

_POINTWISE = ("Sigmoid", "Add", "Sub", "Mul", "Div")
_LONGEST = 8  # pointwise nodes in a decoding

Level = tuple[ir.Value, list[ir.Node]]  # the feature map, and the nodes from the Transpose on


def split_anchors(editor: Rewriter, node: ir.Node) -> bool:
    shapes = editor.shapes
    if not is_channel_concat(node, shapes) or len(shapes.of(node.outputs[0])) != 3:
        return False
    levels = list(filter(None, (_level(value, shapes) for value in variables(node))))
    if len(levels) < len(node.inputs):
        return False
    editor.before(node)
    set_inputs(node, [rows for level in levels for rows in _each_anchor(editor, *level)])
    return True


def _level(flat: ir.Value, shapes: Shapes) -> Level | None:
    """`flat` as a feature map's Reshape, Transpose, pointwise ops and Reshape."""
    reshape = flat.producer()
    nodes = _decoding(operand(reshape, 0)) if reshape and kind(reshape) == "Reshape" else []
    if not nodes or list(attribute(nodes[0], "perm", ())) != [0, 1, 3, 4, 2]:
        return None
    grouped = operand(nodes[0], 0)
    grouping = grouped.producer()
    if grouping is None or kind(grouping) != "Reshape" or not shapes.of(grouped):
        return None
    source, (batch, anchors, fields, height, width) = operand(grouping, 0), shapes.of(grouped)
    fits = shapes.of(source) == (batch, anchors * fields, height, width)
    fits &= shapes.of(flat) == (batch, anchors * height * width, fields)
    constants = (x for node in nodes for x in map(constant, node.inputs) if x is not None)
    sizes = (((1,) * 5 + x.shape)[-5:] for x in constants)
    # Each constant is alike for all samples, and alike for all cells or given for each.
    shared = all(size[0] == 1 and size[2:4] in ((1, 1), (height, width)) for size in sizes)
    return (source, nodes) if fits and shared else None


def _decoding(result: ir.Value) -> list[ir.Node]:
    """The one Transpose from which pointwise ops compute `result`, and then those, in order."""
    found: list[ir.Node] = []
    waiting = [result]
    while waiting:
        node = waiting.pop().producer()
        if node is None or kind(node) not in (*_POINTWISE, "Transpose") or len(found) > _LONGEST:
            return []
        if node not in found:
            found.append(node)
            waiting += variables(node) if kind(node) in _POINTWISE else []
    one = [kind(node) for node in found].count("Transpose") == 1
    return [node for node in result.graph or () if node in found] if one else []


def _each_anchor(editor: Rewriter, source: ir.Value, nodes: list[ir.Node]) -> list[ir.Value]:
    """For each anchor, its decoded predictions with a row for each cell."""
    (transpose, *pointwise), op, results = nodes, editor.op, []
    anchors, fields = editor.shapes.of(transpose.inputs[0])[1:3]
    constants = {
        value: [editor.constant(rows) for rows in _as_rows(array)]
        for node in pointwise
        for value in node.inputs
        if (array := constant(value)) is not None
    }
    for anchor in range(anchors):
        part = op("Slice", source, [anchor * fields], [(anchor + 1) * fields], [1])
        copies = {value: each[anchor % len(each)] for value, each in constants.items()}
        flat = op("Reshape", part, [0, 0, -1])
        copies[transpose.outputs[0]] = op("Transpose", flat, perm=[0, 2, 1])
        for node in pointwise:
            copies[node.outputs[0]] = op(kind(node), *(copies[x] for x in node.inputs))
        results.append(copies[nodes[-1].outputs[0]])
    return results


def _as_rows(array: np.ndarray) -> np.ndarray:
    """A constant for each anchor, or one for all, with one axis for the cells."""
    anchors, height, width, fields = ((1,) * 4 + array.shape)[-4:]
    return array.reshape(anchors, 1, height * width, fields)
