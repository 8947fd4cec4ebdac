"""Judging a model during and after its calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from calibrators.wording import as_lines
from quantkit.check.compare import compare, refuse_blank_reference
from quantkit.check.comparison import Comparison
from quantkit.check.gates import Target, Verdict, judge
from quantkit.check.half_precision import as_deployed, precise_nodes
from quantkit.check.metrics.classification import Classification
from quantkit.check.metrics.detection.error import DetectionError
from quantkit.check.metrics.detection.head import Head
from quantkit.check.metrics.detection.task import Detection
from quantkit.check.metrics.language_model import LanguageModel, NextTokenError
from quantkit.check.metrics.output_error import OutputError
from quantkit.check.probing import evaluator_for
from quantkit.check.readings import Evaluator
from quantkit.check.violation import violation
from quantkit.data.labels.labels import Labels
from quantkit.data.sample_set import digest_of
from quantkit.data.samples import SampleSet
from quantkit.errors import QuantkitError
from quantkit.graph.edit import name_of
from quantkit.graph.outputs.heads import heads
from quantkit.graph.shapes import Shapes
from quantkit.observe.padding import TokenMask, mask_of
from quantkit.observe.session import OnnxRunner
from quantkit.runner import Runner, Tensors

_SEARCH_SAMPLES = 512
_FP16_SAMPLES = 4
# Without a target, the error that few would notice, in the units of each measure.
_KL_BUDGET = 0.017  # on the calibration samples; new ones then stay under about 0.02
_NEXT_TOKEN_BUDGET = 0.01  # KL too: perplexity rises by about 1%
_DETECTION_BUDGET = 0.005
_BUDGET = 0.005  # of the outputs' variance
# Within those, hardly a layer could be INT4. Who asks for it accepts a loss that shows.
_INT4_KL_BUDGET, _INT4_BUDGET = 0.1, 0.025


@dataclass(frozen=True)
class Validation:
    """How the quantized model compares with the float one."""

    comparison: Comparison
    held_out: bool  # whether nothing was fitted to its samples
    verdicts: Sequence[Verdict]
    quick: bool = False  # on a few samples, to save time

    def __post_init__(self) -> None:
        if not self.held_out:  # fitted samples can show a miss, but never that a target is met
            message = "Target: undecided. No sample could be held out; give more distinct samples."
            verdicts = [
                v if v.status == "missed" else replace(v, status="undecided", message=message)
                for v in self.verdicts
            ]
            object.__setattr__(self, "verdicts", verdicts)

    @property
    def passed(self) -> bool:
        return not self.comparison.broken and all(v.status != "missed" for v in self.verdicts)

    def to_dict(self) -> dict[str, Any]:
        verdicts = [verdict.to_dict() for verdict in self.verdicts]
        return self.comparison.to_dict() | {"held_out": self.held_out, "targets": verdicts}

    def __str__(self) -> str:
        count = self.comparison.samples
        why = "--fast holds none out" if self.quick else "too few to hold any out"
        lines = [
            f"Checked on {count:,} held-out samples, which nothing was fitted to:"
            if self.held_out
            else f"Checked on {count:,} samples that it was fitted to ({why}):",
            *(f"  {line}" for line in str(self.comparison).splitlines()),
            *map(str, self.verdicts),
        ]
        if self.comparison.broken:
            advice = "leave out --fast" if self.quick else "set --min-agreement"
            lines.append(
                f"The quantized model is not usable: {self.comparison.broken}. Check the "
                f"preprocessing, {advice}, or run `quantkit check --blame`."
            )
        return as_lines(lines)


@dataclass(frozen=True)
class Validator:
    """The float model with its samples, labels and accuracy target."""

    model: ir.Model
    name: str  # of the model, for errors
    samples: SampleSet  # all of them
    calibration: SampleSet
    held_out: SampleSet | None
    labels: Labels | None
    target: Target
    task: str | None
    device: str
    scheduler: str | None
    conf: float | None = None
    few: int | None = None  # validate on so many samples only, to save time
    precision: str = "int8"  # that was asked for

    @cached_property
    def evaluator(self) -> Evaluator:
        """How the float model's outputs are read."""
        return evaluator_for(self._reference, self.samples, self.labels, self.task, self.conf)

    @property
    def has_target(self) -> bool:
        return bool(self.target)

    def require_comparable(self) -> None:
        """Refuse a task, labels or a target that do not suit the model's outputs."""
        if self.task or self.labels is not None or self.target or self.conf is not None:
            primary = self.evaluator.primary
            if self.labels is not None:
                primary.prepare(self.labels)

    def require_varied_answers(self) -> None:
        """Refuse samples that the float model is blind to. A few usually show that it is not."""
        try:
            seen = self._against_itself()
        except QuantkitError:
            return  # the model can still be quantized; its validation will say what is wrong
        refuse_blank_reference(seen, self.name)
        if not self.few:  # calibration has better use for the memory
            del vars(self)["_reference"]

    def _against_itself(self) -> Comparison:
        run = partial(compare, self._reference, self._reference, task=self.evaluator)
        for count in (2, 8, 32, 128, _SEARCH_SAMPLES):
            seen = run(some := _spread(self.calibration, count))
            harmless = not seen.suspicion or (seen.doubt and not seen.doubt.certain)
            if harmless or count >= len(self.calibration):
                break
        # Labels may say that all samples are of one class.
        return run(some, labels=self.labels) if seen.doubt and self.labels else seen

    def fp32_nodes(
        self,
        model: ir.Model,
        unsafe: Sequence[str],
        large: Sequence[str],
        quantized: ir.Model | None = None,
    ) -> list[str]:
        """The nodes of this float model that must stay FP32; see `precise_nodes`."""
        exact, some = _Remembering(self._runner(model)), _spread(self.calibration, _FP16_SAMPLES)
        try:
            return precise_nodes(
                model,
                unsafe,
                lambda half: compare(exact, self._runner(half), some, task=self.evaluator),
                large,
                quantized,
            )
        except QuantkitError:  # outputs that cannot be compared
            return list(unsafe)

    @property
    def error_budget(self) -> float:
        if self.precision == "int4":
            has_logits = isinstance(self.evaluator.primary, Classification | LanguageModel)
            return _INT4_KL_BUDGET if has_logits else _INT4_BUDGET
        if self._dense_head:
            return _DETECTION_BUDGET
        if isinstance(self.evaluator.primary, LanguageModel):
            return _NEXT_TOKEN_BUDGET
        return _KL_BUDGET if isinstance(self.evaluator.primary, Classification) else _BUDGET

    def distance(
        self, model: ir.Model, shapes: Shapes
    ) -> OutputError | DetectionError | NextTokenError:
        if self._dense_head:
            return DetectionError(self._dense_head)
        if isinstance(task := self.evaluator.primary, LanguageModel):
            scores = [x for x in model.graph.outputs if x.name == task.output]
            return NextTokenError([name_of(heads(model, shapes, scores)[0])], self._mask)
        return OutputError(heads(model, shapes), self.task, self._mask)

    @property
    def _dense_head(self) -> Head | None:
        """The model's head, if it only detects, and lists its boxes in a fixed order."""
        task, *others = self.evaluator.tasks
        alone = isinstance(task, Detection) and not others and not task.head.extras
        return task.head if isinstance(task, Detection) and alone and task.head.slices else None

    def violation(self, candidate: ir.Model) -> float:
        """The candidate's loss over what the target allows, on samples that are not held out."""
        samples = self.calibration.select(range(min(len(self.calibration), _SEARCH_SAMPLES)))
        runner = self._runner(candidate)
        return violation(self._reference, runner, samples, self.target, self.labels, self.evaluator)

    def validate(self, candidate: ir.Model) -> Validation:
        """The verdict on the candidate as its engine will run it, with FP16 between INT8 layers."""
        return self.validate_runner(self._runner(as_deployed(candidate)))

    def validate_runner(self, candidate: Runner) -> Validation:
        samples = self.held_out or self.calibration
        comparison = compare(
            self._reference,
            candidate,
            _spread(samples, self.few) if self.few else samples,
            labels=self.labels,
            task=self.evaluator,
            scheduler=self.scheduler,
        )
        verdicts = judge(comparison, self.target)
        return Validation(comparison, self.held_out is not None, verdicts, bool(self.few))

    @cached_property
    def _mask(self) -> TokenMask | None:
        return mask_of(self.model, self.samples, self.name, self.device)

    @cached_property
    def _reference(self) -> OnnxRunner:
        return OnnxRunner(self.model, self.name, self.device)

    def _runner(self, candidate: ir.Model) -> OnnxRunner:
        return OnnxRunner(candidate, "the quantized model", self.device)


class _Remembering:
    """A `Runner` for a few samples that many trials compare with. It runs each batch once."""

    def __init__(self, runner: OnnxRunner) -> None:
        self.inputs, self.outputs = runner.inputs, runner.outputs
        self._runner, self._results = runner, dict[bytes, Tensors]()

    def run(self, feed: Mapping[str, np.ndarray]) -> Tensors:
        if (key := digest_of(feed.values())) not in self._results:
            self._results[key] = self._runner.run(feed)
        return self._results[key]


def _spread(samples: SampleSet, count: int) -> SampleSet:
    """Up to `count` samples from all over the set, whose folders may each hold one class."""
    count = min(count, len(samples))
    return samples.select(index * len(samples) // count for index in range(count))
