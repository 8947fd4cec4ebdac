"""The plans that `tune` chooses from: one calibration, whose last stages are run for each."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from quantkit import pipeline
from quantkit.api.calibrate import Calibration, summarize
from quantkit.platforms.cost import Costs, Kernel
from quantkit.platforms.fusion import Block
from quantkit.search.timings import predicted_kernels
from quantkit.stages.context import Context, Stage
from quantkit.stages.rewrite import all_fp16, gains_nothing
from quantkit.stages.select import measure_sensitivity, selector


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Candidate:
    """A plan that is chosen, but not yet written into a model."""

    context: Context
    remaining: Sequence[Stage]

    @cached_property
    def key(self) -> str:
        return digest(self.context.rewrites, sorted(self.context.plan.quantizers))

    @cached_property
    def blocks(self) -> dict[Block, list[Kernel]]:
        c = self.context
        return predicted_kernels(c.model, c.shapes, c.plan, c.platform)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for each in self.blocks.values() for kernel in each]

    @property
    def sensitivity(self) -> float:
        return sum(self.context.sensitivity[group] for group in self.context.plan.groups)

    def finished(self) -> Calibration:
        return summarize(pipeline.run(self.remaining, self.context))


class Planner:
    """Runs the stages before `select`, which hold all the slow work, once."""

    def __init__(self, context: Context, stages: Sequence[Stage] = pipeline.DEFAULT) -> None:
        cut = stages.index(pipeline.select)
        self._remaining = pipeline.without(stages[cut + 1 :], pipeline.undo_useless_rewrites)
        # Other costs will ask for other plans, so every sensitivity is needed.
        self._context = pipeline.run([*stages[:cut], measure_sensitivity], context)
        self.costs, self.batch = context.platform.costs, context.batch
        self._select = selector(self._context)
        self.fp16 = Candidate(all_fp16(self._context), self._remaining)

    def choose(self, costs: Costs, limit: float) -> Candidate:
        platform = self._context.platform
        if costs is not self.costs:
            platform = replace(platform, costs=costs, batch=self.batch)
        chosen = self._select(platform, limit)
        return self.fp16 if gains_nothing(chosen) else Candidate(chosen, self._remaining)
