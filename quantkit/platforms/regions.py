"""Q/DQ that keeps whole regions in INT8, through the ops between convolutions.

A float op between two INT8 layers costs a change of type and layout on each side, and takes the
layer before it apart from its activation. So its inputs are quantized too.
"""

from collections.abc import Collection

import onnx_ir as ir

from quantkit.core.plan import Site
from quantkit.graph.edit import attribute, constant, data_readers, kind, name_of, variables
from quantkit.graph.layers import layer_of
from quantkit.graph.patterns import POINTWISE
from quantkit.graph.shapes import Shapes

# TensorRT itself moves a Q up through these, to an input that nothing else reads.
LIFTING = ("Concat", "MaxPool", "Identity", "Reshape", "Flatten", "Transpose")


def moves_values(node: ir.Node) -> bool:
    """Whether each output value of `node` is one of its input values, so that one scale serves."""
    if kind(node) == "Resize":
        return bool(attribute(node, "mode", "nearest") == "nearest")
    return kind(node) in (*LIFTING, "Split", "Slice", "SpaceToDepth", "DepthToSpace")


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values `node` moves or combines, unlike a shape or an index."""
    inputs = node.inputs if kind(node) in ("Concat", *POINTWISE) else node.inputs[:1]
    return [value for value in inputs if value is not None and constant(value) is None]


def extend_regions(
    model: ir.Model, shapes: Shapes, int8: Collection[str], sites: dict[str, list[Site]]
) -> None:
    """Add to `sites` the inputs of the ops that lie between INT8 convolutions."""
    downstream = _after_int8(model, shapes, int8)
    wanted: set[ir.Value] = set()  # tensors that every reader takes in INT8
    inside: dict[ir.Node, None] = {}
    for node in reversed(model.graph):
        wanted.update(x for x in node.outputs if _read_as_int8(x, sites, inside))
        inputs = data_inputs(node)
        joins = moves_values(node) or _is_residual_add(node, shapes)
        if joins and wanted.issuperset(node.outputs) and _may_join(node, inputs, downstream):
            inside[node] = None
    for node in reversed(inside):
        for index, value in enumerate(node.inputs):
            if value in data_inputs(node) and _needs_own_pair(node, value):
                sites.setdefault(name_of(value), []).append(Site(name_of(node), index))


def _after_int8(model: ir.Model, shapes: Shapes, int8: Collection[str]) -> set[ir.Value]:
    """The feature maps that an INT8 convolution writes, with only cheap ops since."""
    found: set[ir.Value] = set()
    for node in model.graph:
        if layer := layer_of(node):
            found.update(node.outputs if layer.is_conv and layer.name in int8 else ())
        elif (moves_values(node) or kind(node) in POINTWISE) and found.intersection(
            variables(node)
        ):
            found.update(value for value in node.outputs if len(shapes.of(value)) > 3)
    return found


def _read_as_int8(
    value: ir.Value, sites: dict[str, list[Site]], inside: Collection[ir.Node]
) -> bool:
    quantized = {site.node for site in sites.get(name_of(value), ())}
    readers = data_readers(value)
    return not value.is_graph_output() and all(x.name in quantized or x in inside for x in readers)


def _is_residual_add(node: ir.Node, shapes: Shapes) -> bool:
    """Whether `node` sums two feature maps, and cannot fuse into the convolution of either."""
    inputs = variables(node)
    alike = [shapes.of(value) for value in inputs] == [shapes.of(node.outputs[0])] * 2
    return kind(node) == "Add" and alike and all(kind(x.producer()) != "Conv" for x in inputs)


def _may_join(node: ir.Node, inputs: list[ir.Value], downstream: set[ir.Value]) -> bool:
    if kind(node) == "Concat" and len(inputs) < len(node.inputs):
        return False  # a constant would have to be quantized
    return not downstream.isdisjoint(inputs)


def _needs_own_pair(node: ir.Node, value: ir.Value) -> bool:
    return kind(node) not in LIFTING or len(value.uses()) > 1
