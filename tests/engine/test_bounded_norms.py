import copy

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import quantkit as qk
from quantkit.graph.fp16.fp32_nodes import recorded_fp32_nodes
from quantkit.platforms.workarounds.bounded_norms import bound_norms, scale_norms
from tests.engine import tiny

TAIL = "s = Add(v, epsilon) d = Sqrt(s) u = Div(h, d) y = Mul(u, gain)"
FORMS = {
    "layer norm": (17, "y = LayerNormalization<epsilon=1e-12>(h, gain)", "make_y"),
    "power": (13, f"q = Pow(h, two) v = ReduceMean<axes=[-1]>(q) {TAIL}", "make_q"),
    "product": (18, f"q = Mul(h, h) v = ReduceMean(q, axes) {TAIL}", "make_q"),
}


def bounded(body, opset, pinned, dtype=np.float32):
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    proto = tiny.model(
        f"({name}[3,64] x) => ({name}[3,64] y) {{ h = Neg(x) {body} }}",
        opset,
        gain=tiny.normal(64).astype(dtype),
        two=np.array(2, dtype),
        epsilon=np.array(1e-7, dtype),
        axes=np.array([-1]),
    )
    model = ir.from_proto(copy.deepcopy(proto))
    fp32 = {node for node in model.graph if node.name in pinned}
    bound_norms(model, fp32)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return proto, model, fp32


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scale", [1e-4, 1, 3000])
def test_the_same_result_in_fp32_and_nearly_so_in_fp16(form, scale):
    opset, body, square = FORMS[form]
    x = tiny.normal(3, 64, scale=scale)
    x[0] = 0
    proto, model, fp32 = bounded(body, opset, [square])
    expected = tiny.run(proto, x=x)["y"]
    assert not fp32
    assert tiny.error(tiny.run(model, x=x)["y"], expected) < 1e-5
    # ONNX Runtime would compute these in FP32.
    half = ReferenceEvaluator(ir.to_proto(bounded(body, opset, [square], np.float16)[1]))
    (y,) = half.run(None, {"x": x.astype(np.float16)})
    assert tiny.error(y, expected) < (0.1 if scale < 1 else 0.003)


@pytest.mark.parametrize("form", FORMS)
def test_only_pinned_norms_change_and_a_large_input_keeps_the_pin(form):
    opset, body, square = FORMS[form]
    proto, model, _ = bounded(body, opset, [])
    assert len(model.graph) == len(proto.graph.node)
    _, model, fp32 = bounded(body, opset, ["make_h", square])
    assert "ReduceMax" in {node.op_type for node in fp32}
    assert fp32 <= set(model.graph)


def test_a_variance_that_something_else_reads_is_left_alone():
    body = "q = Pow(h, two) v = ReduceMean<axes=[-1]>(q) s = Add(v, epsilon) d = Sqrt(s)"
    proto, model, fp32 = bounded(f"{body} u = Div(h, d) y = Mul(u, v)", 13, ["make_q"])
    assert len(model.graph) == len(proto.graph.node)
    assert [node.name for node in fp32] == ["make_q"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("largest", "scaled"), [(1e-5, 0), (300, 1), (2000, 1), (9000, 0)])
def test_a_known_range_gets_a_constant_unit_unless_small_values_would_suffer(form, largest, scaled):
    opset, body, square = FORMS[form]
    x = tiny.normal(3, 64)
    x[0], x[1, 7] = 0, largest

    def rewritten(dtype):
        proto, model, _ = bounded(body, opset, [], dtype)
        assert scale_norms(model, [square], {"h": largest}) == [square] * (not scaled)
        return proto, model

    proto, model = rewritten(np.float32)
    expected = tiny.run(proto, x=x)["y"]
    assert "ReduceMax" not in {node.op_type for node in model.graph}
    assert tiny.error(tiny.run(model, x=x)["y"], expected) < 1e-4
    if scaled:
        half = ReferenceEvaluator(ir.to_proto(rewritten(np.float16)[1]))
        assert tiny.error(half.run(None, {"x": x.astype(np.float16)})[0], expected) < 0.003


@pytest.mark.parametrize(("platform", "fp32"), [("tensorrt", ["make_n"]), ("tensorrt8", [])])
def test_calibrating_for_tensorrt_8_leaves_no_norm_to_fp32(tmp_path, platform, fp32):
    body = "h = Mul(x, sizes) n = LayerNormalization(h, gain) y = MatMul(n, w)"
    sizes = np.float32([200] + [1] * 63)
    proto = tiny.model(
        f"(float[n,8,64] x) => (float[n,8,64] y) {{ {body} }}",
        17,
        sizes=sizes,
        gain=tiny.normal(64),
        w=tiny.normal(64, 64),
    )
    onnx.save(proto, path := tmp_path / "model.onnx")
    samples = list(tiny.normal(16, 1, 8, 64))
    options = qk.CalibrationOptions(platform=platform, keep_float=["MatMul"])
    result = qk.calibrate(path, samples, options=options)
    assert result.fp32_nodes == recorded_fp32_nodes(result.model) == fp32
    assert result.passed
    # A scale file for the user's own model would have to list the norm.
    assert result.rewritten == (not fp32)
