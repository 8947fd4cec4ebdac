"""Read a Q/DQ model's parameters back, in the names and units of its float model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.core.params import LayerParams, ModelParams, QuantParams
from quantkit.core.plan import Quantizer, Site
from quantkit.core.spec import FLOAT
from quantkit.graph.edit import Editor, constant_input, kind, name_of, operand
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.passes.canonicalize import canonicalize
from quantkit.graph.propagate import REARRANGING
from quantkit.graph.qdq.reader import DEQUANTIZE, quantize_node, read_params
from quantkit.graph.qdq.record import LayerRewrite, Rewrites
from quantkit.graph.qdq.strip import dequantized
from quantkit.graph.shapes import Shapes

_RESCALED = 2  # factors that cut a weight's squared error by this much were not there by chance


def recover(
    reference: ir.Model, candidate: ir.Model, shapes: Shapes
) -> tuple[dict[str, Quantizer], ModelParams]:
    """Nodes are matched by their name or their result's. Those without a match are left out."""
    rewrites = Rewrites.of(candidate)
    candidate = canonicalize(candidate.clone(), "The candidate")
    stripped = Editor(canonicalize(dequantized(candidate), "The candidate")).nodes
    sites: dict[str, list[Site]] = {}
    activations, layers = {}, {}
    for node, original in _pairs(candidate, reference):
        inputs = [_activation(value, rewrites) for value in node.inputs]
        name, layer = name_of(original), layer_of(original)
        match = layer_of(stripped.get(name_of(node)))
        if layer and match and _has_rounded_weight(node, match, layer):
            inputs[0] = params = inputs[0] or _in_float_units(node.inputs[0], rewrites)
            layers[name] = _layer(layer, match, params, rewrites.layers.get(name))
        for index, (found, source) in enumerate(zip(inputs, original.inputs, strict=False)):
            if found and source is not None and shapes.is_float(source):
                sites.setdefault(name_of(source), []).append(Site(name, index))
                activations[name_of(source)] = found
    quantizers = {t: Quantizer(tuple(x), activations[t].spec) for t, x in sites.items()}
    return quantizers, ModelParams(activations, layers)


def _pairs(candidate: ir.Model, reference: ir.Model) -> Iterator[tuple[ir.Node, ir.Node]]:
    originals = Editor(reference).nodes
    producers = {name_of(value): node for node in reference.graph for value in node.outputs[:1]}
    for node in candidate.graph:
        original = originals.get(name_of(node)) or producers.get(name_of(node.outputs[0]))
        if original is not None and kind(original) == kind(node):
            yield node, original


def _has_rounded_weight(node: ir.Node, match: Layer, layer: Layer) -> bool:
    source = _before(node.inputs[1], ("Cast", *REARRANGING))
    rounded = source is not None and kind(source.producer()) == DEQUANTIZE
    return rounded and layer.weight.shape == match.weight.shape


def _before(value: ir.Value | None, ops: tuple[str, ...]) -> ir.Value | None:
    while value is not None and (node := value.producer()) and kind(node) in ops:
        value = operand(node, 0)
    return value


def _activation(value: ir.Value | None, rewrites: Rewrites) -> QuantParams | None:
    quantize = quantize_node(_before(value, ("Cast",)))
    params = quantize and read_params(quantize)
    if not quantize or not params or params.scale.size != 1:
        return None
    if constant_input(quantize, 0) is not None:
        return None
    spec, scale = params.spec, params.scale.item()
    if rewrite := rewrites.tensors.get(name_of(quantize.inputs[0])):
        params = QuantParams(spec, scale, rewrite.factors, rewrite.offsets, rewrite.axis)
        return replace(params, refit=rewrite.refit)
    return QuantParams(spec, scale, offsets=params.centres.astype(np.float32).ravel())


def _in_float_units(value: ir.Value | None, rewrites: Rewrites) -> QuantParams:
    """For the input of a layer that has only its weight quantized."""
    rewrite = rewrites.tensors.get(name_of(value))
    return QuantParams(FLOAT, 1.0, rewrite.factors if rewrite else None)


def _layer(
    layer: Layer, match: Layer, inputs: QuantParams, rewrite: LayerRewrite | None
) -> LayerParams:
    """`match` is the candidate's layer without Q/DQ, and `layer` is the reference's."""
    if rewrite is None:
        if inputs.spec == FLOAT and (rescaled := _without_factors(match.matrix, layer.matrix)):
            return LayerParams(rescaled, layer.bias)
        weight = QuantParams(FLOAT, 1.0, codes=match.matrix)
        return LayerParams(weight, match.bias if match.bias_place else layer.bias)
    gain = np.broadcast_to(rewrite.gain, layer.out_channels)
    factors = None if inputs.factors is None else 1 / inputs.factors.reshape(layer.groups, 1, -1, 1)
    weight = QuantParams(FLOAT, gain.reshape(layer.groups, -1, 1, 1), factors, codes=match.matrix)
    return LayerParams(weight, match.bias * gain - rewrite.added)


def _without_factors(rounded: np.ndarray, matrix: np.ndarray) -> QuantParams | None:
    """Other tools rescale channels, as AWQ does, without a record. Least squares find how."""

    def fitted(weight: np.ndarray, axis: int) -> np.ndarray:
        product, square = ((weight * x).sum((axis, 3), keepdims=True) for x in (matrix, weight))
        return np.divide(product, square, out=np.ones_like(square), where=square > 0)

    factors = fitted(rounded, 1)
    gains = fitted(rounded * factors, 2)
    found = QuantParams(FLOAT, gains, fitted(rounded * gains, 1), codes=rounded)
    before, after = (np.square(x - matrix).sum() for x in (rounded, found.dequantized()))
    return found if before > _RESCALED * after else None
