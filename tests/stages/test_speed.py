"""Plans are chosen for the engine's time, and the summary says what to expect."""

import json

import numpy as np
import pytest

import quantkit as qk
from quantkit import pipeline
from quantkit.core.importance import rounding_noise
from quantkit.core.plan import FOR_ACCURACY
from quantkit.search.sensitivity import updated
from quantkit.search.timings import predicted_kernels
from tests.engine.conftest import build, tactic_sources, trt  # noqa: F401
from tests.engine.tiny import cnn, images, model, normal, saved
from tests.quantized import (
    MEASURING,
    SEARCH,
    as_proto,
    assert_quantizes,
    calibrate,
    classifier,
    content,
    ranges,
    run_stages,
    weight,
)
from tests.yolo import detector, neck, silu

X = normal(24, 3, 16, 16)


def quantized_inputs(written, op):
    nodes = as_proto(written).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return [[x in dequantized for x in node.input] for node in nodes if node.op_type == op]


def test_a_region_stays_int8_through_split_add_resize_and_concat():
    result = assert_quantizes(detector(), {"x": X}, fast=True)
    assert quantized_inputs(result.model, "Add") == [[True, True]]
    assert [x[0] for x in quantized_inputs(result.model, "Split")] == [True]
    assert [x[0] for x in quantized_inputs(result.model, "Resize")] == [True]
    found = ranges(result.model)
    assert found["both"] == found["right"] == found["joined"]
    assert found["deep"] == found["block"] == found["neck"]


@pytest.mark.parametrize(
    ("activation", "both"), [("r = Relu(sum)", False), ("g = Sigmoid(sum)  r = Mul(sum, g)", True)]
)
def test_a_residual_add_before_silu_has_both_inputs_quantized(activation, both):
    """On TensorRT 8.5 it joins the SiLU's kernel, for which the convolution would write FP32."""
    proto = model(
        f"""(float[N,32,4,4] x) => (float[N,32,4,4] y) {{
            {silu("a", "x", "w")}  b = Conv(a, w)  sum = Add(a, b)  {activation}  y = Conv(r, w)
        }}""",
        w=weight(32, 32, 1, 1),
    )
    result = assert_quantizes(proto, {"x": normal(16, 32, 4, 4)}, fast=True)
    assert quantized_inputs(result.model, "Add") == [[True, both]]


def depthwise(activation):
    return model(
        f"""(float[N,32,8,8] x) => (float[N,32,6,6] y) {{
            raw = Conv<group=32>(x, each)  {activation}  y = Conv(a, w)
        }}""",
        each=weight(32, 1, 3, 3),
        w=weight(32, 32, 1, 1),
    )


@pytest.mark.parametrize(
    ("activation", "apart"),
    [
        ("a = Relu(raw)", False),
        ("g = Sigmoid(raw)  a = Mul(g, raw)", False),
        ("g = HardSigmoid(raw)  a = Mul(raw, g)", True),
        ("a = LeakyRelu(raw)", True),
    ],
)
def test_a_depthwise_layer_writes_int8_before_an_activation_that_it_lacks(activation, apart):
    result = assert_quantizes(depthwise(activation), {"x": normal(24, 32, 8, 8)}, without=SEARCH)
    assert ("raw" in ranges(result.model)) == apart


@pytest.mark.parametrize(("floats", "int8"), [((), True), (("raw",), False)])
def test_a_depthwise_layer_that_would_write_floats_is_costed_in_fp16(floats, int8):
    c = run_stages([pipeline.annotate], depthwise("a = LeakyRelu(raw)"), normal(4, 32, 8, 8))
    predicted = predicted_kernels(c.model, c.shapes, c.plan.with_float(floats), c.platform)
    assert [x.int8 for own in predicted.values() for x in own if x.kind == "depthwise"] == [int8]


def test_a_neck_stays_int8_when_its_convolutions_move_before_the_resize(build):  # noqa: F811
    result = assert_quantizes(neck(), {"x": normal(24, 32, 6, 8)}, without=SEARCH)
    assert result.rewrites == ["convolve_before_resize"]
    for op in ("Resize", "Split"):
        assert [x[0] for x in quantized_inputs(result.model, op)] == [True]
    assert quantized_inputs(result.model, "Add").count([True, True]) == 2
    build(as_proto(result.model), height=6, width=8)


def test_arithmetic_on_shapes_takes_no_time_even_in_floats():
    """PyTorch computes the size of an upsampled map so."""
    computed = """shape = Shape(a)  real = Cast<to=1>(shape)  scaled = Mul(real, double)
        whole = Floor(scaled)  sizes = Cast<to=7>(whole)  b = Resize(a, , , sizes)"""
    speeds = []
    for resize in (computed, "b = Resize(a, , double)"):
        proto = model(
            f"""(float[N,32,16,16] x) => (float[N,32,32,32] y) {{
                a = Conv(x, w)  {resize}  y = Conv(b, w)
            }}""",
            w=weight(32, 32, 1, 1),
            double=np.float32([1, 1, 2, 2]),
        )
        speeds.append(calibrate(proto, normal(4, 32, 16, 16), fast=True).expected_speedup)
    assert speeds[0] == speeds[1] != 1


@pytest.mark.parametrize(("groups", "depth"), [(1, 64 * 81), (3, 81)])
def test_a_patch_embedding_is_costed_as_padded_and_a_depthwise_blur_is_not(groups, depth):
    proto = model(
        f"(float[N,3,16,16] x) => (float[N,3,8,8] y) {{ y = Conv<group={groups}>(x, w) }}",
        w=weight(3, 3 // groups, 9, 9),
    )
    c = run_stages([], proto, X)
    (kernels,) = predicted_kernels(c.model, c.shapes, c.plan, c.platform).values()
    assert max(kernel.depth for kernel in kernels) == depth


def test_a_channel_shuffle_has_one_scale_on_both_sides():
    proto = model(
        """(float[N,32,4,4] x) => (float[N,32,4,4] y) {
            a = Conv(x, w)  r = Relu(a)  pairs = Reshape(r, apart)
            turned = Transpose<perm=[0,2,1,3,4]>(pairs)  mixed = Reshape(turned, whole)
            left, right = Split<axis=1>(mixed)  b = Conv(right, v)  s = Relu(b)
            both = Concat<axis=1>(left, s)  y = Conv(both, w)
        }""",
        w=weight(32, 32, 1, 1),
        v=weight(16, 16, 1, 1),
        apart=np.array([-1, 2, 16, 4, 4]),
        whole=np.array([-1, 32, 4, 4]),
    )
    found = ranges(assert_quantizes(proto, {"x": normal(16, 32, 4, 4)}, fast=True).model)
    assert found["mixed"] == found["right"] == found["both"]


def test_rewrites_make_a_detector_faster_and_tensorrt_builds_it(build):  # noqa: F811
    result = assert_quantizes(detector(), {"x": X}, batch=512)
    assert result.rewrites == ["split_conv", "fold_residual_add"]
    plain = calibrate(detector(), X, fast=True, batch=512)
    assert result.expected_speedup > max(plain.expected_speedup, 1)
    assert str(result).startswith(f"Expected speed: {result.expected_speedup:.2f} times")
    assert result.to_dict()["expected_speedup"] == result.expected_speedup
    build(as_proto(result.model))


def test_tensorrt_8_and_later_ones_get_the_same_plan_for_convolutions():
    new, old = (calibrate(detector(), X, platform=name) for name in ("tensorrt", "tensorrt8"))
    assert content(new) == content(old)


def test_where_int8_cannot_be_faster_the_model_has_no_qdq_and_passes():
    """On TensorRT-RTX each INT8 convolution writes FP32, which is all that these do."""
    proto = model(
        "(float[N,16,32,32] x) => (float[N,16,32,32] y) { a = Conv(x, w)  y = Conv(a, w) }",
        w=weight(16, 16, 1, 1),
    )
    result = calibrate(proto, normal(12, 16, 32, 32), platform="rtx", batch=256)
    assert result.passed and result.expected_speedup == 1
    assert [node.op_type for node in result.model.graph] == ["Conv", "Conv"]
    assert "no INT8 plan was faster than FP16" in str(result)


def test_where_int8_cannot_be_accurate_the_model_is_the_users_own():
    result = calibrate(detector(), X, min_agreement=1, task="tensor")
    assert not ranges(result.model) and FOR_ACCURACY in {x.reason for x in result.plan.layers}
    assert "both accurate and faster" in str(result)


@pytest.mark.parametrize(("spike", "searched"), [(False, False), (True, True)])
def test_sensitivities_are_measured_only_if_the_fastest_plan_has_much_error(spike, searched):
    context = run_stages(pipeline.DEFAULT, classifier(spike), normal(32, 16), task="tensor")
    assert bool(context.sensitivity) == searched
    assert bool(context.plan.quantizers) or searched
    assert context.validation.passed


def test_tensors_that_were_tried_on_few_samples_change_as_those_tried_on_more():
    errors = {"a": 8.0, "b": 6.0, "c": 4.0, "small": 1.0, "harmless": 0.0}
    retried = {"a": 4.0, "b": 3.0, "c": 40.0, "harmless": 0.1}  # the median change is a half
    assert updated(errors, retried) == retried | {"small": 0.5}
    assert updated(errors, {"harmless": 0.0}) == errors


def test_the_gradients_alone_rank_tensors_much_as_their_sensitivities_do():
    c = run_stages(pipeline.without(MEASURING, pipeline.export), detector(), X, task="tensor")
    noise = rounding_noise(c.importance, c.params.activations)
    pairs = [(sum(noise[x].sum() for x in group), y) for group, y in c.sensitivity.items()]
    ranks = np.array(pairs).argsort(axis=0).argsort(axis=0)
    assert len(pairs) > 4
    assert np.corrcoef(ranks.T)[0, 1] > 0.7


def test_for_a_dla_every_convolution_has_a_range_at_both_ends():
    found = ranges(assert_quantizes(detector(), {"x": X}, platform="dla", without=SEARCH).model)
    assert {f"{name}_in" for name in ("stem", "both", "inner", "branch", "mixed")} <= found.keys()


def test_an_unknown_platform_is_refused_with_the_known_ones():
    with pytest.raises(qk.QuantkitError, match="tensorrt, tensorrt8, rtx, dla"):
        calibrate(cnn(), images(4), platform="jetson")


def test_build_plans_for_its_own_tensorrt_and_batch(build, trt):  # noqa: F811
    built = build(cnn(), [images(8)], batch=4)
    assert (built.calibration.platform, built.calibration.batch) == (trt.platform, 4)
    assert built.precision == ("int8" if built.calibration.plan.quantizers else "fp16")


def test_a_layer_whose_small_results_go_into_a_log_stays_float():
    """As the mel filters of a speech model, which read a power spectrum."""
    proto = model(
        """(float[N,32,64] x) => (float[N,32,32] y) {
            power = Mul(x, x)  bands = MatMul(power, filters)
            safe = Max(bands, tiny)  y = Log(safe)
        }""",
        filters=np.repeat(np.eye(32, dtype=np.float32), 2, axis=0),
        tiny=1e-10,
    )
    x = normal(24, 32, 64) * np.float32(np.geomspace(0.01, 30, 32))[:, None]
    assert not calibrate(proto, x, without=SEARCH).passed
    assert not assert_quantizes(proto, {"x": x}).plan.int8


STEP = 8 * 32 * 32
BODY = "body = step(int64 i, bool c, s) => (bool d, o) { d = Identity(c)  o = MatMul(s, square) }"
HEAVY = {
    "Einsum": ('y = Einsum<equation="ntc,cd->ntd">(h, square)', STEP),
    "attention": ("keys = Transpose<perm=[0,2,1]>(h)  y = MatMul(h, keys)", 8 * 8 * 32),
    "LSTM": (
        "steps = Transpose<perm=[1,0,2]>(h)  states = LSTM<hidden_size=32>(steps, gates, gates)  "
        "flat = Squeeze(states, one)  y = Transpose<perm=[1,0,2]>(flat)",
        8 * 2 * 128 * 32,
    ),
    "computed weight": (
        "top = ReduceMax<axes=[1,2]>(h)  w = Mul(square, top)  y = MatMul(h, w)",
        STEP,
    ),
    "Loop": (f"y = Loop(five, yes, h)<{BODY}>", 5 * STEP),
    "Loop over an axis": (
        f"dims = Shape(h)  n = Gather(dims, first)  y = Loop(n, yes, h)<{BODY}>",
        8 * STEP,
    ),
    "Loop in a Loop": (
        f"""y = Loop(five, yes, h)<body = outer(int64 j, bool e, t) => (bool f, u) {{
            f = Identity(e)  u = Loop(five, yes, t)<{BODY}>
        }}>""",
        25 * STEP,
    ),
    "while": (f"y = Loop(endless, yes, h)<{BODY.replace('Identity', 'Not')}>", STEP),
    "Scan": (
        """y = Scan(h)<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = step(float[N,32] s) => (float[N,32] o) { o = MatMul(s, square) }>""",
        STEP,
    ),
}


@pytest.mark.parametrize("form", HEAVY)
def test_work_that_stays_float_is_counted_and_named(form):
    text, macs = HEAVY[form]
    proto = model(
        f"(float[N,8,32] x) => (float[N,8,C] y) {{ h = MatMul(x, square)  {text} }}",
        square=weight(32, 32),
        gates=normal(1, 128, 32, scale=0.1),
        one=np.array([1]),
        first=np.array(1),
        five=np.array(5),
        endless=np.array(2**63 - 1),
        yes=np.array(True),
    )
    result = calibrate(proto, normal(8, 8, 32), fast=True)
    first, heavy = result.plan.layers
    assert (heavy.macs, heavy.int8) == (macs, False)
    assert result.plan.int8_share == pytest.approx(first.macs / (first.macs + macs))
    assert heavy.name in str(result)
    assert ("counted once" in str(result)) == (form == "while")


@pytest.mark.parametrize("matters", [False, True])
def test_tiny_values_stay_fp32_only_if_the_output_depends_on_them(matters):
    proto = model(
        """(float[N,32] x) => (float[N,32] y) {
            small = Mul(x, tiny)  bent = Tanh(small)  smaller = Mul(bent, tiny)
            some = Mul(smaller, gain)  more = Mul(some, gain)  y = Add(more, x)
        }""",
        tiny=1e-4,
        gain=1e4 if matters else 1.0,
    )
    assert ("make_smaller" in calibrate(proto, normal(8, 32)).fp32_nodes) == matters


def test_blame_follows_the_rewrites(tmp_path):
    path = saved(detector(), tmp_path / "float.onnx")
    result = qk.calibrate(path, X, options=qk.CalibrationOptions(batch=512))
    report = qk.check(path, result.save(tmp_path / "int8.onnx"), X).blamed()
    assert "make_both_in/part" in json.dumps(report.to_dict()["blame"])
