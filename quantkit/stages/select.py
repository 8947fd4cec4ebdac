"""Stages that choose the fastest plan within the error budget."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

from quantkit.core.importance import rounding_noise
from quantkit.core.plan import FOR_ACCURACY, FOR_SPEED, QuantPlan
from quantkit.graph.attention import attentions
from quantkit.platforms.base import Platform
from quantkit.scratch import release_memory
from quantkit.search.selection import Group, Timing, fastest, total_ms
from quantkit.search.sensitivity import JointError, sensitivities
from quantkit.search.timings import has_large_input, timings
from quantkit.stages.context import Context
from quantkit.stages.export import quantized_model

_SAMPLES = 16  # for each quantizer's sensitivity
_JOINT_SAMPLES = 32  # for the error of a whole plan; half as many if they are large
_MANY_TOKENS, _FEWER = 64, 4  # with a result for so many tokens, so many times fewer samples do
_MOST_ROUNDS = 5
_HARMLESS = 0.6  # of the budget: a fastest plan with no more error is not searched from
_TRUSTED = 0.25  # a plan whose summed sensitivities are under this share of the budget is not run
_CLOSE = 0.85  # a plan that uses this much of the budget is not improved on
# The cost model cannot tell engines this close apart, and INT8 wins such a tie. In a larger
# engine, INT8 must be expected to save a share of the time, or it may well turn out slower.
_TIE_MS, _LEAST_SAVING = 0.02, 0.04
_PREFERENCE = 4  # times the engine's time: what it counts against a plan that it is all float

LossRatio = Callable[[frozenset[Group]], float]  # a choice's measured error over the allowed one


def select(context: Context) -> Context:
    """Leave float what is faster so, and as much more as accuracy takes. That may be everything."""
    c, validator = context, context.validator
    assert validator is not None
    times, joint = _times(c), _joint_error(c)
    if not validator.has_target:  # a fastest plan that is well within the budget spares the search
        chosen = _worthwhile(times, fastest(times, _estimated_errors(c), math.inf))
        limit, count = _HARMLESS * validator.error_budget, _joint_samples(c) // 2
        if not chosen or joint(_tensors(chosen), count, limit) <= limit:
            return replace(c, plan=c.plan.with_float(_others(c.plan, chosen), FOR_SPEED))
        release_memory()
    c = measure_sensitivity(c)
    return _searched(c, times, _loss_ratio(c, joint), math.inf)


def measure_sensitivity(context: Context) -> Context:
    c = context
    assert c.validator is not None and c.samples is not None
    count = _enough(c, _SAMPLES * (1 + c.validator.has_target))
    few = c.samples.select(range(min(count, len(c.samples))))
    distance, plan = c.validator.distance(c.model, c.shapes), c.plan
    errors = sensitivities(
        c.model, c.shapes, plan.quantizers, c.params, plan.groups, few, distance, c.device
    )
    return replace(context, sensitivity=errors)


def selector(context: Context) -> Callable[[Platform, float], Context]:
    """The search for any platform's costs and any limit on the summed sensitivities.

    Those must have been measured. It runs no choice twice, however often it is called.
    """
    loss_ratio = _loss_ratio(context, _joint_error(context))

    def choose(platform: Platform, limit: float) -> Context:
        c = replace(context, platform=platform)
        return _searched(c, _times(c), loss_ratio, limit)

    return choose


def _searched(
    context: Context, times: Sequence[Timing], loss_ratio: LossRatio, limit: float
) -> Context:
    unlimited = _worthwhile(times, fastest(times, context.sensitivity, math.inf))
    chosen = _within_budget(context, times, unlimited, loss_ratio, limit)
    fast = context.plan.with_float(_others(context.plan, unlimited | chosen), FOR_SPEED)
    return replace(context, plan=fast.with_float(_others(fast, chosen), FOR_ACCURACY))


def _estimated_errors(context: Context) -> dict[Group, float]:
    """From the gradients, with no run. They rank the groups, but do not tell their error."""
    noise = rounding_noise(context.importance, context.params.activations)
    sums = {tensor: float(channels.sum()) for tensor, channels in noise.items()}
    return {group: sum(sums.get(tensor, 0.0) for tensor in group) for group in context.plan.groups}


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
    loss_ratio: LossRatio,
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


def _loss_ratio(context: Context, joint: JointError) -> LossRatio:
    c, validator, plan = context, context.validator, context.plan
    assert validator is not None

    @cache
    def ratio(chosen: frozenset[Group]) -> float:
        if validator.has_target:  # changed answers grow with the error's square root
            trial = replace(c, plan=plan.with_float(_others(plan, chosen)))
            return validator.violation(quantized_model(trial)[0]) ** 2
        predicted = math.fsum(c.sensitivity[group] for group in chosen)
        if predicted > _TRUSTED * validator.error_budget:
            predicted = joint(_tensors(chosen), _joint_samples(c))
        return predicted / validator.error_budget

    return ratio


def _joint_error(context: Context) -> JointError:
    c = context
    assert c.validator is not None and c.samples is not None
    distance = c.validator.distance(c.model, c.shapes)
    return JointError(c.model, c.shapes, c.plan.quantizers, c.params, c.samples, distance, c.device)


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


def _tensors(chosen: Collection[Group]) -> frozenset[str]:
    return frozenset(tensor for group in chosen for tensor in group)


def _others(plan: QuantPlan, chosen: Collection[Group]) -> list[str]:
    return [tensor for tensor in plan.quantizers if plan.group_of(tensor) not in chosen]


def _enough(context: Context, count: int) -> int:
    """`count` samples, or fewer if each has many results."""
    return count // _FEWER if _answers_each_token(context) else count


def _joint_samples(context: Context) -> int:
    return _enough(context, _JOINT_SAMPLES // (1 + has_large_input(context.model, context.shapes)))


def _answers_each_token(context: Context) -> bool:
    """Whether it is a transformer with a result for each of many tokens, as a text encoder is."""
    model, shapes = context.model, context.shapes
    results = shapes.of(model.graph.outputs[0])
    queries = {shapes.of(attention.operands[2])[-2] for attention in attentions(model, shapes)}
    return len(results) == 3 and results[1] >= _MANY_TOKENS and results[1] in queries
