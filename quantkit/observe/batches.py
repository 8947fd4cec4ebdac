"""Which samples run together."""

import math
from collections.abc import Sequence

from quantkit.data.samples import SampleSet
from quantkit.graph.shapes import Shapes
from quantkit.runner import TensorSpec, fixed_batch

# A GPU runs a batch in little more time than it takes to launch the kernels for one sample.
_GPU_BATCH, _GPU_VALUES = 16, 1 << 22


def batches(count: int, size: int, first: int = 0) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(first, count, size)]


def gpu_batch(specs: Sequence[TensorSpec], shapes: Shapes, samples: SampleSet) -> int:
    """How many samples to try at once: 1 unless the batch is free, and they are of one shape."""
    sized = bool(samples.preprocess and samples.preprocess.get("size"))
    alike = sized or all(isinstance(dim, int) for spec in specs for dim in spec.shape[1:])
    if fixed_batch(specs) or not alike or samples.inputs.axes != {spec.name: 0 for spec in specs}:
        return 1
    values = sum(math.prod(shapes.dims[spec.name]) for spec in specs)
    size = max(1, min(_GPU_BATCH, len(samples), _GPU_VALUES // max(values, 1)))
    return 1 << (size.bit_length() - 1)  # so that the samples that give patches end with a batch
