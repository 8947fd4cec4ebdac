"""Reading a real engine's layer times back onto the kernels that were predicted for its plan."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from quantkit.engine.inspect.dumps import Layer
from quantkit.graph.edit import kind, name_of, variables
from quantkit.platforms.cost import Kernel
from quantkit.platforms.fusion import Block

_CONVERSIONS = ("reformat", "copy")  # kernels that are named after a tensor, and not a node
_LEAST_KEPT = 0.2  # of a layer's time, however short, once the profiler's overhead is taken off


def without_overhead(times: Mapping[str, float], latency: float) -> dict[str, float]:
    """The profiler's layer times, corrected so that they add up to the engine's latency.

    Timing a layer by itself adds about the same to each, which can double a short one's time.
    """

    def less(overhead: float) -> dict[str, float]:
        return {name: max(ms - overhead, _LEAST_KEPT * ms) for name, ms in times.items()}

    low, high = 0.0, max(times.values(), default=0)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(less(middle).values()) > latency else (low, middle)
    factor = latency / (sum(less(low).values()) or 1)
    return {name: ms * factor for name, ms in less(low).items()}


def kernel_times(
    predicted: Mapping[Block, Sequence[Kernel]],
    weights: Sequence[float],
    written: ir.Model,
    layers: Sequence[Layer],
    times: Mapping[str, float],
    known: Collection[int] = (),
) -> list[float]:
    """The measured ms of each predicted kernel, in order. One that TensorRT did without has 0.

    `written` is the model that the engine was built from. Where one layer did the work of several
    kernels, they share its time by their `weights`, the expected ms. `known` has the indices of
    those whose weight was measured in an earlier engine.
    """
    finder, shares = _Finder(predicted, written), [weight + 1e-12 for weight in weights]
    found = {layer.name: finder.kernels_of(layer) for layer in layers}
    result = [0.0] * len(shares)

    def share(ms: float, chosen: Collection[int]) -> None:
        total = sum(shares[index] for index in chosen)
        for index in chosen:
            result[index] += ms * shares[index] / total

    for name, ms in times.items():
        share(ms, found.get(name, ()))
    # Myelin's layers on 8.5 name no nodes. They do what no other layer does, and a change in their
    # time is down to the kernels that are new.
    every = set(range(len(shares)))
    rest = every.difference(*found.values()) or every
    ms = sum(ms for name, ms in times.items() if not found.get(name))
    old = rest.intersection(known)
    old_ms = sum(shares[index] for index in old)
    if old == rest or old_ms >= ms:
        old, old_ms = set(), 0
    share(old_ms, old)
    share(ms - old_ms, rest - old)
    return result


class _Finder:
    """Finds the kernels of an engine's layers, which must come in the order that they run.

    Kernels are given by their index. A place is a block, or the name of one of the model's inputs.
    """

    def __init__(self, predicted: Mapping[Block, Sequence[Kernel]], written: ir.Model) -> None:
        self._blocks = {name_of(node): block for block in predicted for node in block.nodes}
        self._kernels = [(block, x) for block, kernels in predicted.items() for x in kernels]
        self._own: dict[Block, list[int]] = defaultdict(list)
        self._converting: dict[Block | str, list[int]] = defaultdict(list)  # by source
        sources = {name_of(x): block for block in predicted for x in block.outputs}
        for index, (block, kernel) in enumerate(self._kernels):
            if kernel.kind in _CONVERSIONS:
                self._converting[sources.get(kernel.name, kernel.name)].append(index)
            else:
                self._own[block].append(index)
        # A Split may be no layer at all, so that its parts are copied from the layer before it.
        self._splitting: dict[Block | str | None, list[int]] = {
            sources.get(name_of(x)): self._converting[block]
            for block in predicted
            if kind(block.lead) in ("Split", "Slice")
            for x in block.inputs
        }
        self._place_nodes(written)

    def _place_nodes(self, written: ir.Model) -> None:
        """Q, DQ and other added nodes belong to the place whose result they read."""
        self._writers: dict[str, Block | str | None] = {
            name_of(x): name_of(x) for x in written.graph.inputs
        }
        self._places: dict[str, Block | str | None] = {}
        for node in written.graph:
            read = (self._writers.get(name_of(x)) for x in variables(node))
            place = self._blocks.get(name_of(node)) or next(filter(None, read), None)
            self._places[name_of(node)] = place
            self._writers.update(dict.fromkeys(map(name_of, node.outputs), place))
        names = "|".join(map(re.escape, sorted(filter(None, self._places), key=len, reverse=True)))
        # As in "w + Q + conv + PWN(PWN(sigmoid), mul)", "Q_clone_1" or "reshape_after_gemm".
        self._names = re.compile(rf"(?<![^\s(_])({names})(?:_clone_\d+|_\d+)*(?![^\s),])")

    def kernels_of(self, layer: Layer) -> list[int]:
        if "{ForeignNode" in layer.name and not (layer.onnx_nodes or layer.is_reformat):
            return []
        named = [*layer.onnx_nodes, *self._names.findall(layer.name)]
        places = _unique(map(self._places.get, named))
        read = _unique(self._writers.get(x.name) for x in layer.inputs)
        computing = [] if layer.is_reformat else self._computing(named)
        found = computing or self._moving(layer, read, places)
        for tensor in layer.outputs:
            writer = self._kernels[computing[-1]][0] if computing else next(iter(read), None)
            self._writers.setdefault(tensor.name, writer)
        return found

    def _computing(self, named: Sequence[str]) -> list[int]:
        """An activation that runs apart from its layer may have a kernel of its own."""
        found = []
        for block in dict.fromkeys(filter(None, map(self._blocks.get, named))):
            own = self._own[block]
            found += [x for x in own if self._kernels[x][1].name in named] or own
        return found

    def _moving(
        self, layer: Layer, read: Sequence[Block | str], named: Sequence[Block | str]
    ) -> list[int]:
        """A conversion that was not predicted is a cost of the block that it serves."""
        for place in (*read, *named):
            if found := self._converting[place]:
                wanted = "copy" if _is_copy(layer) else "reformat"
                return [x for x in found if self._kernels[x][1].kind == wanted] or found
        if layer.name.endswith(" copy") and (
            parts := [*filter(None, map(self._splitting.get, read))]
        ):
            return parts[0]
        blocks = (x for x in (*named, *read) if isinstance(x, Block))
        return next(filter(None, map(self._own.get, blocks)), [])


def _is_copy(layer: Layer) -> bool:
    return len({tensor.precision for tensor in (*layer.inputs, *layer.outputs)}) == 1


def _unique(places: Iterable[Block | str | None]) -> list[Block | str]:
    return [place for place in dict.fromkeys(places) if place]
