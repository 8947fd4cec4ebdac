"""Rescaling a feature map after SiLU, HardSwish or GELU, which costs the engine a kernel.

A convolution can end in such an activation, but in nothing after it. So the activation moves into
a pointwise kernel of its own, with the factors. That kernel is fast only if all that it reads is
INT8: its factors, and the convolution's output, which gets factors of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation, activation_of
from quantkit.graph.edit import Editor, name_of
from quantkit.graph.part import Part
from quantkit.graph.plan import Plan
from quantkit.graph.quantization import Grid, Quantization
from quantkit.graph.shapes import Shapes
from quantkit.observe.observation import Observation, Peaks
from quantkit.observe.session import Session
from quantkit.refine.fit import fit
from quantkit.refine.freedoms import Freedom, ShiftPath, freedoms
from quantkit.refine.grids import fp16_step, int8_factors
from quantkit.refine.mixed import with_float
from quantkit.refine.scale_groups import ScaleGroup, only_quantized_reads

_HEADROOM = 1.15  # over the largest value seen
_FLAT = 0.004  # how far an activation may be from its limit where its input is clipped


@dataclass(frozen=True)
class Kernels:
    """Another way to quantize a few tensors that share their factors."""

    freedoms: Mapping[str, Freedom]
    quantization: Quantization
    inputs: Mapping[str, str]  # for each kernel's output, its input; empty where that stays float


def kernel_inputs(model: ir.Model, plan: Plan) -> dict[str, str]:
    """The quantized activations that can read an INT8 convolution in INT8, and what they read."""
    values, int8, found = Editor(model).values, plan.int8, {}
    for tensor in plan.reads:
        activation = activation_of(values[tensor])
        if activation and only_quantized_reads(values[tensor], plan):
            source, nodes = activation
            private = not source.is_graph_output() and all(u.node in nodes for u in source.uses())
            writer = source.producer()
            if private and writer and writer.op_type == "Conv" and writer.name in int8:
                found[tensor] = name_of(source)
    return found


def fit_kernels(
    model: ir.Model, plan: Plan, shapes: Shapes, seen: Observation, ranges: Mapping[str, float]
) -> list[Kernels]:
    """Those that would cut their tensors' own error. Whether they are worth it is left open."""
    free = freedoms(model, plan, shapes, new_kernels=True)
    free = {tensor: freedom for tensor, freedom in free.items() if freedom.kernels}
    if not free:
        return []
    others = [tensor for tensor in plan.reads if tensor not in free]
    fitted = fit(model, with_float(plan, others), shapes, seen, free, ranges)
    values, sources = Editor(model).values, kernel_inputs(model, plan)
    found = []
    for outputs in dict.fromkeys(freedom.kernels for freedom in free.values()):
        own = {tensor: freedom for tensor, freedom in free.items() if freedom.kernels == outputs}
        part = fitted.of(own)
        gates = group.gates if (group := own[outputs[0]].group) else set()
        if not gates and all(part.grids[tensor].is_plain for tensor in outputs):
            continue
        ungated = {t: [read for read in part.reads[t] if read not in gates] for t in outputs}
        part |= Quantization(ungated, {}, {})
        inputs = dict.fromkeys(outputs, "")
        for tensor in outputs:
            source, activation = sources.get(tensor, ""), activation_of(values[tensor])
            if activation and source in seen.peaks and seen.statistics[source].finite:
                inputs[tensor], value = source, activation.source
                group = ScaleGroup(1, {source}, writers={name_of(value.producer())})
                own[source] = Freedom(1, group, ShiftPath(*group.writers), restored=True)
                reads = [(name_of(node), index) for node, index in value.uses()]
                floor = _flat_below(model, activation)
                grid = _input_grid(seen.peaks[source], floor, part.grids[tensor])
                part |= Quantization({source: reads}, {source: grid}, {})
        found.append(Kernels(own, part, inputs))
    return found


def _input_grid(peaks: Peaks, floor: float, output: Grid) -> Grid:
    """It clips no sooner than the output's grid, which was chosen with new samples in mind."""
    high = np.maximum(_HEADROOM * peaks.high[0], output.centres + 127 * output.steps)
    low = np.clip(_HEADROOM * peaks.low[0], floor, 0)
    span = np.maximum(high, 0) - low
    top = max(float(span.max()), 1e-30)
    factors = int8_factors(span / top)
    step = fp16_step(top / float(factors.max()) / 254)
    place = np.clip(np.floor(low / (step * factors)) + 128, -127, 127)
    return Grid(step, factors, (place * step * factors).astype(np.float32), axis=1)


def _flat_below(model: ir.Model, activation: Activation) -> float:
    """The input below which the activation hardly changes, so that clipping there is harmless."""
    part, name = Part(model), name_of(activation.source)
    part.take(name, ir.DataType.FLOAT)
    for node in activation.nodes:
        part.copy(node)
    part.give([name_of(activation.nodes[-1].outputs[0])])
    inputs = np.linspace(-64, 4, 273, dtype=np.float32)
    (outputs,) = Session(part, "the model").run({name: inputs}).values()
    change = abs(outputs.ravel() - outputs.flat[0])
    last = int(np.argmax(~(change <= _FLAT * change.max() / 4))) - 1
    return float(inputs[last]) if last > len(inputs) // 2 else -np.inf
