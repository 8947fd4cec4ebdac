"""Small edits to a graph, under names that never collide with the user's."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import NodeBuilder
from quantkit.graph.size import is_large
from quantkit.graph.walk import reads
from quantkit.scratch import on_disk

_PASSING = ("Identity", "Cast")


def name_of(item: ir.Value | ir.Node | None) -> str:
    return "" if item is None else item.name or ""


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """`constant` for a model as exporters write it, with Constant, Identity and Cast nodes."""
    path: dict[ir.Node, None] = {}  # also stops at a cycle, in a damaged file
    while value and (node := value.producer()) and kind(node) in _PASSING and node not in path:
        path[node], value = None, node.inputs[0]
    types = [ir.DataType(attribute(x, "to")).numpy() for x in path if kind(x) == "Cast"]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    with np.errstate(all="ignore"):
        return None if tensor is None else reduce(np.ndarray.astype, types[::-1], tensor.numpy())


def constant_input(node: ir.Node, index: int) -> np.ndarray | None:
    return constant(node.inputs[index]) if index < len(node.inputs) else None


def variables(node: ir.Node) -> list[ir.Value]:
    """The inputs that are not constants."""
    return [value for value in reads(node) if value.const_value is None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def kind(node: ir.Node | None) -> str:
    """The op type of a standard op; a plugin that shares its name is not the same op."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def data_uses(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Its uses but for Shape nodes, which exporters put beside a Reshape and which read no data."""
    return [use for use in value.uses() if kind(use.node) != "Shape"]


def data_readers(value: ir.Value) -> list[ir.Node]:
    return list(dict.fromkeys(node for node, _ in data_uses(value)))


def only_reader(value: ir.Value, of_data: bool = False) -> ir.Node | None:
    """None also if that reader is in the body of an If or a Loop, which edits leave alone."""
    uses = data_uses(value) if of_data else value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node, _ = next(iter(uses))
    return node if node.graph is value.graph else None


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """`vector` shaped to broadcast along `axis` of a tensor."""
    shape = [-1] if axis % rank == rank - 1 else [-1 if i == axis else 1 for i in range(rank)]
    return vector.reshape(shape).astype(np.float32)


class Editor(NodeBuilder[ir.Value]):
    """Changes a model in place. `op` adds nodes where `before` or `append` last pointed."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, model.opset_imports.get("", 0)
        self._is_large = is_large(model)
        self.added: list[ir.Node] = []  # since the last call of `before`
        self.nodes = {name_of(node): node for node in model.graph}
        self.values: dict[str, ir.Value] = {}
        self._taken: set[str] = set()
        for graph in model.graphs():
            values = [*graph.inputs, *graph.initializers.values()]
            values += [value for node in graph for value in node.outputs]
            self._taken.update(map(name_of, (*values, *graph)))
            if graph is model.graph:
                self.values = {name_of(value): value for value in values}

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def tensor(self, array: np.ndarray, name: str | None) -> ir.TensorProtocol:
        """A constant's values, which a large model keeps on disk."""
        return ir.tensor(on_disk(array) if self._is_large else array, name=name)

    def initializer(self, stem: str, array: np.ndarray) -> ir.Value:
        name = self.fresh(stem)
        value = ir.Value(name=name, const_value=self.tensor(array, name))
        self.graph.register_initializer(value)
        return value

    def constant(self, array: np.ndarray) -> ir.Value:
        return self.initializer(f"{self._stem}/constant", array)

    def before(self, node: ir.Node) -> "Editor":
        """Let `op` add its nodes before `node`, named after it."""
        assert node.graph is not None
        self._insert, self._stem = partial(node.graph.insert_before, node), name_of(node)
        self.added = []
        return self

    def append(self, op: str, value: ir.Value, *others: Any, **attributes: Any) -> ir.Value:
        """Compute `op(value, *others)` right after `value`. Nothing reads the result yet."""
        self.before(self.graph[0])._stem = name_of(value).removesuffix("_output")
        if (producer := value.producer()) is not None:
            self._insert = partial(self.graph.insert_after, producer)
        return self.op(op, value, *others, **attributes)

    def _add(self, op_type: str, inputs: list[ir.Value], attributes: dict[str, Any]) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=self.fresh(f"{self._stem}/{op_type}"))
        result = node.outputs[0]
        result.name = self.fresh(f"{node.name}_output")
        self._insert(node)
        self.nodes[name_of(node)], self.values[result.name] = node, result
        self.added.append(node)
        return result

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name and the readers of `old`."""
        redirect(list(old.uses()), new)
        self.hand_over(old, new)

    def interpose(self, op: str, value: ir.Value, *others: Any, **attributes: Any) -> ir.Node:
        """Apply `op` to a node's output. The result takes over its name and all its readers."""
        uses = list(value.uses())
        result = self.append(op, value, *others, **attributes)
        redirect(uses, result)
        self.hand_over(value, result)
        node = result.producer()
        assert node is not None
        return node

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name of `old`, and its place among the graph's outputs."""
        old.name, new.name = new.name, old.name
        new.type, new.shape = old.type, old.shape
        self.values[name_of(old)], self.values[name_of(new)] = old, new
        outputs = (self.graph if old.graph is None else old.graph).outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new

    def bypass(self, node: ir.Node) -> None:
        """Remove a node; its first input takes the name and the readers of its output."""
        self.replace(node.outputs[0], operand(node, 0))
        self.graph.remove(node, safe=True)

    def set_constant(self, node: ir.Node, index: int, array: np.ndarray) -> None:
        """Change a constant for this node alone: other nodes may share the old one."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old, array = node.inputs[index], np.asarray(array, np.float32)
        if old is not None and only_reader(old) is node:
            old.const_value = self.tensor(array, old.name)
            old.type, old.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(array.shape)
        else:
            stem = name_of(old) or f"{node.name}/bias"
            node.replace_input_with(index, self.initializer(stem, array))


def redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    for node, index in uses:
        node.replace_input_with(index, value)


def drop_unused(model: ir.Model) -> None:
    graph = model.graph
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]
