"""`--precision fp8` and `--precision int4`."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quantkit as qk
from quantkit import pipeline
from quantkit.core.plan import FOR_ACCURACY
from tests.engine.conftest import build, tactic_sources, trt  # noqa: F401
from tests.engine.tiny import error, images, model, normal, run, saved
from tests.quantized import SEARCH, as_proto, calibrate, constants, reasons, weight
from tests.transformer import block, sequences

BOTH = pytest.mark.parametrize("precision", ["fp8", "int4"])
SAMPLES, UNSEEN = {"x": sequences(16)}, sequences(4, seed=1)


def loss(result, proto=None, x=UNSEEN):
    return error(run(result.model, x=x)["y"], run(proto or block(), x=x)["y"]) ** 2


@BOTH
@pytest.mark.parametrize("fast", [False, True])
def test_every_layer_gets_the_format_in_valid_onnx(precision, fast):
    result = calibrate(block(opset=17), SAMPLES, precision=precision, fast=fast)
    proto, dtype = as_proto(result.model), {"fp8": ml_dtypes.float8_e4m3fn, "int4": ml_dtypes.int4}
    onnx.checker.check_model(proto, full_check=True)
    assert sum(x.dtype == dtype[precision] and x.ndim == 2 for x in constants(proto).values()) == 6
    assert ("QuantizeLinear" in {x.op_type for x in proto.graph.node}) == (precision == "fp8")
    (expected,) = ReferenceEvaluator(proto).run(None, {"x": UNSEEN})
    assert result.passed and error(expected, run(block(), x=UNSEEN)["y"]) < 0.12
    summary = json.loads(json.dumps(result.to_dict()))
    assert (summary["precision"], summary["int8_share"]) == (precision, 0)
    assert summary["quantized_share"] > 0.85 and "INT8" not in str(result)


@BOTH
def test_rounding_by_the_samples_beats_rounding_to_nearest(precision):
    default, nearest = (
        loss(calibrate(block(), SAMPLES, precision=precision, without=[*SEARCH, *left_out]))
        for left_out in ([], [pipeline.round_weights])
    )
    assert default < {"fp8": 0.8, "int4": 0.4}[precision] * nearest


@BOTH
def test_equalization_takes_out_large_means_and_evens_out_channels(precision):
    proto = model(
        """(float[N,64,128] x) => (float[N,64,128] y) {
            n = LayerNormalization(x, gain, bias)  y = MatMul(n, w)
        }""",
        17,
        gain=np.float32(np.where(np.arange(128) % 32, 1, 20 if precision == "int4" else 1)),
        bias=normal(128, scale=3),
        w=weight(128, 128),
    )
    samples, x = {"x": normal(16, 64, 128)}, normal(4, 64, 128)
    default, plain = (
        loss(calibrate(proto, samples, precision=precision, without=[*SEARCH, *less]), proto, x)
        for less in ([], [pipeline.find_constraints, pipeline.equalize])
    )
    assert default < {"fp8": 0.5, "int4": 0.75}[precision] * plain


@BOTH
def test_a_layer_that_costs_too_much_accuracy_stays_float(precision):
    # The two halves of `touchy` nearly cancel, and rounding does not.
    half = weight(64, 64, seed=2)
    proto = model(
        """(float[N,8,64] x) => (float[N,8,64] y) {
            touchy = MatMul(x, w)  a, b = Split<axis=-1>(touchy)  d = Sub(a, b)
            safe = MatMul(d, v)  y = Identity(safe)
        }""",
        w=np.hstack([30 * half + weight(64, 64), 30 * half]),
        v=weight(64, 64, seed=1),
    )
    result = calibrate(proto, {"x": normal(32, 8, 64)}, precision=precision)
    assert reasons(result) == {"make_touchy": FOR_ACCURACY} and result.passed


@BOTH
def test_blame_reads_back_what_was_written(precision, tmp_path):
    result = calibrate(block(), SAMPLES, precision=precision)
    paths = saved(block(), tmp_path / "float.onnx"), result.save(tmp_path / "out.onnx", fp16=True)
    costs = qk.check(*paths, {"x": UNSEEN}).blamed().blame.costs
    assert sum(x.error for x in costs) == pytest.approx(loss(result), rel=0.3)


def test_fp8_goes_through_the_ops_between_convolutions(build, trt):  # noqa: F811
    proto = model(
        """(float[N,32,16,16] x) => (float[N,32,8,8] y) {
            a = Conv(x, w)  r = Relu(a)  b = Conv(r, w)  sum = Add(b, r)  s = Relu(sum)
            both = Concat<axis=1>(r, s)  pool = MaxPool<kernel_shape=[2,2], strides=[2,2]>(both)
            y = Conv(pool, v)
        }""",
        w=weight(32, 32, 1, 1),
        v=weight(32, 64, 1, 1),
    )
    result = calibrate(proto, images(8), precision="fp8")
    assert result.plan.quantized_share == 1 and loss(result, proto, images(2)) < 0.005
    if trt.portable:
        assert build(as_proto(result.model), compute_capabilities="8.9").precision == "fp8"


def test_fp8_leaves_out_a_convolution_that_has_no_fast_kernel():
    grouped = model(
        "(float[N,32,8,8] x) => (float[N,32,8,8] y) { y = Conv<group=32>(x, w) }",
        w=weight(32, 1, 1, 1),
    )
    assert "grouped" in reasons(calibrate(grouped, images(8, 8), precision="fp8"))["make_y"]


@pytest.mark.parametrize(("words", "quantized"), [(64, True), (256, False)])
def test_int4_leaves_out_a_last_layer_that_scores_a_vocabulary(words, quantized):
    proto = model(
        f"""(float[N,8,64] x) => (float[N,8,{words}] y) {{
            wide = MatMul(x, up)  h = MatMul(wide, down)  y = MatMul(h, table)
        }}""",
        up=weight(64, 256),
        down=weight(256, 64),
        table=weight(64, words, seed=1),
    )
    result = calibrate(proto, {"x": normal(16, 8, 64)}, precision="int4", without=SEARCH)
    assert result.plan.quantized == {"make_wide", "make_h", *["make_y"] * quantized}


@pytest.mark.parametrize("transposed", [0, 1])
def test_int4_takes_a_gemm_whose_inputs_fill_whole_blocks(transposed, build, trt):  # noqa: F811
    w = weight(128, 97)
    proto = model(
        f"""(float[N,128] x) => (float[N,32] y) {{
            h = Gemm<transB={transposed}>(x, w)  y = MatMul(h, v)
        }}""",
        w=w.T.copy() if transposed else w,
        v=weight(97, 32),
    )
    x = sequences(4).reshape(-1, 128)
    result = calibrate(proto, {"x": x}, precision="int4")
    assert result.plan.quantized == {"make_h"} and "whole blocks" in reasons(result)["make_y"]
    assert loss(result, proto, x) < 0.01
    if trt.portable:
        assert build(as_proto(result.model)).precision == "int4"


def test_int4_is_expected_to_gain_at_small_batches_only():
    proto = model(
        "(float[N,2048] x) => (float[N,4096] y) { y = MatMul(x, w) }", w=weight(2048, 4096)
    )
    one, many = (
        calibrate(proto, {"x": normal(4, 2048)}, precision="int4", fast=True, batch=batch)
        for batch in (None, 8192)
    )
    assert one.batch == 1 and one.expected_speedup > 1.2 and many.expected_speedup < 1.05


@BOTH
def test_build_calibrates_to_the_precision(precision, build, trt):  # noqa: F811
    if not trt.portable:
        pytest.skip("it builds for a GPU that may not be here")
    engine = build(block(), SAMPLES, precision=precision, compute_capabilities="8.9")
    assert engine.precision == engine.calibration.precision == precision
    with pytest.raises(qk.QuantkitError, match="needs samples"):
        build(block(), precision=precision)


@BOTH
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"platform": "tensorrt8"}, "tensorrt8 has no"),
        ({"platform": "dla"}, "dla has no"),
        ({"every_tensor": True}, "holds INT8 ranges"),
        ({"calibrator": qk.EntropyCalibrator()}, "give INT8 ranges"),
    ],
)
def test_what_lacks_the_format_is_refused(precision, options, message):
    with pytest.raises(qk.QuantkitError, match=message):
        calibrate(block(), SAMPLES, precision=precision, **options)


def test_an_op_whose_attribute_changed_survives_the_newer_opset():
    proto = model(
        """(float[N,2,8,64] x) => (float[N,2,3,3] y) {
            h = MatMul(x, w)  y = GridSample<mode="bilinear">(h, grid)
        }""",
        16,
        w=weight(64, 64),
        grid=normal(1, 3, 3, 2, scale=0.4),
    )
    samples = [{"x": normal(1, 2, 8, 64, seed=seed)} for seed in range(8)]
    result = calibrate(proto, samples, precision="int4", fast=True)
    assert loss(result, proto, samples[0]["x"]) < 0.05
