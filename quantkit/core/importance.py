"""How much a model's outputs depend on a tensor's values, by channel and by their size."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantkit.core.params import QuantParams

_BINS = 97
# The middle of each bin, as a share of its channel's largest magnitude. They crowd around zero.
_ROOTS = np.linspace(-1, 1, _BINS, dtype=np.float32)
_LEVELS = _ROOTS * abs(_ROOTS)


@dataclass(frozen=True)
class Importance:
    """A histogram for each channel, in which a value counts with its squared gradient.

    An error `e` in one value moves the outputs by about that weight times `e * e`. This is the
    diagonal of the Fisher information.
    """

    largest: np.ndarray  # magnitude in each channel
    weights: np.ndarray  # [channel, bin]

    @classmethod
    def empty(cls, largest: np.ndarray) -> "Importance":
        return cls(np.maximum(largest, 1e-30), np.zeros((len(largest), _BINS), np.float32))

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Count values [n, channel] with their weights."""
        bins = (self._place(values) + 0.5).astype(np.intp) + _BINS * np.arange(len(self.largest))
        np.add.at(self.weights.reshape(-1), bins.ravel(), weights.ravel())

    @cached_property
    def total(self) -> np.ndarray:
        return self.weights.sum(axis=1, dtype=float)

    def above(self, limits: np.ndarray) -> np.ndarray:
        """The error of clipping each channel from above, at limits [..., channel]."""
        return self._at(self._curves[0], limits)

    def below(self, limits: np.ndarray) -> np.ndarray:
        return self._at(self._curves[1], limits)

    def noise(self, sizes: np.ndarray) -> np.ndarray:
        """The error of rounding with noise of these sizes. A smaller value just becomes zero."""
        # Relative to the noise itself, the curve is smooth enough to interpolate.
        return self._at(self._curves[2], sizes) * (sizes / self.largest.astype(float)) ** 2

    @cached_property
    def _curves(self) -> list[np.ndarray]:
        """Each error for a limit at each bin, relative to the channel's largest value."""
        gaps, squares = _LEVELS[:, None] - _LEVELS, np.maximum(_LEVELS**2, 1e-12)
        lost = np.minimum(1, _LEVELS[:, None] ** 2 / squares)
        return [self.weights @ x for x in (gaps.clip(0) ** 2, gaps.clip(None, 0) ** 2, lost)]

    def _at(self, curve: np.ndarray, values: np.ndarray) -> np.ndarray:
        place, channels = self._place(values), np.arange(len(curve))
        first = np.minimum(place.astype(np.intp), _BINS - 2)
        low, high = curve[channels, first], curve[channels, first + 1]
        return (low + (place - first) * (high - low)) * self.largest.astype(float) ** 2

    def _place(self, values: np.ndarray) -> np.ndarray:
        shares = np.clip(values / self.largest, -1, 1)
        return (np.copysign(np.sqrt(abs(shares)), shares) + 1) * ((_BINS - 1) / 2)


def rounding_noise(
    importance: Mapping[str, Importance], params: Mapping[str, QuantParams]
) -> dict[str, np.ndarray]:
    """For each channel of each tensor in both, the error at the outputs from rounding it."""
    return {
        t: x.noise(abs(params[t].steps) / 12**0.5) for t, x in importance.items() if t in params
    }
