"""Fold each grid's factors and offsets into the graph, so that plain symmetric Q/DQ gives it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import activation_of
from quantkit.graph.edit import (
    Editor,
    along,
    constant,
    constant_input,
    kind,
    name_of,
    operand,
    redirect,
)
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.placement import Read
from quantkit.graph.plan import Plan
from quantkit.graph.qdq import qdq_pair
from quantkit.graph.quantization import Grid, Quantization
from quantkit.graph.rewrites import LayerRewrite, Rewrites, TensorRewrite
from quantkit.graph.shapes import Shapes
from quantkit.refine.freedoms import Freedom, ShiftPath, other_branch
from quantkit.refine.grids import FACTOR_STEP
from quantkit.refine.scale_groups import ScaleGroup, ceiling


def rewrite(
    model: ir.Model,
    plan: Plan,
    quantization: Quantization,
    freedoms: Mapping[str, Freedom],
    shapes: Shapes,
) -> tuple[Plan, dict[str, float]]:
    """Change `model` in place, and record how. Returns the plan and the ranges in its names."""
    rewriter = _Rewriter(model, plan, shapes)
    editor = rewriter.editor
    rounded = {name: quantization.layers[name] for name in plan.int8 & quantization.layers.keys()}
    for name in sorted(rounded):
        layer = Layer(editor.nodes[name])
        layer.set_weight(editor, rounded[name].weight)
        layer.set_bias(editor, rounded[name].bias)
    grids = {tensor: quantization.grids[tensor] for tensor in plan.reads}
    free = [(t, grid, freedoms[t]) for t, grid in grids.items() if t in freedoms]
    steps = (
        rewriter.separate_gates,
        rewriter.shift,
        rewriter.scale,
        rewriter.add_ops,
        rewriter.restore,
    )
    # Offsets are in the float model's units, so they go in before anything is rescaled.
    for step in steps:
        for tensor, grid, freedom in free:
            step(tensor, grid, freedom)
    sources = {t: name_of(rewriter.source(t)) for t in grids}
    layers = {}
    for name in sorted(rounded):
        gain = rewriter.gains.get(name, np.ones(1, np.float32))
        layers[name] = LayerRewrite(
            gain, Layer(editor.nodes[name]).bias * gain - rounded[name].bias
        )
    tensors = {
        sources[t]: TensorRewrite(
            t,
            grid.factors,
            grid.offsets,
            grid.axis,
            len(shapes.dims.get(t, ())),
            rewriter.ceilings.get(t),
        )
        for t, grid in grids.items()
        if not grid.is_plain
    }
    ranges = {sources[t]: grid.step * 127 for t, grid in grids.items()}
    reads = {sources[t]: uses for t, uses in rewriter.reads.items()}
    Rewrites(tensors, layers).record(model)
    return replace(plan, reads=reads), ranges


class _Rewriter:
    def __init__(self, model: ir.Model, plan: Plan, shapes: Shapes) -> None:
        self.editor, self.reads, self.shapes = Editor(model), dict(plan.reads), shapes
        self.gains: dict[str, np.ndarray] = {}  # what each layer's outputs were divided by
        self.ceilings: dict[str, float] = {}  # tensors whose ReLU is now Q's saturation
        self._scaled: set[int] = set()
        self._separated: set[Read] = set()

    def source(self, tensor: str) -> ir.Value:
        """The value that the tensor's quantized readers now read."""
        name, index = self.reads[tensor][0]
        return operand(self.editor.nodes[name], index)

    def shift(self, tensor: str, grid: Grid, freedom: Freedom) -> None:
        if grid.offsets is None:
            return
        for name, _ in self.reads[tensor]:
            node = self.editor.nodes[name]
            if layer := layer_of(node):
                layer.set_bias(self.editor, layer.bias + layer.response(grid.offsets))
            elif layer := other_branch(node, self.source(tensor)):
                layer.set_bias(self.editor, layer.bias + grid.offsets)
        if freedom.path:
            self._lower(freedom.path, tensor, grid.offsets, grid.axis)

    def _lower(self, path: ShiftPath, tensor: str, offsets: np.ndarray, axis: int) -> None:
        node = self.editor.nodes[path.holder]
        if layer := layer_of(node):
            layer.set_bias(self.editor, layer.bias - offsets)
        elif kind(node) == "Add":
            index = int(constant(node.inputs[1]) is not None)
            offsets = along(offsets, axis, len(self.shapes.dims[tensor]))
            self.editor.set_constant(node, index, constant_input(node, index) - offsets)
        else:
            bias = constant_input(node, 2)
            self.editor.set_constant(node, 2, (0 if bias is None else bias) - offsets)
        if path.relu:
            relu = self.editor.nodes[path.relu]
            self.ceilings[tensor] = ceiling(relu) or np.inf
            self.editor.bypass(relu)

    def scale(self, tensor: str, grid: Grid, freedom: Freedom) -> None:
        group, factors = freedom.group, grid.factors
        if group is None or factors is None or id(group) in self._scaled:
            return
        self._scaled.add(id(group))
        self._divide(group, factors)
        for name in sorted(group.multiplied):
            op, factors_value = self._division(name, replace(grid, axis=group.axis))
            self.editor.interpose(op, self.editor.values[name], factors_value)
        if group.clip and tensor not in self.ceilings:
            clip = self.editor.nodes[group.clip]
            self.ceilings[tensor] = ceiling(clip) or np.inf
            clip.op_type = "Relu"
            clip.resize_inputs(1)

    def _divide(self, group: ScaleGroup, factors: np.ndarray) -> None:
        editor = self.editor
        for name in sorted(group.writers):
            layer = Layer(editor.nodes[name])
            layer.set_weight(editor, layer.scaled(layer.weight, outputs=1 / factors))
            self.gains[name] = factors
            # A MatMul's bias is an Add, which the group lists unless it was added since.
            place = layer.bias_place
            if place and (name_of(place[0]), place[1], -1, 0) not in group.constants:
                layer.set_bias(editor, layer.bias / factors)
        for name in sorted(group.readers):
            layer = Layer(editor.nodes[name])
            layer.set_weight(editor, layer.scaled(layer.weight, inputs=factors))
        for name, index, exponent, trailing in sorted(group.constants):
            node, change = editor.nodes[name], along(factors**exponent, 0, trailing + 1)
            if (values := constant_input(node, index)) is not None:
                editor.set_constant(node, index, values * change)

    def add_ops(self, tensor: str, grid: Grid, freedom: Freedom) -> None:
        editor, value = self.editor, self.source(tensor)
        readers = [(editor.nodes[name], index) for name, index in self.reads[tensor]]
        if freedom.extra_mul and grid.factors is not None:
            op, factors_value = self._division(tensor, grid)
            value = editor.append(op, value, factors_value)
            for layer in (Layer(node) for node, _ in readers):
                layer.set_weight(editor, layer.scaled(layer.weight, inputs=grid.factors))
        if freedom.extra_add and grid.offsets is not None:
            offsets = -grid.offsets / grid.steps * grid.step
            value = editor.append("Add", value, self._operand(tensor, "offsets", offsets, grid))
        redirect(readers, value)

    def separate_gates(self, tensor: str, grid: Grid, freedom: Freedom) -> None:
        """A gate that no longer reads the quantized tensor gets its own copy of the activation."""
        for name, index in sorted(freedom.group.gates - self._separated if freedom.group else ()):
            gate = self.editor.nodes[name]
            activation = activation_of(operand(gate, index))
            assert activation is not None
            gate.replace_input_with(index, self.editor.repeat(activation.nodes))
            self._separated.add((name, index))

    def restore(self, tensor: str, grid: Grid, freedom: Freedom) -> None:
        """Undo an activation's input's offsets and factors, once for each kernel that reads it."""
        if not freedom.restored or grid.factors is None or grid.offsets is None:
            return
        editor, value = self.editor, self.source(tensor)
        offsets = grid.offsets / grid.steps * grid.step
        original, uses = self.reads[tensor], list(value.uses())
        self.reads[tensor] = []
        copies = [use for use in uses if (name_of(use.node), use.idx) not in original]
        for kernel in filter(None, ([use for use in uses if use not in copies], copies)):
            shifted = editor.append("Add", value, self._operand(tensor, "offsets", offsets, grid))
            factors = self._operand(tensor, "factors", grid.factors, grid)
            redirect(kernel, editor.append("Mul", shifted, factors))
            self.reads[tensor] = [*self.reads[tensor], (name_of(shifted.producer()), 0)]

    def _division(self, tensor: str, grid: Grid) -> tuple[str, ir.Value]:
        """An op and its constant. An int8 constant holds the factors, but not their inverse."""
        assert grid.factors is not None
        if grid.axis == 1:
            return "Div", self._operand(tensor, "factors", grid.factors, grid)
        return "Mul", self._operand(tensor, "factors", 1 / grid.factors, grid)

    def _operand(self, tensor: str, role: str, values: np.ndarray, grid: Grid) -> ir.Value:
        values = along(values, grid.axis, len(self.shapes.dims[tensor]))
        value = self.editor.initializer(f"{tensor}/{role}", values)
        if grid.axis != 1:
            return value
        step = FACTOR_STEP if role == "factors" else grid.step
        return qdq_pair(self.editor, value, np.array(step, np.float32))
