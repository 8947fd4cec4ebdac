"""The stage that writes the plan into a copy of the float model."""

import json
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from calibrators.ranges import Scales
from quantkit.core.params import ModelParams
from quantkit.core.plan import BY_USER, FOR_ACCURACY, FOR_SPEED, QuantPlan
from quantkit.core.statistics import Observers
from quantkit.graph import metadata
from quantkit.graph.equalize.fold import fold
from quantkit.graph.fp16.safety import unsafe_nodes, with_added_nodes
from quantkit.graph.passes.opset import lower_opset
from quantkit.graph.qdq.strip import dequantized
from quantkit.graph.qdq.writer import opset_for, write_qdq
from quantkit.observe.collect import collect
from quantkit.observe.measure import measure_shapes
from quantkit.stages.context import Context
from quantkit.stages.ranges import calibrated, unquantizable


def export(context: Context) -> Context:
    model, plan, ranges = quantized_model(context)
    samples, file = context.samples, context.scale_file
    fp32_nodes = file.fp32_nodes
    if samples is not None:
        fp32_nodes = unsafe_nodes(context.model, context.statistics.magnitudes)
    context = replace(context, plan=plan, params=ModelParams())  # frees the rounded weights
    scales = Scales(
        _all_ranges(context, model, ranges),
        preprocess=file.preprocess if samples is None else samples.preprocess,
        fp32_nodes=fp32_nodes and with_added_nodes(fp32_nodes, context.model, model),
    )
    lower_opset(model, context.shapes.types, opset_for(plan))
    recorded = {metadata.PREPROCESS: scales.preprocess, metadata.FP32_NODES: scales.fp32_nodes}
    recorded[metadata.SHAPES] = None if samples is None else samples.shapes
    model.metadata_props.update({k: json.dumps(x) for k, x in recorded.items() if x is not None})
    return replace(context, quantized=model, scales=scales)


def with_fp32_nodes(context: Context, nodes: list[str]) -> Context:
    """Change what stays FP32, in the exported model's metadata and in its scales alike."""
    assert context.quantized is not None
    context.quantized.metadata_props[metadata.FP32_NODES] = json.dumps(nodes)
    return replace(context, scales=replace(context.scales, fp32_nodes=nodes))


def quantized_model(context: Context) -> tuple[ir.Model, QuantPlan, dict[str, float]]:
    """The Q/DQ model, with its plan and the range of each quantized tensor in its own names."""
    model, plan = context.model.clone(), context.plan
    plan, scales = fold(model, plan, context.params, context.constraints, context.shapes)
    write_qdq(model, plan, scales)
    for workaround in context.platform.workarounds:
        workaround(model)
    ranged = {t: q for t, q in plan.quantizers.items() if q.spec.is_integer}
    return model, plan, {t: float(scales[q] * q.spec.highest) for t, q in ranged.items()}


def _all_ranges(context: Context, model: ir.Model, ranges: Mapping[str, float]) -> dict[str, float]:
    """The ranges of the quantized tensors, and of as many others as are known or asked for."""
    c = context
    assert c.method is not None
    # Exactly as they were given, where nothing has changed them.
    known = {**c.imported, **{t: c.ranges[t] for t in ranges if t in c.ranges}}
    histograms = c.statistics.histograms
    if metadata.is_rewritten(model.metadata_props):
        known, histograms = dict(ranges), {}
        if c.samples is not None and c.every_tensor:
            rewritten, name = dequantized(model), str(c.source.path)
            shapes = measure_shapes(rewritten, c.samples, "the rewritten model")
            observers = Observers(histograms=shapes.floats)
            found = collect(rewritten, shapes, observers, c.samples, name, c.device, c.scheduler)
            histograms = found.histograms
    unusable = unquantizable(histograms, {}, histograms)
    others = (name for name in histograms if name not in known and name not in unusable)
    every = calibrated(others, histograms, c.method) | known
    # Whoever reads a scale file leaves a layer float if its input has no range.
    kept = {x.input for x in c.plan.layers if x.reason in (BY_USER, FOR_ACCURACY, FOR_SPEED)}
    return {name: amax for name, amax in every.items() if name in ranges or name not in kept}
