"""One pass over the samples, on every core."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from calibrators.statistics import StatisticsByTensor, TensorStatistics
from quantkit.core.statistics import Observers, Peaks, Statistics
from quantkit.data.samples import SampleSet
from quantkit.errors import QuantkitError
from quantkit.graph.io import input_specs
from quantkit.graph.shapes import Shapes
from quantkit.graph.size import is_large
from quantkit.observe.batches import batches, gpu_batch
from quantkit.observe.measure import measure_shapes
from quantkit.observe.observers import ObservedModel
from quantkit.observe.padding import mask_of
from quantkit.observe.session import Session
from quantkit.parallel import cores, ordered_map
from quantkit.progress import track
from quantkit.runner import Tensors
from quantkit.scratch import on_disk
from quantkit.shards import map_shards

_CHUNK = 8  # batches that are counted together; counting one at a time is much slower


def collect(
    model: ir.Model,
    shapes: Shapes,
    observers: Observers,
    samples: SampleSet,
    name: str,
    device: str,
    scheduler: str | None = None,
) -> Statistics:
    """Run `model`, which errors call `name`, and collect what `observers` asks for."""
    parts: Iterable[Statistics]
    size = 1 if device == "cpu" else gpu_batch(input_specs(model), shapes, samples)
    collector = batched_collector(model, shapes, observers, samples, name, device, size)
    collector = collector or Collector(model, shapes, observers, samples, name, device)
    batch, large = collector.batch, is_large(model)
    if scheduler is not None:
        parts = map_shards(collector.observe_shard, samples, batch, scheduler, "Observing")
    else:
        # A large model's patches take much memory, so the batches that give them go one at a time.
        chunks = _chunks(len(samples), batch, len(observers.patch_samples) * large)
        parts = track(
            ordered_map(collector.observe, map(samples.select, chunks)), "Observing", len(chunks)
        )
    statistics = sum((_joined(x, large) for x in parts), Statistics())
    return _joined(statistics, large)


def _chunks(count: int, batch: int, alone: int) -> list[range]:
    """The samples that are counted together. The batches of the first `alone` stay apart."""
    first = min(count, batch * math.ceil(alone / batch))
    size = batch * min(_CHUNK, math.ceil((count - first) / batch / cores()) or 1)
    return batches(first, batch) + batches(count, size, first)


def _joined(statistics: Statistics, large: bool) -> Statistics:
    """With one array for each patch. A large model's wait on disk until their layer's turn."""
    for arrays in statistics.patches.values():  # one at a time, so that memory does not double
        rows = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        arrays[:] = [on_disk(rows, smallest=1) if large else rows]
    return statistics


def tensor_statistics(
    model: ir.Model, samples: SampleSet, names: Iterable[str], device: str = "cpu"
) -> StatisticsByTensor:
    """Histograms of the named float tensors of a canonicalized model."""
    shapes = measure_shapes(model, samples, "the model")
    observers = Observers(histograms=list(names))
    return collect(model, shapes, observers, samples, "the model", device).histograms


def batched_collector(
    model: ir.Model,
    single: Shapes,
    observers: Observers,
    samples: SampleSet,
    name: str,
    device: str,
    size: int,
) -> "Collector | None":
    """A collector of `size` samples at a time, if every counted tensor has a row for each."""
    if size == 1:
        return None
    try:
        shapes = measure_shapes(model, samples, name, size, device)
        for tensor in observers.histograms:
            one = single.dims.get(tensor, ())
            if one[:1] != (1,) or shapes.dims.get(tensor) != (size, *one[1:]):
                return None
        collector = Collector(model, shapes, observers, samples, name, device)
        collector.observe(samples.select([0]))
    except QuantkitError:  # many exports declare a free batch and then assume 1; or memory ran out
        return None
    return collector


class Collector:
    """Runs a model with observers added, `batch` samples at a time."""

    def __init__(
        self,
        model: ir.Model,
        shapes: Shapes,
        observers: Observers,
        samples: SampleSet,
        name: str,
        device: str,
    ) -> None:
        self.observed = ObservedModel(
            model, shapes, observers, mask_of(model, samples, name, device)
        )
        self.session = Session(self.observed.subgraph, name, device)
        self.observers, self.batch = observers, shapes.batch

    def observe_shard(self, shard: SampleSet) -> Statistics:
        chunks = map(shard.select, batches(len(shard), self.batch * _CHUNK))
        return sum(map(self.observe, chunks), Statistics())

    def observe(self, chunk: SampleSet) -> Statistics:
        observed = self.observed
        runs = [(self._run(chunk, rows), len(rows)) for rows in batches(len(chunk), self.batch)]

        def real(output: str) -> list[np.ndarray]:
            """An output of each run, without the rows that only fill up a fixed batch."""
            return [outputs[output][:count] for outputs, count in runs]

        def every(output: str) -> np.ndarray:
            """The filling repeats a sample, so it moves no extreme."""
            return np.concatenate([outputs[output] for outputs, _ in runs])

        statistics = {}
        for name, (values, low, high, total) in observed.counted.items():
            counted = np.concatenate(real(values), axis=None)
            statistics[name] = TensorStatistics.of(
                counted,
                minimum=every(low).min() if counted.size else None,
                maximum=every(high).max() if counted.size else None,
                finite=bool(np.isfinite(every(total)).all()),
            )
        # Not `abs`: an empty tensor's minimum is inf, and its maximum is -inf.
        extremes = every(observed.extremes).reshape(len(runs), -1, 2) * [-1, 1]
        largest = np.nan_to_num(extremes.max(axis=(0, 2), initial=0), nan=np.inf, posinf=np.inf)
        magnitudes = {name: s.amax if s.finite else math.inf for name, s in statistics.items()}
        magnitudes.update(zip(observed.ranked, largest.tolist(), strict=True))
        peaks = {
            name: Peaks.of(np.vstack(real(high)), np.vstack(real(low)))
            for name, (high, low) in observed.peaks.items()
        }
        patches = {
            patch: [np.concatenate([sample for run in real(output) for sample in run])]
            for patch, output in observed.patches.items()
        }
        return Statistics(len(chunk), magnitudes, statistics, peaks, patches)

    def _run(self, samples: SampleSet, indices: Sequence[int]) -> Tensors:
        drawing = (
            self.observers.patches and samples.names[indices[0]] in self.observers.patch_samples
        )
        digests = [samples.digest(index) for index in indices] if drawing else []
        return self.session.run(self.observed.feed(samples.batch(indices, self.batch), digests))
