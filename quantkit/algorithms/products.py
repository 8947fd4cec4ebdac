"""What a layer's weight makes of patches of its input."""

import numpy as np


def responses(matrix: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """The results [n, channel], without bias, for patches [n, kernel position, channel].

    `matrix` is [group, output in the group, input in the group, kernel position].
    """
    count, (groups, outputs, _, taps) = len(patches), matrix.shape
    grouped = patches.reshape(count, taps, groups, -1).transpose(2, 0, 3, 1)
    rows = matrix.reshape(groups, outputs, -1)
    results = grouped.reshape(groups, count, -1) @ rows.swapaxes(1, 2)
    return results.swapaxes(0, 1).reshape(count, -1)
