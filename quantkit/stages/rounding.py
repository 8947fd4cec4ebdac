"""Stages that quantize each layer's weight, and correct its bias."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.algorithms.bias_correction import mean_error
from quantkit.algorithms.gptq import gptq
from quantkit.algorithms.weight_scales import round_to_nearest
from quantkit.core.params import LayerParams, ModelParams, QuantParams
from quantkit.graph.edit import Editor, name_of
from quantkit.graph.layers import Layer
from quantkit.graph.size import is_large
from quantkit.observe.device import array_library
from quantkit.observe.patches import patch_of, rows_needed
from quantkit.parallel import map_numeric
from quantkit.scratch import on_disk
from quantkit.stages.context import Context

# Weights. Rounding launches ten thousand kernels for a layer of any size, which takes as long as
# a few cores need for this many.
_WORTH_A_GPU = 1 << 25
_NOTABLE = 0.25  # of the multiply-adds

# From a layer, its input's parameters and patches of its input, if there are usable ones.
_Update = Callable[[Layer, QuantParams, np.ndarray | None], LayerParams]


def round_weights(context: Context) -> Context:
    def update(layer: Layer, inputs: QuantParams, patches: np.ndarray | None) -> LayerParams:
        return _rounded(context, layer, inputs, patches)

    rounded = _for_each_layer(context, update, "Rounding weights")
    return replace(rounded, notes=[*context.notes, *_too_few_rows(context)])


def correct_biases(context: Context) -> Context:
    """A layer that has not been rounded yet is rounded to nearest."""

    def update(layer: Layer, inputs: QuantParams, patches: np.ndarray | None) -> LayerParams:
        params = context.params.layers.get(layer.name) or _rounded(context, layer, inputs, None)
        if patches is None:
            return params
        error = mean_error(layer.matrix, params.weight.dequantized(), inputs, patches)
        return replace(params, bias=(layer.bias + error).astype(np.float32))

    return _for_each_layer(context, update, "Correcting biases")


def _rounded(
    context: Context, layer: Layer, inputs: QuantParams, patches: np.ndarray | None
) -> LayerParams:
    """The weight is rounded as the engine will see it: multiplied by its input's factors."""
    factors = np.ones(layer.in_channels, np.float32) if inputs.factors is None else inputs.factors
    by_group, spec = factors.reshape(layer.groups, 1, -1, 1), context.platform.weights
    if patches is None:
        weight = round_to_nearest(layer.matrix * by_group, spec)
    else:
        centred = patches - patches.mean(axis=0)
        centred /= factors
        xp = array_library(context.device) if layer.weight.size >= _WORTH_A_GPU else np
        weight = gptq(layer.matrix * by_group, centred, spec, xp=xp)
    return LayerParams(replace(weight, factors=1 / by_group), layer.bias)


def _too_few_rows(context: Context) -> list[str]:
    """A note, if much of the model was rounded with more inputs than rows of them to go by."""
    nodes = Editor(context.model).nodes
    short = []
    planned = [x for x in context.plan.layers if x.weight]
    for each in planned:
        layer = Layer(nodes[each.name])
        rows = sum(map(len, context.statistics.patches.get(patch_of(layer), [])))
        if 0 < rows < rows_needed(layer):
            short.append(each)
    if sum(x.macs for x in short) <= _NOTABLE * sum(x.macs for x in planned):
        return []
    return [
        f"The samples gave {len(short)} of the layers fewer rows than they have inputs. More "
        "samples would round their weights better."
    ]


def _for_each_layer(context: Context, update: _Update, title: str) -> Context:
    nodes = Editor(context.model).nodes
    layers = [Layer(nodes[layer.name]) for layer in context.plan.layers if layer.weight]
    large = is_large(context.model)
    layers.sort(key=lambda layer: -layer.weight.size)

    def work(layer: Layer) -> tuple[str, LayerParams]:
        (patches,) = context.statistics.patches.get(patch_of(layer), [np.zeros(0)])
        # A ConvTranspose's kernel positions write to different outputs, so patches say nothing.
        usable = len(patches) > 1 and layer.node.op_type != "ConvTranspose"
        inputs = context.params.activations[name_of(layer.input)]
        params = update(layer, inputs, patches if usable else None)
        if large and (codes := params.weight.codes) is not None:
            params = replace(params, weight=replace(params.weight, codes=on_disk(codes)))
        return layer.name, params

    updated = dict(map_numeric(work, layers, title))
    return replace(context, params=context.params | ModelParams(layers=updated))
