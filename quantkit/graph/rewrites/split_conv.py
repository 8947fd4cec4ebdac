"""A convolution whose activation is split by channel becomes one convolution for each part.

TensorRT fuses a convolution with its activation and its Q only if no Split comes between.
"""

from typing import Any

import onnx_ir as ir

from quantkit.graph.edit import data_readers
from quantkit.graph.layers import Layer
from quantkit.graph.patterns import activation_after
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat, set_inputs
from quantkit.graph.rewrites.slices import Piece, piece_of


def split_conv(editor: Rewriter, node: ir.Node) -> bool:
    layer = editor.conv(node)
    if layer is None:
        return False
    activation, result = activation_after(node.outputs[0])
    concats = [x for x in result.consumers() if is_channel_concat(x, editor.shapes)]
    if len(pieces := _pieces_of(editor, result, concats, layer.out_channels)) < 2:
        return False
    parts = [_part(editor, layer, activation, piece) for piece in pieces]
    for piece, part in zip(pieces, parts, strict=True):
        editor.replace(piece.value, part)
    for concat in concats:
        set_inputs(concat, [y for x in concat.inputs for y in (parts if x is result else [x])])
    return True


def _pieces_of(
    editor: Rewriter, value: ir.Value, concats: list[ir.Node], channels: int
) -> list[Piece]:
    """What `value` is cut into, if nothing but those cuts and `concats` reads it."""
    readers = data_readers(value)
    if value.is_graph_output() or any(x.graph is not editor.graph for x in readers):
        return []
    outputs = [output for x in readers if x not in concats for output in x.outputs]
    return _partition([piece_of(x, editor.shapes) for x in outputs], channels)


def _partition(pieces: list[Piece | None], channels: int) -> list[Piece]:
    """The pieces in order, if they cover each channel once."""
    ordered, end = sorted(filter(None, pieces), key=lambda piece: piece.start), 0
    for piece in ordered:
        if (piece.axis, piece.start, piece.step) != (1, end, 1) or end == channels:
            return []
        end = min(channels if piece.stop is None else piece.stop, channels)
    return ordered if end == channels and len(ordered) == len(pieces) else []


def _part(editor: Rewriter, layer: Layer, activation: list[ir.Node], piece: Piece) -> ir.Value:
    channels = slice(piece.start, piece.stop)
    editor.before(layer.node)
    result = editor.derive(layer, layer.input, layer.weight[channels], layer.bias[channels])
    copies: dict[ir.Value | None, ir.Value] = {layer.node.outputs[0]: result}
    for node in activation:
        inputs: list[Any] = [value and copies.get(value, value) for value in node.inputs]
        result = copies[node.outputs[0]] = editor.op(node.op_type, *inputs, **node.attributes)
    for original, copy in copies.items():
        editor.set_channels(copy, len(layer.bias[channels]), like=original)
    return result
