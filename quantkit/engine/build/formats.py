"""Which versions of TensorRT, and which GPUs, have each precision of a Q/DQ model."""

import re
from collections.abc import Collection

from quantkit.engine.build.options import BuildOptions, capability_names
from quantkit.engine.dialect import Dialect
from quantkit.errors import QuantkitError

# The oldest GPUs that have each precision beyond INT8, with their compute capability.
OLDEST_GPUS = {"int4": ("Ampere", 8.0), "fp8": ("Ada", 8.9), "fp4": ("Blackwell", 10.0)}
_INSTEAD = "Quantize the float model to INT8."


def require_tensorrt(precisions: Collection[str], dialect: Dialect, options: BuildOptions) -> None:
    for name in sorted(OLDEST_GPUS.keys() & precisions):
        if options.dla_core is not None or options.implicit:
            what = "--implicit" if options.implicit else "A DLA"
            raise QuantkitError(f"{what} has no {name.upper()}. {_INSTEAD}")
        if not dialect.reads_fp16_scales:
            raise QuantkitError(
                f"{dialect.name} has no {name.upper()}, which needs version 10. {_INSTEAD}"
            )
    for name in capability_names(options.compute_capabilities):
        if match := re.fullmatch(r"SM(\d{2,3})", name):
            require_gpu(precisions, int(match[1]) / 10, "--compute-capability asks for")


def require_gpu(precisions: Collection[str], capability: float, source: str) -> None:
    """`source` starts the sentence that gives the `capability`."""
    for name in sorted(OLDEST_GPUS.keys() & precisions):
        family, least = OLDEST_GPUS[name]
        if capability < least:
            raise QuantkitError(
                f"{name.upper()} needs compute capability {least} ({family}) or higher, and "
                f"{source} {capability}. Build for a newer GPU, or use INT8."
            )
