"""The first plan: each layer that can be quantized, and for the others the reason."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product

import onnx_ir as ir

from quantkit.core.plan import BY_USER, LayerPlan, Quantizer, QuantPlan, Site
from quantkit.core.spec import FLOAT, QuantSpec
from quantkit.errors import QuantkitError
from quantkit.graph.attention import Attention, attentions
from quantkit.graph.edit import kind, name_of, variables
from quantkit.graph.layers import WEIGHTED, Layer, is_weighted, layer_of
from quantkit.graph.patterns import excitations, follows_last_pool
from quantkit.graph.propagate import origin
from quantkit.graph.rewrites.base import original_name
from quantkit.graph.shapes import Shapes
from quantkit.graph.walk import all_nodes
from quantkit.graph.work import is_heavy, macs
from quantkit.platforms.attention import Stretch, obstacle
from quantkit.platforms.base import Platform
from quantkit.platforms.placement import (
    place,
    quantize_before_activations,
    quantize_results,
    sharing,
)

_WIDE_RESULT = "a last layer with a large result, which is faster in FP16"
_VOCABULARY = "a last layer that scores many tokens or classes: its errors change the answers"
_NARROWEST = 16  # tensor cores work on tiles of this size
_LARGEST_FP8_KERNEL = 32  # positions


def make_plan(
    model: ir.Model,
    shapes: Shapes,
    platform: Platform,
    keep_float: Sequence[str] = (),
    float_tensors: Mapping[str, str] | None = None,
    stretch: Stretch | None = None,
) -> QuantPlan:
    """`float_tensors` names the tensors that must not be quantized, each with its reason.

    Without `stretch`, the range of the samples' lengths, attention stays float.
    """
    float_tensors = float_tensors or {}
    kept = _kept(model, keep_float)
    layers = _layers(model, shapes, platform, kept, float_tensors)
    sites = {
        tensor: [site for site in found if site.node not in kept]
        for tensor, found in _sites(model, shapes, layers, platform).items()
        if tensor not in float_tensors
    }
    plan = QuantPlan(tuple(layers), _quantizers(model, sites, platform))
    if stretch is None or not platform.rules.fuses_attention:
        return plan
    for attention in attentions(model, shapes):
        reasons = (
            BY_USER * (not kept.isdisjoint(map(name_of, attention.nodes))),
            obstacle(attention, shapes, platform.activations, stretch),
            *(float_tensors.get(name_of(value), "") for value in attention.operands),
        )
        plan = _with_attention(plan, attention, platform, next(filter(None, reasons), ""))
    return plan


def _layers(
    model: ir.Model,
    shapes: Shapes,
    platform: Platform,
    kept: set[str],
    float_tensors: Mapping[str, str],
) -> list[LayerPlan]:
    work = {node: macs(node, shapes) for node in all_nodes(model) if is_heavy(node)}
    layers, vectors = [], _matrix_vector_products(model, shapes, work)
    if platform.activations == FLOAT:  # their time goes on reading the weight, which INT4 saves
        vectors = set()
    for node in work:
        name, source = name_of(node), name_of(next(iter(variables(node)), None))
        reason = (
            BY_USER
            if name in kept
            else _unsupported(node, model, shapes)
            or _lacks_kernel(Layer(node), platform.weights)
            or _obstacle(Layer(node), node in vectors)
            or _VOCABULARY * bool(platform.weights.block and _scores_vocabulary(Layer(node)))
        )
        reason = reason or float_tensors.get(source, "")
        weight = None if reason else Quantizer((Site(name, 1),), platform.weights)
        precision = "" if reason else platform.precision
        layers.append(LayerPlan(name, node.op_type, source, work[node], weight, reason, precision))
    return layers


def _with_attention(
    plan: QuantPlan, attention: Attention, platform: Platform, reason: str
) -> QuantPlan:
    """The plan with its products quantized, unless there is a `reason` to leave them float."""
    tensors, products = (
        tuple(map(name_of, attention.operands)),
        list(map(name_of, attention.products)),
    )
    if not reason and len(set(tensors).difference(plan.quantizers)) < len(tensors):
        reason = "attention that shares an input with another layer"
    if not reason and platform.precision == "int8" and attention.projection.name not in plan.int8:
        reason = "attention before a float layer, which TensorRT does not fuse in INT8"
    precision, quantizers = "" if reason else platform.precision, dict(plan.quantizers)
    for tensor, site in zip(tensors, product(products, (0, 1)), strict=True) if precision else ():
        quantizers[tensor] = Quantizer((Site(*site),), platform.activations, operands=tensors)
    layers = (
        replace(x, reason=reason, precision=precision) if x.name in products else x
        for x in plan.layers
    )
    return QuantPlan(tuple(layers), quantizers)


def _sites(
    model: ir.Model, shapes: Shapes, layers: Sequence[LayerPlan], platform: Platform
) -> dict[str, list[Site]]:
    int8 = {layer.name for layer in layers if layer.precision}
    sites = place(model, shapes, int8)
    if platform.rules.quantizes_results:
        quantize_results(model, int8, sites)
    elif platform.rules.conv_writes_int8:
        quantize_before_activations(model, int8, sites)
    for layer in layers:
        # It reads the dequantized tensor, so that the layer before it can still write INT8.
        if layer.reason == _WIDE_RESULT:
            sites.setdefault(layer.input, []).append(Site(layer.name, 0))
    return sites


def _quantizers(
    model: ir.Model, sites: Mapping[str, Sequence[Site]], platform: Platform
) -> dict[str, Quantizer]:
    tensors = {tensor: tuple(found) for tensor, found in sites.items() if found}
    groups = {tensor: tuple(group) for group in sharing(model, tensors) for tensor in group}
    return {t: Quantizer(x, platform.activations, groups.get(t, ())) for t, x in tensors.items()}


def _matrix_vector_products(
    model: ir.Model, shapes: Shapes, work: Mapping[ir.Node, float]
) -> set[ir.Node]:
    vectors = {node for node in work if _is_matrix_vector(node, shapes)}
    # In a model made of them, such as an MLP, the batch makes them matrices.
    if sum(work[node] for node in vectors) > sum(work.values()) / 2:
        return set()
    # Float, a gate's layers would need a change of layout on each side, which takes longer.
    return vectors - {layer for block in excitations(model, shapes) for layer in block.layers}


def nodes_matching(model: ir.Model, pattern: str) -> list[str]:
    """The nodes with this name or, if there are none, of this op type or fitting this glob.

    The parts of a rewritten layer also go by that layer's name.
    """
    names = {node: (name_of(node), original_name(name_of(node))) for node in model.graph}
    found = [node for node in names if pattern in names[node]] or [
        node
        for node in names
        if node.op_type == pattern or any(fnmatchcase(name, pattern) for name in names[node])
    ]
    return list(map(name_of, found))


def _kept(model: ir.Model, patterns: Sequence[str]) -> set[str]:
    kept: set[str] = set()
    for pattern in patterns:
        if not (found := nodes_matching(model, pattern)):
            weighted = [name_of(node) for node in model.graph if is_weighted(node)]
            near = difflib.get_close_matches(pattern, weighted[:2000], n=3, cutoff=0)
            raise QuantkitError(
                f"--keep-float {pattern!r} matches no node. Give a node's name, a glob such as "
                f"'*head*', or an op type. Nearest layers: {', '.join(near) or 'none'}."
            )
        kept.update(found)
    return kept


def _unsupported(node: ir.Node, model: ir.Model, shapes: Shapes) -> str:
    """Why quantkit has no quantized form for a heavy op; empty if it has one."""
    if shapes.passes(node) is None:
        return "inside a loop of unknown length, and counted once"
    if node.graph is not model.graph:
        return "inside an If, Loop or Scan"
    if kind(node) not in WEIGHTED:
        return f"quantkit does not quantize {node.op_type}"
    if not is_weighted(node):
        is_conv = node.op_type.startswith("Conv")
        return "its weights are computed at run time" if is_conv else "a product of two activations"
    return "" if layer_of(node) else "its weight or bias has a form that TensorRT does not quantize"


def _lacks_kernel(layer: Layer, spec: QuantSpec) -> str:
    """Why TensorRT does not run the layer fast in FP8 or INT4; empty if it does."""
    if spec.block and layer.is_conv:
        return "INT4 is for matrix products only"
    if spec.block and layer.in_channels % spec.block:
        return f"its inputs do not fill whole blocks of {spec.block}"
    if spec.is_integer or not layer.is_conv:
        return ""
    if layer.groups > 1 or layer.taps > _LARGEST_FP8_KERNEL or layer.node.op_type != "Conv":
        return "FP8 has no fast kernel for a grouped, transposed or large convolution"
    if min(layer.in_channels, layer.out_channels) <= _NARROWEST:
        return f"{_NARROWEST} channels or fewer, where FP8 does not pay"
    return ""


def _obstacle(layer: Layer, matrix_vector: bool) -> str:
    if not math.isfinite(layer.weight.max(initial=0) - layer.weight.min(initial=0)):
        return "its weights hold inf or NaN"
    if _reads_probabilities(layer):
        return "part of the decoding tail"
    if not layer.is_conv and min(layer.in_channels, layer.out_channels) < _NARROWEST:
        return f"fewer than {_NARROWEST} inputs or outputs, where quantizing does not pay"
    if layer.in_channels < _NARROWEST and layer.has_large_kernel:
        return "a patch embedding, which is slower in INT8"
    if _is_wide_head(layer):
        return _WIDE_RESULT
    # After the last pool it saves two changes of layout, which take longer than the layer itself.
    if matrix_vector and not follows_last_pool(layer.input):
        return "a matrix-vector product, where quantizing does not pay"
    return ""


def _is_wide_head(layer: Layer) -> bool:
    """A last 1 by 1 convolution spends its time on its result, which in INT8 it writes as FP32."""
    if not layer.is_conv or layer.taps > 1 or layer.out_channels < 1.5 * layer.in_channels:
        return False
    readers = layer.node.outputs[0].consumers()
    return (
        bool(readers)
        and all(kind(node) in ("Reshape", "Shape", "Slice", "Transpose") for node in readers)
        and not _leads_to_layer(layer.node)
    )


def _scores_vocabulary(layer: Layer) -> bool:
    """Whether it is a last layer with many more outputs than inputs, as in a language model."""
    return layer.out_channels > 2 * layer.in_channels and not _leads_to_layer(layer.node)


def _leads_to_layer(start: ir.Node) -> bool:
    later = list(start.successors())
    seen = set(later)
    for node in later:  # it grows meanwhile
        if is_heavy(node):
            return True
        later += (new := [x for x in node.successors() if x not in seen])
        seen.update(new)
    return False


def _reads_probabilities(layer: Layer) -> bool:
    """A detector's distribution head turns a Softmax into box coordinates with a fixed weight."""
    return kind(origin(layer.input)) == "Softmax"


def _is_matrix_vector(node: ir.Node, shapes: Shapes) -> bool:
    layer = layer_of(node)
    if layer is None:
        return False
    if not shapes.of(node.outputs[0]):
        return kind(node) == "Gemm"
    return shapes.size(node.outputs[0]) <= layer.out_channels
