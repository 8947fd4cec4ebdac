"""Bias correction: take the mean error of a quantized layer out of its output."""

import numpy as np

from quantkit.algorithms.products import responses
from quantkit.core.params import QuantParams

_DRIFT_PATCHES = 512  # enough to see how far quantizing the input moves its mean


def mean_error(
    matrix: np.ndarray, rounded: np.ndarray, inputs: QuantParams, patches: np.ndarray
) -> np.ndarray:
    """For each output channel, the float layer's mean output less the quantized layer's.

    `patches` are samples of the float input, as [n, kernel position, channel].
    """
    mean, some = patches.mean(axis=0), patches[:: len(patches) // _DRIFT_PATCHES or 1]
    drift = (inputs.simulate(some) - some).mean(axis=0)
    if inputs.refit and inputs.refit.drift is not None:  # it leaves the padding as it is
        drift += inputs.refit.drift * some.any(axis=2).mean(axis=0)[:, None]
    return (responses(matrix, mean[None]) - responses(rounded, (mean + drift)[None]))[0]
