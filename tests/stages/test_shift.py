import numpy as np
import pytest
from onnx import numpy_helper, parser

from quantkit import pipeline
from quantkit.algorithms.equalization import Evidence, choose_params
from quantkit.core.constraints import Constraints, ShiftPath
from quantkit.core.spec import INT8
from quantkit.core.statistics import Peaks
from quantkit.graph.qdq.record import Rewrites
from tests.engine.tiny import error, model, normal, run
from tests.quantized import (
    SEARCH,
    as_proto,
    assert_close,
    assert_plain_qdq,
    calibrate,
    constants,
    weight,
)
from tests.yolo import silu

# Evenly spread, so that rounding it causes little of the error.
X = np.random.default_rng(0).uniform(-1.7, 1.7, (24, 32, 8, 8)).astype(np.float32)


def test_a_shifted_tensor_has_a_scale_that_fp16_holds_exactly():
    proto = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        shifted (float[n, 16, 4, 4] x) => (float[n, 16, 4, 4] y) {
            first = Conv(x, a)
            active = Relu(first)
            y = Conv(active, b)
        }""")
    for seed, name in enumerate("ab"):
        proto.graph.initializer.append(
            numpy_helper.from_array(weight(16, 16, 1, 1, seed=seed), name)
        )
    result = calibrate(proto, normal(16, 16, 4, 4))
    assert Rewrites.of(result.model).tensors["active"].offsets is not None
    (quantize,) = (node for node in as_proto(result.model).graph.node if "active" in node.input)
    scale = constants(result.model)[quantize.input[1]]
    assert scale == scale.astype(np.float16)


def neck(reader="group=1", kernel=1, gain=1):
    """Two SiLUs that a pool and a Concat hand on. A padded layer also reads the second.

    The first has a channel that is always zero.
    """
    return model(
        f"""(float[N,32,8,8] x) => (float[N,32,4,4] y) {{
            u = Neg(x)  {silu("left", "u", "a")}  {silu("right", "u", "b")}
            both = Concat<axis=1>(right, left)
            pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(both)
            first = Conv<{reader}>(pooled, c)
            second = Conv<pads=[1,1,1,1], strides=[2,2]>(right, d)
            faint = Mul(second, tenth)  y = Sub(first, faint)
        }}""",
        a=4 * weight(32, 32, 1, 1) * np.float32(np.arange(32) > 0)[:, None, None, None],
        b=4 * weight(32, 32, 1, 1, seed=1),
        c=weight(32, 64, kernel, kernel) * np.repeat(np.float32([1, gain]), 32)[:, None, None],
        d=weight(32, 32, 3, 3),
        tenth=np.full((32, 1, 1), 0.1, np.float32),
    )


def gated():
    """A depthwise layer with its squeeze-and-excite."""
    return model(
        f"""(float[N,32,8,8] x) => (float[N,32,8,8] y) {{
            {silu("features", "x", "a", "group=32, pads=[1,1,1,1]")}
            mean = GlobalAveragePool(features)  logits = Conv(mean, b)  gate = Sigmoid(logits)
            product = Mul(features, gate)  y = Conv(product, c)
        }}""",
        a=4 * weight(32, 1, 3, 3),
        b=weight(32, 32, 1, 1),
        c=weight(32, 32, 1, 1, seed=1),
    )


def shifted_channels(result):
    tensors = Rewrites.of(result.model).tensors.values()
    return {
        x.original: np.flatnonzero(x.offsets).tolist() for x in tensors if x.offsets is not None
    }


@pytest.mark.parametrize(
    ("proto", "options", "expected"),
    [
        (neck(), {}, {"pooled": list(range(32, 64))}),
        (neck("pads=[1,1,1,1]", 3), {}, {}),
        (neck(), {"platform": "dla"}, {}),
        (neck(gain=0.01), {}, {}),  # the outputs hardly depend on it, so it is not worth the time
        (gated(), {}, {"product": list(range(32))}),
    ],
)
def test_an_activation_is_shifted_where_that_pays_and_all_readers_can_undo_it(
    proto, options, expected
):
    x = X
    result = calibrate(proto, x, without=SEARCH, **options)
    assert shifted_channels(result) == expected
    assert_plain_qdq(result.model)
    assert_close(result.model, proto, 0.05, x=x)


def test_a_shift_cuts_the_error_and_adds_only_scalars():
    proto, x = neck(gain=8), X
    shifted = calibrate(proto, x, without=SEARCH)
    plain = calibrate(proto, x, without=(*SEARCH, pipeline.shift_activations))
    errors = [error(run(r.model, x=x)["y"], run(proto, x=x)["y"]) for r in (shifted, plain)]
    assert errors[0] < 0.9 * errors[1]
    stored, nodes = constants(shifted.model), as_proto(shifted.model).graph.node
    added = [stored.get(x.input[1]) for x in nodes if x.op_type in ("Add", "Mul")]
    assert sorted(x.size for x in added if x is not None) == [1, 1, 32]


@pytest.mark.parametrize(("common", "shifted"), [(0, True), (3, False)])
@pytest.mark.parametrize("way", [{"extra_add": True}, {"path": ShiftPath("bias")}])
def test_a_tensor_is_not_shifted_where_fp16_could_not_give_the_shift_back(way, common, shifted):
    """With weights of one sign, the offsets of all inputs add up to a huge bias."""
    values = np.maximum(normal(512, 4096), -0.1)
    evidence = Evidence(
        spec=INT8,
        constraints=Constraints(-1, **way),
        peaks=Peaks.of(values, values),
        values=values,
        samples=len(values),
        positions=1,
        weights=[normal(1, 32, 4096, 1, seed=1) + common],
        amax=None,
    )
    assert (choose_params({"x": evidence})["x"].offsets is not None) == shifted


def test_a_relu_stays_where_its_shift_is_given_up():
    layers = model(
        "(float[N,8,16] x) => (float[N,8,32] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }",
        a=weight(16, 8192),
        b=(normal(8192, 32, seed=1) + 3) / 8192,
    )
    x = normal(64, 8, 16)
    written = as_proto(calibrate(layers, x, without=SEARCH, task="tensor").model)
    assert "Relu" in {node.op_type for node in written.graph.node}
    assert error(run(written, x=x)["y"], run(layers, x=x)["y"]) < 0.02
