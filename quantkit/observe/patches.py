"""Patches of each layer's input, drawn at random, which equalization and rounding work on."""

import math
import statistics
from collections.abc import Sequence

from quantkit.algorithms.gptq import BLOCK
from quantkit.core.statistics import Patch
from quantkit.graph.edit import attribute, name_of
from quantkit.graph.layers import Layer
from quantkit.graph.shapes import Shapes

VARIANCE_VALUES = 1024  # of each channel: enough to tell its variance
_SAMPLES = 128  # more would not improve the rounding, unless each gives few rows
_FEWEST, _MOST = 1024, 3072
_BUDGET = 320e6 / 4  # values held for all layers together


def patch_of(layer: Layer) -> Patch:
    tensor, node = name_of(layer.input), layer.node
    if node.op_type != "Conv" or (layer.taps == 1 and layer.sees_only_its_input):
        return Patch(tensor)
    kernel, dilations = layer.weight.shape[2:], layer.dilations
    pads = tuple(attribute(node, "pads", (0,) * 2 * len(kernel)))
    if attribute(node, "auto_pad", "").startswith("SAME"):  # near enough, whatever the stride
        pads = tuple(k // 2 * d for k, d in zip(kernel, dilations, strict=True)) * 2
    return Patch(tensor, kernel, layer.strides, dilations, pads)


def samples_to_draw_from(layers: Sequence[Layer], shapes: Shapes) -> int:
    """More where a sample gives a typical layer few rows, as a short text does."""
    positions = [shapes.size(layer.input) / layer.in_channels for layer in layers]
    return _SAMPLES * math.ceil(_MOST / _SAMPLES / max(1, statistics.median(positions or [_MOST])))


def rows_needed(layer: Layer) -> int:
    """With fewer patches, rounding has more inputs to balance than rows to judge them by."""
    return min(layer.in_channels * layer.taps // layer.groups, BLOCK)


def patches_to_draw(layers: Sequence[Layer], samples: int, on_disk: bool) -> dict[Patch, int]:
    """How many patches to draw from each of `samples` samples.

    In memory they share a budget, but no layer gets fewer than it needs.
    """
    wanted: dict[Patch, int] = {}
    widths: dict[Patch, int] = {}
    fewest: dict[Patch, int] = {}
    for layer in layers:
        patch = patch_of(layer)
        widths[patch] = layer.in_channels * math.prod(patch.kernel)
        count = min(max(8 * widths[patch] // layer.groups, _FEWEST), _MOST)
        wanted[patch] = max(count, wanted.get(patch, 0))
        fewest[patch] = max(math.ceil(rows_needed(layer) / samples), fewest.get(patch, 0))
    share = 1 if on_disk else min(1, _BUDGET / max(1, sum(wanted[w] * widths[w] for w in wanted)))
    return {patch: max(fewest[patch], int(wanted[patch] * share / samples)) for patch in wanted}
