"""The runs of nodes that TensorRT can make one kernel of, whatever their precision."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from quantkit.graph.attention import Attention
from quantkit.graph.edit import attribute, constant_input, kind, name_of, only_reader, variables
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.patterns import POINTWISE, activation_after, is_silu
from quantkit.graph.shapes import Shapes
from quantkit.graph.work import is_heavy

_LONGEST = 32  # nodes in one pointwise kernel
_NORMALISING = ("LayerNormalization", "RMSNormalization", "BatchNormalization")
_ELEMENTWISE = {*POINTWISE, *_NORMALISING, "Where", "Cast", "Max", "Min", "Log", "Reciprocal"}


@dataclass(frozen=True)
class FusionRules:
    """What a platform's compiler does with the result of an INT8 layer."""

    # Whether a convolution's kernel also does its activation and the Q after it. If not, it
    # writes FP32 for a pointwise kernel, which takes a further Mul and Add at no cost.
    conv_writes_int8: bool = True
    fuses_scalars: bool = True  # whether a Mul and an Add by single numbers join an activation
    matmul_output: int = 2  # bytes for each value; bias, GELU and residual are a second kernel
    # With this many inputs and outputs, a matrix product does those itself, and a Q after them.
    fused_matmul_width: float = math.inf
    quantizes_results: bool = False  # whether a layer is INT8 only with a range for its result
    fuses_attention: bool = True  # into one kernel, also when it is quantized
    quantizes_branches: bool = True  # Q/DQ inside an If
    norms_in_fp32: bool = True  # whether a normalisation can be FP32 inside an FP16 transformer


@dataclass(eq=False)
class Block:
    """A layer with its bias, residual Add and activation; attention; a pointwise run; or one op."""

    nodes: list[ir.Node]
    skip: ir.Value | None = None  # what a layer's residual Add adds
    activation: list[ir.Node] = field(default_factory=list)  # of a layer
    attention: Attention | None = None

    @property
    def activated(self) -> bool:
        """Whether a layer has an activation that is more than a ReLU."""
        return _is_more_than_relu(self.activation)

    @property
    def lead(self) -> ir.Node:
        return self.nodes[0]

    @property
    def inputs(self) -> list[ir.Value]:
        found = (value for node in self.nodes for value in variables(node))
        return [value for value in dict.fromkeys(found) if value.producer() not in self.nodes]

    @property
    def outputs(self) -> list[ir.Value]:
        return [
            value
            for node in self.nodes
            for value in node.outputs
            if value.is_graph_output() or not set(value.consumers()) <= set(self.nodes)
        ]


def is_pointwise(node: ir.Node) -> bool:
    """The means of a normalisation count too: along the last axis, they join its kernel."""
    if kind(node) == "ReduceMean":
        axes = attribute(node, "axes", constant_input(node, 1))
        return axes is not None and list(axes) == [-1]
    return kind(node) in _ELEMENTWISE


def blocks(
    model: ir.Model, shapes: Shapes, quantized: Container[str], fused: Iterable[Attention] = ()
) -> list[Block]:
    """The blocks that compute float tensors. Arithmetic on shapes takes no time."""
    block_of: dict[ir.Node | None, Block] = {}
    starts = {attention.nodes[0]: attention for attention in fused}
    sizes = _sizes(model, shapes)
    for node in (node for node in model.graph if not sizes.issuperset(node.outputs)):
        if attention := starts.get(node):
            block_of |= dict.fromkeys(attention.nodes, Block(attention.nodes, attention=attention))
        if node in block_of or not (is_heavy(node) or any(map(shapes.is_float, node.outputs))):
            continue
        layer = layer_of(node)
        block = (
            _layer_block(layer, shapes, quantized, block_of) if layer else _joined(node, block_of)
        )
        block_of.update(dict.fromkeys(block.nodes, block))
    return list(dict.fromkeys(block_of.values()))


def _sizes(model: ir.Model, shapes: Shapes) -> set[ir.Value]:
    """Numbers that follow from shapes alone. Exporters compute some of them in floats."""
    found: set[ir.Value] = set()
    for node in model.graph:
        inputs = variables(node)
        if kind(node) == "Shape" or (inputs and found.issuperset(inputs)):
            found.update(value for value in node.outputs if len(shapes.of(value)) < 2)
    return found


def _layer_block(
    layer: Layer, shapes: Shapes, quantized: Container[str], taken: Container[ir.Node | None]
) -> Block:
    block = Block([layer.node])
    if (place := layer.bias_place) and place[0] is not layer.node:
        block.nodes.append(place[0])
    result = block.nodes[-1].outputs[0]
    if name_of(result) in quantized:
        return block
    add = only_reader(result)
    others = [x for x in variables(add) if x is not result] if add and kind(add) == "Add" else []
    alike = list(map(shapes.of, others)) == [shapes.of(result)]
    if add and add not in taken and alike and not (layer.is_conv and joins_activation(add)):
        block.nodes.append(add)
        block.skip, result = others[0], add.outputs[0]
    block.activation, _ = activation_after(result)
    block.nodes += block.activation
    return block


def joins_activation(add: ir.Node) -> bool:
    """Whether a residual Add runs with the SiLU or the like after it, and not in a convolution."""
    return _is_more_than_relu(activation_after(add.outputs[0])[0])


def fits_depthwise(activation: list[ir.Node]) -> bool:
    """Whether an INT8 depthwise kernel has this activation. It has no HardSwish, for one."""
    return is_silu(activation) or not _is_more_than_relu(activation)


def _is_more_than_relu(activation: list[ir.Node]) -> bool:
    return any(kind(node) not in ("Relu", "Clip") for node in activation)


def _joined(node: ir.Node, block_of: dict[ir.Node | None, Block]) -> Block:
    """The pointwise block that `node` continues, or a new one."""
    for value in variables(node) if is_pointwise(node) else ():
        block = block_of.get(value.producer())
        inner = all(map(is_pointwise, value.consumers()))
        if block and inner and is_pointwise(block.lead) and len(block.nodes) < _LONGEST:
            block.nodes.append(node)
            return block
    return Block([node])
