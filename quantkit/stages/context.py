"""What the stages are given, and what they add."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from calibrators.matching import Match
from calibrators.methods.base import Calibrator
from calibrators.ranges import Scales
from quantkit.core.constraints import Constraints
from quantkit.core.importance import Importance
from quantkit.core.params import ModelParams
from quantkit.core.plan import QuantPlan
from quantkit.core.statistics import Observers, Statistics
from quantkit.data.samples import SampleSet
from quantkit.graph.shapes import Shapes
from quantkit.platforms.base import Platform
from quantkit.search.sensitivity import Distance
from quantkit.stages.float_model import FloatModel

Stage = Callable[["Context"], "Context"]


class Validator(Protocol):
    """Judges a quantized model against the float one. The package `check` provides it."""

    @property
    def has_target(self) -> bool:
        """Whether the user set an accuracy target."""

    @property
    def error_budget(self) -> float:
        """Without a target, the most error that is allowed, as `distance` measures it."""

    def distance(self, model: ir.Model, shapes: Shapes) -> Distance:
        """The measure of error in the results of `model`, the float model as it now is."""

    def violation(self, candidate: ir.Model) -> float:
        """The candidate's loss over the loss that the target allows."""

    def fp32_nodes(
        self,
        model: ir.Model,
        unsafe: Sequence[str],
        large: Sequence[str],
        quantized: ir.Model | None = None,
    ) -> list[str]:
        """The nodes that must stay FP32 in `model`, which is `quantized` without its Q/DQ.

        Those in `unsafe` have values too large or too small for FP16; those in `large`, too large.
        """

    def validate(self, candidate: ir.Model) -> Any:
        """The verdict on held-out samples."""


@dataclass(frozen=True, kw_only=True)
class Context:
    # Given at the start.
    source: FloatModel
    source_shapes: Shapes
    model: ir.Model  # the float model. Stages copy it before they change it.
    shapes: Shapes
    platform: Platform
    batch: int  # that the engine's time is predicted for
    samples: SampleSet | None = None  # to calibrate on; the validator has the held-out ones
    validator: Validator | None = None
    calibrator: Calibrator | None = None  # the range method, if the user chose one
    scale_file: Scales = field(default_factory=lambda: Scales({}))
    keep_float: Sequence[str] = ()
    every_tensor: bool = False  # whether the ranges of unquantized tensors are wanted too
    device: str = "cpu"
    scheduler: str | None = None
    stages: Sequence[Stage] = ()  # the list that is being run

    # Added by the stages, in this order.
    rewrites: Sequence[str] = ()  # the exact rewrites that changed `model`
    plan: QuantPlan = field(default_factory=lambda: QuantPlan((), {}))
    match: Match | None = None  # how the scale file's names fit the model
    imported: Mapping[str, float] = field(default_factory=dict)  # the scale file's ranges
    observers: Observers = field(default_factory=Observers)
    statistics: Statistics = field(default_factory=Statistics)
    importance: Mapping[str, Importance] = field(default_factory=dict)
    constraints: Mapping[str, Constraints] = field(default_factory=dict)
    method: Calibrator | None = None  # the range method that was used
    ranges: Mapping[str, float] = field(default_factory=dict)
    params: ModelParams = field(default_factory=ModelParams)
    notes: Sequence[str] = ()  # for the summary
    sensitivity: Mapping[tuple[str, ...], float] = field(default_factory=dict)  # by scale group
    expected_speedup: float = 1.0
    quantized: ir.Model | None = None  # from here on, the plan has this model's tensor names
    scales: Scales = field(default_factory=lambda: Scales({}))  # what `--save-scales` writes
    validation: Any = None
    validation_error: str | None = None  # why validation broke off
