"""Fold factors, offsets and rounded weights into a model, so that plain symmetric Q/DQ remains."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.core.constraints import Constraints, ScaleGroup, ShiftPath
from quantkit.core.params import ModelParams, QuantParams, Refit
from quantkit.core.plan import Quantizer, QuantPlan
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
from quantkit.graph.equalize.constraints import other_branch
from quantkit.graph.equalize.scale_groups import ceiling
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.qdq.record import LayerRewrite, Rewrites, TensorRewrite
from quantkit.graph.shapes import Shapes


def fold(
    model: ir.Model,
    plan: QuantPlan,
    params: ModelParams,
    constraints: Mapping[str, Constraints],
    shapes: Shapes,
) -> tuple[QuantPlan, dict[Quantizer, np.ndarray]]:
    """Change `model` in place, and record how in its metadata.

    Returns the plan in the model's new tensor names, and the scales that are left for Q/DQ.
    """
    folder = _Folder(model, plan, shapes)
    editor, record = folder.editor, Rewrites()
    rounded = [x for x in plan.layers if x.weight and x.name in params.layers]
    for name in sorted(x.name for x in rounded):
        layer = Layer(editor.nodes[name])
        layer.set_weight(editor, layer.from_matrix(params.layers[name].weight.dequantized()))
        layer.set_bias(editor, params.layers[name].bias)
    # Offsets are in the float model's units, so they go in before anything is rescaled.
    for step in (folder.shift, folder.scale, folder.add_ops, folder.shift_spans):
        for tensor in filter(constraints.__contains__, plan.quantizers):
            step(tensor, params.activations[tensor], constraints[tensor])
    scales, quantizers = {}, {}
    for tensor, quantizer in plan.quantizers.items():
        x, name = params.activations[tensor], name_of(folder.source(tensor))
        quantizers[name], scales[quantizer] = quantizer, x.scale
        if not x.is_plain:
            rank, top = len(shapes.dims[tensor]), folder.ceilings.get(tensor)
            rewrite = TensorRewrite(tensor, x.factors, x.offsets, x.axis, rank, top)
            record.tensors[name] = rewrite.with_refit(x.refit)
    for planned in rounded:
        assert planned.weight is not None
        name, gain = planned.name, folder.gains.get(planned.name, np.ones(1, np.float32))
        rows = params.layers[name].weight.scale.reshape(len(params.layers[name].bias), -1)
        scales[planned.weight] = rows / abs(gain[:, None])
        added = Layer(editor.nodes[name]).bias * gain - params.layers[name].bias
        record.layers[name] = LayerRewrite(gain, added)
    if record.tensors or record.layers:
        record.record(model)
    return replace(plan, quantizers=quantizers), scales


class _Folder:
    def __init__(self, model: ir.Model, plan: QuantPlan, shapes: Shapes) -> None:
        self.editor, self.plan, self.shapes = Editor(model), plan, shapes
        self.gains: dict[str, np.ndarray] = {}  # what each layer's outputs were divided by
        self.ceilings: dict[str, float] = {}  # tensors whose ReLU is now Q's saturation
        self._scaled: set[int] = set()
        self._shifted: set[str] = set()

    def source(self, tensor: str) -> ir.Value:
        """The value that the tensor's quantized readers now read."""
        name, index = self.plan.quantizers[tensor].sites[0]
        return operand(self.editor.nodes[name], index)

    def shift(self, tensor: str, params: QuantParams, constraints: Constraints) -> None:
        if params.offsets is None:
            return
        for name, _ in self.plan.quantizers[tensor].sites:
            node = self.editor.nodes[name]
            if layer := layer_of(node):
                layer.set_bias(self.editor, layer.bias + layer.response(params.offsets))
            elif layer := other_branch(node, self.source(tensor)):
                layer.set_bias(self.editor, layer.bias + params.offsets)
        if constraints.path:
            self._lower(constraints.path, tensor, params.offsets, params.axis)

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

    def scale(self, tensor: str, params: QuantParams, constraints: Constraints) -> None:
        group, factors = constraints.group, params.factors
        if group is None or factors is None or id(group) in self._scaled:
            return
        self._scaled.add(id(group))
        self._divide(group, factors)
        if params.refit:
            self._refit(params.refit)
        for name in sorted(group.multiplied):
            inverse = along(1 / factors, group.axis, len(self.shapes.dims[name]))
            self.editor.interpose("Mul", self.editor.values[name], inverse)
        if group.clip and tensor not in self.ceilings:
            clip = self.editor.nodes[group.clip]
            self.ceilings[tensor] = ceiling(clip) or np.inf
            clip.op_type = "Relu"
            clip.resize_inputs(1)

    def _divide(self, group: ScaleGroup, factors: np.ndarray) -> None:
        editor = self.editor
        for name, first in sorted(group.writers.items()):
            layer = Layer(editor.nodes[name])
            self.gains[name] = gain = factors[first : first + layer.out_channels]
            layer.set_weight(editor, layer.scaled(layer.weight, outputs=1 / gain))
            # A MatMul's bias is an Add, which the group lists unless it was added since.
            place = layer.bias_place
            if place and (name_of(place[0]), place[1], -1, 0) not in group.constants:
                layer.set_bias(editor, layer.bias / gain)
        self._multiply_inputs(sorted(group.readers), factors)
        for name, index, exponent, trailing in sorted(group.constants):
            node, change = editor.nodes[name], along(factors**exponent, 0, trailing + 1)
            if (values := constant_input(node, index)) is not None:
                editor.set_constant(node, index, values * change)

    def _refit(self, refit: Refit) -> None:
        layer = layer_of(self.editor.values[refit.at].producer())
        assert layer is not None
        self.gains[layer.name] = 1 / refit.slopes
        layer.set_weight(self.editor, layer.scaled(layer.weight, outputs=refit.slopes))
        layer.set_bias(self.editor, layer.bias * refit.slopes + refit.intercepts)

    def add_ops(self, tensor: str, params: QuantParams, constraints: Constraints) -> None:
        editor, value = self.editor, self.source(tensor)
        rank = len(self.shapes.dims[tensor])
        readers = [
            (editor.nodes[name], index) for name, index in self.plan.quantizers[tensor].sites
        ]
        if constraints.extra_mul and params.factors is not None:
            inverse = along(1 / params.factors, params.axis, rank)
            value = editor.append("Mul", value, inverse)
            self._multiply_inputs(self.plan.quantizers[tensor].readers, params.factors)
        if constraints.extra_add and params.offsets is not None:
            offsets = along(-params.offsets / params.steps * params.scale, params.axis, rank)
            value = editor.append("Add", value, offsets)
        redirect(readers, value)

    def shift_spans(self, tensor: str, params: QuantParams, constraints: Constraints) -> None:
        editor, factors = self.editor, params.factors
        for span in constraints.spans:
            if span.source in self._shifted:
                continue
            self._shifted.add(span.source)
            factor = 1.0 if factors is None else float(factors[span.start])
            if factor != 1:
                editor.interpose("Mul", editor.values[span.source], 1 / factor)
            offset = float(params.centres[span.start])
            editor.interpose("Add", editor.values[span.source], -offset / factor)
        if constraints.spans and factors is not None:
            self._multiply_inputs(self.plan.quantizers[tensor].readers, factors)

    def _multiply_inputs(self, readers: Iterable[str], factors: np.ndarray) -> None:
        """Let the layers among these nodes undo the division of their input by `factors`."""
        for layer in filter(None, (layer_of(self.editor.nodes[name]) for name in readers)):
            layer.set_weight(self.editor, layer.scaled(layer.weight, inputs=factors))
