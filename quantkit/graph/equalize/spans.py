"""Where an activation can be shifted by one number, so that it uses INT8's negative codes too.

SiLU and HardSwish hardly go below zero, which wastes one of the eight bits. An Add of a number for
each channel would be a kernel of its own, but an Add of a single number joins the kernel before it.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from quantkit.core.constraints import Span
from quantkit.core.plan import QuantPlan, Site
from quantkit.graph.edit import attribute, data_uses, kind, name_of, variables
from quantkit.graph.layers import layer_of
from quantkit.graph.patterns import activation_after, ends_curved, gate_of
from quantkit.graph.rewrites.base import is_channel_concat
from quantkit.graph.shapes import Shapes


def shiftable_spans(model: ir.Model, plan: QuantPlan, shapes: Shapes) -> dict[str, list[Span]]:
    """For each quantized tensor, those of its channels that such an activation writes."""
    spans = defaultdict(list)
    for source in _sources(model, shapes):
        places = _places(source, plan, shapes)
        # Only a scale group is sure to be INT8 or float as a whole.
        if len({plan.group_of(tensor) for tensor, _ in places}) == 1:
            for tensor, start in places:
                spans[tensor].append(Span(name_of(source), start, start + shapes.of(source)[1]))
    return spans


def _sources(model: ir.Model, shapes: Shapes) -> Iterator[ir.Value]:
    """The results of the kernels that take further arithmetic. A depthwise layer's takes none."""
    for node in model.graph:
        if kind(node) == "Conv" and (layer := layer_of(node)) and layer.groups == 1:
            _, result = activation_after(node.outputs[0])
            if ends_curved(result) and shapes.of(result):
                yield result
        elif (inputs := gate_of(node, shapes)) and ends_curved(inputs[0]):
            yield node.outputs[0]


def _places(source: ir.Value, plan: QuantPlan, shapes: Shapes) -> list[tuple[str, int]]:
    """Each quantized tensor that holds `source`, and at which channel it starts there.

    There are none unless every reader can undo a shift in its bias. A padded layer cannot: it
    would take its zeros for the middle of the range.
    """
    reached = [(source, 0)]
    for value, start in reached:  # it grows meanwhile
        if value.is_graph_output():
            return []
        for node, index in data_uses(value):
            before = _channels_before(node, index, shapes) if node.graph is value.graph else None
            if before is not None:
                reached.append((node.outputs[0], start + before))
            elif not _can_undo(node, index, plan):
                return []
    return [(name_of(x), start) for x, start in reached if name_of(x) in plan.quantizers]


def _channels_before(node: ir.Node, index: int, shapes: Shapes) -> int | None:
    """If `node` hands the channels of this input on, how many others it puts before them."""
    if is_channel_concat(node, shapes) and all(map(shapes.of, node.inputs)):
        return sum(shapes.of(value)[1] for value in node.inputs[:index])
    nearest = kind(node) == "Resize" and attribute(node, "mode", "nearest") == "nearest"
    if (nearest or kind(node) == "MaxPool") and not index:
        same = shapes.of(node.outputs[0])[:2] == shapes.of(variables(node)[0])[:2]
        return 0 if same else None
    return None


def _can_undo(node: ir.Node, index: int, plan: QuantPlan) -> bool:
    layer, quantizer = layer_of(node), plan.quantizers.get(name_of(node.inputs[index]))
    if layer is None or quantizer is None or Site(layer.name, index) not in quantizer.sites:
        return False
    return layer.is_conv and layer.sees_only_its_input
