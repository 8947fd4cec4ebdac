"""How YOLOv8 and its successors get a box from its bins, in fewer kernels.

The distance to each side of a box is a mean over bins: a Transpose, a Softmax and a convolution.
A dozen small kernels then turn the four distances into a centre and a size.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, kind, only_reader, operand, variables
from quantkit.graph.layers import Layer
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat
from quantkit.graph.rewrites.slices import piece_of

_LONGEST = 6  # nodes from the distances to the Concat


class _Linear(NamedTuple):
    """A tensor that is `matrix @ source + offset`."""

    source: ir.Value  # samples, sides, positions
    matrix: np.ndarray
    offset: np.ndarray


def fold_box_decoding(editor: Rewriter, node: ir.Node) -> bool:
    """The centre and size are linear in the distances, so the convolution can compute them."""
    shapes, boxes = editor.shapes, node.outputs[0]
    if not is_channel_concat(node, shapes) or len(shapes.of(boxes)) != 3:
        return False
    parts = [x for value in node.inputs if value and (x := _trace(editor, value, _LONGEST))]
    if len(parts) < len(node.inputs) or len({part.source for part in parts}) > 1:
        return False
    found = _bins_behind(editor, parts[0].source)
    assert found is not None
    (bins, layer), op = found, editor.before(node).op
    matrix = np.concatenate([part.matrix for part in parts])
    weight = np.kron(matrix, layer.weight.ravel())
    shares = op("Reshape", _shares(editor, bins), [-1, weight.shape[1], 0, 0])
    means = editor.derive(layer, shares, weight[..., None, None], matrix.sum(1) * layer.bias)
    positions = max((1, *part.offset.shape)[-1] for part in parts)  # 1 suits any image size
    offsets = [np.broadcast_to(x.offset, (1, len(x.matrix), positions)) for x in parts]
    offset = np.concatenate(offsets, axis=1, dtype=np.float32)
    editor.replace(boxes, op("Add", op("Reshape", means, [0, 0, -1]), offset))
    return True


def untranspose_bins(editor: Rewriter, node: ir.Node) -> bool:
    """Where the decoding cannot be folded, at least the Transpose goes."""
    if (layer := _mean_over_bins(editor, node)) is None:
        return False
    bins, result = operand(node, 0), layer.node.outputs[0]
    editor.before(node)
    layer.node.replace_input_with(0, _shares(editor, bins))
    editor.interpose("Reshape", result, [-1, 1, editor.shapes.of(bins)[1], 0])
    result.shape = None
    return True


def _mean_over_bins(editor: Rewriter, transpose: ir.Node) -> Layer | None:
    """The convolution that takes it, if `transpose` moves the bins to the channels for that."""
    softmax = only_reader(transpose.outputs[0]) if kind(transpose) == "Transpose" else None
    if softmax is None or kind(softmax) != "Softmax" or attribute(softmax, "axis") != 1:
        return None
    layer = editor.conv(only_reader(softmax.outputs[0]))
    shape = editor.shapes.of(transpose.inputs[0])
    if layer is None or list(attribute(transpose, "perm", ())) != [0, 2, 1, 3]:
        return None
    plain = layer.taps == 1 and layer.sees_only_its_input and len(shape) == 4
    whole = plain and editor.shapes.of(layer.node.outputs[0]) == (shape[0], 1, shape[1], shape[3])
    return layer if whole else None


def _shares(editor: Rewriter, bins: ir.Value) -> ir.Value:
    """The Softmax. With each side as a sample of its own, the bins are the channels already."""
    sides = editor.op("Reshape", bins, [-1, 1, 0, 0])
    rows = editor.op("Reshape", sides, [0, editor.shapes.of(bins)[2], 1, -1])
    return editor.op("Softmax", rows, axis=1)


def _bins_behind(editor: Rewriter, distances: ir.Value) -> tuple[ir.Value, Layer] | None:
    """The bins, and the convolution that takes their mean."""
    value, nodes = distances, []
    for expected in ("Reshape", "Conv", "Softmax", "Transpose"):
        if (node := value.producer()) is None or kind(node) != expected:
            return None
        value = operand(node, 0)
        nodes.append(node)
    layer, shape = _mean_over_bins(editor, nodes[-1]), editor.shapes.of(value)
    fits = layer and editor.shapes.of(distances) == (*shape[:2], shape[3])
    return (value, layer) if layer and fits else None


def _trace(editor: Rewriter, value: ir.Value, depth: int) -> _Linear | None:
    """`value` as sums of a box's distances, and of constants that all samples share."""
    shapes = editor.shapes
    if piece := piece_of(value, shapes):
        if piece.axis != 1 or not _bins_behind(editor, piece.source):
            return None
        rows = np.eye(shapes.of(piece.source)[1])[piece.start : piece.stop : piece.step]
        return _Linear(piece.source, rows, np.zeros(()))
    node = value.producer()
    if node is None or not depth or kind(node) not in ("Add", "Sub", "Mul", "Div"):
        return None
    terms = [_trace(editor, x, depth - 1) for x in variables(node)]
    same = all(shapes.of(x) == shapes.of(value) for x in variables(node))
    found = list(filter(None, terms))
    if not same or len(found) < len(terms) or len({x.source for x in found}) != 1:
        return None
    return _sum(node, found) if kind(node) in ("Add", "Sub") else _scaled(node, found[0])


def _sum(node: ir.Node, terms: list[_Linear]) -> _Linear | None:
    (source, matrix, _), waiting = terms[0], iter(terms)
    a, b = (
        next(waiting) if k is None else _Linear(source, 0 * matrix, k)
        for k in map(constant, node.inputs)
    )
    sign = 1 if kind(node) == "Add" else -1
    offset = a.offset + sign * b.offset
    alike = offset.ndim < 3 or len(offset) == 1
    return _Linear(source, a.matrix + sign * b.matrix, offset) if alike else None


def _scaled(node: ir.Node, term: _Linear) -> _Linear | None:
    first, second = map(constant, node.inputs)
    k = first if second is None and kind(node) == "Mul" else second
    if k is None or k.size != 1 or not k.all():
        return None
    factor = k.item() if kind(node) == "Mul" else 1 / k.item()
    return _Linear(term.source, term.matrix * factor, term.offset * factor)
