"""Stages that apply the platform's exact rewrites to the float model."""

import json
from dataclasses import replace

import onnx_ir as ir

from quantkit.core.plan import FOR_ACCURACY, FOR_SPEED
from quantkit.core.statistics import Observers
from quantkit.graph import metadata
from quantkit.graph.rewrites.base import apply_rewrites
from quantkit.observe.measure import measure_shapes
from quantkit.platforms.annotate import nodes_matching
from quantkit.platforms.workarounds.bounded_norms import scale_norms
from quantkit.stages.annotate import annotate
from quantkit.stages.context import Context
from quantkit.stages.estimate import estimate_speed
from quantkit.stages.export import with_fp32_nodes
from quantkit.stages.observe import observe

_LEAST_GAIN = 1.02  # for which a model without Q/DQ is rewritten


def rewrite(context: Context) -> Context:
    """Layers that the user keeps float stay as they are."""
    assert context.samples is not None
    model, patterns = context.model.clone(), context.keep_float
    matches = {pattern: nodes_matching(model, pattern) for pattern in patterns}
    kept = {name for names in matches.values() for name in names}
    applied = apply_rewrites(model, context.shapes, context.platform.rewrites, kept)
    if not applied:
        return context
    _record(model, applied, sorted(kept))
    # A pattern whose nodes were all rewritten away, such as Split, is no mistake.
    remaining = [x for x in patterns if nodes_matching(model, x) or not matches[x]]
    shapes = measure_shapes(model, context.samples, str(context.source.path))
    return replace(context, model=model, shapes=shapes, rewrites=applied, keep_float=remaining)


def scale_large_norms(context: Context) -> Context:
    """In the exported model, on a platform that cannot keep them FP32."""
    c, model, unsafe = context, context.quantized, context.scales.fp32_nodes
    if c.platform.rules.norms_in_fp32 or model is None or not unsafe:
        return context
    remaining = scale_norms(model, unsafe, c.statistics.magnitudes)
    if len(remaining) == len(unsafe):
        return context
    record = metadata.read(model.metadata_props, metadata.EXACT_REWRITES) if c.rewrites else {}
    _record(model, applied := [*c.rewrites, scale_norms.__name__], record.get("kept", []))
    return with_fp32_nodes(replace(c, rewrites=applied), remaining)


def _record(model: ir.Model, applied: list[str], kept: list[str]) -> None:
    model.metadata_props[metadata.EXACT_REWRITES] = json.dumps({"applied": applied, "kept": kept})


def undo_useless_rewrites(context: Context) -> Context:
    """If nothing is INT8, go back to the user's own graph, unless the rewritten one is faster."""
    return all_fp16(context) if context.rewrites and gains_nothing(context) else context


def gains_nothing(context: Context) -> bool:
    """Whether the plan is no better than the user's own graph in FP16."""
    return not context.plan.quantizers and estimate_speed(context).expected_speedup <= _LEAST_GAIN


def all_fp16(context: Context) -> Context:
    """The user's own graph, with nothing quantized."""
    c = context
    accuracy = any(layer.reason == FOR_ACCURACY for layer in c.plan.layers)
    if c.rewrites:
        c = replace(c, model=c.source.model, shapes=c.source_shapes, rewrites=(), keep_float=())
        c = observe(replace(annotate(c), observers=Observers()))
    plan = c.plan.with_float(c.plan.quantizers, FOR_ACCURACY if accuracy else FOR_SPEED)
    return replace(c, plan=plan)
