"""Shrinking: a tensor's large channels are divided by factors before their SiLU or HardSwish.

Such an activation is nearly a ReLU for large values, so `k * f(x / k)` is nearly `f(x)`. The
factors fold into the layers on both sides, and every other channel gets finer steps. It is not
exact, so each channel is shrunk only as far as that costs less than it gains.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.algorithms.equalization import ErrorModel, Evidence
from quantkit.core.params import QuantParams

_STEP = 1.25  # between two factors, and between two ranges
_FACTORS = _STEP ** np.arange(12, dtype=np.float32)
_NARROWEST = 10  # steps below the present range
# Unlike rounding, the activation's change has one sign everywhere, so its errors add up.
_COHERENCE = 6.0
_LEAST_GAIN = 1.1


def choose_shrinking(
    evidence: Evidence,
    present: QuantParams,
    inputs: np.ndarray,
    activation: Callable[[np.ndarray], np.ndarray],
) -> QuantParams | None:
    """Better parameters than the `present` ones, if there are any.

    `inputs` are samples of the activation's input, as [n, channel].
    """
    assert evidence.importance is not None
    model, exact = ErrorModel(evidence, shift=False), activation(inputs)
    changes = np.array([k * activation(inputs / k) - exact for k in _FACTORS])
    # Bias correction takes out their mean.
    bending = _COHERENCE * changes.var(axis=1) * evidence.importance.total
    tops = present.scale * present.spec.highest * _STEP ** np.arange(-_NARROWEST, len(_FACTORS))
    ones = np.ones(evidence.channels)
    rounding = model.channel_errors(tops, ones, ones)
    # For each range of the tensor, and each factor of each channel.
    errors = np.array([rounding[i : i + len(_FACTORS)] + bending for i in range(_NARROWEST + 1)])
    totals = errors.min(axis=1).sum(axis=1)
    best = int(totals.argmin())
    if totals[best] * _LEAST_GAIN >= rounding[_NARROWEST].sum():
        return None
    chosen = errors[best].argmin(axis=0)
    drift = changes.mean(axis=1)[chosen, np.arange(evidence.channels)]
    return replace(model.params(_FACTORS[chosen], float(tops[best])), drift=drift)
