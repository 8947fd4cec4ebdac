"""What each quantized tensor is said to add to the error, against runs of the whole model."""

from unittest.mock import Mock

import numpy as np
import pytest

from quantkit import pipeline
from quantkit.check.blame.layers import layer_errors
from quantkit.check.blame.node_matching import recover
from quantkit.graph.outputs.heads import heads
from quantkit.graph.shapes import infer_shapes
from quantkit.search.segments import Segments
from quantkit.search.sensitivity import JointError
from tests.engine.tiny import error, normal, run
from tests.quantized import SEARCH, calibrate, run_stages, sensitive
from tests.stages.random_graphs import WIDTH, random_model


def errors_of(result, x):
    return layer_errors(result.source.model, result.model, result.source.open(x))


def test_a_layers_sensitivity_is_the_error_of_the_model_with_it_alone_in_int8():
    proto, x = sensitive(), normal(1, 16, 4, 4)
    result = calibrate(proto, x, fast=True)
    costs, exact = errors_of(result, x), run(proto, x=x)["t11"]
    assert (len(costs), costs[0].layers) == (12, ("make_touchy",))
    for cost in costs[::4]:
        others = sorted(result.plan.int8 - set(cost.layers))
        alone = run(calibrate(proto, x, fast=True, keep_float=others).model, x=x)["t11"]
        assert cost.error == pytest.approx(np.mean((alone - exact) ** 2) / exact.var(), rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_any_graph_can_be_cut_into_segments(seed):
    x = normal(4, WIDTH, 4, 4)
    result = calibrate(random_model(seed), x, without=SEARCH)
    costs = errors_of(result, x)
    assert {name for cost in costs for name in cost.layers} >= result.plan.int8
    assert all(0 <= cost.error < 0.1 for cost in costs)
    reference, shapes = result.source.model, infer_shapes(result.source.model)
    quantizers, params = recover(reference, result.model, shapes)
    outputs = []
    for most in (1, 32):  # a GPU runs the model in one piece
        segments = Segments(
            reference, shapes, quantizers, params, heads(reference, shapes), "cpu", most
        )
        state = segments.running(range(segments.touched_by(quantizers)[0]))({"x": x})
        outputs.append(segments.quantizing(quantizers)(state))
    assert all(error(outputs[0][name], outputs[1][name]) < 0.01 for name in outputs[1])


def test_the_joint_error_compares_each_sample_once_and_stops_over_its_limit():
    stages = pipeline.DEFAULT[: pipeline.DEFAULT.index(pipeline.select)]
    c = run_stages(stages, sensitive(), normal(12, 16, 4, 4))
    distance = Mock(wraps=c.validator.distance(c.model, c.shapes), tensors=["t11"])
    joint = JointError(c.model, c.shapes, c.plan.quantizers, c.params, c.samples, distance, "cpu")
    every = frozenset(c.plan.quantizers)
    first, both = joint(every, 2), joint(every, 4)
    assert 0 < first != both and distance.call_count == 4
    assert joint(every, 4, limit=both / 2) == np.inf and distance.call_count == 4
    assert joint(frozenset(), 4) == 0
