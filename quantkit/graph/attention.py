"""Recognising attention, `Softmax(queries @ keys) @ values`, as exporters spell it."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from quantkit.graph.edit import attribute, kind, only_reader, operand, variables
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.propagate import REARRANGING
from quantkit.graph.shapes import Shapes

_KEEPING = ("Cast", "Identity", "Dropout", "Reshape")
_MASKING = ("Add", "Where", "Max")
_MOST_STEPS = 10  # from the first product to the Softmax


class Attention(NamedTuple):
    nodes: list[ir.Node]  # from the first product to the second
    projection: Layer  # the dense layer that reads the result

    @property
    def products(self) -> tuple[ir.Node, ir.Node]:
        return self.nodes[0], self.nodes[-1]

    @property
    def operands(self) -> list[ir.Value]:
        """The queries, the keys, the probabilities and the values."""
        return [operand(node, index) for node in self.products for index in (0, 1)]


def attentions(model: ir.Model, shapes: Shapes) -> Iterator[Attention]:
    for node in model.graph:
        rank = len(shapes.of(node.inputs[0])) if kind(node) == "Softmax" else 0
        if rank < 3 or attribute(node, "axis", -1) % rank != rank - 1:
            continue
        before, after = _scoring(operand(node, 0), shapes, _MOST_STEPS), _mixing(node)
        if before and after and (projection := _projection(after[-1])):
            found = Attention([*before, node, *after], projection)
            if all(len(shapes.of(value)) > 2 for value in found.operands):
                yield found


def nan_guard(softmax: ir.Node) -> list[ir.Node]:
    """The IsNaN and the Where with which PyTorch gives zeros to a query that has no keys."""
    result = softmax.outputs[0]
    readers = {kind(node): node for node in result.consumers()}
    if len(result.uses()) != 2 or readers.keys() != {"IsNaN", "Where"} or result.is_graph_output():
        return []
    test, choice = readers["IsNaN"], readers["Where"]
    fits = only_reader(test.outputs[0]) is choice and choice.inputs[2] is result
    return [test, choice] if fits else []


def _is_product(node: ir.Node | None) -> bool:
    return node is not None and kind(node) in ("MatMul", "Einsum") and len(variables(node)) == 2


def _scoring(value: ir.Value, shapes: Shapes, steps: int) -> list[ir.Node]:
    """The product that `value` comes from, and the scaling and masking since. Empty if none."""
    node = value.producer()
    if node is None or only_reader(value) is None or not steps:
        return []
    if _is_product(node):
        return [node]
    sources = variables(node)
    if kind(node) in ("Mul", "Div"):
        sources = [x for x in sources if len(shapes.of(x)) > 2]
        sources = sources if len(sources) == 1 else []
    elif kind(node) not in _MASKING:
        sources = sources[:1] if kind(node) in _KEEPING else []
    paths = (_scoring(source, shapes, steps - 1) for source in sources)
    return next(([*path, node] for path in paths if path), [])


def _mixing(softmax: ir.Node) -> list[ir.Node]:
    """The nodes after `softmax`, up to its product with the values. Empty if there is none."""
    path = nan_guard(softmax)
    value = [softmax, *path][-1].outputs[0]
    while (node := only_reader(value)) and node.inputs[0] is value:
        path.append(node)
        if kind(node) not in _KEEPING:
            return path if _is_product(node) else []
        value = node.outputs[0]
    return []


def _projection(node: ir.Node) -> Layer | None:
    reader = only_reader(node.outputs[0], of_data=True)
    if reader and kind(reader) in (*REARRANGING, "Cast"):
        return _projection(reader)
    layer = layer_of(reader)
    return layer if layer and not layer.is_conv else None
