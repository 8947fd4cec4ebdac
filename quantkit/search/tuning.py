"""Which plan `tune` builds next, and which of the engines wins. Nothing here needs a GPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Protocol, TypeVar

from quantkit.platforms.cost import Costs, Kernel
from quantkit.platforms.measured import MeasuredCosts, Timed

MOST_BUILDS = 6
FP16, ESTIMATED, CORRECTED, EXPLORING = "fp16", "estimated", "corrected", "exploring"
REWRITTEN = "rewritten"
_NOISE = 0.01  # two builds of one model differ by this share, however well each is timed
_LEAST_GAIN = 0.015  # of the best engine's time, that a plan must promise to be worth a build
# An exploring plan takes untimed kernels to cost this share of their estimate.
_HOPE, _LAST_HOPE = 0.75, 0.4
_LEAST_HOPED_GAIN = 0.05


class Plan(Protocol):
    @property
    def key(self) -> str:
        """Equal for two plans that make the same engine."""

    @property
    def kernels(self) -> Sequence[Kernel]: ...


P = TypeVar("P", bound=Plan)


class Planner(Protocol[P]):
    fp16: P
    costs: Costs  # the estimates to start from
    batch: int

    def choose(self, costs: Costs, limit: float) -> P:
        """The fastest accurate plan by these costs, with summed sensitivities under `limit`."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A plan that was built, and what its engine did."""

    name: str  # why it was tried
    key: str
    sensitivity: float  # of its quantizers, summed
    kernels: Sequence[Timed] = ()
    rounds: Sequence[float] = ()  # its ms in each turn, when all engines were last timed
    accurate: bool = False
    loss: float = math.inf  # of its outputs, on the held-out samples
    failure: str | None = None  # why there is no engine
    details: dict[str, Any] = field(default_factory=dict)  # for the reports

    @property
    def ms(self) -> float:
        return median(self.rounds) if self.rounds else math.inf


def next_plan(trials: Sequence[Trial], planner: Planner[P]) -> tuple[str, P] | None:
    """The next plan to build with its name, or None if no other is worth it."""
    hopeless = len(trials) > 1 and all(x.failure for x in trials)
    if hopeless or len(trials) >= MOST_BUILDS:
        return None
    tried = {trial.key for trial in trials}
    proposals = _proposals(trials, planner)
    return next(((name, plan) for name, plan in proposals if plan.key not in tried), None)


def _proposals(trials: Sequence[Trial], planner: Planner[P]) -> Iterator[tuple[str, P]]:
    yield FP16, planner.fp16
    start, batch = planner.costs, planner.batch
    names = {trial.name for trial in trials}
    if names == {FP16}:
        yield ESTIMATED, planner.choose(start, math.inf)
    costs, best = measured_costs(trials, start, batch), winner(trials)
    steps: list[tuple[str, Costs, float]] = [(CORRECTED, costs, _LEAST_GAIN)]
    if EXPLORING not in names:
        # With two builds left, this is the last chance to explore and then use what that shows.
        place = 0 if len(trials) == MOST_BUILDS - 2 else 1
        steps.insert(place, (EXPLORING, _Hopeful(costs, _HOPE), _LEAST_HOPED_GAIN))
        if not any(trial.sensitivity for trial in trials):  # FP16 must not win on estimates alone
            steps.append((EXPLORING, _Hopeful(costs, _LAST_HOPE), _LEAST_HOPED_GAIN))
    to_beat = sum(costs.ms(x, batch) for x, _ in best.kernels) if best else math.inf
    for name, priced, gain in steps:
        plan = planner.choose(priced, _sensitivity_limit(trials))
        if sum(priced.ms(x, batch) for x in plan.kernels) < (1 - gain) * to_beat:
            yield name, plan
    if best and not best.sensitivity:  # INT8 did not pay, but the rewrites alone may
        yield REWRITTEN, planner.choose(start, 0)


def measured_costs(trials: Sequence[Trial], start: Costs, batch: int) -> MeasuredCosts:
    """`start`, corrected by every engine. Their latest latencies make up for a drifting clock."""
    timed: list[Timed] = []
    for trial in trials:
        if total := sum(ms for _, ms in trial.kernels):
            timed += [(kernel, ms * trial.ms / total) for kernel, ms in trial.kernels]
    return MeasuredCosts(start, timed, batch)


@dataclass(frozen=True)
class _Hopeful:
    """Costs that favour what was never timed: only a build can show that an estimate is wrong."""

    costs: MeasuredCosts
    share: float

    def ms(self, kernel: Kernel, batch: int) -> float:
        ms = self.costs.ms(kernel, batch)
        if self.costs.knows(kernel):
            return ms
        if kernel.int8:  # on paper, twice as fast as FP16
            ms = min(ms, self.costs.ms(kernel._replace(int8=False, macs=kernel.macs / 2), batch))
        return self.share * ms


def _sensitivity_limit(trials: Sequence[Trial]) -> float:
    """Halfway from the plans that passed to the most careful one that did not."""
    failed = min((x.sensitivity for x in trials if x.sensitivity and not x.accurate), default=None)
    if failed is None:
        return math.inf
    passed = (x.sensitivity for x in trials if x.accurate and x.sensitivity < failed)
    return (max(passed, default=0) + failed) / 2


def winner(trials: Sequence[Trial]) -> Trial | None:
    """The fastest accurate engine. Of those within the noise of it, the most accurate."""
    passed = [trial for trial in trials if trial.accurate]
    if not passed:
        return None
    fastest = min(passed, key=lambda trial: trial.ms)
    return min((x for x in passed if not is_faster(fastest, x)), key=lambda x: (x.loss, x.ms))


def is_faster(first: Trial, second: Trial) -> bool:
    """Whether the difference is more than noise. Comparing turn by turn takes out any drift."""
    gains = [b - a for a, b in zip(first.rounds, second.rounds, strict=True)]
    # Medians, so that one disturbed turn decides nothing. `noise` is twice the median's error.
    gain = median(gains)
    noise = 3.7 * median(abs(x - gain) for x in gains) / math.sqrt(len(gains))
    return gain > max(noise, _NOISE * second.ms)
