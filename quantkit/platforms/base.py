"""The platforms: what quantkit knows of each TensorRT version or device."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from quantkit.core.spec import FORMATS, INT8, INT8_PER_CHANNEL, QuantSpec
from quantkit.errors import QuantkitError
from quantkit.files import PathLike
from quantkit.graph.rewrites.base import Rewrite
from quantkit.graph.rewrites.catalogue import REWRITES
from quantkit.platforms import cost
from quantkit.platforms.fusion import FusionRules
from quantkit.platforms.measured import CostFile, MeasuredCosts
from quantkit.platforms.workarounds.float_silu import add_after_float_silu
from quantkit.platforms.workarounds.nan_guard import bound_scores
from quantkit.platforms.workarounds.scale_before_q import add_after_scaling


@dataclass(frozen=True)
class Platform:
    name: str
    rules: FusionRules
    costs: cost.Costs
    activations: QuantSpec = INT8
    weights: QuantSpec = INT8_PER_CHANNEL
    rewrites: tuple[Rewrite, ...] = REWRITES
    workarounds: tuple[Callable[[ir.Model], None], ...] = ()  # each changes a Q/DQ model in place
    batch: int | None = None  # that its costs were measured at, if `tune` measured them
    file: Path | None = None  # that holds those costs
    precisions: tuple[str, ...] = ("int8",)  # that it has

    @property
    def precision(self) -> str:
        return self.weights.precision

    def in_precision(self, precision: str) -> "Platform":
        if self.file and precision not in self.precisions:
            raise QuantkitError(
                f"{self.file} has no times for {precision.upper()}. Save some with `quantkit tune "
                f"--precision {precision}`, or use the platform {self.name}."
            )
        if precision not in self.precisions:
            able = [x.name for x in PLATFORMS.values() if precision in x.precisions]
            raise QuantkitError(
                f"The platform {self.name} has no {precision.upper()}. Use --precision int8, or "
                f"the platform {' or '.join(able)}."
            )
        if precision == self.precision:
            return self
        activations, weights = FORMATS[precision]
        # The rewrites save kernels around INT8 convolutions.
        return replace(self, activations=activations, weights=weights, rewrites=())


# Only 8.5 has been timed. 10 and 11 take its convolutions, and TensorRT-RTX's matrix products.
# But wide ones are taken as fused, without which no ViT could have the speed that is published.
TENSORRT = Platform(
    "tensorrt",
    FusionRules(fused_matmul_width=512),
    cost.H100,
    workarounds=(bound_scores,),
    precisions=tuple(FORMATS),
)
TENSORRT8 = Platform(
    "tensorrt8",
    FusionRules(
        matmul_output=4, fuses_attention=False, quantizes_branches=False, norms_in_fp32=False
    ),
    cost.H100,
    workarounds=(add_after_scaling, add_after_float_silu),
)
# From TensorRT-RTX's layer lists. The rewrites are for kernels that it does not have.
RTX = replace(TENSORRT, name="rtx", rules=FusionRules(conv_writes_int8=False), rewrites=())
DLA = Platform(
    "dla",
    FusionRules(
        quantizes_results=True, fuses_scalars=False, fuses_attention=False, quantizes_branches=False
    ),
    cost.ORIN_DLA,
    rewrites=(),
)
PLATFORMS = {platform.name: platform for platform in (TENSORRT, TENSORRT8, RTX, DLA)}


def platform_named(name: PathLike) -> Platform:
    """One of `PLATFORMS`, or the platform of a file from `tune --save-costs`, with those costs."""
    if name in PLATFORMS:
        return PLATFORMS[str(name)]
    if not os.path.exists(name):
        raise QuantkitError(
            f"Unknown platform {os.fspath(name)!r}. Choose from {', '.join(PLATFORMS)}, or give a "
            "file from `quantkit tune --save-costs`."
        )
    file = CostFile.read(Path(name))
    if (base := PLATFORMS.get(file.platform)) is None:
        raise QuantkitError(
            f"{name} is for the unknown platform {file.platform!r:.40}. Upgrade quantkit."
        )
    costs = MeasuredCosts(base.costs, file.times.items(), file.batch)
    timed = tuple(x for x in base.precisions if x == file.precision)
    return replace(base, costs=costs, batch=file.batch, file=Path(name), precisions=timed)
