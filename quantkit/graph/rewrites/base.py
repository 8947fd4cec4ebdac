"""Applying rewrites, and what they share."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import Editor, attribute, drop_unused, kind, name_of
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.shapes import Shapes


class Rewriter(Editor):
    """An editor that knows the shapes of the model's tensors, and of new ones if it is told."""

    def __init__(self, model: ir.Model, shapes: Shapes, kept: Collection[str]) -> None:
        super().__init__(model)
        self.shapes, self._kept = replace(shapes, dims=dict(shapes.dims)), kept

    @property
    def has_fixed_sizes(self) -> bool:
        """Whether the model's inputs leave only the batch free."""
        sides = (side for x in self.graph.inputs for side in (x.shape or [0, None])[1:])
        return all(isinstance(side, int) for side in sides)

    def conv(self, node: ir.Node | None) -> Layer | None:
        """`node` as a layer, if it is an ungrouped convolution that may be changed."""
        layer = layer_of(node) if kind(node) == "Conv" else None
        if layer is None or layer.node.graph is not self.graph or layer.groups > 1:
            return None
        return None if layer.name in self._kept else layer

    def set_channels(self, value: ir.Value, count: int, like: ir.Value | None = None) -> None:
        """Note a feature map's new number of channels. A new one has the sides of `like`."""
        if shape := self.shapes.of(like or value):
            self.shapes.dims[name_of(value)], value.shape = (shape[0], int(count), *shape[2:]), None

    def derive(
        self,
        layer: Layer,
        source: ir.Value,
        weight: np.ndarray,
        bias: np.ndarray,
        **changes: object,
    ) -> ir.Value:
        """A new convolution of `source`, with the attributes of `layer` but for `changes`."""
        attributes = {**layer.node.attributes, "kernel_shape": weight.shape[2:], **changes}
        arrays = (np.ascontiguousarray(x, np.float32) for x in (weight, bias))
        result = self.op("Conv", source, *arrays, **attributes)
        self.name_as_part(layer)
        return result

    def name_as_part(self, layer: Layer) -> None:
        """Name the last new node after the layer whose work it does."""
        self.added[-1].name = self.fresh(f"{original_name(layer.name)}/part")

    def split(self, value: ir.Value, counts: list[int]) -> Sequence[ir.Value]:
        """A feature map in parts, with these numbers of channels."""
        self.op("Split", value, counts, axis=1)
        node = self.added[-1]
        node.resize_outputs(len(counts))
        for part in node.outputs[1:]:
            part.name = self.fresh(f"{node.name}_output")
            self.values[part.name] = part
        return node.outputs


Rewrite = Callable[[Rewriter, ir.Node], bool]  # returns whether it changed the graph


def apply_rewrites(
    model: ir.Model, shapes: Shapes, rewrites: Sequence[Rewrite], kept: Collection[str] = ()
) -> list[str]:
    """Change `model` in place, and name the rewrites that applied. `kept` layers stay whole."""
    rewriter, applied = Rewriter(model, shapes, kept), []
    for rewrite in rewrites:
        if sum(rewrite(rewriter, node) for node in list(model.graph)):
            applied.append(rewrite.__name__)
            drop_unused(model)
    return applied


def original_name(name: str) -> str:
    """The name of the user's layer that a rewritten one is a part of."""
    return re.sub(r"/part(_\d+)?$", "", name)


def is_channel_concat(node: ir.Node | None, shapes: Shapes) -> bool:
    if node is None or kind(node) != "Concat" or name_of(node.outputs[0]) not in shapes.dims:
        return False
    return bool(attribute(node, "axis") % len(shapes.of(node.outputs[0])) == 1)


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
