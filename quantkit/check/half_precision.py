"""A model as an FP16 engine will run it, and the nodes that lose too much precision there."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import cache

import onnx_ir as ir

from quantkit.check.comparison import Comparison
from quantkit.check.metrics import similarity
from quantkit.graph.edit import name_of
from quantkit.graph.fp16.convert import simulate_fp16
from quantkit.graph.fp16.fp32_nodes import recorded_fp32_nodes
from quantkit.graph.layers import layer_of
from quantkit.progress import track

_TOLERATED = 1e-3  # of an output's variance. Rounding to FP16 alone stays far below.
# Where quantizing loses much more, FP16 may lose this share of that, up to a limit.
_BESIDE_QUANTIZING, _MOST_TOLERATED = 0.1, 0.01
_HARMLESS = 0.1  # of the tolerated loss: what one more stretch of FP16 nodes may add
_MOST_TRIALS = 80
_LARGE_BIAS = 128  # from here on, FP16 has steps of an eighth
_PER_ANSWER = 0.01  # a list that keeps 90% of its rows has lost about `_TOLERATED`


def as_deployed(model: ir.Model) -> ir.Model:
    """A copy that rounds to FP16 after each node that `quantkit build` would run in FP16."""
    return simulate_fp16(model, recorded_fp32_nodes(model))


def precise_nodes(
    model: ir.Model,
    unsafe: Collection[str],
    against_fp32: Callable[[ir.Model], Comparison],
    large: Collection[str] | None = None,
    quantized: ir.Model | None = None,
) -> list[str]:
    """`unsafe`, and the further nodes of a float model that must stay FP32 to keep its outputs.

    `large` names those of `unsafe` that may overflow. The others, whose values are tiny, go to FP16
    too if the outputs do not depend on them. `quantized` is the same model with its Q/DQ.
    """

    def loss(fp32: Collection[str]) -> float:
        return output_loss(against_fp32(simulate_fp16(model, fp32)))

    @cache
    def tolerated() -> float:
        own = output_loss(against_fp32(quantized)) if quantized else 0
        return min(max(_BESIDE_QUANTIZING * own, _TOLERATED), _MOST_TOLERATED)

    if large is not None and len(large) < len(unsafe) and loss(large) <= _HARMLESS * _TOLERATED:
        return list(large)
    for suspects in ([], *_largest_biases(model)):
        found = loss(kept := list(dict.fromkeys([*unsafe, *suspects])))
        if found <= _TOLERATED or found <= tolerated():  # the second takes another run
            return kept
    return _bisected(list(map(name_of, model.graph)), unsafe, loss, _HARMLESS * tolerated())


def _bisected(
    names: Sequence[str],
    unsafe: Collection[str],
    loss: Callable[[Collection[str]], float],
    harmless: float,
) -> list[str]:
    """All nodes start in FP32. A stretch of them goes to FP16 if that does no harm, and is halved
    and tried again otherwise, which finds each culprit in a few trials."""
    kept, waiting = set(names), deque(_halves([name for name in names if name not in unsafe]))
    current = loss(kept)
    for _ in track(range(_MOST_TRIALS), "Finding what must stay FP32", _MOST_TRIALS):
        if not waiting:
            break
        stretch = waiting.popleft()
        if (trial := loss(kept - set(stretch))) <= current + harmless:
            kept, current = kept - set(stretch), trial
        elif len(stretch) > 1:
            waiting += _halves(stretch)
    return [name for name in names if name in kept]


def _largest_biases(model: ir.Model) -> list[list[str]]:
    """Ever more of the usual culprits: equalization's shifts can make a bias very large."""
    sizes = {x: abs(x.bias).max(initial=0) for x in map(layer_of, model.graph) if x}
    layers = sorted((x for x in sizes if sizes[x] > _LARGE_BIAS), key=lambda x: -sizes[x])
    # A matrix product's result is as large as the bias that an Add then gives it.
    nodes = [(x.node, *(x.bias_place or ())[:1]) for x in layers]
    counts = (count for count in (1, 2, 4, 8, 16, 32) if count < 2 * len(layers))
    return [[name_of(node) for own in nodes[:count] for node in own] for count in counts]


def _halves(names: Sequence[str]) -> list[Sequence[str]]:
    middle = len(names) // 2
    return [half for half in (names[:middle], names[middle:]) if half]


def output_loss(comparison: Comparison) -> float:
    """The squared error over the variance, of the output that lost most."""
    if comparison.not_finite:
        return 2.0
    losses = [1 - similarity.variance_kept(x).value for x in comparison.sums.swapaxes(0, 1)]
    lists = (x.worst for x in comparison.results if not x.task.slices)
    return max([0.0, *losses, *(_PER_ANSWER * (1 - x.share.value) for x in lists if x)])
