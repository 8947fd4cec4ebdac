"""One number for how far a model's raw results moved: squared error over their variance."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.check.metrics.base import Probe
from quantkit.check.metrics.classification import Classification
from quantkit.check.metrics.scores import log_softmax
from quantkit.check.readings import choose
from quantkit.graph.edit import kind, name_of
from quantkit.observe.padding import TokenMask
from quantkit.runner import Tensors

_BLOCK = 1 << 18  # values
_FEWEST = 9  # values to take a variance from
# Of a classifier's logits, only the likeliest count, and only against each other. The rest, and a
# shift of them all, can move by many times their variance without changing a probability.
_LIKELY_CLASSES = 50
_LOGIT_WEIGHT = 0.6  # their error is then close to the KL divergence


class OutputError:
    def __init__(self, heads: Sequence[ir.Value], task: str | None, mask: TokenMask | None) -> None:
        self.tensors, self._task = [name_of(value) for value in heads], task
        self._mask = mask
        self._decoders = {kind(use.node) for value in heads for use in value.uses()}

    def __call__(self, result: Tensors, truth: Tensors, feed: Tensors) -> float:
        errors = []
        for name in self.tensors:
            got, wanted, weight = result[name], truth[name], 1.0
            if got.shape != wanted.shape:  # as after a threshold
                errors.append(1.0)
                continue
            if (real := self._real_tokens(wanted, feed)) is not None:
                got, wanted = got[real], wanted[real]
            elif self._are_logits(wanted, feed):
                got, wanted = _likely(*(x.reshape(len(x), -1) for x in (got, wanted)))
                weight = _LOGIT_WEIGHT
            if not (usable := np.isfinite(wanted)).all():
                got, wanted = got[usable], wanted[usable]
            if not wanted.size:
                continue
            if spread := _spread(wanted):
                errors.append(weight * _mean_squared_error(got, wanted) / spread)
        return float(np.minimum(np.mean(errors), 1e12)) if errors else 0.0

    def direction(self, truth: Tensors, feed: Tensors, random: np.random.Generator) -> Tensors:
        found = {}
        for name in self.tensors:
            wanted = np.nan_to_num(truth[name], posinf=0, neginf=0)
            signs = random.choice(np.float32([-1, 1]), wanted.shape)
            if (real := self._real_tokens(wanted, feed)) is not None:
                signs *= real[..., None] * _unit(wanted[real], len(self.tensors))
            elif self._are_logits(wanted, feed):  # the KL divergence, to second order
                shares = np.exp(log_softmax(wanted.reshape(len(wanted), -1)))
                signs = signs.reshape(shares.shape) * np.sqrt(shares / 2)
                signs -= shares * signs.sum(axis=1, keepdims=True)
            else:
                signs *= _unit(wanted, len(self.tensors))
            found[name] = signs.reshape(wanted.shape).astype(np.float32)
        return found

    def _real_tokens(self, values: np.ndarray, feed: Tensors) -> np.ndarray | None:
        """Which rows are not padding, if `values` has one for each token."""
        if self._mask and values.ndim == 3 and values.shape[:2] == feed[self._mask.name].shape:
            return self._mask.real(feed)
        return None

    def _are_logits(self, values: np.ndarray, feed: Tensors) -> bool:
        """Whether each row goes through one softmax, in the model or after it."""
        if len(self.tensors) > 1 or "Sigmoid" in self._decoders:
            return False
        if values.ndim < 2 or values[:1].size < _FEWEST or not np.isfinite(values).all():
            return False
        if self._task not in (None, Classification.name):
            return False
        requested = bool(self._task or self._decoders & {"Softmax", "LogSoftmax"})
        tokens = feed[self._mask.name].shape[1] if self._mask else None
        probe = Probe({self.tensors[0]: values[:1]}, tokens=tokens)
        chosen = requested or isinstance(choose(probe, None).primary, Classification)
        return chosen and probe.is_vector(self.tensors[0])


def _spread(values: np.ndarray) -> float:
    centre = values.mean(dtype=float) if values.size >= _FEWEST else 0.0
    return _mean_squared_error(values, np.broadcast_to(centre, values.size))


def _mean_squared_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """In float64, a block at a time: a whole large map would take several times its memory."""
    got, wanted, total = got.reshape(-1), wanted.reshape(-1), 0.0
    for start in range(0, got.size, _BLOCK):
        error = got[start : start + _BLOCK].astype(float) - wanted[start : start + _BLOCK]
        usable: np.ndarray = np.nan_to_num(error, nan=1e6)
        total += float((usable * usable).sum())
    return total / got.size


def _unit(values: np.ndarray, results: int) -> float:
    """The weight of each value, in one of so many results."""
    total = _spread(values) * values.size * results if values.size else 0
    return total**-0.5 if total else 0.0


def _likely(got: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    top = np.argsort(wanted, axis=1)[:, -_LIKELY_CLASSES:]
    chosen = (np.take_along_axis(x, top, axis=1) for x in (got, wanted))
    return [x - x.mean(axis=1, keepdims=True) for x in chosen]
