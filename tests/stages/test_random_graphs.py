"""On random graphs: rewrites keep the function, and what is written is what was fitted."""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from quantkit import pipeline
from quantkit.check.blame.node_matching import recover
from quantkit.core.params import LayerParams, ModelParams, QuantParams
from quantkit.core.spec import INT8
from quantkit.graph.edit import Editor
from quantkit.graph.layers import Layer
from quantkit.graph.qdq.strip import dequantized
from quantkit.stages.export import quantized_model
from tests.engine.conftest import build, tactic_sources, trt  # noqa: F401
from tests.engine.tiny import error, normal, run
from tests.quantized import as_proto, assert_close, assert_plain_qdq, run_stages
from tests.stages.random_graphs import WIDTH, random_model

SEEDS = range(int(os.environ.get("QUANTKIT_TEST_GRAPHS", 40)))
X = normal(9, WIDTH, 4, 4, seed=1)


@cache
def context_of(seed):
    """Just before the search. For TensorRT-RTX, equalization may add ops after activations."""
    stages = pipeline.DEFAULT[: pipeline.DEFAULT.index(pipeline.select)]
    stages = pipeline.without(stages, pipeline.refit_activations)  # the one step that is not exact
    platform = ("tensorrt", "rtx", "dla", "rtx", "tensorrt8")[seed % 5]
    return run_stages(stages, random_model(seed), normal(8, WIDTH, 4, 4), platform=platform)


def written(context, kept):
    return quantized_model(replace(context, plan=context.plan.with_float(kept)))


def subsets(context, seed):
    """Sets of tensors to leave float. As in the search, those that share a scale go together."""
    random, groups = np.random.default_rng(seed), context.plan.groups
    return [[t for x in groups if random.random() < p for t in x] for p in (0, 0.3, 0.6)]


def wild_params(context, seed):
    """Every constraint in use, whether it would help or not."""
    random, activations, shared = np.random.default_rng(seed), dict(context.params.activations), {}
    for tensor, constraint in context.constraints.items():
        channels = context.shapes.dims[tensor][constraint.axis]
        factors, offsets = random.uniform(0.2, 1, (2, channels)).astype(np.float32)
        factors = shared.setdefault(id(constraint.group or constraint), factors)
        activations[tensor] = QuantParams(
            INT8,
            0.1,
            factors if constraint.scales else None,
            offsets if constraint.shifts else None,
            constraint.axis,
        )
    return activations


def rewritten(context, activations, kept):
    """With the weights as they were, and with Q/DQ on the activations only."""
    nodes = Editor(context.model).nodes
    layers = (Layer(nodes[name]) for name in context.plan.int8)
    exact = {
        x.name: LayerParams(
            QuantParams(INT8, np.ones_like(x.matrix[:, :, :1, :1]), codes=x.matrix), x.bias
        )
        for x in layers
    }
    model = written(replace(context, params=ModelParams(activations, exact)), kept)[0]
    for node in model.graph:
        if node.name in exact and (dequantize := node.inputs[1].producer()):
            node.replace_input_with(1, dequantize.inputs[0].producer().inputs[0])
    return model


def in_float_names(context, plan):
    """A written model's plan, with its tensors named as in the float model."""
    sites = {site for x in plan.quantizers.values() for site in x.sites}
    quantizers = {t: x for t, x in context.plan.quantizers.items() if x.sites[0] in sites}
    return replace(plan, quantizers=quantizers)


def described(context, plan):
    """The float model, with each params and rounded weight spelled out in ordinary ops."""
    proto, plan = as_proto(context.model), in_float_names(context, plan)
    reads = {read: tensor for tensor, x in plan.quantizers.items() for read in x.sites}
    originals, nodes = Editor(context.model).nodes, []

    def constant(array, axis=-1, rank=1):
        name, array = f"constant{len(proto.graph.initializer)}", np.float32(array)
        array = array.reshape(-1, *[1] * (rank - 2)) if axis == 1 else array
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def op(kind, *inputs, output=None):
        nodes.append(helper.make_node(kind, inputs, [output or f"value{len(nodes)}"]))
        return nodes[-1].output[0]

    def simulate(tensor):
        params, rank = context.params.activations[tensor], len(context.shapes.dims[tensor])
        steps, centres = (constant(x, params.axis, rank) for x in (params.steps, params.centres))
        levels = op("Round", op("Div", op("Sub", tensor, centres), steps))
        return op(
            "Add", op("Mul", op("Clip", levels, constant(-128), constant(127)), steps), centres
        )

    for node in proto.graph.node:
        for index, tensor in enumerate(node.input):
            if (node.name, index) in reads:
                node.input[index] = simulate(tensor)
        nodes.append(node)
        if node.name in plan.int8:
            layer, rounded = Layer(originals[node.name]), context.params.layers[node.name]
            result, node.output[0] = node.output[0], f"{node.name}_unbiased"
            node.input[1] = constant(layer.from_matrix(rounded.weight.dequantized()))
            change = constant(rounded.bias - layer.bias, layer.channel_axis, layer.weight.ndim)
            op("Add", node.output[0], change, output=result)
    graph = helper.make_graph(
        nodes, "g", proto.graph.input, proto.graph.output, proto.graph.initializer
    )
    return onnx.ModelProto(ir_version=9, opset_import=proto.opset_import, graph=graph)


@pytest.mark.parametrize("seed", SEEDS)
def test_before_rounding_the_rewritten_model_computes_what_the_original_did(seed):
    context = context_of(seed)
    for activations in (context.params.activations, wild_params(context, seed)):
        for kept in subsets(context, seed):
            model = dequantized(rewritten(context, activations, kept))
            assert_close(model, random_model(seed), 1e-4, x=X)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_written_model_is_plain_qdq_and_computes_what_was_fitted(seed):
    context = context_of(seed)
    for kept in subsets(context, seed):
        model, plan, *_ = written(context, kept)
        assert_plain_qdq(model)
        actual = run(model, x=X)
        for name, expected in run(described(context, plan), x=X).items():
            # In a few samples a value lies between two levels, and float error picks the other.
            assert np.median(list(map(error, actual[name], expected))) < 1e-4, (name, kept)


@pytest.mark.parametrize("seed", SEEDS)
def test_what_was_fitted_can_be_read_back_from_the_written_model(seed):
    context = context_of(seed)
    fitted, kept = context.params, subsets(context, seed)[1]
    model, plan, *_ = written(context, kept)
    quantizers, found = recover(context.model, model, context.shapes)
    expected = in_float_names(context, plan).quantizers
    assert quantizers.keys() == expected.keys()
    assert all(set(quantizers[t].sites) == set(x.sites) for t, x in expected.items())
    assert found.layers.keys() == plan.int8
    for tensor, params in found.activations.items():
        np.testing.assert_allclose(params.steps, fitted.activations[tensor].steps, rtol=1e-5)
        np.testing.assert_allclose(params.centres, fitted.activations[tensor].centres, rtol=1e-5)
    for name, layer in found.layers.items():
        np.testing.assert_allclose(
            layer.weight.dequantized(),
            fitted.layers[name].weight.dequantized(),
            rtol=1e-4,
            atol=1e-6,
        )
        np.testing.assert_allclose(layer.bias, fitted.layers[name].bias, atol=1e-4)


def test_the_random_graphs_use_every_kind_of_rewrite():
    found = [constraint for seed in SEEDS for constraint in context_of(seed).constraints.values()]
    assert any(x.path and x.path.relu for x in found)
    assert any(x.path and not x.path.relu for x in found)
    assert any(x.group and x.group.clip for x in found)
    assert any(x.unfused and x.group for x in found)
    assert any(x.unfused and x.extra_add for x in found)
    assert any(x.spans for x in found)
    assert any(x.group and len(x.group.tensors) > 4 for x in found)


@pytest.mark.parametrize("seed", range(3))
def test_tensorrt_builds_the_written_model(seed, build):  # noqa: F811
    build(as_proto(written(context_of(seed), [])[0]))
