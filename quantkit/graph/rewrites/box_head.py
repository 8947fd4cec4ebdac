"""The end of YOLOv8 and its successors, without two copies of all the head's results."""

import onnx_ir as ir

from quantkit.graph.edit import attribute, data_readers, kind, operand, variables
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
