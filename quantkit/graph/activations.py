"""SiLU, HardSwish, GELU and the like, as one op or spelled out in any way."""

from typing import NamedTuple

import onnx_ir as ir

from quantkit.graph.edit import constant, kind, variables

_CURVED = {"Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu", "Erf", "Tanh", "Elu"}
_PARTS = _CURVED | {"Mul", "Div", "Add", "Sub", "Pow", "Clip", "Relu", "Softplus"}
_LONGEST = 12  # nodes


class Activation(NamedTuple):
    """One function of each value of `source`."""

    source: ir.Value
    nodes: list[ir.Node]  # in the graph's order


def activation_of(value: ir.Value) -> Activation | None:
    """The curved function that writes `value`. Unlike a ReLU, no rescaling passes through it."""
    nodes: list[ir.Node] = []
    inputs, ready, found = [value], [value], None
    while len(nodes) < _LONGEST:
        last = next((v for v in ready if _is_part(v.producer())), None)
        if last is None or (node := last.producer()) is None:
            break
        nodes.insert(0, node)
        inputs = [v for v in dict.fromkeys([*inputs, *variables(node)]) if v is not last]
        ready = [v for v in inputs if _read_only_by(v, nodes)]
        if len(inputs) == 1 and any(map(_is_curved, nodes)):
            found = Activation(inputs[0], list(nodes))
    return found


def _is_part(node: ir.Node | None) -> bool:
    if node is None or kind(node) not in _PARTS:
        return False
    return all(array is None or array.size == 1 for array in map(constant, node.inputs))


def _is_curved(node: ir.Node) -> bool:
    return kind(node) in _CURVED or (kind(node) == "Mul" and len(variables(node)) == 2)


def _read_only_by(value: ir.Value, nodes: list[ir.Node]) -> bool:
    return not value.is_graph_output() and all(use.node in nodes for use in value.uses())
