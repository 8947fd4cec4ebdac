"""Reading an engine's layers back onto the kernels that were predicted."""

import re
from dataclasses import replace

import pytest

import quantkit as qk
from quantkit.engine.inspect.dumps import Layer, Tensor
from quantkit.graph.io import save_model
from quantkit.platforms.base import RTX
from quantkit.search.attribution import kernel_times, without_overhead
from tests.tune import recorded
from tests.tune.plans import plan


def test_the_profilers_overhead_comes_off_each_layer_alike():
    times = without_overhead({"long": 0.105, "short": 0.015, "view": 0}, 0.11)
    assert times == pytest.approx({"long": 0.1, "short": 0.01, "view": 0})
    assert without_overhead({"a": 1, "b": 3}, 8) == pytest.approx({"a": 2, "b": 6})


def charged(chosen, layers, name):
    """The kernels that get the time of the layer `name`."""
    written, weights = chosen.finished().model, [1] * len(chosen.kernels)
    times = kernel_times(chosen.blocks, weights, written, layers, {name: 1})
    assert sum(times) == pytest.approx(1)
    return {(x.name, x.kind) for x, ms in zip(chosen.kernels, times, strict=True) if ms}


@pytest.mark.parametrize(
    ("label", "ending", "kernels"),
    [
        ("fp16", "Input Tensor 0 to make_stem_in", {("x", "reformat")}),
        ("fp16", "PWN(make_deep_gate), make_deep)", {("make_deep", "pointwise")}),
        ("fp16", "left copy", {("left", "copy"), ("right", "copy")}),
        ("int8", "make_narrow + make_inverted", {("make_narrow", "conv")}),
        ("int8", "make_neck_enlarged_clone_0 copy", {("enlarged", "copy")}),
        ("int8", "_clone_2_clone_1 copy", {("left", "copy"), ("right", "copy")}),
        ("mixed", "stem/QuantizeLinear", {("stem", "reformat")}),
        ("mixed", "Input Tensor 0 to make_y", {("head", "reformat")}),
        ("mixed", "Output Tensor 0 to make_y", {("make_y", "conv")}),  # it was not predicted
    ],
)
def test_the_fused_cloned_and_reformat_layers_of_8_5_find_their_kernels(label, ending, kernels):
    layers = recorded.engine(label)[1]
    name = next(x.name for x in layers if x.name.endswith(ending))
    assert charged(plan(label), layers, name) == kernels


def test_a_layer_of_myelin_gets_what_no_other_layer_names():
    stem = Layer("make_stem_in + PWN(PWN(make_stem_gate), make_stem)", "CaskConvolution")
    rest = Layer("{ForeignNode[make_down_in...make_y]}", "Myelin")
    chosen = plan("fp16")
    every = {(x.name, x.kind) for x in chosen.kernels}
    named = {("make_stem_in", "conv"), ("make_stem", "pointwise")}
    assert charged(chosen, [stem, rest], stem.name) == named
    assert charged(chosen, [stem, rest], rest.name) == every - named


def test_the_layers_of_tensorrt_rtx_find_their_kernels(trt, tmp_path, capfd):
    if not trt.portable:
        pytest.skip("only TensorRT-RTX lists its layers as it builds")
    chosen = replace(plan("mixed"), context=replace(plan("mixed").context, platform=RTX))
    save_model(chosen.finished().model, model := tmp_path / "m.onnx")
    qk.build_engine(model, tmp_path / "m.engine", options=qk.BuildOptions(verbose=True))
    listed = r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?)Outputs: (.*)"
    layers = [
        Layer(name, kind, *map(tensors, ends), "", re.findall(r"ONNX Layer: (.*?)]", ends[1]))
        for name, kind, *ends in re.findall(listed, capfd.readouterr().err, re.MULTILINE)
    ]
    for node, kind in (("make_inner_in", "conv"), ("make_deep_in", "depthwise")):
        layer = next(x for x in layers if node in x.onnx_nodes and x.type != "kgen")
        assert (node, kind) in charged(chosen, layers, layer.name)
    assert all(len(charged(chosen, layers, x.name)) <= 4 for x in layers[::4])


def tensors(text):
    return tuple(map(Tensor, re.findall(r"Name: ([^,]*), Dim", text)))


@pytest.mark.parametrize("ms", [300, 11])
def test_a_change_in_myelin_s_time_goes_to_the_kernels_that_are_new(ms):
    chosen, layer = plan("fp16"), Layer("{ForeignNode[make_stem_in...make_y]}", "Myelin")
    count, written = len(chosen.kernels), chosen.context.model
    weights, known = [1.0] * count, range(1, count)
    found = kernel_times(chosen.blocks, weights, written, [layer], {layer.name: ms}, known)
    if ms > count:
        assert found == pytest.approx([ms - count + 1] + [1] * (count - 1))
    else:  # the known kernels alone would take longer
        assert found == pytest.approx([ms / count] * count)
