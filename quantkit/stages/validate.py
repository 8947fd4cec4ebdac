"""The stages that compare the quantized model with the float one."""

import json
from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.graph import metadata
from quantkit.graph.fp16.safety import unsafe_nodes, with_added_nodes
from quantkit.graph.qdq.strip import dequantized
from quantkit.parallel import ordered_map
from quantkit.stages.context import Context
from quantkit.stages.export import with_fp32_nodes

_MOST_RECORDED = 4096  # samples


def keep_precision(context: Context) -> Context:
    """Settle by trial which nodes stay FP32, besides those whose values may overflow FP16."""
    model, unsafe = context.quantized, context.scales.fp32_nodes
    if context.validator is None or model is None or unsafe is None:
        return context
    large = unsafe_nodes(context.model, context.statistics.magnitudes, smallest=0)
    large = with_added_nodes(large, context.model, model)
    nodes = context.validator.fp32_nodes(dequantized(model), unsafe, large, model)
    return with_fp32_nodes(context, nodes)


def record_samples(context: Context) -> Context:
    """Note in the model what it was fitted to, so that a check on the same samples can say so."""
    if (samples := context.samples) is not None and context.quantized is not None:
        hashes = set(map(metadata.short_hash, ordered_map(samples.digest, range(len(samples)))))
        context.quantized.metadata_props[metadata.SAMPLES] = json.dumps(
            sorted(hashes)[:_MOST_RECORDED]
        )
    return context


def validate(context: Context) -> Context:
    if context.validator is None or context.quantized is None:
        return context
    try:
        return replace(context, validation=context.validator.validate(context.quantized))
    except QuantkitError as error:  # the work is done, and `check` can judge it later
        return replace(context, validation_error=str(error))


def validate_quickly(context: Context) -> Context:
    """`keep_precision` takes time, so it runs only if the model fails without it."""
    context = validate(context)
    if context.validation is None or context.validation.passed:
        return context
    precise = keep_precision(context)
    return context if precise.scales.fp32_nodes == context.scales.fp32_nodes else validate(precise)
