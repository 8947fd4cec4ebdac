"""Factors pass a SiLU or HardSwish that a depthwise layer reads, with the layer before refitted."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from quantkit import pipeline
from quantkit.algorithms.products import responses
from quantkit.check.blame.node_matching import recover
from quantkit.graph.edit import Editor
from quantkit.graph.layers import Layer
from quantkit.graph.qdq.record import Rewrites, TensorRewrite
from quantkit.search.segments import Segments
from quantkit.stages.export import quantized_model
from tests.engine.conftest import build, tactic_sources, trt  # noqa: F401
from tests.engine.tiny import error, model, normal, run
from tests.quantized import SEARCH, as_proto, assert_plain_qdq, calibrate, run_stages, weight

X, NEW = normal(24, 16, 8, 8), normal(8, 16, 8, 8, seed=1)
REFIT = pipeline.refit_activations
ACTIVATIONS = {
    "SiLU": "gate = Sigmoid(wide)  active = Mul(wide, gate)",
    "HardSwish": "gate = HardSigmoid<alpha=0.16666667, beta=0.5>(wide)  active = Mul(wide, gate)",
}


def inverted(activation="SiLU", groups=32, second_reader=False):
    """Four channels are 40 times as large as the others, and matter no more."""
    gains = np.float32([40] * 4 + [1] * 28)
    reading = gains.reshape((-1, 1, 1, 1) if groups > 1 else (1, -1, 1, 1))
    end = "Max(deep, active)" if second_reader else "Identity(deep)"
    return model(
        f"""(float[N,16,8,8] x) => (float[N,32,8,8] y) {{
            wide = Conv(x, a, b)  {ACTIVATIONS[activation]}
            deep = Conv<group={groups}, pads=[1,1,1,1]>(active, c)  y = {end}
        }}""",
        a=2 * weight(32, 16, 1, 1) * gains.reshape(-1, 1, 1, 1),
        b=normal(32, scale=0.3),
        c=weight(32, 32 // groups, 3, 3) / reading,
    )


def narrow(centre):
    """Four channels hardly move from `centre` before the activation, and matter most."""
    gains = np.float32([0.05] * 4 + [3] * 28).reshape(-1, 1, 1, 1)
    return model(
        f"""(float[N,16,8,8] x) => (float[N,32,6,6] y) {{
            wide = Conv(x, a, b)  {ACTIVATIONS["SiLU"]}
            y = Conv<group=32>(active, c)
        }}""",
        a=weight(32, 16, 1, 1) * gains,
        b=np.float32([centre] * 4 + [0] * 28),
        c=np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]]) / gains,
    )


def refitted(result):
    return {x.original: x for x in Rewrites.of(result.model).tensors.values() if x.shrunk_at}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_cuts_the_error_and_adds_no_op(activation, build):  # noqa: F811
    proto = inverted(activation)
    result = calibrate(proto, X, without=SEARCH)
    plain = calibrate(proto, X, without=(*SEARCH, REFIT))
    assert_plain_qdq(result.model)
    factors = refitted(result)["active"].factors
    assert factors[:4].min() > 3 and np.median(factors[4:]) == 1
    after, before = (
        error(run(x.model, x=NEW)["y"], run(proto, x=NEW)["y"]) for x in (result, plain)
    )
    assert after < before / 2
    assert [x.op_type for x in result.model.graph] == [x.op_type for x in plain.model.graph]
    build(as_proto(result.model))


@pytest.mark.parametrize("centre", [-3, -0.5, 0.4, 1.5])
def test_a_narrow_channel_is_spread_over_more_codes(centre):
    proto = narrow(centre)
    result = calibrate(proto, X, without=SEARCH)
    plain = calibrate(proto, X, without=(*SEARCH, REFIT))
    factors = refitted(result)["active"].factors[:4]
    assert (abs(factors) < 0.3).all() and (np.sign(factors) == np.sign(centre)).all()
    after, before = (
        error(run(x.model, x=NEW)["y"], run(proto, x=NEW)["y"]) for x in (result, plain)
    )
    assert after < before / 2


def test_a_convolution_of_one_axis_and_no_bias_is_refitted_too():
    gains = np.float32([0.05] * 4 + [3] * 28).reshape(-1, 1, 1)
    proto = model(
        f"""(float[N,16,64] x) => (float[N,32,62] y) {{
            wide = Conv(x, a)  {ACTIVATIONS["SiLU"]}  y = Conv<group=32>(active, c)
        }}""",
        a=abs(weight(32, 16, 1)) * gains,
        c=np.float32([1, -2, 1]) / gains,
    )
    x, new = (3 + samples.reshape(-1, 16, 64) for samples in (X, NEW))
    results = (calibrate(proto, x, without=(*SEARCH, *more)) for more in ([], [REFIT]))
    after, before = (error(run(r.model, x=new)["y"], run(proto, x=new)["y"]) for r in results)
    assert after < before / 2


def test_a_dead_channel_gets_finite_weights():
    proto = narrow(-0.5)
    (weights,) = (x for x in proto.graph.initializer if x.name == "a")
    values = numpy_helper.to_array(weights).copy()
    values[[0, 9]] = 0
    weights.CopyFrom(numpy_helper.from_array(values, "a"))
    result = calibrate(proto, X, without=SEARCH)
    assert error(run(result.model, x=NEW)["y"], run(proto, x=NEW)["y"]) < 0.05


def test_a_record_without_a_line_divides_by_the_factors():
    refit = TensorRewrite("active", np.float32([1, 4]), None, 1, 4, None, "wide").refit
    assert (refit.at, list(refit.slopes), list(refit.intercepts)) == ("wide", [1, 0.25], [0, 0])


@pytest.mark.parametrize("options", [{"groups": 1}, {"second_reader": True}])
def test_a_dense_layer_or_a_float_reader_rules_it_out(options):
    assert not refitted(calibrate(inverted(**options), X, without=SEARCH))


def fitted(proto):
    stages = pipeline.DEFAULT[: pipeline.DEFAULT.index(pipeline.select)]
    return run_stages(stages, proto, X)


def test_a_tensor_that_stays_float_is_not_refitted():
    context = fitted(inverted())
    written = quantized_model(replace(context, plan=context.plan.with_float(["x", "active"])))[0]
    assert error(run(written, x=NEW)["y"], run(inverted(), x=NEW)["y"]) < 1e-6


@pytest.mark.parametrize("tensors", [["active"], ["x"], ["x", "active"]])
@pytest.mark.parametrize("proto", [inverted(), narrow(-0.5)], ids=["large", "turned"])
def test_the_search_and_blame_simulate_what_is_written(proto, tensors):
    c = fitted(proto)
    plan = c.plan.with_float(c.plan.quantizers.keys() - set(tensors))
    written = quantized_model(replace(c, plan=plan))[0]
    expected = run(written, x=NEW)["y"]
    for quantizers, params in (c.plan.quantizers, c.params), recover(c.model, written, c.shapes):
        segments = Segments(c.model, c.shapes, quantizers, params, c.model.graph.outputs, "cpu")
        for simulated in (segments.quantized(tensors), segments.quantizing(tensors)):
            assert error(simulated({"x": NEW})["y"], expected) < 1e-3


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_layer_is_applied_to_patches_as_onnx_runtime_does(groups):
    proto = model(
        f"(float[N,4,2,3] x) => (float[N,8,1,1] y) {{ y = Conv<group={groups}>(x, w, b) }}",
        w=weight(8, 4 // groups, 2, 3),
        b=normal(8),
    )
    x = normal(5, 4, 2, 3)
    layer = Layer(Editor(run_stages([], proto, x).model).nodes["make_y"])
    found = responses(layer.matrix, x.reshape(5, 4, 6).swapaxes(1, 2)) + layer.bias
    np.testing.assert_allclose(found, run(proto, x=x)["y"][:, :, 0, 0], atol=1e-5)
