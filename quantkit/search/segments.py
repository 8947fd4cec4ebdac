"""A model cut into consecutive pieces, so that a change to one layer reruns only what follows."""

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from quantkit.core.params import ModelParams
from quantkit.core.plan import Quantizer, Site
from quantkit.core.spec import FLOAT, QuantSpec
from quantkit.graph.edit import along, name_of, variables
from quantkit.graph.layers import Layer
from quantkit.graph.qdq.reader import DEQUANTIZE, QUANTIZE
from quantkit.graph.shapes import Shapes
from quantkit.graph.subgraph import Subgraph
from quantkit.graph.walk import ancestors
from quantkit.observe.session import Session
from quantkit.runner import Tensors

_GPU_NODES = 1000  # to a segment: a GPU takes far longer to start a session than to run it
_FP32_BITS = 23  # after the leading one
_SWITCHES = "quantkit/int8"  # input: 1 for each tensor that is quantized, else 0


class Segments:
    def __init__(
        self,
        model: ir.Model,
        shapes: Shapes,
        quantizers: Mapping[str, Quantizer],
        params: ModelParams,
        kept: Sequence[ir.Value],
        device: str,
        most: int = 32,
    ) -> None:
        """`kept` are the values to compute; nodes that they do not depend on are left out.

        There are at most `most` segments, since each cut costs a change of memory layout.
        """
        self._model, self._shapes, self._device = model, shapes, device
        self._quantizers, self._params = quantizers, params
        self._nodes = ancestors(model, kept)
        self._place = {name_of(node): index for index, node in enumerate(self._nodes)}
        self._last_read = {
            name_of(value): index
            for index, node in enumerate(self._nodes)
            for value in variables(node)
        } | {name_of(value): len(self._nodes) for value in kept}
        self._made_at = {name_of(x): i for i, node in enumerate(self._nodes) for x in node.outputs}
        # The two ends of each refitted activation, with its tensor and the ops that they get.
        self._refitted: dict[str, tuple[str, dict[str, np.ndarray]]] = {}
        for tensor in self._made_at.keys() & quantizers.keys():
            x = params.activations[tensor]
            if x.refit and x.refit.at in self._made_at and x.factors is not None:
                line = {"Mul": x.refit.slopes, "Add": x.refit.intercepts}
                self._refitted |= {x.refit.at: (tensor, line), tensor: (tensor, {"Mul": x.factors})}
        self._starts = [*self._cuts(most), len(self._nodes)]
        self.indices = range(len(self._starts) - 1)
        self._reads = {site: tensor for tensor, x in quantizers.items() for site in x.sites}
        self._switched: dict[int, Session] = {}  # the latest; each holds its weights twice
        self._numbers = {tensor: number for number, tensor in enumerate(quantizers)}

    @cached_property
    def _plain(self) -> list[Session]:
        return [self._session(index, {}) for index in self.indices]

    def quantizing(self, tensors: Collection[str]) -> Callable[[Tensors], Tensors]:
        """The rest of the model from the first segment that these tensors touch.

        They, and the layers that read them, are quantized.
        """
        touched = self.touched_by(tensors)
        self._switched = {
            i: self._switched.get(i) or self._session(i, self._reads) for i in touched
        }
        switches = np.zeros(len(self._numbers), np.int64)
        switches[[self._numbers[tensor] for tensor in tensors]] = 1
        sessions = [self._switched.get(index, plain) for index, plain in enumerate(self._plain)]
        rest = range(touched[0], len(sessions))
        return lambda live: self._run(live, rest, sessions, {_SWITCHES: switches})

    def quantized(self, tensors: Collection[str]) -> Callable[[Tensors], Tensors]:
        """The whole model, with these tensors quantized for good: faster than switches."""
        reads = {site: tensor for site, tensor in self._reads.items() if tensor in tensors}
        sessions = [self._session(index, reads, switched=False) for index in self.indices]
        return lambda feed: self._run(feed, self.indices, sessions, {})

    def touched_by(self, tensors: Collection[str]) -> list[int]:
        readers = (name for tensor in tensors for name in self._quantizers[tensor].readers)
        places = [self._place[name] for name in readers if name in self._place]
        places += [self._made_at[x] for x, (own, _) in self._refitted.items() if own in tensors]
        return sorted({bisect.bisect(self._starts, place) - 1 for place in places})

    def running(self, indices: range) -> Callable[[Tensors], Tensors]:
        """These segments of the float model."""
        sessions = self._plain
        return lambda live: self._run(live, indices, sessions, {})

    def _run(
        self, live: Tensors, indices: range, sessions: Sequence[Session], more: Tensors
    ) -> Tensors:
        for index in indices:
            live = live | sessions[index].run(live | more)
            end = self._starts[index + 1]
            live = {name: x for name, x in live.items() if self._last_read.get(name, -1) >= end}
        return live

    def _cuts(self, most: int) -> list[int]:
        """Before quantized layers, wherever each value that crosses has a known tensor type."""
        allowed, blocked_until = [], 0
        for index, node in enumerate(self._nodes):
            if index > blocked_until and name_of(node) in self._params.layers:
                allowed.append(index)
            for name in map(name_of, node.outputs):
                if name not in self._shapes.types:
                    blocked_until = max(blocked_until, self._last_read.get(name, 0))
        most = most if self._device == "cpu" else min(most, len(self._nodes) // _GPU_NODES + 1)
        step = len(allowed) // most + 1
        return [0, *allowed[step::step]]

    def _session(self, index: int, reads: Mapping[Site, str], switched: bool = True) -> Session:
        """A segment with each tensor of `reads` quantized; if `switched`, when an input says."""
        start, end = self._starts[index : index + 2]
        nodes, subgraph = self._nodes[start:end], Subgraph(self._model)
        made = [name_of(value) for node in nodes for value in node.outputs]
        self._add_inputs(subgraph, nodes, made)
        if reads and switched:
            subgraph.add_input(_SWITCHES, TensorProto.INT64, [None])

        @cache
        def switch(tensor: str) -> str:
            if not switched:
                return ""
            return subgraph.op("Gather", _SWITCHES, np.array(self._numbers[tensor]))

        @cache
        def quantized(tensor: str) -> str:
            if not switched:
                return self._simulate(subgraph, tensor)
            on = subgraph.op("Cast", switch(tensor), to=TensorProto.BOOL)
            return subgraph.op("Where", on, self._simulate(subgraph, tensor), tensor)

        for node in nodes:
            sites = (Site(name_of(node), i) for i in range(len(node.inputs)))
            tensors = {site.input: reads[site] for site in sites if site in reads}
            inputs = {i: quantized(tensor) for i, tensor in tensors.items()}
            if inputs and name_of(node) in self._params.layers:
                self._add_layer(subgraph, Layer(node), inputs, switch(tensors[min(tensors)]))
            else:
                subgraph.copy(node, inputs)
            self._add_refit(subgraph, node, reads.values(), switch)
        subgraph.add_outputs(name for name in made if self._last_read.get(name, -1) >= end)
        return Session(subgraph, "the model", self._device, arena=False)  # there are many of them

    def _add_inputs(self, subgraph: Subgraph, nodes: Sequence[ir.Node], made: list[str]) -> None:
        needed = {name_of(value) for node in nodes for value in variables(node)}
        for name in sorted(needed.difference(made)):
            dims = self._shapes.dims.get(name)
            subgraph.add_input(name, self._shapes.types[name], dims and [None] * len(dims))

    def _add_layer(self, subgraph: Subgraph, layer: Layer, inputs: dict[int, str], on: str) -> None:
        """A layer with its rounded weight and corrected bias; given `on`, only if that is 1."""
        params = self._params.layers[layer.name]
        rounded = layer.from_matrix(params.weight.dequantized()).astype(np.float32)
        inputs[1] = _either(subgraph, on, layer.weight, rounded)
        subgraph.copy(layer.node, inputs)
        change = along(params.bias - layer.bias, layer.channel_axis, layer.weight.ndim)
        _change(subgraph, name_of(layer.node.outputs[0]), "Add", on, 0 * change, change)

    def _add_refit(
        self,
        subgraph: Subgraph,
        node: ir.Node,
        tensors: Collection[str],
        switch: Callable[[str], str],
    ) -> None:
        """Rescale the node's result, if it is at either end of a refitted activation."""
        tensor, ops = self._refitted.get(result := name_of(node.outputs[0]), ("", {}))
        for op, values in ops.items() if tensor in tensors else ():
            changed = along(values, 1, len(self._shapes.dims[tensor]))
            plain = np.full_like(changed, op == "Mul")
            _change(subgraph, result, op, switch(tensor), plain, changed)

    def _simulate(self, subgraph: Subgraph, tensor: str) -> str:
        params = self._params.activations[tensor]
        if params.spec == FLOAT:
            return tensor
        rank = len(self._shapes.dims.get(tensor, ())) or 1
        steps, centres = (along(x, params.axis, rank) for x in (params.steps, params.centres))
        op = subgraph.op
        if params.is_plain:
            return _rounded(subgraph, tensor, params.spec, steps.reshape(()))
        levels = op("Mul", op("Sub", tensor, centres), 1 / steps)
        levels = _rounded(subgraph, levels, params.spec, np.ones((), np.float32))
        return op("Add", op("Mul", levels, steps), centres)


def _either(subgraph: Subgraph, on: str, plain: np.ndarray, changed: np.ndarray) -> str:
    """The constant `changed`; given a switch `on`, only while that is 1."""
    if not on:
        return subgraph.constant(changed)
    return subgraph.op("Gather", np.stack([plain, changed]), on)


def _change(subgraph: Subgraph, result: str, op: str, on: str, *operands: np.ndarray) -> None:
    """Put a node's `result` through `op`, with either of the two `operands`."""
    nodes = subgraph.proto.graph.node
    writer = next(node for node in reversed(nodes) if result in node.output)
    writer.output[0] = before = f"{result}/quantkit/{len(nodes)}"
    subgraph.op(op, before, _either(subgraph, on, *operands))
    nodes[-1].output[0] = result


def _rounded(subgraph: Subgraph, tensor: str, spec: QuantSpec, scale: np.ndarray) -> str:
    """`tensor` after Q and DQ. Beyond 8-bit integers those need a newer opset, and are slow."""
    op = subgraph.op
    if spec.precision == "int8":
        zero = np.zeros((), spec.dtype)
        return op(DEQUANTIZE, op(QUANTIZE, tensor, scale, zero), scale, zero)
    levels = op("Clip", op("Div", tensor, scale), float(spec.lowest), float(spec.highest))
    if spec.is_integer:
        return op("Mul", op("Round", levels), scale)
    # Added to a number this much larger, a value keeps only as many bits as the format has.
    size = op("Max", op("Abs", levels), float(spec.limits.smallest_normal))
    large = op("Mul", size, 2.0 ** (_FP32_BITS - spec.limits.nmant))
    return op("Mul", op("Sub", op("Add", levels, large), large), scale)
