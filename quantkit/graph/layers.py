"""Conv, ConvTranspose, Gemm and MatMul with constant weights, seen as one kind of thing."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import (
    Editor,
    attribute,
    constant,
    constant_input,
    kind,
    name_of,
    only_reader,
    operand,
)

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
IMAGE_CHANNELS = 4  # at most
_LARGEST_STEM = 7 * 7


@dataclass(frozen=True)
class Layer:
    node: ir.Node

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def is_depthwise(self) -> bool:
        return self.in_channels == self.groups > 1

    @property
    def channel_axis(self) -> int:
        """The axis of channels, in both the input and the output."""
        return 1 if self.is_conv else -1

    @property
    def weight(self) -> np.ndarray:
        weight = constant_input(self.node, 1)
        assert weight is not None
        return weight

    @property
    def weight_axis(self) -> int:
        """The weight's axis of output channels."""
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB") else 1

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1 - self.weight_axis] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[self.weight_axis]

    @property
    def taps(self) -> int:
        """The number of positions in the kernel."""
        return math.prod(self.weight.shape[2:])

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(attribute(self.node, "strides", [1] * (self.weight.ndim - 2)))

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(attribute(self.node, "dilations", [1] * (self.weight.ndim - 2)))

    @property
    def reads_image(self) -> bool:
        return self.is_conv and self.in_channels <= IMAGE_CHANNELS

    @property
    def has_large_kernel(self) -> bool:
        """Whether it is ungrouped, with a kernel as large as a patch embedding's."""
        return self.groups == 1 and self.taps > _LARGEST_STEM

    @property
    def is_regular(self) -> bool:
        """Whether the views of this class hold. Irregular layers stay as they are."""
        node = self.node
        if constant_input(node, 1) is None or self.weight.dtype != np.float32:
            return False
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            bias = constant_input(node, 2)
            if bias is None or math.prod(bias.shape[:-1]) != 1:
                return False
        if self.is_conv:
            return node.op_type == "Conv" or self.groups == 1
        scaled = attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1
        return self.weight.ndim == 2 and not attribute(node, "transA") and not scaled

    @property
    def sees_only_its_input(self) -> bool:
        """Whether every output has all its taps on real input, so a constant maps to a constant."""
        padded = any(attribute(self.node, "pads", ()))
        padded |= self.taps > 1 and attribute(self.node, "auto_pad", "").startswith("SAME")
        return not padded and self.node.op_type != "ConvTranspose"

    @property
    def only_gathers(self) -> bool:
        """Whether each output is a copy of one input value, or zero."""
        rows = self.matrix.reshape(self.out_channels, -1)
        return bool(
            self.in_channels < self.out_channels
            and (rows.sum(axis=1) <= 1).all()
            and np.isin(rows, (0, 1)).all()
            and not self.bias.any()
        )

    def to_matrix(self, weight: np.ndarray) -> np.ndarray:
        """A weight as [group, output in the group, input in the group, kernel position]."""
        weight = weight.swapaxes(0, self.weight_axis)
        return weight.reshape(self.groups, -1, weight.shape[1], self.taps)

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        shape = self.weight.swapaxes(0, self.weight_axis).shape
        return np.ascontiguousarray(matrix.reshape(shape).swapaxes(0, self.weight_axis))

    @property
    def matrix(self) -> np.ndarray:
        return self.to_matrix(self.weight)

    @property
    def bias_place(self) -> tuple[ir.Node, int] | None:
        """The node and input that hold the bias. A MatMul's is the Add after it, if it has one."""
        if self.node.op_type != "MatMul":
            return self.node, 2
        add = only_reader(self.node.outputs[0])
        if add is not None and kind(add) == "Add":
            for index, bias in enumerate(map(constant, add.inputs)):
                if bias is not None and bias.shape == (self.out_channels,):
                    return add, index
        return None

    @property
    def bias(self) -> np.ndarray:
        bias = constant_input(*place) if (place := self.bias_place) else None
        zeros = np.zeros(self.out_channels, np.float32)
        return zeros if bias is None else zeros + bias.ravel()

    def set_weight(self, editor: Editor, weight: np.ndarray) -> None:
        editor.set_constant(self.node, 1, weight)

    def set_bias(self, editor: Editor, bias: np.ndarray) -> None:
        if place := self.bias_place:
            editor.set_constant(*place, bias)
        else:
            value = editor.initializer(f"{self.name}/bias", bias.astype(np.float32))
            editor.interpose("Add", self.node.outputs[0], value)

    def scaled(
        self,
        weight: np.ndarray,
        inputs: np.ndarray | None = None,
        outputs: np.ndarray | None = None,
    ) -> np.ndarray:
        """`weight` with its input and output channels multiplied by these factors."""
        matrix = self.to_matrix(weight)
        if inputs is not None:
            matrix = matrix * inputs.astype(np.float32).reshape(self.groups, 1, -1, 1)
        if outputs is not None:
            matrix = matrix * outputs.astype(np.float32).reshape(self.groups, -1, 1, 1)
        return self.from_matrix(matrix)

    def response(self, levels: np.ndarray) -> np.ndarray:
        """The output, without bias, for an input whose channels hold these constants."""
        summed = self.matrix.sum(axis=3, dtype=np.float64)
        return (summed @ levels.reshape(self.groups, -1, 1)).ravel()


def is_weighted(node: ir.Node) -> bool:
    """Whether `node` multiplies an activation by a constant."""
    operands = [value is not None and value.const_value is None for value in node.inputs[:2]]
    return kind(node) in WEIGHTED and sum(operands) == 1


def layer_of(node: ir.Node | None) -> Layer | None:
    """`node` as a regular layer, or None."""
    if node is not None and is_weighted(node) and Layer(node).is_regular:
        return Layer(node)
    return None
