"""Attention's two products are quantized where TensorRT fuses them, and only there."""

import re

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import quantkit as qk
from calibrators.methods.mse import MSECalibrator
from calibrators.statistics import TensorStatistics
from quantkit.algorithms.probabilities import ProbabilityCalibrator
from quantkit.core.plan import BY_USER
from quantkit.graph.passes.canonicalize import canonicalize
from tests.engine.conftest import build, tactic_sources, trt  # noqa: F401
from tests.engine.tiny import error, model, normal, run, saved
from tests.quantized import SEARCH, as_proto, assert_close, calibrate, int8_layers, reasons
from tests.transformer import FUSED, block, sequences

PRODUCTS = {"make_s", "make_mixed"}


def quantized(proto, tokens=64, **options):
    return calibrate(proto, {"x": sequences(8, tokens)}, without=SEARCH, **options)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("form", FUSED)
def test_tensorrt_makes_one_quantized_kernel_of_each_form(form, precision, build, trt, capfd):  # noqa: F811
    result = quantized(block(form), precision=precision)
    assert result.plan.quantized_share == 1
    assert_close(result.model, block(form), 0.06, x=sequences(4, seed=1))
    if not trt.portable:
        pytest.skip("only TensorRT-RTX's list of layers is known")
    build(as_proto(result.model), compute_capabilities="8.9", verbose=True)
    (inputs,) = re.findall(r"^Name: \S*_mha_(.*?)Outputs", capfd.readouterr().err, re.MULTILINE)
    assert inputs.lower().count(f"datatype: {precision}") == 3


@pytest.mark.parametrize(
    ("shape", "options", "why"),
    [
        ({"head": 128}, {}, "head size"),
        ({"tokens": 520}, {}, "number of tokens"),
        ({"tokens": 16}, {"precision": "fp8"}, "number of tokens"),
        ({}, {"precision": "int4"}, "no weights"),
        ({}, {"keep_float": "make_out"}, "before a float layer"),
        ({}, {"keep_float": "Softmax"}, BY_USER),
        ({}, {"platform": "tensorrt8"}, "two activations"),
        ({"form": "capped scores"}, {}, "two activations"),
    ],
)
def test_attention_that_would_not_be_fused_stays_float(shape, options, why):
    result = quantized(block(**shape), shape.get("tokens", 64), fast=True, **options)
    assert all(why in reasons(result)[name] for name in PRODUCTS)
    assert not PRODUCTS & int8_layers(result.model)


def test_fp8_takes_the_heads_and_lengths_that_int8_does_not():
    result = quantized(block(head=128, tokens=520), 520, fast=True, precision="fp8")
    assert int8_layers(result.model) >= PRODUCTS


def test_attention_alone_can_be_fp8():
    layers = ["make_[qkv]0", "make_out", "make_up", "make_down"]
    result = quantized(block(), fast=True, precision="fp8", keep_float=layers)
    assert result.plan.quantized == PRODUCTS and result.passed


def test_the_longest_sample_decides(tmp_path):
    proto = block()
    for value in (proto.graph.input[0], proto.graph.output[0]):
        value.type.tensor_type.shape.dim[1].dim_param = "tokens"
    for index, tokens in enumerate((64, 64, 520)):
        np.savez(tmp_path / f"{index}.npz", x=sequences(1, tokens, seed=index))
    assert "number of tokens" in reasons(calibrate(proto, tmp_path, fast=True))["make_s"]


@pytest.mark.parametrize("agreement", [0.9, 0.9999])
def test_the_search_never_leaves_attention_half_quantized(agreement):
    wide, samples = block(width=512, head=64), {"x": sequences(8, width=512)}
    found = int8_layers(calibrate(wide, samples, min_agreement=agreement, batch=256).model)
    assert found >= {*PRODUCTS, "make_out"} or (agreement > 0.9 and not found & PRODUCTS)


def test_a_narrow_transformer_is_faster_in_fp16():
    """As ViT-Tiny is: GELU, for which an Erf stands here, does not fuse into an INT8 product."""
    narrow = block()
    next(node for node in narrow.graph.node if node.op_type == "Relu").op_type = "Erf"
    assert not calibrate(narrow, {"x": sequences(8)}, batch=256).plan.quantized


def test_an_import_leaves_attention_float(tmp_path):
    samples = {"x": sequences(8)}
    options = qk.CalibrationOptions(fast=True, every_tensor=True)
    first = qk.calibrate(saved(block(), tmp_path / "float.onnx"), samples, options=options)
    first.save_scales(tmp_path / "scales.json")
    imported = calibrate(block(), None, qk.ScaleFileCalibrator(tmp_path / "scales.json"))
    assert len(imported.plan.int8) == 6 and not PRODUCTS & imported.plan.int8


def test_blame_ranks_attention_too(tmp_path):
    written = quantized(block()).save(tmp_path / "int8.onnx")
    report = qk.check(saved(block(), tmp_path / "float.onnx"), written, {"x": sequences(4, seed=1)})
    assert {name for x in report.blamed().blame.costs for name in x.layers} >= PRODUCTS


def test_the_range_of_probabilities_suits_their_product_with_the_values():
    scores = np.exp(normal(2000, 400, scale=1.5))
    probabilities, values = scores / scores.sum(axis=1, keepdims=True), normal(400, 32) + 0.5
    statistics = TensorStatistics.of(probabilities)

    def loss(calibrator):
        step = calibrator.amax(statistics) / 127
        rounded = np.minimum(np.rint(probabilities / step), 127) * step
        return error(rounded @ values, probabilities @ values)

    assert loss(ProbabilityCalibrator(keys=400)) < 0.8 * loss(MSECalibrator())


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("mask", ["", "bool", "float", "causal"])
def test_the_attention_op_becomes_products_that_compute_the_same(mask, joined, shared):
    heads = {"q": 4, "k": 4 // shared, "v": 4 // shared}
    feed = {
        name: normal(*((2, 6, count * 8) if joined else (2, count, 6, 8)), seed=ord(name))
        for name, count in heads.items()
    }
    attributes = f"is_causal={int(mask == 'causal')}" + ", scale=0.2" * (mask == "float")
    attributes += f", q_num_heads=4, kv_num_heads={heads['k']}" * joined
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
    masks = {"bool": {"m": np.tri(6, k=2, dtype=bool)}, "float": {"m": normal(6, 6)}}.get(mask, {})
    proto = model(
        f"""({inputs}) => (float{list(feed["q"].shape)} y) {{
            y = Attention<{attributes}>({", ".join([*feed, *masks])})
        }}""",
        23,
        **masks,
    )
    spelled = canonicalize(ir.from_proto(proto), "it")
    assert [node.op_type for node in spelled.graph].count("MatMul") == 2
    assert error(run(spelled, **feed)["y"], ReferenceEvaluator(proto).run(None, feed)[0]) < 1e-5
