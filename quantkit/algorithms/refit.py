"""Refitting: factors for the channels of a SiLU or HardSwish, which none can pass exactly.

For a factor `k`, least squares give the `a` and `b` with which `k * f(a * x + b)` is closest to
`f(x)`, over the values that the channel takes. That is close for a large channel, where `f` is
nearly a ReLU, and for a narrow one, where it is nearly a line. All three fold into the layers on
both sides. Each channel gets the factor with the least sum of that change and its rounding error.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.algorithms.equalization import ErrorModel, Evidence
from quantkit.core.params import QuantParams, Refit

Activation = Callable[[np.ndarray], np.ndarray]

_STEP = 1.25  # between two factors, and between two ranges
_POWERS = np.arange(-16, 12)  # of that step: the factors
_RANGES = np.arange(-10, 5)  # the same for the ranges, from the present one
_POINTS = 32  # that stand for a channel's values
_ITERATIONS = 3
_SLOPES = (1e-3, 100)  # the least and the most; they keep the weights inside FP16
_NUDGE = 0.01  # for the activation's slope
# Unlike rounding, the activation's change is alike in neighbouring places, so its errors add up.
_COHERENCE = 10.0
_LEAST_GAIN = 1.1


def choose_refit(
    evidence: Evidence, present: QuantParams, inputs: np.ndarray, activation: Activation, at: str
) -> QuantParams | None:
    """Better parameters than the `present` ones, if there are any.

    `inputs` are samples of the activation's input `at`, as [n, channel].
    """
    assert evidence.importance is not None
    model, channels = ErrorModel(evidence, shift=False), np.arange(evidence.channels)
    # Below zero the activation has no room, so a channel that stays there is turned over.
    turned = (_POWERS[:, None] < 0) & (evidence.peaks.high[0] <= 0)
    factors = (np.where(turned, -1, 1) * _STEP ** _POWERS[:, None]).astype(np.float32)
    curves = _Curves(inputs, activation, factors)
    lines = curves.fitted()
    drifts, variances = curves.changes(lines)
    bending = _COHERENCE * variances * evidence.importance.total
    top, ones = present.scale * present.spec.highest, np.ones(evidence.channels)
    powers = np.arange(_RANGES[0] + _POWERS[0], _RANGES[-1] + _POWERS[-1] + 1)
    rounding = model.channel_errors(top * _STEP**powers, ones, ones)
    # For each range of the tensor, and each factor of each channel.
    errors = rounding[_RANGES[:, None] + _POWERS - powers[0]] + bending
    totals = errors.min(axis=1).sum(axis=1)
    best = int(totals.argmin())
    if totals[best] * _LEAST_GAIN >= rounding[-powers[0]].sum():
        return None
    chosen = errors[best].argmin(axis=0), channels
    params = model.params(factors[chosen], float(top * _STEP ** _RANGES[best]))
    return replace(params, refit=Refit(at, lines[0][chosen], lines[1][chosen], drifts[chosen]))


class _Curves:
    """Each channel's activation over each of its factors, as [point, factor, channel].

    Lines are the slopes `a` and the intercepts `b`, as [2, factor, channel].
    """

    def __init__(self, inputs: np.ndarray, activation: Activation, factors: np.ndarray) -> None:
        self.x, self.shares = (x[:, None] for x in _histograms(inputs))
        self.activation, self.factors = activation, factors
        self.wanted = activation(self.x) / factors

    def fitted(self) -> np.ndarray:
        """Gauss-Newton, from the better of two guesses: a ReLU's line, and a straight one's."""
        as_relu = np.stack([1 / self.factors, np.zeros_like(self.factors)])
        lines = self._better(as_relu, self._solve(np.ones((), np.float32), self.wanted))
        for _ in range(_ITERATIONS):
            inputs = lines[0] * self.x + lines[1]
            got = self.activation(inputs)
            slopes = (self.activation(inputs + _NUDGE) - got) / _NUDGE
            lines = self._better(lines, lines + self._solve(slopes, self.wanted - got))
        return lines

    def changes(self, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of the activation's change, in the float model's units."""
        change = self._misses(lines) * self.factors
        mean = self._mean(change)
        return mean, self._mean((change - mean) ** 2)

    def _better(self, lines: np.ndarray, others: np.ndarray) -> np.ndarray:
        old, new = (self._mean(self._misses(x) ** 2) for x in (lines, others))
        allowed = abs(others[0]).clip(*_SLOPES) == abs(others[0])
        return np.where(allowed & (new < old), others, lines)

    def _misses(self, lines: np.ndarray) -> np.ndarray:
        return self.activation(lines[0] * self.x + lines[1]) - self.wanted

    def _solve(self, slopes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The line that, multiplied by `slopes`, is closest to `wanted`."""
        weight = self._mean(slopes**2) + 1e-12
        centre = self._mean(slopes**2 * self.x) / weight
        moved = slopes * (self.x - centre)
        slope = self._mean(moved * wanted) / (self._mean(moved**2) + 1e-12)
        return np.stack([slope, self._mean(slopes * wanted) / weight - slope * centre])

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return (self.shares * values).sum(axis=0)


def _histograms(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each channel, the mean and the share of the values in each bin, as [bin, channel]."""
    count, channels = values.shape
    places = (values - values.min(axis=0)) / (np.ptp(values, axis=0) + 1e-30)
    bins = np.rint(places * (_POINTS - 1)).astype(np.intp) * channels + np.arange(channels)
    counts, sums = (
        np.bincount(bins.ravel(), x, _POINTS * channels).reshape(_POINTS, -1).astype(np.float32)
        for x in (None, values.ravel())
    )
    return sums / counts.clip(1), counts / count
