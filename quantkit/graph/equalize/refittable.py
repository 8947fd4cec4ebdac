"""Where factors can pass through a SiLU or HardSwish: from a convolution to a depthwise one.

A dense layer would add up the small changes of all its input's channels, and gains nothing.
"""

from typing import NamedTuple

import onnx_ir as ir

from quantkit.core.constraints import ScaleGroup
from quantkit.core.plan import QuantPlan
from quantkit.graph.edit import data_readers, kind, name_of
from quantkit.graph.equalize.scale_groups import only_quantized_reads
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.patterns import activation_after, ends_curved


class Refittable(NamedTuple):
    writer: Layer
    activation: list[ir.Node]  # from the writer's result to the quantized tensor
    group: ScaleGroup  # without the writer, which gets a `Refit` and no factors


def refittable(model: ir.Model, plan: QuantPlan) -> dict[str, Refittable]:
    """By the name of the quantized tensor."""
    found = {}
    for writer in filter(None, map(layer_of, model.graph)):
        source = writer.node.outputs[0]
        nodes, result = activation_after(source)
        tensor, readers = name_of(result), data_readers(result)
        if kind(writer.node) != "Conv" or not nodes or name_of(source) in plan.quantizers:
            continue
        alone = tensor in plan.quantizers and not plan.quantizers[tensor].group
        absorbed = all(x and x.is_depthwise for x in map(layer_of, readers))
        if alone and absorbed and ends_curved(result) and only_quantized_reads(result, plan):
            group = ScaleGroup(1, {tensor}, readers=set(map(name_of, readers)))
            found[tensor] = Refittable(writer, nodes, group)
    return found
