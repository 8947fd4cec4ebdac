"""Stages that choose the fastest plan within the error budget."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

from quantkit.core.plan import FOR_ACCURACY, FOR_SPEED, QuantPlan
from quantkit.data.samples import SampleSet
from quantkit.graph.attention import attentions
from quantkit.platforms.base import Platform
from quantkit.search.selection import Group, Timing, fastest, total_ms
from quantkit.search.sensitivity import joint_error, sensitivities
from quantkit.search.timings import has_large_input, timings
from quantkit.stages.context import Context
from quantkit.stages.export import quantized_model

_SAMPLES = 16  # for each quantizer's sensitivity
_JOINT_SAMPLES = 32  # for the error of a whole plan; half as many if they are large
_MANY_TOKENS, _FEWER = 64, 4  # with a result for so many tokens, so many times fewer samples do
_MOST_ROUNDS = 5
_TRUSTED = 0.25  # a plan whose summed sensitivities are under this share of the budget is not run
_CLOSE = 0.85  # a plan that uses this much of the budget is not improved on
# The cost model cannot tell engines this close apart, and INT8 wins such a tie. In a larger
# engine, INT8 must be expected to save a share of the time, or it may well turn out slower.
_TIE_MS, _LEAST_SAVING = 0.02, 0.04
_PREFERENCE = 4  # times the engine's time: what it counts against a plan that it is all float


def select_if_harmless(context: Context) -> Context:
    """Take the fastest plan if it is well within the budget. That spares the slow search."""
    c, validator = context, context.validator
    assert validator is not None
    if validator.has_target:
        return context
    times = _times(c)
    chosen = _worthwhile(times, fastest(times, dict.fromkeys(c.plan.groups, 0.0), math.inf))
    limit = validator.harmless_error
    if chosen and _joint_error(c, _JOINT_SAMPLES // 2)(_tensors(chosen), limit) > limit:
        return context
    return replace(c, plan=c.plan.with_float(_others(c.plan, chosen), FOR_SPEED), selected=True)


def measure_sensitivity(context: Context) -> Context:
    c = context
    assert c.validator is not None
    if c.selected:
        return context
    few = _first(c, _SAMPLES * (1 + c.validator.has_target))
    distance, plan = c.validator.distance(c.model, c.shapes), c.plan
    errors = sensitivities(
        c.model, c.shapes, plan.quantizers, c.params, plan.groups, few, distance, c.device
    )
    return replace(context, sensitivity=errors)


def select(context: Context) -> Context:
    """Leave float what is faster so, and as much more as accuracy takes. That may be everything."""
    return context if context.selected else selector(context)(context.platform, math.inf)


def selector(context: Context) -> Callable[[Platform, float], Context]:
    """`select` for any platform's costs and any limit on the summed sensitivities.

    It runs no choice twice, however often it is called.
    """
    loss_ratio, plan = _loss_ratio(context), context.plan

    def choose(platform: Platform, limit: float) -> Context:
        c = replace(context, platform=platform)
        times = _times(c)
        unlimited = _worthwhile(times, fastest(times, c.sensitivity, math.inf))
        chosen = _within_budget(c, times, unlimited, loss_ratio, limit)
        fast = plan.with_float(_others(plan, unlimited | chosen), FOR_SPEED)
        return replace(c, plan=fast.with_float(_others(fast, chosen), FOR_ACCURACY))

    return choose


def _times(context: Context) -> list[Timing]:
    c, platform = context, context.platform
    times = timings(c.model, c.shapes, c.plan, platform, c.batch)
    if platform.batch is not None:  # its costs were measured
        return times
    times = _with_tie_break(times, c.plan)
    return times if platform.precision == "int8" else _with_preference(times, c.plan)


def _within_budget(
    context: Context,
    times: Sequence[Timing],
    unlimited: set[Group],
    loss_ratio: Callable[[frozenset[Group]], float],
    limit: float,
) -> set[Group]:
    """Sensitivities only roughly add up, so each choice is run, and the next corrected by it."""
    validator, errors = context.validator, context.sensitivity
    assert validator is not None
    allowed = min(limit, math.inf if validator.has_target else validator.error_budget)
    best: set[Group] = set()
    passed, failed = 0.0, limit  # the summed sensitivities of the nearest such choices
    for _ in range(_MOST_ROUNDS):
        fits = sum(errors[group] for group in unlimited) <= allowed
        chosen = unlimited if fits else _worthwhile(times, fastest(times, errors, allowed))
        predicted = sum(errors[group] for group in chosen)
        if total_ms(times, chosen) > 0.99 * total_ms(times, best):
            break
        ratio = loss_ratio(frozenset(chosen))
        if ratio > 1:
            failed = predicted
        elif fits or ratio > _CLOSE:
            return chosen
        else:
            best, passed = chosen, predicted
        allowed = predicted * min(max(0.95 / max(ratio, 1e-9), 1 / 8), 4)
        allowed = allowed if passed < allowed < failed else (passed + failed) / 2
    return best


def _loss_ratio(context: Context) -> Callable[[frozenset[Group]], float]:
    """From a choice to its measured error over the allowed one."""
    c, validator, plan = context, context.validator, context.plan
    assert validator is not None

    joint = cache(lambda: _joint_error(c, _JOINT_SAMPLES))

    @cache
    def ratio(chosen: frozenset[Group]) -> float:
        if validator.has_target:  # changed answers grow with the error's square root
            trial = replace(c, plan=plan.with_float(_others(plan, chosen)))
            return validator.violation(quantized_model(trial)[0]) ** 2
        predicted = math.fsum(c.sensitivity[group] for group in chosen)
        if predicted > _TRUSTED * validator.error_budget:
            predicted = joint()(_tensors(chosen), math.inf)
        return predicted / validator.error_budget

    return ratio


def _joint_error(context: Context, samples: int) -> Callable[[Collection[str], float], float]:
    c = context
    assert c.validator is not None
    few = _first(c, samples // (1 + has_large_input(c.model, c.shapes)))
    distance = c.validator.distance(c.model, c.shapes)
    return joint_error(c.model, c.shapes, c.plan.quantizers, c.params, few, distance, c.device)


def _with_tie_break(times: list[Timing], plan: QuantPlan) -> list[Timing]:
    inputs = {plan.group_of(layer.input) for layer in plan.layers if layer.precision}
    return [*times, *(Timing((x,), (_TIE_MS / len(inputs), 0)) for x in plan.groups if x in inputs)]


def _with_preference(times: list[Timing], plan: QuantPlan) -> list[Timing]:
    """Who asks for FP8 or INT4 gets it wherever accuracy allows, the largest layers first."""
    work = dict.fromkeys(plan.groups, 0.0)
    for layer in plan.layers:
        if layer.precision:
            work[plan.group_of(layer.input)] += layer.macs
    unit = _PREFERENCE * total_ms(times, ()) / (sum(work.values()) or 1)
    return [*times, *(Timing((group,), (macs * unit, 0)) for group, macs in work.items())]


def _worthwhile(times: Sequence[Timing], chosen: set[Group]) -> set[Group]:
    saves = total_ms(times, chosen) <= (1 - _LEAST_SAVING) * total_ms(times, ())
    return chosen if saves else set()


def _tensors(chosen: Collection[Group]) -> set[str]:
    return {tensor for group in chosen for tensor in group}


def _others(plan: QuantPlan, chosen: Collection[Group]) -> list[str]:
    return [tensor for tensor in plan.quantizers if plan.group_of(tensor) not in chosen]


def _first(context: Context, count: int) -> SampleSet:
    assert context.samples is not None
    count //= _FEWER if _answers_each_token(context) else 1
    return context.samples.select(range(min(count, len(context.samples))))


def _answers_each_token(context: Context) -> bool:
    """Whether it is a transformer with a result for each of many tokens, as a text encoder is."""
    model, shapes = context.model, context.shapes
    results = shapes.of(model.graph.outputs[0])
    queries = {shapes.of(attention.operands[2])[-2] for attention in attentions(model, shapes)}
    return len(results) == 3 and results[1] >= _MANY_TOKENS and results[1] in queries
