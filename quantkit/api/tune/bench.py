"""Trying a plan on the GPU: its engine is built, timed beside the others, and checked."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit import progress
from quantkit.api.calibration import Calibration
from quantkit.api.tune.folder import WorkFolder
from quantkit.api.tune.plans import Candidate
from quantkit.check.half_precision import output_loss
from quantkit.check.validation import Validation, Validator
from quantkit.engine.build.options import BuildOptions
from quantkit.engine.inspect.dumps import Dump, Layer, Tensor
from quantkit.engine.inspect.profile import timed_layers
from quantkit.errors import QuantkitError
from quantkit.isolated import Process, isolated
from quantkit.runner import Tensors, TensorSpec
from quantkit.search.attribution import kernel_times, without_overhead
from quantkit.search.tuning import MOST_BUILDS, Trial, measured_costs

# Without a target, an engine may have this multiple of its simulation's error, or this share of
# its outputs' variance. The search has held the simulation to the error budget.
_OVER_SIMULATION, _HARMLESS = 2, 0.005


@dataclass
class Bench:
    folder: WorkFolder
    options: BuildOptions
    validator: Validator
    deadline: float
    start: Callable[[str, float, bool], AbstractContextManager[Process]] = isolated
    notes: list[str] = field(default_factory=list)

    def attempt(self, name: str, plan: Candidate, earlier: Sequence[Trial]) -> list[Trial]:
        """The earlier trials, timed again, and this one."""
        trial = Trial(name=name, key=plan.key, sensitivity=plan.sensitivity)
        title = f"Plan {len(earlier) + 1} of at most {MOST_BUILDS} ({name})"
        calibration, start = plan.finished(), time.monotonic()
        try:
            notes = self._build(calibration, plan.key, title)
            details = _described(calibration) | {
                "seconds": time.monotonic() - start,
                "notes": notes,
            }
            with self._worker() as worker:
                with progress.waiting(f"{title}: timing"):
                    trials, profile = self._timed(worker, [*earlier, trial])
                runner = _Remote(worker, self.folder.engine(plan.key), self.options)
                validation = self.validator.validate_runner(runner)
        except QuantkitError as error:
            self.folder.engine(plan.key).unlink(missing_ok=True)
            return [*earlier, replace(trial, failure=str(error), details=_described(calibration))]
        *earlier, trial = trials
        trial = _with_layers(replace(trial, details=details), earlier, plan, calibration, profile)
        return [*earlier, _judged(trial, validation, calibration)]

    def timed_again(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those of an earlier run; none if their engines no longer run."""
        try:
            with self._worker() as worker, progress.waiting("Timing the last run's engines"):
                return self._timed(worker, trials)[0]
        except QuantkitError:
            for trial in trials:
                self.folder.engine(trial.key).unlink(missing_ok=True)
            return []

    def _build(self, calibration: Calibration, key: str, title: str) -> list[str]:
        model, engine = self.folder.model(key), self.folder.engine(key)
        if model.exists() and engine.exists():  # the last run was stopped while it timed this one
            return []
        calibration.save(model, force=True)

        def build(options: BuildOptions) -> list[str]:
            with self._worker() as worker, progress.waiting(f"{title}: building") as show:
                worker.on_status = show
                built = worker.call("build", model=model, engine=engine, options=asdict(options))
                return built["notes"]

        try:
            return build(self.options)
        except QuantkitError as error:
            if not (self.options.timing_cache and Path(self.options.timing_cache).exists()):
                raise
            # 8.5 can fail on a cache with the timings of what its compiler Myelin made.
            notes = build(uncached := replace(self.options, timing_cache=None))
            self.notes.append(f"Went on without the timing cache, which failed a build: {error}")
            self.options = uncached
            return notes

    def _timed(self, worker: Process, trials: Sequence[Trial]) -> tuple[list[Trial], Any]:
        keys = [trial.key for trial in trials if not trial.failure]
        engines = list(map(self.folder.engine, keys))
        found = worker.call("time", engines=engines, plugins=self.options.plugins)
        rounds = dict(zip(keys, found["rounds"], strict=True))
        return [replace(x, rounds=rounds.get(x.key, ())) for x in trials], found

    def _worker(self) -> AbstractContextManager[Process]:
        return self.start("quantkit.api.tune.worker", self.deadline, self.options.verbose)


class _Remote:
    """A `Runner` for an engine in the worker's process."""

    def __init__(self, worker: Process, engine: Path, options: BuildOptions) -> None:
        self._worker = worker
        self.inputs: Sequence[TensorSpec]
        self.outputs: Sequence[TensorSpec]
        self.inputs, self.outputs = (
            [TensorSpec(name, np.dtype(dtype), tuple(shape)) for name, dtype, shape in specs]
            for specs in worker.call("load", engine=engine, plugins=options.plugins)
        )

    def run(self, feed: Mapping[str, np.ndarray]) -> Tensors:
        return self._worker.call("run", dict(feed))


def _described(calibration: Calibration) -> dict[str, Any]:
    plan = calibration.plan
    return {
        "quantized_layers": len(plan.quantized),
        "all_layers": len(plan.layers),
        "quantized_share": plan.quantized_share,
        "rewrites": list(calibration.rewrites),
    }


def _with_layers(
    trial: Trial, earlier: Sequence[Trial], plan: Candidate, calibration: Calibration, profile: Any
) -> Trial:
    layers = [
        Layer(**x | {end: tuple(Tensor(**y) for y in x[end]) for end in ("inputs", "outputs")})
        for x in profile["layers"]
    ]
    times, c = without_overhead(profile["times"], trial.ms), plan.context
    costs = measured_costs(earlier, c.platform.costs, c.batch)
    expected = [costs.ms(kernel, c.batch) for kernel in plan.kernels]
    known = [index for index, kernel in enumerate(plan.kernels) if costs.knows(kernel)]
    measured = kernel_times(plan.blocks, expected, calibration.model, layers, times, known)
    rows = [asdict(layer) for layer in timed_layers(times, Dump(layers, []))]
    kernels = list(zip(plan.kernels, measured, strict=True))
    return replace(trial, kernels=kernels, details=trial.details | {"layers": rows})


def _judged(trial: Trial, validation: Validation, calibration: Calibration) -> Trial:
    loss = float(output_loss(validation.comparison))
    why = _rejection(validation, loss, calibration)
    details = {"rejected": why, "check": validation.to_dict(), "summary": str(validation)}
    return replace(trial, accurate=why is None, loss=loss, details=trial.details | details)


def _rejection(validation: Validation, loss: float, calibration: Calibration) -> str | None:
    """Why the engine is not accurate enough, or None."""
    if broken := validation.comparison.broken:
        return broken
    if validation.verdicts:
        # Few samples often cannot tell. FP16 then has the benefit of the doubt, and INT8 has not.
        doubted = calibration.plan.quantizers and not all(x.passed for x in validation.verdicts)
        return "misses the target" if doubted or not validation.passed else None
    simulated = output_loss(calibration.check.comparison) if calibration.check else 0.0
    if loss > max(_OVER_SIMULATION * simulated, _HARMLESS):
        return f"has a squared error of {loss:.1%}, where its simulation has {simulated:.1%}"
    return None
