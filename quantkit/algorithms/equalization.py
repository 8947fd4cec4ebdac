"""Equalization: choose each tensor's range, and a factor and an offset for each of its channels.

The aim is the least error at the outputs of the layers that read the tensor. A narrow range rounds
finely but clips, and factors that suit the activations make the weights harder to round
(SmoothQuant, Xiao et al. 2022). Each candidate is scored on all three errors. Where a tensor's
importance is known, the errors are those at the outputs of the whole model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from quantkit.algorithms.products import responses
from quantkit.core.constraints import Constraints
from quantkit.core.importance import Importance
from quantkit.core.params import QuantParams
from quantkit.core.spec import QuantSpec
from quantkit.core.statistics import Peaks

# A clipped peak has neighbours that clip too, and its error has one sign, so it does not average
# out as rounding does. It counts this many times for each position along a side of the map.
_CLIP_WEIGHT = 2.5
_ROUNDING_GAIN = 0.4  # what GPTQ leaves of the error of rounding to nearest
_FP16_NOISE = 2.0**-23  # relative and squared: a layer's scale, product and bias are each rounded
EXTRA_OP_GAIN = 1.5  # an added Mul or Add has to cut the error by this much
SMALLEST_FACTOR = 1 / 512  # keeps rescaled tensors and weights inside FP16
_RANGES = np.array([1.3, 1.15, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3])  # of the largest value seen
_FINE_RANGES = 1.41 * 0.84 ** np.arange(18)  # for a tensor whose importance is known
_COHERENCE = 3.0  # neighbours clip together and with one sign, so their errors add up
_PEAK_SHARE = 0.15  # what is left to the peaks, which cover the samples that had no gradient
# Factors are headroom * (channel's range)**a / (channel's weights)**b, for these (a, b, headroom).
_MIGRATIONS = [
    (0.0, 0.0, 1.0),
    *((a, 0.0, headroom) for a in (0.25, 0.5, 0.75, 0.9, 1) for headroom in (1, 1.3)),
    *((a, b, 1.0) for a, b in [(0.5, 0.5), (0.75, 0.25), (0.5, 0.25)]),
]


@dataclass(frozen=True)
class Evidence:
    """What is known of one quantized tensor."""

    spec: QuantSpec
    constraints: Constraints
    peaks: Peaks
    values: np.ndarray  # [n, channel], drawn at random; may be empty
    samples: int
    positions: float  # values in each channel of one sample
    weights: Sequence[np.ndarray]  # of the layers that read it: [group, output, input, position]
    amax: float | None  # a calibrator's range, where the user chose the method
    importance: Importance | None = None  # without it, only the readers' weights tell what matters

    @property
    def channels(self) -> int:
        return int(self.peaks.high.shape[1])

    def part(self, channels: np.ndarray) -> "Evidence":
        """For some of the channels."""
        known = self.importance
        return replace(
            self,
            peaks=Peaks(self.peaks.high[:, channels], self.peaks.low[:, channels]),
            values=self.values[:, channels],
            weights=[matrix[:, :, channels] for matrix in self.weights if len(matrix) == 1],
            importance=known and Importance(known.largest[channels], known.weights[channels]),
        )


def choose_params(tensors: Mapping[str, Evidence]) -> dict[str, QuantParams]:
    """Parameters for tensors that share their factors: a scale group's, or a single one."""
    every = list(tensors.values())
    constraints = every[0].constraints
    error, params = _best_in_fp16([(x, x.constraints.shifts) for x in every], constraints.scales)
    adds = any(evidence.constraints.extra_add for evidence in every)
    if adds or constraints.scales != constraints.scales_for_free:
        free = [(x, x.constraints.path is not None) for x in every]
        plain_error, plain = _best_in_fp16(free, constraints.scales_for_free)
        if plain_error < error * EXTRA_OP_GAIN:
            params = plain
    return dict(zip(tensors, params, strict=True))


def choose_shared_range(tensors: Sequence[Evidence]) -> float:
    """The range for tensors that must have one scale."""
    return _shared_top([ErrorModel(evidence, False) for evidence in tensors])


def choose_shared_shift(tensors: Sequence[Evidence]) -> tuple[float, float]:
    """One step and one offset for all channels, with the lowest code at the lowest value."""
    floor = min(float(evidence.peaks.low.min()) for evidence in tensors)
    models = [ErrorModel(evidence, True, floor) for evidence in tensors]
    params = models[0].params(None, _shared_top(models))
    return params.scale, float(params.centres[0])


def _shared_top(models: Sequence["ErrorModel"]) -> float:
    tops = max(model.reach.max() for model in models) * _FINE_RANGES
    ones = (np.ones(model.reach.shape[1]) for model in models)
    errors = sum(model.errors(tops, x, x) for model, x in zip(models, ones, strict=True))
    return float(tops[np.argmin(errors)])


def _best_in_fp16(
    tensors: Sequence[tuple[Evidence, bool]], migrate: bool
) -> tuple[float, list[QuantParams]]:
    """Each tensor comes with whether to shift it. None is, if the biases would lose more by it."""
    models = [ErrorModel(evidence, shift) for evidence, shift in tensors]
    error, params = _best(models, migrate)
    lost = sum(model.bias_error(x) for model, x in zip(models, params, strict=True))
    options = [(error + lost, params)]
    if lost > error:
        options.append(_best([ErrorModel(evidence, False) for evidence, _ in tensors], migrate))
    return min(options, key=lambda option: option[0])


def _best(models: Sequence["ErrorModel"], migrate: bool) -> tuple[float, list[QuantParams]]:
    # A residual stream carries each tensor's error on to the readers of the later ones.
    for model, later in reversed(list(pairwise(models))):
        if model.evidence.importance is None:
            model.influence = later.influence + (model.influence if model.evidence.weights else 0)
    # Each channel's range, and what it would be without the sample that set it.
    spans = np.max([model.reach[:2] / model.reach.max() for model in models], axis=0)
    spans = np.maximum(spans, SMALLEST_FACTOR)
    weights = np.sqrt(sum(model.influence for model in models))
    weights = np.maximum(weights, 0.01 * weights.max() + 1e-30)
    options = []
    for a, b, headroom in _MIGRATIONS if migrate else _MIGRATIONS[:1]:
        factors = spans**a / weights**b
        factors = np.clip(factors * (headroom / factors[0].max()), SMALLEST_FACTOR, 1)
        errors, tops = zip(*(model.score(factors[0], factors[-1]) for model in models), strict=True)
        options.append((sum(errors), factors[0] if a else None, tops))
    error, factors, tops = min(options, key=lambda option: option[0])
    return error, [model.params(factors, top) for model, top in zip(models, tops, strict=True)]


class ErrorModel:
    """Predicts one tensor's error. `levels` steps must cover its distances from `anchor`."""

    def __init__(self, evidence: Evidence, shift: bool, floor: float | None = None) -> None:
        self.evidence, self.shift, spec = evidence, shift, evidence.spec
        high, low = evidence.peaks.high.astype(float), evidence.peaks.low.astype(float)
        if evidence.amax is not None:
            high, low = (np.clip(x, -evidence.amax, evidence.amax) for x in (high, low))
        # ReLU, SiLU and GELU have a hard floor, so only their top can clip.
        self.floored = floor is not None or (shift and -low.min() < 0.25 * high.max())
        self.levels = spec.highest - spec.lowest if self.floored else spec.highest
        path = evidence.constraints.path
        if floor is not None or not shift or (path and path.relu):
            self.anchor = np.full(high.shape[1], floor or 0.0)
        elif self.floored:
            self.anchor = np.maximum(low[0] - 0.25 * (high[0] - low[0]), low.min())
        else:
            self.anchor = (high[0] + low[0]) / 2
        reach = np.maximum(high - self.anchor, 0 if self.floored else self.anchor - low)
        self.reach = np.maximum(reach, 1e-30)
        self._weigh_channels()

    def _weigh_channels(self) -> None:
        values, readers = self.evidence.values, self.evidence.weights
        self.variance = values.var(axis=0) if len(values) > 1 else self.reach[0] ** 2 / 16
        self.busy = (values != 0).mean(axis=0) if len(values) > 1 else 1.0  # zeros round exactly
        self.influence = np.full(self.reach.shape[1], 0.0 if readers else 1.0)
        self.largest_weights = []
        for matrix in readers:
            self.influence += np.einsum("goct,goct->gc", matrix, matrix).ravel()
            self.largest_weights.append((_largest_tap(matrix), matrix.shape[3]))
        # Errors are relative to the signal, so that those of different tensors can be added.
        self.signal = float(self.influence @ self.variance) + 1e-30
        self.influence /= self.signal
        if (importance := self.evidence.importance) is not None:
            self.signal *= self.influence.sum() / (importance.total.sum() + 1e-30)
            self.signal += 1e-30
            self.influence = importance.total

    def score(self, factors: np.ndarray, unseen: np.ndarray) -> tuple[float, float]:
        """The least error with these factors, and the range that gives it.

        A channel's highest peak meets `unseen`, the factors chosen without it, as new samples will.
        """
        evidence = self.evidence
        # What a gate makes of a clipped peak is not known without the importance.
        shares = _RANGES[_RANGES >= 1] if evidence.constraints.gated else _RANGES
        shares = shares if evidence.importance is None else _FINE_RANGES
        tops = (self.reach[0] / factors).max() * shares
        if evidence.amax is not None:
            tops = np.array([self.reach.max() if self.anchor.any() else evidence.amax])
        tops = np.minimum(tops, evidence.constraints.top)
        errors = self.errors(tops, factors, unseen)
        best = int(np.argmin(errors))
        return float(errors[best]) + self._weight_error(factors), float(tops[best])

    def errors(self, tops: np.ndarray, factors: np.ndarray, unseen: np.ndarray) -> np.ndarray:
        """Of rounding and clipping, for each of these ranges."""
        return self.channel_errors(tops, factors, unseen).sum(axis=1)

    def channel_errors(
        self, tops: np.ndarray, factors: np.ndarray, unseen: np.ndarray
    ) -> np.ndarray:
        evidence, ranges = self.evidence, tops[:, None] * factors
        rounding = (ranges / self.levels) ** 2 / 12
        # A channel that hardly moves rounds to a constant, which bias correction takes out.
        noise = np.minimum(self.busy * rounding, 4 * self.variance + rounding / 100)
        lost = np.maximum(self.reach[0] - tops[:, None] * unseen, 0) ** 2
        for peaks in self.reach[1:]:
            excess = np.maximum(peaks - ranges, 0)
            if not excess.any():
                break
            lost += excess**2
        lost *= _CLIP_WEIGHT / evidence.samples / evidence.positions**0.5
        if (importance := evidence.importance) is None:
            return (noise + lost) * self.influence
        clipped = importance.above(self.anchor + ranges)
        clipped += 0 if self.floored else importance.below(self.anchor - ranges)
        measured = importance.noise(np.sqrt(rounding)) + _COHERENCE * clipped
        return measured + _PEAK_SHARE * lost * self.influence

    def _weight_error(self, factors: np.ndarray) -> float:
        total = 0.0
        for largest, taps in self.largest_weights:
            grouped = factors.astype(np.float32).reshape(len(largest), 1, -1)
            steps = (largest * grouped).max(axis=2) / self.evidence.spec.highest
            energy = taps * (self.variance / factors**2).reshape(len(largest), -1).sum(axis=1)
            total += float((steps.astype(float) ** 2).sum(axis=1) @ energy) / 12
        return _ROUNDING_GAIN * total / self.signal

    def bias_error(self, params: QuantParams) -> float:
        """What FP16 loses where the readers' biases give back the offsets."""
        if params.offsets is None:
            return 0.0
        total = 0.0
        for matrix in self.evidence.weights:
            biases = responses(matrix, np.tile(params.offsets, (1, matrix.shape[3], 1)))
            total += float((biases.astype(float) ** 2).sum())
        return _FP16_NOISE * total / self.signal

    def params(self, factors: np.ndarray | None, top: float) -> QuantParams:
        spec, step, offsets = self.evidence.spec, top / self.levels, None
        if self.shift:
            # The biases give back half the range, so the step must survive a conversion to FP16.
            fraction, exponent = math.frexp(step)
            step = math.ldexp(math.floor(fraction * 2**11), exponent - 11)
            # Zero stays a level: most of the values of a ReLU or SiLU lie at it.
            steps = step * (1 if factors is None else factors)
            place = self.anchor / steps
            place = np.floor(place) - spec.lowest if self.floored else np.rint(place)
            offsets = (place * steps).astype(np.float32)
        factors = None if factors is None else factors.astype(np.float32)
        return QuantParams(spec, step, factors, offsets, self.evidence.constraints.axis)


def _largest_tap(matrix: np.ndarray) -> np.ndarray:
    largest = abs(matrix[..., 0])
    for tap in range(1, matrix.shape[3]):  # much faster than a reduction over a short last axis
        np.maximum(largest, abs(matrix[..., tap]), out=largest)
    return largest
