"""Replace one node of any model, tidied or not, with several."""

from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, operand
from quantkit.graph.shapes import Shapes


class NodeWriter:
    """Collects the nodes that replace `node`."""

    def __init__(self, node: ir.Node, opset: int, shapes: Shapes) -> None:
        self.node, self.opset = node, opset
        self.nodes: list[ir.Node] = []
        self.dtype = shapes.types.get(name_of(node.inputs[0]), ir.DataType.FLOAT)
        self.rank = len(shapes.of(node.inputs[0]) or operand(node, 0).shape or ())

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self._constant(x) for x in inputs]
        name = f"{self.node.name}/{op_type}_{len(self.nodes)}"
        self.nodes.append(ir.node(op_type, values, attributes, name=name))
        output = self.nodes[-1].outputs[0]
        output.name = f"{name}_output"
        return output

    def reduce(self, op_type: str, x: ir.Value, axes: list[int]) -> ir.Value:
        if self.opset >= 18:
            return self(op_type, x, np.array(axes, np.int64))
        return self(op_type, x, axes=axes)

    def replace(self, result: ir.Value | None) -> bool:
        """Put `result` in place of the node's output. False if it has to stay."""
        node = self.node
        # A training graph reads further outputs; the parser will name the node.
        needed = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if result is None or needed or node.graph is None:
            return False
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self.nodes, node.outputs[:1], [result]
        )
        return True

    def _constant(self, value: float | np.ndarray) -> ir.Value:
        array = value if isinstance(value, np.ndarray) else np.array(value, self.dtype.numpy())
        return self("Constant", value=ir.tensor(array))
