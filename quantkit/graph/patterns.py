"""Recognising a network's building blocks, as one op or spelled out in any way."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from quantkit.graph.edit import constant, kind, only_reader, operand, variables
from quantkit.graph.propagate import origin
from quantkit.graph.shapes import Shapes

POOLS = ("AveragePool", "GlobalAveragePool", "ReduceMean")
ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Mish"}
_LONGEST_EXCITATION = 24  # nodes
_CURVED = {"Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu", "Erf", "Tanh", "Elu"}
_SCALAR = ("Mul", "Div", "Add", "Sub")
POINTWISE = {*ACTIVATIONS, *_CURVED, *_SCALAR, "Softplus", "Pow", "Sqrt", "Exp", "Neg", "Abs"}
_LONGEST_ACTIVATION = 12  # nodes


def ends_curved(value: ir.Value) -> bool:
    """Whether SiLU, HardSwish, GELU or the like writes `value`, scalar arithmetic aside."""
    while (node := value.producer()) is not None:
        inputs = variables(node)
        if kind(node) in _CURVED or (kind(node) in ("Mul", "Div") and len(inputs) == 2):
            return True
        scalars = all(x is None or x.size == 1 for x in map(constant, node.inputs))
        if kind(node) not in _SCALAR or len(inputs) != 1 or not scalars:
            return False
        (value,) = inputs
    return False


def follows_last_pool(value: ir.Value) -> bool:
    """Whether `value` is a pooled feature map that nothing else reads, as before a classifier."""
    node = origin(value)
    if node is None or kind(node) not in ("GlobalAveragePool", "AveragePool"):
        return False
    return only_reader(operand(node, 0)) is node


def gate_of(node: ir.Node, shapes: Shapes) -> tuple[ir.Value, ir.Value] | None:
    """The feature map and its gate, if `node` multiplies each channel by a computed factor."""
    if kind(node) != "Mul" or len(variables(node)) != 2:
        return None
    gate, features = sorted(variables(node), key=shapes.size)
    shape = shapes.of(features)
    fits = len(shape) > 3 and shapes.of(gate) == (*shape[:2], *[1] * (len(shape) - 2)) != shape
    return (features, gate) if fits else None


class Excitation(NamedTuple):
    """A squeeze-and-excite block."""

    features: ir.Value
    gate: ir.Value
    layers: list[ir.Node]  # the convolutions between the features' pool and the gate


def excitations(model: ir.Model, shapes: Shapes) -> Iterator[Excitation]:
    for features, gate in filter(None, (gate_of(node, shapes) for node in model.graph)):
        path: list[ir.Node] = []
        waiting = [gate]
        while waiting and len(path) < _LONGEST_EXCITATION:
            node = waiting.pop().producer()
            if node is None or (kind(node) in POOLS and node.inputs[0] is not features):
                break
            if kind(node) not in POOLS and node not in path:
                path.append(node)
                waiting += variables(node)
            if not waiting:
                yield Excitation(features, gate, [node for node in path if kind(node) == "Conv"])


def activation_after(value: ir.Value) -> tuple[list[ir.Node], ir.Value]:
    """The nodes of the activation that alone reads `value`, if there is one, and its result.

    That is the longest run of pointwise ops with only scalar constants that has a single result.
    """
    nodes: list[ir.Node] = []
    inside, found = [value], (list(nodes), value)
    while len(nodes) < _LONGEST_ACTIVATION and not inside[-1].is_graph_output():
        waiting = [x for v in inside for x in v.consumers() if x not in nodes]
        ready = [x for x in waiting if x.graph is value.graph and _is_pointwise_on(x, inside)]
        if not ready:
            break
        nodes.append(ready[0])
        inside.append(ready[0].outputs[0])
        if set(waiting) == {ready[0]}:
            found = list(nodes), inside[-1]
    return found


def is_silu(activation: Sequence[ir.Node]) -> bool:
    """Whether the nodes that `activation_after` found are `x * Sigmoid(x)` and no more."""
    kinds = list(map(kind, activation))
    if kinds != ["Sigmoid", "Mul"]:
        return kinds == ["Swish"]
    sigmoid, product = activation
    return set(product.inputs) == {*sigmoid.inputs, *sigmoid.outputs}


def _is_pointwise_on(node: ir.Node, values: list[ir.Value]) -> bool:
    scalars = all(x is None or x.size == 1 for x in map(constant, node.inputs))
    return kind(node) in POINTWISE and scalars and all(x in values for x in variables(node))
