"""The kernels that a plan becomes: each block's own, and those that change a tensor's type."""

import math
from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from quantkit.core.plan import QuantPlan
from quantkit.graph.attention import Attention, attentions
from quantkit.graph.edit import attribute, data_readers, kind, name_of, only_reader, operand
from quantkit.graph.layers import Layer, layer_of
from quantkit.graph.shapes import Shapes
from quantkit.graph.work import is_heavy, macs
from quantkit.platforms.cost import Kernel
from quantkit.platforms.fusion import Block, FusionRules, blocks, fits_depthwise, is_pointwise
from quantkit.platforms.regions import LIFTING, moves_values

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Expand")
_SELECTING = (*_VIEWS, "Transpose", "Split", "Slice", "Gather")
_STREAMING = ("Resize", "GlobalAveragePool", "ReduceMean")  # as fast as a pointwise kernel
_INT8, _FP16, _FP32 = 1, 2, 4  # bytes
_VECTOR = 32  # channels that INT8 feature maps store together


class KernelModel:
    """Predicts the kernels of `plan`, or of any part of it.

    `active` names the tensors that are quantized. The rest of the plan is then in FP16.
    """

    def __init__(
        self, model: ir.Model, shapes: Shapes, plan: QuantPlan, rules: FusionRules
    ) -> None:
        self._shapes, self._plan, self._rules, self._int8 = shapes, plan, rules, plan.quantized
        # With only weights quantized, the kernels are those of FP16.
        self._weights_only = {
            x.name: x.weight.spec for x in plan.layers if x.weight and x.weight.spec.block
        }
        fused = list(attentions(model, shapes)) if rules.fuses_attention else []
        self.blocks = blocks(model, shapes, () if self._weights_only else plan.quantizers, fused)
        self._attended = {value for attention in fused for value in _sources(attention)}
        self._block_of: dict[ir.Node | None, Block] = {
            node: block for block in self.blocks for node in block.nodes
        }

    def deciding(self, block: Block) -> list[str]:
        """The quantized tensors on which the kernels of `block` depend."""
        names = [self._read_through(block, value) for value in block.inputs]
        names += [self._quantizer_of(value) for value in block.outputs]
        return [name for name in dict.fromkeys(names) if name]

    def kernels(self, block: Block, active: Container[str]) -> list[Kernel]:
        if not self._weights_only:
            return self._kernels(block, active)
        own, spec = self._kernels(block, ()), self._weights_only.get(name_of(block.lead))
        if spec is None or name_of(block.lead.inputs[0]) not in active:
            return own
        share = (spec.limits.bits / 8 + _FP16 / spec.block) / _FP16
        return [kernel._replace(weights=kernel.weights * share) for kernel in own]

    def _kernels(self, block: Block, active: Container[str]) -> list[Kernel]:
        if block.attention:
            return list(self._attention(block.attention, active))
        values = [x for x in block.inputs if self._shapes.is_float(x)]
        read = {x: self._read_through(block, x) in active for x in values}
        stored = [self._quantizer_of(x) in active and self._only_int8(x) for x in block.outputs]
        if layer := layer_of(block.lead):
            int8 = layer.name in self._int8 and read.get(layer.input, False)
            int8 = int8 and (all(stored) or not self._rules.quantizes_results)
            direct = int8 and all(stored) and self._may_store(block, layer, read)
            int8 = direct if layer.is_depthwise and self._writes_int8(layer) else int8
            own = [*self._layer(block, layer, int8, direct), *self._bias(block, int8, any(stored))]
        else:
            direct = int8 = all(stored) and all(read.values()) and bool(read)
            own = list(self._plain(block, values, int8))
        return [*self._before(block, read, int8, direct), *own, *self._after(block, active, direct)]

    def _may_store(self, block: Block, layer: Layer, read: dict[ir.Value, bool]) -> bool:
        """Whether a quantized layer can do the Q after it, given which inputs are quantized."""
        if layer.is_depthwise and not self._rules.quantizes_results:
            return self._writes_int8(layer) and not block.skip and fits_depthwise(block.activation)
        return self._is_wide(layer) or (all(read.values()) and self._writes_int8(layer))

    def _is_wide(self, layer: Layer) -> bool:
        width = min(layer.in_channels, layer.out_channels)
        return not layer.is_conv and width >= self._rules.fused_matmul_width

    def _bias(self, block: Block, int8: bool, stored: bool) -> Iterator[Kernel]:
        """Before attention, a quantized layer's bias is a second kernel, unless a Q's does it."""
        result = block.nodes[-1].outputs[0]
        apart = int8 and not stored and not self._is_wide(Layer(block.lead))
        if apart and result in self._attended:
            yield Kernel(name_of(result), "reformat", 2 * _FP16 * self._shapes.size(result))

    def _attention(self, attention: Attention, active: Container[str]) -> Iterator[Kernel]:
        """One kernel, which also does a Q on its result, and never stores the probabilities."""
        size, (first, second) = self._shapes.size, attention.products
        queries, keys, probabilities, values = attention.operands
        int8 = first.name in self._int8 and name_of(queries) in active
        stored = self._quantizer_of(second.outputs[0]) in active
        traffic = sum(map(size, (queries, keys, values))) * (_INT8 if int8 else _FP16)
        traffic += size(second.outputs[0]) * (_INT8 if stored else _FP16)
        work = macs(first, self._shapes) + macs(second, self._shapes)
        yield Kernel(name_of(first), "matmul", traffic, work, int8)
        if int8 and not stored and self._plan.quantizers[name_of(queries)].spec.is_integer:
            apart = 2 * size(probabilities) * (_FP32 + _INT8)  # then it is not fused
            yield Kernel(name_of(probabilities), "other", apart)
            yield Kernel(name_of(second), "matmul", size(second.outputs[0]) * _FP16)

    def _layer(self, block: Block, layer: Layer, int8: bool, direct: bool) -> Iterator[Kernel]:
        result, family = block.nodes[-1].outputs[0], _family(layer)
        apart = self._is_activated_apart(block, layer, int8, direct)
        stores = direct and not apart
        written = _FP16 if not int8 else _INT8 if stores else self._float_width(layer, result)
        read = self._padded(layer.input, int8) * (_INT8 if int8 else _FP16)
        if int8 and _is_slow_stem(layer):
            read = self._shapes.size(layer.input) / layer.in_channels * _VECTOR
            yield Kernel(name_of(layer.input), "reformat", read)
        traffic = read + self._padded(result, written == _INT8) * written * (2 if block.skip else 1)
        work = macs(layer.node, self._shapes) * _waste(layer, int8)
        depth = max(layer.in_channels / layer.groups, _patch_tile(layer, int8)) * layer.taps
        weights, size = layer.weight.size * (_INT8 if int8 else _FP16), self._shapes.size(result)
        activations = size * (block.activated and not apart)
        yield Kernel(layer.name, family, traffic, work, int8, depth, weights, activations)
        if self._changes_layout(layer, result, int8, direct):
            yield Kernel(name_of(result), "reformat", size * (written + _FP16))
            written = _FP16
        if apart:
            yield Kernel(name_of(block.nodes[-1]), "pointwise", size * (written + _FP16))

    def _changes_layout(self, layer: Layer, result: ir.Value, int8: bool, direct: bool) -> bool:
        """FP16 convolutions store channels last, and INT8 ones write floats with channels first."""
        if not self._writes_int8(layer) or direct or result.is_graph_output():
            return False
        flattened = all(kind(node) == "Reshape" for node in data_readers(result))
        if flattened and math.prod(self._shapes.of(result)[2:]) > 1:
            return not int8
        return int8

    def _float_width(self, layer: Layer, result: ir.Value) -> int:
        """The bytes for each value that a quantized layer writes, if not in INT8."""
        if not self._writes_int8(layer):
            return _FP32 if layer.is_conv else self._rules.matmul_output
        reshaped = any(kind(node) in _SELECTING for node in result.consumers())
        return _FP32 if reshaped or result.is_graph_output() else _FP16

    def _is_activated_apart(self, block: Block, layer: Layer, int8: bool, direct: bool) -> bool:
        """Whether the layer's activation, or a matrix product's residual, is a second kernel."""
        if not int8:
            return block.activated and layer.is_conv and layer.in_channels // layer.groups <= 4
        if self._is_wide(layer):
            return False
        if direct:
            narrow = max(layer.in_channels, layer.out_channels) <= _VECTOR // 2
            return block.activated and narrow and _family(layer) == "conv"
        if self._writes_int8(layer):
            return block.activated
        return block.activated or block.skip is not None or layer.is_conv

    def _plain(self, block: Block, inputs: list[ir.Value], int8: bool) -> Iterator[Kernel]:
        node, size, width = block.lead, self._shapes.size, _INT8 if int8 else _FP16
        name, results = name_of(node), sum(map(size, block.outputs))
        if self._is_view(node):
            return
        if kind(node) == "Concat":
            copied = (x for x in inputs if not self._is_written_in_place(x, node, int8))
            yield from (Kernel(name_of(x), "copy", 2 * size(x) * width) for x in copied)
        elif kind(node) in ("Split", "Slice"):
            copied = (x for x in block.outputs if not self._is_read_in_place(x, node, int8))
            yield from (Kernel(name_of(x), "copy", 2 * size(x) * width) for x in copied)
        else:
            traffic = (sum(map(size, inputs)) + results) * width
            if is_heavy(node):
                yield Kernel(name, "matmul", traffic, macs(node, self._shapes))
            else:
                family = "shuffle" if moves_values(node) else "other"
                streams = is_pointwise(node) or kind(node) in _STREAMING
                yield Kernel(name, "pointwise" if streams else family, traffic)

    def _before(
        self, block: Block, read: dict[ir.Value, bool], int8: bool, direct: bool
    ) -> Iterator[Kernel]:
        """Conversions of the model's inputs, and of INT8 tensors that are read as floats.

        A convolution reads its skip input in the type that it writes.
        """
        float_skip = block.skip if self._rules.conv_writes_int8 and not direct else None
        for value, quantized in read.items():
            size = self._shapes.size(value)
            if value.producer() is None:
                yield Kernel(name_of(value), "reformat", size * (_FP32 + (1 if int8 else _FP16)))
            elif quantized and (not int8 or value is float_skip):
                yield Kernel(name_of(value), "reformat", size * (_INT8 + _FP16))

    def _after(self, block: Block, active: Container[str], direct: bool) -> Iterator[Kernel]:
        """A Q by itself, for each quantized result that the block cannot write in INT8."""
        for value in block.outputs:
            if (
                self._quantizer_of(value) in active
                and not direct
                and not self._takes_q(block, value)
            ):
                traffic = self._shapes.size(value) * _FP16 + self._padded(value, True)
                yield Kernel(name_of(value), "reformat", traffic)

    def _takes_q(self, block: Block, value: ir.Value) -> bool:
        """Whether a Q joins the block's pointwise kernel. 8.5 keeps a feature map's Q apart."""
        if len(self._shapes.of(value)) > 3 and value not in self._attended:
            return not self._rules.conv_writes_int8
        return block.activated or is_pointwise(block.lead)

    def _writes_int8(self, layer: Layer) -> bool:
        return layer.is_conv and self._rules.conv_writes_int8

    def _is_view(self, node: ir.Node) -> bool:
        """Whether `node` moves no data. Matrix products read and write with any strides."""
        source: ir.Node | None = node
        while source and kind(source) in _SELECTING:
            source = operand(source, 0).producer()
        block = self._block_of.get(source) if source is not node else None
        return kind(node) in _VIEWS or (
            block is not None and kind(block.lead) in ("MatMul", "Gemm")
        )

    def _is_written_in_place(self, value: ir.Value, concat: ir.Node, int8: bool) -> bool:
        """Whether the kernel that computes `value` writes it into the result of `concat`."""
        writers = [self._block_of.get(x.producer()) if x else None for x in concat.inputs]
        writer = writers[concat.inputs.index(value)]
        if not writer or not (kind(writer.lead) == "Conv" or is_pointwise(writer.lead)):
            return False
        if any(x and value in x.inputs for x in writers):
            return False
        if len(self._shapes.of(value)) < 4:  # no feature map, so it has no vectors of channels
            return is_pointwise(writer.lead)
        return self._is_aligned(value, concat, concat.inputs, int8)

    def _is_read_in_place(self, value: ir.Value, split: ir.Node, int8: bool) -> bool:
        return kind(split) == "Split" and self._is_aligned(value, split, split.outputs, int8)

    def _is_aligned(
        self, value: ir.Value, node: ir.Node, parts: Sequence[ir.Value | None], int8: bool
    ) -> bool:
        """Whether the channels of `value` start at a whole vector of the feature map of `parts`."""
        if attribute(node, "axis") != 1 or len(self._shapes.of(value)) < 4:
            return False
        offset = sum((*self._shapes.of(x), 0, 0)[1] for x in parts[: parts.index(value)])
        return offset % (_VECTOR if int8 else 8) == 0

    def _quantizer_of(self, value: ir.Value) -> str:
        """The tensor whose Q quantizes `value`: itself, or a later one whose Q moves up."""
        while name_of(value) not in self._plan.quantizers:
            reader = only_reader(value, of_data=True)
            if reader is None or kind(reader) not in LIFTING:
                return ""
            value = reader.outputs[0]
        return name_of(value)

    def _read_through(self, block: Block, value: ir.Value) -> str:
        """The tensor whose Q/DQ pair `block` reads `value` through, if any."""
        if (quantizer := self._plan.quantizers.get(name_of(value))) is None:
            return self._quantizer_of(value)
        return name_of(value) if any(x.name in quantizer.readers for x in block.nodes) else ""

    def _only_int8(self, value: ir.Value) -> bool:
        """Whether no reader needs `value` in float as well."""
        quantizer = self._plan.quantizers.get(name_of(value))
        return quantizer is None or all(x.name in quantizer.readers for x in data_readers(value))

    def _padded(self, value: ir.Value, int8: bool) -> float:
        """The values in one sample, with those that fill up a feature map's channels."""
        shape, size = self._shapes.of(value), self._shapes.size(value)
        if len(shape) < 4 or not shape[1]:
            return size
        return size * _round_up(shape[1], 4 if shape[1] <= 4 else _VECTOR if int8 else 8) / shape[1]


def _sources(attention: Attention) -> Iterator[ir.Value]:
    """Its queries, keys and values, in each form that they have had since their layers."""
    queries, keys, _, values = attention.operands
    for value in (queries, keys, values):
        yield value
        while (node := value.producer()) and kind(node) in (*_SELECTING, "Mul", "Div"):
            yield (value := operand(node, 0))


def _family(layer: Layer) -> str:
    if layer.is_depthwise:
        return "depthwise"
    return "conv" if layer.is_conv else "matmul"


def _is_slow_stem(layer: Layer) -> bool:
    """Whether an image is padded to 32 channels for it. Two kernel sizes have a shortcut."""
    fast = layer.taps == 9 or (layer.taps == 49 and layer.out_channels % 64 == 0)
    return _family(layer) == "conv" and layer.reads_image and not fast


def _patch_tile(layer: Layer, int8: bool) -> int:
    """The channels that each pixel counts as in an FP16 patch embedding; 0 for another layer."""
    return 64 * (not int8 and layer.reads_image and layer.has_large_kernel)


def _waste(layer: Layer, int8: bool) -> float:
    """The multiply-adds that a kernel does, in whole tiles, over those that are needed."""
    if layer.is_depthwise and not int8:  # that kernel is slower by its stride
        return max(layer.strides)
    if _family(layer) != "conv":
        return 1
    inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    tile = 8 if not int8 else 4 if layer.reads_image and not _is_slow_stem(layer) else _VECTOR
    tile = _patch_tile(layer, int8) or tile
    return _round_up(inputs, tile) * _round_up(outputs, _VECTOR) / (inputs * outputs)


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
