"""Which layers of a Q/DQ model cause its error."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.check.blame.node_matching import recover
from quantkit.check.metrics.output_error import OutputError
from quantkit.core.params import QuantParams
from quantkit.core.spec import FLOAT
from quantkit.data.samples import SampleSet
from quantkit.graph import metadata
from quantkit.graph.branches import lift_branches, quantized_ifs, with_lifted
from quantkit.graph.outputs.heads import heads
from quantkit.graph.passes.canonicalize import canonicalize
from quantkit.graph.rewrites.base import apply_rewrites
from quantkit.graph.rewrites.catalogue import REWRITES
from quantkit.observe.measure import measure_shapes
from quantkit.observe.padding import mask_of
from quantkit.observe.unmerge import unmerged
from quantkit.search.sensitivity import sensitivities

_MOST_SAMPLES = 32


@dataclass(frozen=True)
class LayerError:
    """The output error when only this tensor, with the layers that read it, is quantized."""

    tensor: str
    layers: tuple[str, ...]
    error: float  # an `OutputError`
    low: float | None  # the tensor's range; None if only the layers' weights are quantized
    high: float | None


def layer_errors(
    reference: ir.Model,
    candidate: ir.Model,
    samples: SampleSet,
    device: str = "cpu",
    task: str | None = None,
) -> list[LayerError]:
    """Worst first, for any Q/DQ model whose layers or their results kept their names."""
    reference = canonicalize(unmerged(reference.clone(), "The reference")[0], "The reference")
    # Only of its own models does quantkit know that both branches can run.
    if metadata.OUTPUT in candidate.metadata_props and (ifs := quantized_ifs(candidate)):
        reference = with_lifted(reference, ifs, "The reference")
        lift_branches(candidate := candidate.clone(), ifs)
    shapes = measure_shapes(reference, samples, "the reference")
    record = metadata.read(candidate.metadata_props, metadata.EXACT_REWRITES)
    if isinstance(record, dict):  # give the reference the candidate's layers
        rewrites = [x for x in REWRITES if x.__name__ in record.get("applied", ())]
        apply_rewrites(reference, shapes, rewrites, record.get("kept", ()))
        shapes = measure_shapes(reference, samples, "the reference")
    quantizers, params = recover(reference, candidate, shapes)
    spread = np.linspace(0, len(samples) - 1, min(len(samples), _MOST_SAMPLES)).astype(int)
    some = samples.select(spread.tolist())
    mask = mask_of(reference, samples, "the reference", device)
    distance, units = OutputError(heads(reference, shapes), task, mask), [(x,) for x in quantizers]
    errors = sensitivities(reference, shapes, quantizers, params, units, some, distance, device)
    found = []
    for (tensor,), error in errors.items():
        x, readers = params.activations[tensor], quantizers[tensor].readers
        layers = [name for name in readers if name in params.layers] or readers
        found.append(LayerError(tensor, tuple(layers), error, *_range(x)))
    return sorted(found, key=lambda layer: -layer.error)


def _range(x: QuantParams) -> tuple[float, float] | tuple[None, None]:
    if x.spec == FLOAT:
        return None, None
    ends = [x.centres + code * x.steps for code in (x.spec.lowest, x.spec.highest)]
    return float(np.min(ends)), float(np.max(ends))
