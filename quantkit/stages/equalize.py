"""Stages that even out each tensor's channels, so that one scale suits them all."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from quantkit.algorithms.equalization import Evidence, choose_params, choose_shared_range
from quantkit.algorithms.float_equalization import choose_float_params
from quantkit.algorithms.products import responses
from quantkit.algorithms.refit import choose_refit
from quantkit.algorithms.shift import choose_shifts
from quantkit.core.constraints import Constraints
from quantkit.core.importance import rounding_noise
from quantkit.core.params import ModelParams, QuantParams
from quantkit.graph.edit import Editor, name_of
from quantkit.graph.equalize.constraints import constraints_of
from quantkit.graph.equalize.refittable import refittable
from quantkit.graph.equalize.spans import shiftable_spans
from quantkit.graph.layers import Layer
from quantkit.observe.patches import VARIANCE_VALUES, patch_of
from quantkit.observe.session import elementwise
from quantkit.parallel import map_numeric
from quantkit.search.shifts import worth_shifting
from quantkit.search.timings import block_times
from quantkit.stages.context import Context


def find_constraints(context: Context) -> Context:
    c, free = context, not context.platform.rules.conv_writes_int8
    return replace(c, constraints=constraints_of(c.model, c.plan, c.shapes, add_ops=free))


def equalize(context: Context) -> Context:
    """A tensor that has a range already is clipped there. The others get the best range."""
    plan, evidence = context.plan, _evidence(context)
    groups: dict[int, list[str]] = {}
    for tensor, constraints in context.constraints.items():
        groups.setdefault(id(constraints.group or constraints), []).append(tensor)

    def choose(tensors: list[str]) -> dict[str, QuantParams]:
        found = evidence(tensors)
        if tensors[0] in context.constraints:
            if context.platform.activations.is_integer:
                return choose_params(found)
            return choose_float_params(found, context.platform.weights)
        spec = plan.quantizers[tensors[0]].spec
        params = QuantParams(spec, spec.scale_for(choose_shared_range(list(found.values()))))
        return dict.fromkeys(tensors, params)

    shared = [list(x) for x in plan.groups if len(x) > 1 and context.importance.keys() >= set(x)]
    results = map_numeric(choose, [*groups.values(), *shared], "Choosing ranges")
    chosen = {tensor: params for result in results for tensor, params in result.items()}
    return replace(context, params=context.params | ModelParams(chosen))


def shift_activations(context: Context) -> Context:
    """Give an offset to the activations that can only have one for all their channels."""
    c, plan = context, context.plan
    if c.calibrator or not c.platform.rules.fuses_scalars or not c.platform.activations.is_integer:
        return context
    if not (spans := shiftable_spans(c.model, plan, c.shapes)):
        return context
    times = block_times(c.model, c.shapes, plan, c.platform, c.batch)
    spans = worth_shifting(spans, rounding_noise(c.importance, c.params.activations), times)
    evidence, constraints = _evidence(c), dict(c.constraints)
    activations: dict[str, QuantParams] = {}
    for group in plan.groups:
        if any(map(spans.get, group)) and all(_is_untouched(c, tensor) for tensor in group):
            activations |= choose_shifts(evidence(group), spans)
            constraints |= {x: Constraints(1, spans=tuple(spans.get(x, ()))) for x in group}
    return replace(c, params=c.params | ModelParams(activations), constraints=constraints)


def refit_activations(context: Context) -> Context:
    """Give factors to the activations that are left without, at the price of a small error."""
    c, evidence = context, _evidence(context)
    found = refittable(c.model, c.plan)

    def choose(tensor: str) -> QuantParams | None:
        writer, nodes, _ = found[tensor]
        (patches,) = c.statistics.patches[patch_of(writer)]
        inputs = responses(writer.matrix, patches) + writer.bias
        present, activation = c.params.activations[tensor], elementwise(c.model, nodes)
        at = name_of(writer.node.outputs[0])
        return choose_refit(evidence([tensor])[tensor], present, inputs, activation, at)

    tensors = [
        tensor
        for tensor, x in found.items()
        if tensor in c.importance
        and c.params.activations[tensor].is_plain
        and patch_of(x.writer) in c.statistics.patches
    ]
    results = zip(tensors, map_numeric(choose, tensors, "Refitting activations"), strict=True)
    refitted = {tensor: params for tensor, params in results if params}
    constraints = {**c.constraints, **{x: Constraints(1, found[x].group) for x in refitted}}
    return replace(c, params=c.params | ModelParams(refitted), constraints=constraints)


def _is_untouched(context: Context, tensor: str) -> bool:
    known = context.constraints.get(tensor, Constraints(1))
    return context.observers.channels.get(tensor) == 1 and not (known.scales or known.shifts)


def _evidence(context: Context) -> Callable[[Sequence[str]], dict[str, Evidence]]:
    """A function that gives what is known of some tensors, with their errors in the same units."""
    editor, statistics, plan = Editor(context.model), context.statistics, context.plan
    drawn = {patch.tensor: arrays[0] for patch, arrays in statistics.patches.items()}
    readers: dict[str, list[Layer]] = {}
    for layer in plan.layers:
        if layer.weight:
            readers.setdefault(layer.input, []).append(Layer(editor.nodes[layer.name]))

    def of_one(tensor: str, informed: bool) -> Evidence:
        values = drawn[tensor][:, drawn[tensor].shape[1] // 2]
        return Evidence(
            spec=plan.quantizers[tensor].spec,
            constraints=context.constraints.get(tensor)
            or Constraints(context.observers.channels[tensor]),
            peaks=statistics.peaks[tensor],
            values=values[:: len(values) // VARIANCE_VALUES or 1],
            samples=statistics.samples,
            positions=context.shapes.size(editor.values[tensor]) / values.shape[1],
            weights=[layer.matrix for layer in readers.get(tensor, ())],
            amax=context.ranges.get(tensor) if tensor in context.constraints else None,
            importance=context.importance.get(tensor) if informed else None,
        )

    def of_several(tensors: Sequence[str]) -> dict[str, Evidence]:
        informed = context.importance.keys() >= set(tensors)
        return {tensor: of_one(tensor, informed) for tensor in tensors}

    return of_several
