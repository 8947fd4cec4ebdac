"""Which tensors stay float by default."""

from quantkit.graph.plan import LayerPlan, Plan
from quantkit.refine.mixed import Choices, bargains


def kept(errors):
    """Of twenty layers, the first adds 15% to the time when float, and each other one 5%."""
    names = [f"t{i}" for i in range(20)]
    layers = tuple(LayerPlan(name, "Conv", name, 1, "") for name in names)
    plan = Plan(layers, {name: [(name, 0)] for name in names})
    penalties = dict.fromkeys(names, 0.05) | {"t0": 0.15}
    return bargains(Choices(plan, dict(zip(names, errors, strict=True)), penalties), set())


def test_the_worse_a_model_is_the_more_time_an_error_is_worth():
    assert kept([0.007] + [0.0001] * 19) == []
    assert kept([0.007] + [0.0005] * 19) == ["t0"]


def test_nine_tenths_of_the_work_stay_int8():
    assert len(kept([1.0] * 20)) == 2
