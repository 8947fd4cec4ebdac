"""From one observation to a grid for every tensor and rounded weights for every layer."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from quantkit.data.samples import SampleSet
from quantkit.graph.edit import Editor, name_of
from quantkit.graph.layers import Layer
from quantkit.graph.plan import Plan
from quantkit.graph.quantization import Grid, Quantization, Rounded
from quantkit.graph.shapes import Shapes
from quantkit.observe.observation import Observation, Watch, Window
from quantkit.parallel import cores, ordered_map
from quantkit.progress import track
from quantkit.refine.freedoms import Freedom, channel_axes
from quantkit.refine.grids import Evidence, choose_grids
from quantkit.refine.rounding import round_layer
from quantkit.refine.windows import window_of, windows_to_draw

_WINDOW_SAMPLES = 128  # more would not improve the rounding
_MOST_WORKERS = 4  # many numpy calls here are short, so more threads only contend for the GIL
_VALUES = 1024  # of each channel, for its variance


def widen(watch: Watch, model: ir.Model, plan: Plan, shapes: Shapes, samples: SampleSet) -> Watch:
    """`watch`, plus what refinement needs to see."""
    editor = Editor(model)
    axes = channel_axes(editor, plan, shapes)
    layers = [Layer(editor.nodes[x.name]) for x in plan.layers if x.int8 and x.input in axes]
    names = frozenset(samples.names[:_WINDOW_SAMPLES])
    windows = windows_to_draw(layers, len(names))
    for tensor in axes.keys() - {window.tensor for window in windows}:
        windows[Window(tensor)] = max(1, _VALUES // len(names))
    return replace(watch, channels=axes, windows=windows, window_samples=names)


def fit(
    model: ir.Model,
    plan: Plan,
    shapes: Shapes,
    seen: Observation,
    freedoms: Mapping[str, Freedom],
    ranges: Mapping[str, float],
) -> Quantization:
    """A tensor in `ranges` is clipped there; the others get the range that measures best."""
    editor = Editor(model)
    layers = [Layer(editor.nodes[layer.name]) for layer in plan.layers if layer.int8]
    readers: dict[str, list[Layer]] = {}
    for layer in layers:
        readers.setdefault(name_of(layer.input), []).append(layer)
    drawn = {window.tensor: arrays for window, arrays in seen.windows.items()}
    groups: dict[int, list[str]] = {}
    for tensor, freedom in freedoms.items():
        groups.setdefault(id(freedom.group or freedom), []).append(tensor)

    def evidence(tensor: str) -> Evidence:
        values = np.concatenate([array[:, array.shape[1] // 2] for array in drawn[tensor]])
        positions = shapes.size(editor.values[tensor]) / values.shape[1]
        values = values[:: len(values) // _VALUES or 1]
        peaks, amax = seen.peaks[tensor], ranges.get(tensor)
        return Evidence(
            freedoms[tensor], peaks, values, seen.samples, positions, readers.get(tensor, ()), amax
        )

    def choose(tensors: list[str]) -> dict[str, Grid]:
        return choose_grids({tensor: evidence(tensor) for tensor in tensors})

    def round_weights(layer: Layer) -> tuple[str, Rounded]:
        windows = seen.windows.get(window_of(layer)) or [np.zeros((0, 1, 1))]
        return layer.name, round_layer(layer, grids[name_of(layer.input)], np.concatenate(windows))

    grids = {tensor: Grid(ranges[tensor] / 127) for tensor in plan.reads if tensor not in freedoms}
    workers = min(cores(), _MOST_WORKERS)
    # One layer a core, so that the result does not depend on how BLAS splits its sums.
    with threadpool_limits(1):
        for chosen in track(
            ordered_map(choose, groups.values(), workers), "Choosing ranges", len(groups)
        ):
            grids.update(chosen)
        layers.sort(key=lambda layer: -layer.weight.size)
        rounded = dict(track(ordered_map(round_weights, layers, workers), "Rounding", len(layers)))
    return Quantization(plan.reads, grids, rounded)
