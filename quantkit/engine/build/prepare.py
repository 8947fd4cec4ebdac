"""A model as one TensorRT's parser needs it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass

from quantkit.engine.dialect import Dialect
from quantkit.engine.shapes import ShapeProfile
from quantkit.graph.edit import constant_of
from quantkit.graph.fp16.convert import is_fp16, to_fp16
from quantkit.graph.fp16.fp32_nodes import QDQ, staying_fp32
from quantkit.graph.fp16.to_fp32 import to_fp32
from quantkit.graph.passes.canonicalize import standardize
from quantkit.graph.qdq.writer import state_kernel_shapes
from quantkit.graph.walk import all_nodes
from quantkit.platforms.base import TENSORRT8
from quantkit.platforms.workarounds.bounded_masks import bound_masks
from quantkit.platforms.workarounds.bounded_norms import bound_norms
from quantkit.platforms.workarounds.spell_out import axes_as_attributes, spell_out


@dataclass(frozen=True)
class BuildRequest:
    """What to build: a model, which the build may change, and the precisions of its nodes."""

    model: ir.Model
    name: str
    precision: str
    fp32_nodes: Collection[str] | None = None  # None: no values were observed
    ranges: Mapping[str, float] | None = None  # for implicit INT8
    float_nodes: Collection[str] = ()  # what implicit INT8 must leave float
    profiles: Sequence[ShapeProfile] = ()  # by default, from the options alone


def readable_model(
    request: BuildRequest, dialect: Dialect, supports: Callable[[str], bool]
) -> tuple[ir.Model, set[ir.Node]]:
    """The model, and its nodes that stay FP32. `supports` says whether the parser has an op."""
    model = request.model
    if model.functions:
        InlinePass()(model)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    model.graph.sort()
    standardize(model)
    if not dialect.reads_fp16_scales and _has_fp16_scales(model):
        to_fp32(model)  # the builder's FP16 flag brings the speed back
    mixed = request.precision != "fp32"
    masking = bound_masks(model) if mixed and not dialect.obeys_all_constraints else set()
    fp32 = staying_fp32(model, request.fp32_nodes) - masking if mixed else set()
    if mixed and not dialect.weakly_typed and not is_fp16(model):
        model = to_fp16(model, request.fp32_nodes)
    state_kernel_shapes(model)
    if not dialect.obeys_all_constraints:
        bound_norms(model, fp32)
        known = set(model.graph)
        for workaround in TENSORRT8.workarounds:
            workaround(model)
        fp32 |= {x for x in set(model.graph) - known if fp32 & set(x.predecessors())}
    spell_out(model, supports, fp32)
    if not dialect.reads_axes_inputs:
        axes_as_attributes(model)
    return model, fp32


def _has_fp16_scales(model: ir.Model) -> bool:
    scales = (constant_of(node.inputs[1]) for node in all_nodes(model) if node.op_type in QDQ)
    return any(scale is not None and scale.dtype == "float16" for scale in scales)
