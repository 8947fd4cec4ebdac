"""Calibrating a small model, and reading the result with nothing but ONNX and numpy."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

import quantkit as qk
from quantkit import pipeline
from quantkit.api.calibrate import open_context, stages_for, summarize
from quantkit.stages.select import measure_sensitivity
from tests.engine.tiny import error, model, normal, run, saved

SEARCH = (pipeline.select, pipeline.undo_useless_rewrites)
# Every sensitivity is measured, and every layer stays quantized.
MEASURING = pipeline.without(
    [measure_sensitivity if x is pipeline.select else x for x in pipeline.DEFAULT], *SEARCH
)
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def weight(*shape, seed=0):
    """Of a size that keeps activations near 1."""
    inputs = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return normal(*shape, scale=inputs**-0.5, seed=seed)


def classifier(spike=False):
    """With `spike`, no range suits the last layer: a row that is later dropped is huge."""
    return model(
        """(float[N,16] x) => (float[N,16] y) {
            u = Unsqueeze(x, one)  rows = Mul(u, gains)  h = MatMul(rows, w)  t = Softsign(h)
            wide = Div(t, shrink)  logits = MatMul(wide, v)  y = Gather<axis=1>(logits, zero)
        }""",
        w=weight(16, 16),
        v=weight(16, 16, seed=1),
        gains=np.float32([[0.5], [1]]),
        shrink=np.float32([[0.05], [1e-6 if spike else 0.1]]),
        one=np.array([1]),
        zero=np.array(0),
    )


def sensitive():
    """Twelve layers. The input of `touchy` has a huge constant at one position, later removed."""
    spike = np.zeros((1, 16, 4, 4), np.float32)
    spike[..., 0, 0] = 300 * normal(16)
    touchy = weight(16, 16, 1, 1)
    lines = " ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, w)" for i in range(11))
    return model(
        f"""(float[N,16,4,4] x) => (float[N,16,4,4] t11) {{
            spiked = Add(x, spike)  touchy = Conv(spiked, v)  t0 = Sub(touchy, trace)  {lines}
        }}""",
        spike=spike,
        v=touchy,
        trace=np.einsum("oc,nchw->nohw", touchy[:, :, 0, 0], spike),
        w=weight(16, 16, 3, 3),
    )


def run_stages(stages, proto, samples, calibrator=None, labels=None, **options):
    """The context after these stages."""
    options = qk.CalibrationOptions(device="cpu", **options)
    with tempfile.TemporaryDirectory() as folder:
        path = saved(proto, Path(folder, "model.onnx"))
        return pipeline.run(stages, open_context(path, samples, calibrator, options, labels))


def calibrate(proto, samples, calibrator=None, labels=None, without=(), **options):
    """What `qk.calibrate` gives, less the stages in `without`."""
    stages = pipeline.without(stages_for(calibrator, qk.CalibrationOptions(**options)), *without)
    return summarize(run_stages(stages, proto, samples, calibrator, labels, **options))


def maxima(proto, samples):
    """The ranges that min-max calibration gives to the tensors that it quantizes."""
    return ranges(calibrate(proto, samples, qk.MinMaxCalibrator(), fast=True).model)


def as_proto(written):
    return ir.to_proto(written) if isinstance(written, ir.Model) else written


def content(result):
    return as_proto(result.model).SerializeToString()


def constants(written):
    return {x.name: numpy_helper.to_array(x) for x in as_proto(written).graph.initializer}


def ranges(written):
    """Each quantized activation, with 127 times its scale."""
    stored = constants(written)
    return {
        node.input[0]: 127 * stored[node.input[1]].item()
        for node in as_proto(written).graph.node
        if node.op_type == "QuantizeLinear" and node.input[0] not in stored
    }


def int8_layers(written):
    nodes = as_proto(written).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return {x.name for x in nodes if x.op_type in WEIGHTED and dequantized >= set(x.input[:2])}


def reasons(result):
    return {layer.name: layer.reason for layer in result.plan.layers if layer.reason}


def tensors(proto, names, **feed):
    """Inner tensors of a model, from plain ONNX Runtime."""
    opened = onnx.ModelProto()
    opened.CopyFrom(proto)
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return run(opened, **feed)


def assert_plain_qdq(written):
    """Valid ONNX, with int8, zero points of 0, positive scales, and one scale an activation."""
    proto = as_proto(written)
    onnx.checker.check_model(proto, full_check=True)
    stored = constants(proto)
    quantizers = [node for node in proto.graph.node if node.op_type == "QuantizeLinear"]
    for source, scale, zero in (node.input for node in quantizers):
        assert stored[zero].dtype == np.int8 and not stored[zero].any()
        assert (stored[scale] > 0).all() and np.isfinite(stored[scale]).all()
        assert stored[scale].ndim == (source in stored)
    activations = [node.input[0] for node in quantizers if node.input[0] not in stored]
    assert len(activations) == len(set(activations))


def assert_close(written, original, limit, **feed):
    expected, actual = run(original, **feed), run(written, **feed)
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        assert np.array_equal(actual[name], wanted) or error(actual[name], wanted) < limit, name


def assert_quantizes(proto, feed, int8=None, samples=None, **options):
    """The result is plain Q/DQ, has these INT8 layers, and is as close as INT8 allows."""
    result = calibrate(proto, feed if samples is None else samples, **options)
    assert_plain_qdq(result.model)
    assert int8_layers(result.model) == result.plan.int8
    if int8 is not None:
        assert result.plan.int8 == {f"make_{name}" for name in int8.split()}
    assert_close(result.model, proto, 0.06, **feed)
    return result
