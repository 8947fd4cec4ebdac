"""Where a tensor's channels can be rescaled for free, by changing constants alone.

Dividing a channel by a positive factor commutes with ReLU, pooling and residual sums. So the factor
belongs to a whole group of tensors, and the group is closed when weights surround it on all sides
(Nagel et al. 2019).
"""

import numpy as np
import onnx_ir as ir

from quantkit.core.constraints import ScaleGroup
from quantkit.core.plan import QuantPlan
from quantkit.graph.edit import (
    attribute,
    constant,
    constant_input,
    data_uses,
    kind,
    name_of,
    only_reader,
    operand,
    variables,
)
from quantkit.graph.layers import layer_of
from quantkit.graph.patterns import ends_curved
from quantkit.graph.shapes import Shapes

_ELEMENTWISE = ("Relu", "LeakyRelu", "PRelu", "Identity", "Dropout")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize")
NORMS = ("LayerNormalization", "BatchNormalization", "InstanceNormalization")


def scale_groups(
    values: dict[str, ir.Value], axes: dict[str, int], plan: QuantPlan, shapes: Shapes
) -> dict[str, ScaleGroup]:
    """The closed group of each tensor in `axes` that has one."""
    groups: dict[str, ScaleGroup] = {}
    seen: set[str] = set()
    for name, axis in axes.items():
        if name not in seen:
            search = _Search(values[name], axis, plan, shapes)
            closed = search.run()
            seen |= search.group.tensors
            if closed:
                groups.update(
                    dict.fromkeys(search.group.tensors & plan.quantizers.keys(), search.group)
                )
    return groups


def ceiling(node: ir.Node | None) -> float | None:
    """The top of a ReLU or a ReLU6; None for any other node."""
    if kind(node) == "Relu":
        return np.inf
    if node is None or kind(node) != "Clip":
        return None
    low, high = constant_input(node, 1), constant_input(node, 2)
    is_relu6 = low is not None and high is not None and low.item() == 0 < high.item()
    return high.item() if is_relu6 and high is not None else None


def only_quantized_reads(value: ir.Value, plan: QuantPlan) -> bool:
    uses = data_uses(value)
    quantizer = plan.quantizers.get(name_of(value))
    return len(uses) == len(quantizer.sites if quantizer else ()) and not value.is_graph_output()


class _Search:
    def __init__(self, start: ir.Value, axis: int, plan: QuantPlan, shapes: Shapes) -> None:
        self.start, self.plan, self.shapes = start, plan, shapes
        self.axis, self.channels = axis, shapes.of(start)[axis]
        self.group = ScaleGroup(axis)

    def run(self) -> bool:
        waiting, closed = [self.start], True
        while waiting:
            value = waiting.pop()
            if name_of(value) in self.group.tensors:
                continue
            self.group.tensors.add(name_of(value))
            shape, producer = self.shapes.of(value), value.producer()
            if len(shape) < 2 or shape[self.axis] != self.channels or producer is None:
                closed = False
                continue
            closed &= not value.is_graph_output()
            for node in (producer, *(use.node for use in value.uses())):
                if node.graph is not value.graph:  # the bodies of If and Loop stay as they are
                    closed = False
                elif not self._absorbs(node, value):
                    linked = self._commutes(node, value)
                    closed &= value in linked
                    waiting += linked if value in linked else []
        # Only the ReLU6's own Q can take over its ceiling, and any other may be left float alone.
        return closed and not (self.group.clip and self._quantized() > 1)

    def _quantized(self) -> int:
        return sum(name in self.plan.quantizers for name in self.group.tensors)

    def _trailing(self, value: ir.Value) -> int:
        rank = len(self.shapes.of(value))
        return rank - 1 - self.axis % rank

    def _absorbs(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether the factors on `value` can end at `node`, which writes or reads it."""
        writes, name, rank = node is value.producer(), name_of(node), len(self.shapes.of(value))
        if layer := layer_of(node):
            if writes:
                self.group.writers[name] = 0
            else:
                self.group.readers.add(name)
            return layer.channel_axis % rank == self.axis % rank
        if writes and self._needs_mul(node, value):
            self.group.multiplied.add(name_of(value))
            gated = self.axis == 1 and any(map(self._gates, value.consumers()))
            return name_of(value) in self.plan.quantizers and not gated
        if kind(node) == "Mul" and len(variables(node)) == 1:
            self._scale_constant(node, -1 if writes else 1, value)
            return True
        return self._absorbs_as_writer(node, rank) if writes else kind(node) == "Shape"

    def _absorbs_as_writer(self, node: ir.Node, rank: int) -> bool:
        if kind(node) in NORMS and len(variables(node)) == 1:
            # Also a bias that it lacks: a shift may give it one.
            self.group.constants.update((name_of(node), index, -1, 0) for index in (1, 2))
            return normalised_axis(node, rank) == self.axis % rank
        return kind(node) == "Concat" and self.axis == 1 and self._absorbs_branches(node, 0)

    def _needs_mul(self, node: ir.Node, value: ir.Value) -> bool:
        # In a feature map, a scalar that became one number a channel would cost what a Mul does.
        absorbs = self.axis != 1 and kind(node) in ("Mul", "Add") and len(variables(node)) == 1
        return not absorbs and ends_curved(value) and not self._gates(node)

    def _scale_constant(self, node: ir.Node, exponent: int, value: ir.Value) -> None:
        index = int(constant(node.inputs[1]) is not None)
        self.group.constants.add((name_of(node), index, exponent, self._trailing(value)))

    def _absorbs_branches(self, concat: ir.Node, first: int) -> bool:
        """Whether convolutions write all the channels of `concat`, and for it alone."""
        if attribute(concat, "axis") % len(self.shapes.of(self.start)) != 1:
            return False
        for branch in (operand(concat, index) for index in range(len(concat.inputs))):
            node, reader, value = branch.producer(), concat, branch
            while node and kind(node) in _ELEMENTWISE and only_reader(value) is reader:
                reader, value = node, operand(node, 0)
                node = value.producer()
            if node is None or only_reader(value) is not reader or not self.shapes.of(branch):
                return False
            if (layer := layer_of(node)) and layer.is_conv and layer.name not in self.group.writers:
                self.group.writers[layer.name] = first
            elif kind(node) != "Concat" or not self._absorbs_branches(node, first):
                return False
            first += self.shapes.of(branch)[1]
        return True

    def _gates(self, node: ir.Node) -> bool:
        """Whether `node` multiplies a tensor by a smaller one, as in squeeze-and-excite."""
        return kind(node) == "Mul" and len({*map(self.shapes.size, variables(node))}) == 2

    def _commutes(self, node: ir.Node, value: ir.Value) -> list[ir.Value]:
        """The tensors around `node` that are rescaled together; none if it is in the way."""
        op, inputs, result = kind(node), variables(node), node.outputs[0]
        if op in _ELEMENTWISE or (self.axis == 1 and self._is_spatial(node)):
            return [inputs[0], result] if inputs and inputs[0] is node.inputs[0] else []
        if op == "Add":
            if len(inputs) == 1:
                self._scale_constant(node, -1, result)
            ranks = {len(self.shapes.of(v)) for v in (*inputs, result)}
            return [*inputs, result] if len(ranks) == 1 else []
        if self._gates(node):
            return [max(inputs, key=self.shapes.size), result]
        if ceiling(node) and result is self.start and only_quantized_reads(result, self.plan):
            self.group.clip = name_of(node)
            return [inputs[0], result]
        return []

    def _is_spatial(self, node: ir.Node) -> bool:
        """Whether `node` works on each channel of a feature map by itself."""
        if kind(node) == "Flatten":
            return self.shapes.size(node.outputs[0]) == self.channels
        is_pool = kind(node) == "ReduceMean" and _keeps_channels(node, self.shapes)
        return is_pool or kind(node) in _SPATIAL


def _keeps_channels(mean: ir.Node, shapes: Shapes) -> bool:
    axes = attribute(mean, "axes", constant_input(mean, 1))
    rank = len(shapes.of(mean.inputs[0]))
    return axes is not None and rank > 0 and min((axis % rank for axis in axes), default=0) > 1


def normalised_axis(norm: ir.Node, rank: int) -> int | None:
    """The one axis along which a normalisation's gain and bias run."""
    if kind(norm) != "LayerNormalization":
        return 1
    return rank - 1 if attribute(norm, "axis", -1) % rank == rank - 1 else None
