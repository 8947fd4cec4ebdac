"""How a float model becomes a quantized one: the stages, in order.

Each stage is a function from one `Context` to the next, in `quantkit/stages/`. To leave a step
out, leave it out of the list.
"""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.scratch import release_memory
from quantkit.stages.annotate import annotate, drop_unusable, import_scales
from quantkit.stages.context import Context, Stage
from quantkit.stages.equalize import (
    equalize,
    find_constraints,
    refit_activations,
    shift_activations,
)
from quantkit.stages.estimate import estimate_speed
from quantkit.stages.export import export
from quantkit.stages.observe import drop_patches, observe, observe_importance, request_patches
from quantkit.stages.ranges import mse_ranges, percentile_ranges
from quantkit.stages.rewrite import rewrite, scale_large_norms, undo_useless_rewrites
from quantkit.stages.rounding import correct_biases, round_weights
from quantkit.stages.select import select
from quantkit.stages.validate import keep_precision, record_samples, validate, validate_quickly

DEFAULT: tuple[Stage, ...] = (
    rewrite,  # exact changes to the graph that save kernels
    annotate,  # which tensors and layers the platform can run in INT8
    request_patches,  # ask for the samples of each layer's input that rounding needs
    observe,  # run the float model once over the samples
    drop_unusable,  # a tensor that is all zero, or holds inf or NaN, stays float
    observe_importance,  # which values of each tensor the outputs depend on
    find_constraints,  # where channels can be scaled or shifted without changing the model
    mse_ranges,  # a range for each tensor that cannot be equalized
    equalize,  # a range, factors and offsets for each of the others
    shift_activations,  # so that SiLU and HardSwish use the negative codes too
    refit_activations,  # so that factors pass those before a depthwise layer
    round_weights,  # GPTQ
    correct_biases,  # take each layer's mean error out of its bias
    drop_patches,  # free their memory
    select,  # the fastest choice of quantizers within the error budget
    undo_useless_rewrites,  # if nothing is INT8
    estimate_speed,  # over the float model in FP16
    export,  # write Q/DQ
    scale_large_norms,  # so that they are safe in FP16, where they cannot stay FP32
    record_samples,  # so that `check` knows what the model was fitted to
    keep_precision,  # what loses precision in FP16 stays FP32
    validate,  # compare with the float model, on held-out samples
)

FAST: tuple[Stage, ...] = (
    *(annotate, observe, drop_unusable, percentile_ranges),
    *(estimate_speed, export, record_samples, validate_quickly),
)

# For a scale file that holds for the user's own model: nothing in it is rewritten.
RANGES: tuple[Stage, ...] = (annotate, observe, drop_unusable, mse_ranges, export, validate_quickly)

# A file's scales are taken as they are, and so are its model's weights...
IMPORT: tuple[Stage, ...] = (
    *(annotate, import_scales, observe, drop_unusable, percentile_ranges),
    *(estimate_speed, export, keep_precision, validate),
)

# ...unless there is an accuracy target to meet.
IMPORT_FOR_TARGET: tuple[Stage, ...] = (
    *(annotate, import_scales, request_patches, observe, drop_unusable, mse_ranges),
    *(round_weights, correct_biases, drop_patches, select),
    *(estimate_speed, export, record_samples, keep_precision, validate),
)


def run(stages: Sequence[Stage], context: Context) -> Context:
    context = replace(context, stages=tuple(stages))
    for stage in stages:
        context = stage(context)
        release_memory()
    return context


def without(stages: Sequence[Stage], *left_out: Stage) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage not in left_out)
