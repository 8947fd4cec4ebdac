"""Which plans `tune` builds, on a GPU that the cost model describes, and which engine wins."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from quantkit.platforms.cost import H100
from quantkit.search.tuning import Trial, next_plan, winner
from tests.tune.plans import planner, searched, total, wrong


@pytest.mark.parametrize("factor", [1, 3, 1 / 3, 30])
def test_from_wrong_costs_it_ends_near_the_best_plan(factor):
    best = total(H100, planner(H100).choose(H100, math.inf))
    trials = searched(planner(wrong(factor)), H100)
    assert winner(trials).ms <= 1.05 * best < trials[0].ms


def test_where_int8_is_slow_fp16_wins_but_not_on_estimates_alone():
    trials = searched(planner(wrong(10)), wrong(10))
    assert winner(trials).name == "fp16" and any(x.sensitivity for x in trials)


def test_after_a_plan_that_is_not_accurate_the_next_have_less_error():
    first = planner(H100).choose(H100, math.inf).sensitivity
    trials = searched(planner(H100), H100, lambda plan: plan.sensitivity < 0.9 * first)
    assert not trials[1].accurate and all(x.sensitivity < first for x in trials[2:])
    assert winner(trials).ms < trials[0].ms


def test_where_int8_did_not_pay_the_rewrites_are_tried_alone():
    def plan(key):
        return SimpleNamespace(key=key, kernels=[])

    choices = SimpleNamespace(fp16=plan("fp16"), costs=H100, batch=1)
    choices.choose = lambda costs, limit: plan("estimated" if limit else "no quantizers")
    fp16 = replace(trial("fp16", 1.0), sensitivity=0)
    name, chosen = next_plan([fp16, trial("estimated", 1.2)], choices)
    assert (name, chosen.key) == ("rewritten", "no quantizers")
    assert next_plan([fp16, trial("estimated", 0.8)], choices) is None


def trial(name, *rounds, loss=1.0, accurate=True):
    return Trial(name=name, key=name, sensitivity=1, rounds=rounds, loss=loss, accurate=accurate)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (trial("clearly", 0.9, 0.99, 1.08, 0.9, 0.9), "clearly"),
        (trial("despite the drift", 0.97, 1.07, 1.17, 0.97, 0.97), "despite the drift"),
        (trial("by too little", 0.995, 1.095, 1.195, 0.995, 0.995), "exact"),
        (trial("by chance", 0.85, 1.2, 1.15, 0.9, 0.97), "exact"),
        (trial("but wrong", 0.5, 0.5, 0.5, 0.5, 0.5, accurate=False), "exact"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_less_accurate_engine_wins_only_by_more_than_noise(other, expected):
    assert winner([trial("exact", 1, 1.1, 1.2, 1, 1, loss=0), other]).name == expected
