"""Sensitivity: the output error that each quantized tensor, with the layers that read it, causes.

Each is made INT8 alone, in the float model. All are tried on a few samples and the worst on
the rest, and a trial reruns only the part of the model after it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import onnx_ir as ir

from quantkit.core.params import ModelParams
from quantkit.core.plan import Quantizer
from quantkit.data.samples import SampleSet
from quantkit.graph.edit import Editor
from quantkit.graph.shapes import Shapes
from quantkit.observe.batches import batches
from quantkit.parallel import ordered_map
from quantkit.progress import track
from quantkit.runner import Tensors
from quantkit.search.segments import Segments

_MOST_TRIALS = 160  # beyond this, neighbours are tried together; otherwise the time is quadratic
_AT_ONCE = 6  # samples whose tensors are held
# In each round, the share of the samples reached, and the worst share of the tensors tried.
_ROUNDS = ((1 / 16, 1), (1 / 4, 1 / 5), (1, 1 / 25))
_FEWEST_TRIALS = 3


Unit = tuple[str, ...]  # tensors that are quantized together
Batch = tuple[int, ...]  # the indices of samples


class Distance(Protocol):
    """A measure of the error in a model's results."""

    tensors: list[str]  # that it compares

    def __call__(self, result: Tensors, truth: Tensors, feed: Tensors) -> float: ...

    def direction(self, truth: Tensors, feed: Tensors, random: np.random.Generator) -> Tensors:
        """Random weights for the results. The weighted sum of a small change, squared, is on
        average the error of that change."""


def sensitivities(
    model: ir.Model,
    shapes: Shapes,
    quantizers: Mapping[str, Quantizer],
    params: ModelParams,
    units: Sequence[Unit],
    samples: SampleSet,
    distance: Distance,
    device: str,
) -> dict[Unit, float]:
    """For each of `units`, the error when it alone is quantized."""
    if not distance.tensors or not units:
        return dict.fromkeys(units, 0.0)
    values = Editor(model).values
    used = {tensor: quantizers[tensor] for unit in units for tensor in unit}
    segments = Segments(model, shapes, used, params, [values[x] for x in distance.tensors], device)
    trials = _Trials(segments, distance, samples, shapes.batch)
    size = math.ceil(len(units) / _MOST_TRIALS)
    members = [units[start : start + size] for start in range(0, len(units), size)]
    joined = [sum(some, ()) for some in members]
    groups = batches(len(samples), shapes.batch)
    errors, done = dict.fromkeys(joined, 0.0), 0
    for samples_share, units_share in _ROUNDS:
        worst = sorted(joined, key=errors.__getitem__, reverse=True)
        worst = worst[: max(_FEWEST_TRIALS, int(len(joined) * units_share))]
        end = math.ceil(len(groups) * samples_share)
        for start in range(done, end, _AT_ONCE):
            trials.run(worst, groups[start : min(start + _AT_ONCE, end)])
        errors, done = updated(errors, {unit: trials.error(unit) for unit in worst}), end
    shares = (errors[x] / len(some) for x, some in zip(joined, members, strict=True))
    return {unit: share for share, some in zip(shares, members, strict=True) for unit in some}


def updated(errors: Mapping[Unit, float], retried: Mapping[Unit, float]) -> dict[Unit, float]:
    """`errors`, after some units were tried on more samples. The others change as those did.

    One sample can be ten times as sensitive as the next, to every tensor. Without this, the
    first few would decide how the many small errors weigh against the few large ones.
    """
    changes = [new / errors[unit] for unit, new in retried.items() if new > 0 < errors[unit]]
    change = float(np.median(changes)) if changes else 1.0
    return {unit: retried.get(unit, change * error) for unit, error in errors.items()}


@dataclass
class JointError:
    """The error when several tensors are quantized together. It runs nothing twice.

    Between calls it keeps results, and no session: each of those holds the model's weights.
    """

    model: ir.Model
    shapes: Shapes
    quantizers: Mapping[str, Quantizer]
    params: ModelParams
    samples: SampleSet
    distance: Distance
    device: str
    _truths: dict[Batch, Tensors] = field(default_factory=dict, init=False)
    _errors: dict[tuple[frozenset[str], Batch], float] = field(default_factory=dict, init=False)

    def __call__(self, tensors: frozenset[str], count: int, limit: float = math.inf) -> float:
        """On the first `count` samples. Once it is sure to be over `limit`, it is infinite."""
        size, mean = self.shapes.batch, 0.0
        groups = [tuple(x) for x in batches(min(count, len(self.samples)), size)]
        kept = list(map(Editor(self.model).values.__getitem__, self.distance.tensors))
        whole = Segments(
            self.model, self.shapes, self.quantizers, self.params, kept, self.device, most=1
        )
        exact = None if self._truths.keys() >= set(groups) else whole.quantized(())
        quantized = whole.quantized(tensors)

        def of_batch(group: Batch) -> float:
            if (tensors, group) not in self._errors:
                feed = self.samples.batch(group, size)
                if exact and group not in self._truths:
                    self._truths[group] = exact(feed)
                error = self.distance(quantized(feed), self._truths[group], feed)
                self._errors[tensors, group] = error
            return self._errors[tensors, group]

        for each in ordered_map(of_batch, groups):
            if not (mean := mean + each / len(groups)) <= limit:  # NaN too
                return math.inf
        return mean


Trial = tuple[Unit, Callable[[Tensors], Tensors], list[Tensors]]


class _Trials:
    def __init__(
        self, segments: Segments, distance: Distance, samples: SampleSet, batch: int
    ) -> None:
        self.segments, self.distance = segments, distance
        self.samples, self.batch = samples, batch
        self.errors: dict[Unit, list[float]] = {}

    def error(self, unit: Unit) -> float:
        return float(np.mean(self.errors.get(unit, 0.0)))

    def run(self, units: Sequence[Unit], groups: Sequence[Sequence[int]]) -> None:
        feeds = [self.samples.batch(indices, self.batch) for indices in groups]
        truths = list(ordered_map(self.segments.running(self.segments.indices), feeds))

        def attempt(trial: Trial) -> tuple[Unit, list[float]]:
            unit, rest, states = trial
            return unit, list(map(self.distance, map(rest, states), truths, feeds))

        attempts = ordered_map(attempt, self._trials(units, feeds))
        for unit, errors in track(attempts, "Measuring sensitivity", len(units)):
            self.errors.setdefault(unit, []).extend(errors)

    def _trials(self, units: Sequence[Unit], states: list[Tensors]) -> Iterator[Trial]:
        """Each unit, with the float model's tensors at the first segment that it changes."""
        touched = {unit: self.segments.touched_by(unit) for unit in units}
        reached = 0
        for start, unit in sorted(
            (indices[0], unit) for unit, indices in touched.items() if indices
        ):
            states = list(map(self.segments.running(range(reached, start)), states))
            reached = start
            yield unit, self.segments.quantizing(unit), states
