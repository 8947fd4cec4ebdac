"""SiLU, HardSwish, GELU and the like, as one op or spelled out in any way."""

import onnx_ir as ir

from quantkit.graph.edit import constant, kind, variables

_CURVED = {"Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu", "Erf", "Tanh", "Elu"}
_SCALAR = ("Mul", "Div", "Add", "Sub")


def ends_curved(value: ir.Value) -> bool:
    """Whether such an activation writes `value`, perhaps followed by arithmetic with scalars."""
    while (node := value.producer()) is not None:
        inputs = variables(node)
        if kind(node) in _CURVED or (kind(node) in ("Mul", "Div") and len(inputs) == 2):
            return True
        scalars = all(x is None or x.size == 1 for x in map(constant, node.inputs))
        if kind(node) not in _SCALAR or len(inputs) != 1 or not scalars:
            return False
        (value,) = inputs
    return False
