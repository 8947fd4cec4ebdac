"""Forms that TensorRT 8.5 refused or ran slowly on a GPU, and that quantkit therefore avoids."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper, parser

import quantkit as qk
from quantkit.engine.build.prepare import BuildRequest, readable_model
from quantkit.engine.dialect import Dialect
from tests.engine.tiny import model, normal
from tests.quantized import as_proto, assert_close, calibrate, weight
from tests.yolo import silu


@pytest.fixture
def written(tmp_path):
    proto = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        scaled (float[n, 4, 6, 6] x) => (float[n, 4, 4, 4] y) {
            gated = Mul(x, gains)
            y = Conv(gated, weight)
        }""")
    random = np.random.default_rng(0)
    for name, shape in (("gains", (4, 1, 1)), ("weight", (4, 4, 3, 3))):
        proto.graph.initializer.append(numpy_helper.from_array(random.random(shape, "f"), name))
    onnx.save(proto, tmp_path / "model.onnx")
    samples, options = (
        random.random((4, 4, 6, 6), "f"),
        qk.CalibrationOptions(fast=True, platform="tensorrt8"),
    )
    qk.calibrate(tmp_path / "model.onnx", samples, options=options).save(tmp_path / "int8.onnx")
    return onnx.load(tmp_path / "int8.onnx").graph


def test_an_add_of_next_to_nothing_stands_between_a_per_channel_mul_and_q(written):
    (add,) = (node for node in written.node if "gated" in node.output)
    (nudge,) = (numpy_helper.to_array(t) for t in written.initializer if t.name in add.input)
    assert add.op_type == "Add"
    assert [node.op_type for node in written.node if "gated" in node.input] == ["QuantizeLinear"]
    assert nudge.shape == (4, 1, 1)
    assert 0 < nudge.min() < nudge.max() < 1e-8


def test_a_convolution_states_its_kernel_shape(written):
    (conv,) = (node for node in written.node if node.op_type == "Conv")
    assert {a.name: list(a.ints) for a in conv.attribute} == {"kernel_shape": [3, 3]}


def prepared(proto, version, fp32_nodes=None):
    request = BuildRequest(ir.from_proto(proto), "model", "fp16", fp32_nodes)
    return readable_model(request, Dialect.of_version(version), lambda _: True)


def test_only_a_float_layer_s_silu_gets_an_add_and_only_once():
    proto = model(
        f"""(float[N,32,4,4] x) => (float[N,32,4,4] y) {{
            {silu("a", "x", "w")}  {silu("b", "a", "w")}  y = Conv(b, w)
        }}""",
        w=weight(32, 32, 1, 1),
    )
    options = {"fast": True, "platform": "tensorrt8", "keep_float": ["make_a_in"]}
    quantized = as_proto(calibrate(proto, normal(8, 32, 4, 4), **options).model)
    for graph in (quantized.graph, as_proto(prepared(quantized, "8.5")[0]).graph):
        assert [node.output[0] for node in graph.node if node.op_type == "Add"] == ["a"]
    assert all(node.op_type != "Add" for node in prepared(proto, "8.5")[0].graph)


def masked(mask, end="y = Softmax(scores)"):
    return model(
        f"""(float[N,4,8] x, float[N,1,8] hidden) => (float[N,4,8] y) {{
            {mask}  scores = Add(x, mask)  {end}
        }}""",
        lowest=np.array(np.finfo(np.float32).min),
        zero=0.0,
    )


@pytest.mark.parametrize("observed", [None, ["make_mask", "make_scores", "make_y"]])
@pytest.mark.parametrize(
    "mask",
    ["mask = Mul(hidden, lowest)", "hide = Cast<to=9>(hidden)  mask = Where(hide, lowest, zero)"],
)
def test_a_mask_fits_fp16_so_that_nothing_stays_fp32_for_it(mask, observed):
    result, fp32 = prepared(masked(mask), "8.5", observed)
    hidden = np.tile(np.float32([0, 1]), (2, 1, 4))
    assert_close(result, masked(mask), 1e-6, x=normal(2, 4, 8), hidden=hidden)
    assert not fp32
    assert prepared(masked(mask), "8.6", observed)[1]


@pytest.mark.parametrize("end", ["y = Neg(scores)", "p = Softmax(scores)  y = Add(p, mask)"])
def test_a_huge_constant_that_is_not_only_a_mask_stays(end):
    assert prepared(masked("mask = Mul(hidden, lowest)", end), "8.5")[1]
