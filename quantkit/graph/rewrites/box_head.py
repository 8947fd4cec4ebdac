"""The end of YOLOv8 and its successors, without two copies of all the head's results."""

import onnx_ir as ir

from quantkit.graph.edit import attribute, data_readers, kind, only_reader, operand, variables
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat
from quantkit.graph.rewrites.slices import piece_of
from quantkit.graph.shapes import Shapes


def separate_heads(editor: Rewriter, node: ir.Node) -> bool:
    """Each level's boxes and scores are joined, then the levels, and then they are split again."""
    shapes, whole = editor.shapes, node.outputs[0]
    if kind(node) != "Concat" or len(shapes.of(whole)) != 3 or attribute(node, "axis") % 3 != 2:
        return False
    levels = [_branches(value, shapes) for value in node.inputs]
    widths = {tuple(shapes.of(value)[1] for value in level) for level in levels}
    parts = _parts(whole, widths.pop(), shapes) if len(widths) == 1 else {}
    op = editor.before(node).op
    for value, index in parts.items():
        flat = (op("Reshape", level[index], [0, 0, -1]) for level in levels)
        editor.replace(value, op("Concat", *flat, axis=2))
    return bool(parts)


def _parts(whole: ir.Value, widths: tuple[int, ...], shapes: Shapes) -> dict[ir.Value, int]:
    """What `whole` is cut into, each with its place in `widths`. Empty if it is read otherwise."""
    places = {(1, sum(widths[:index]), width, 1): index for index, width in enumerate(widths)}
    parts = {}
    for node in data_readers(whole):
        for value in node.outputs:
            piece = piece_of(value, shapes) if node.graph is whole.graph else None
            if piece is None or not shapes.of(value):
                return {}
            cut = piece.axis, piece.start, shapes.of(value)[1], piece.step
            parts[value] = places.get(cut, -1)
    return {} if whole.is_graph_output() or -1 in parts.values() else parts


def _branches(value: ir.Value | None, shapes: Shapes) -> list[ir.Value]:
    """The feature maps, if `value` is their Concat with its positions flattened."""
    reshape = None if value is None else value.producer()
    if reshape is None or kind(reshape) != "Reshape":
        return []
    joined = operand(reshape, 0)
    concat, same = joined.producer(), shapes.of(joined)[:2] == shapes.of(value)[:2]
    if concat is None or not same or not is_channel_concat(concat, shapes):
        return []
    return variables(concat) if all(map(shapes.of, concat.inputs)) else []


def untranspose_bins(editor: Rewriter, node: ir.Node) -> bool:
    """Each side of a box is a mean over bins, which are moved to the channels for a Softmax."""
    softmax = only_reader(node.outputs[0]) if kind(node) == "Transpose" else None
    if softmax is None or kind(softmax) != "Softmax" or attribute(softmax, "axis") != 1:
        return False
    layer, source = editor.conv(only_reader(softmax.outputs[0])), operand(node, 0)
    if layer is None or list(attribute(node, "perm", ())) != [0, 2, 1, 3]:
        return False
    result, shape = layer.node.outputs[0], editor.shapes.of(source)
    plain = layer.taps == 1 and layer.sees_only_its_input and len(shape) == 4
    if not plain or editor.shapes.of(result) != (shape[0], 1, shape[1], shape[3]):
        return False
    op, (_, sides, bins, _) = editor.before(node).op, shape
    # With each side as a sample of its own, the bins are the channels already.
    rows = op("Reshape", op("Reshape", source, [-1, 1, 0, 0]), [0, bins, 1, -1])
    layer.node.replace_input_with(0, op("Softmax", rows, axis=1))
    editor.interpose("Reshape", result, [-1, 1, sides, 0])
    result.shape = None
    return True
