"""A network's first layer, in the one form that TensorRT runs fast on an image's three channels.

That form is a 3 by 3 convolution with stride 2. For most other kernels, TensorRT first pads the
image to 32 channels. But a 3 by 3 convolution of zeros and ones can gather each 2 by 2 square of
pixels into channels (space-to-depth), and the real layer then works on those.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, only_reader, variables
from quantkit.graph.layers import IMAGE_CHANNELS, Layer
from quantkit.graph.rewrites.base import Rewriter, is_channel_concat
from quantkit.graph.rewrites.slices import piece_of

_GATHERED = 32  # channels, as the fast kernel writes them; those beyond the squares' are zero
_SQUARE = [(0, 0), (0, 1), (1, 0), (1, 1)]

Offset = tuple[int, int]  # of a pixel in its 2 by 2 square


def gather_stem(editor: Rewriter, node: ir.Node) -> bool:
    """A 4 by 4 or 6 by 6 convolution with stride 2, as in YOLOv5."""
    layer = editor.conv(node)
    if layer is None or not layer.reads_image or not _is_plain_stride_2(layer):
        return False
    pads = attribute(node, "pads", (0,) * 4)
    if (
        layer.weight.shape[2:] not in ((4, 4), (6, 6))
        or any(pad % 2 for pad in pads)
        or not _has_even_sides(editor, layer.input)
    ):
        return False
    gathered = _space_to_depth(editor, layer, layer.input, _SQUARE)
    weight = np.concatenate([layer.weight[:, :, y::2, x::2] for y, x in _SQUARE], axis=1)
    halved = {"strides": [1, 1], "pads": [pad // 2 for pad in pads]}
    result = editor.derive(layer, gathered, _widened(weight), layer.bias, **halved)
    editor.replace(node.outputs[0], result)
    return True


def gather_focus(editor: Rewriter, node: ir.Node) -> bool:
    """Space-to-depth spelled out as eight Slices and a Concat, as in YOLOX's Focus layer."""
    layer = editor.conv(node)
    concat = layer.input.producer() if layer else None
    if not layer or not concat or not is_channel_concat(concat, editor.shapes):
        return False
    found = [_every_other_pixel(editor, value) for value in variables(concat)]
    sources, offsets = {x and x[0] for x in found}, [x[1] for x in found if x]
    image = sources.pop() if len(sources) == 1 and only_reader(layer.input) else None
    if image is None or sorted(offsets) != _SQUARE or layer.in_channels > 4 * IMAGE_CHANNELS:
        return False
    node.replace_input_with(0, _space_to_depth(editor, layer, image, offsets))
    layer.set_weight(editor, _widened(layer.weight))
    return True


def _is_plain_stride_2(layer: Layer) -> bool:
    padded_as_stated = attribute(layer.node, "auto_pad", "NOTSET") == "NOTSET"
    return padded_as_stated and layer.strides == (2, 2) and layer.dilations == (1, 1)


def _has_even_sides(editor: Rewriter, image: ir.Value) -> bool:
    """With an odd side, or one that may be, the squares would give an output too many."""
    sides = editor.shapes.of(image)[2:] or [1]
    return editor.has_fixed_sizes and not any(side % 2 for side in sides)


def _every_other_pixel(editor: Rewriter, value: ir.Value) -> tuple[ir.Value, Offset] | None:
    """The image and the offset, if `value` is `image[:, :, y::2, x::2]`."""
    starts: dict[int, int] = {}
    while len(starts) < 2 and (piece := piece_of(value, editor.shapes)):
        if piece.step != 2 or piece.stop is not None or piece.axis in starts:
            return None
        starts[piece.axis], value = piece.start, piece.source
    return (value, (starts[2], starts[3])) if starts.keys() == {2, 3} else None


def _space_to_depth(
    editor: Rewriter, layer: Layer, image: ir.Value, offsets: Sequence[Offset]
) -> ir.Value:
    channels = editor.shapes.of(image)[1]
    weight = np.zeros((_GATHERED, channels, 3, 3))
    for index, ((y, x), channel) in enumerate(itertools.product(offsets, range(channels))):
        weight[index, channel, 1 + y, 1 + x] = 1
    return editor.before(layer.node).op(
        "Conv", image, weight.astype(np.float32), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )


def _widened(weight: np.ndarray) -> np.ndarray:
    return np.pad(weight, [(0, 0), (0, _GATHERED - weight.shape[1]), (0, 0), (0, 0)])
