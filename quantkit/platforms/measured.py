"""A cost model corrected by kernel times from one GPU, and the file that holds those times."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.documents import SETTINGS_MB, read_json
from quantkit.errors import QuantkitError
from quantkit.platforms.cost import H100, Costs, Kernel

FORMAT, VERSION = "quantkit.costs", 1
_TEXTS = ("platform", "precision", "gpu", "tensorrt")
_MOST_KERNELS = 20_000
_LARGEST = 1e18  # of any number in a file

Timed = tuple[Kernel, float]  # with its ms


class MeasuredCosts:
    """A kernel that was timed costs what it took. Any other is corrected like its nearest kin.

    Kernels are known by their kind and sizes and not by their names, so the times also serve
    retrained weights, and the similar layers of another model.
    """

    def __init__(self, base: Costs, timed: Iterable[Timed], batch: int) -> None:
        self._base, self.batch = base, batch
        found: dict[Kernel, list[float]] = defaultdict(list)
        for kernel, ms in timed:
            found[_unnamed(kernel)].append(ms)
        self.times = {kernel: float(np.mean(each)) for kernel, each in found.items()}
        self._factors = {x: ms / (base.ms(x, batch) or 1) for x, ms in self.times.items()}
        # That TensorRT did without one predicted kernel says nothing of the others' speed.
        self._real = [(x, factor) for x, factor in self._factors.items() if factor > 0]

    def knows(self, kernel: Kernel) -> bool:
        return _unnamed(kernel) in self.times

    def ms(self, kernel: Kernel, batch: int) -> float:
        kernel = _unnamed(kernel)
        if kernel not in self._factors:
            self._factors[kernel] = self._interpolated(kernel)
        return self._factors[kernel] * self._base.ms(kernel, batch)

    def _interpolated(self, kernel: Kernel) -> float:
        alike = [x for x in self._real if x[0].int8 == kernel.int8] or self._real
        alike = [x for x in alike if x[0].kind == kernel.kind] or alike
        if not alike:
            return 1.0
        others, factors = zip(*alike, strict=True)
        amounts = np.array([(x.traffic, x.macs, x.depth) for x in (kernel, *others)])
        doublings: np.ndarray = np.log2(1 + amounts)
        distances: np.ndarray = np.square(doublings[1:] - doublings[0]).sum(axis=1)
        weights: np.ndarray = (1 + distances) ** -2
        return float(weights @ factors / weights.sum())


def _unnamed(kernel: Kernel) -> Kernel:
    return kernel._replace(name="")


@dataclass(frozen=True)
class CostFile:
    """What `tune --save-costs` writes. docs/tuning.md describes the format."""

    platform: str  # whose rules predicted the kernels
    gpu: str
    tensorrt: str
    batch: int
    times: Mapping[Kernel, float]
    precision: str = "int8"  # of its quantized kernels

    def render(self) -> str:
        head = {"format": FORMAT, "version": VERSION, **vars(self)}
        del head["times"]
        rows = ",\n".join(json.dumps(kernel_row(*x)) for x in sorted(self.times.items()))
        return f'{json.dumps(head)[:-1]}, "kernels": [\n{rows}\n]}}\n'

    @classmethod
    def read(cls, path: Path) -> "CostFile":
        found = read_json(path, SETTINGS_MB)
        again = "Write one with `quantkit tune --save-costs FILE`."
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise QuantkitError(f"{path} is not a file of measured costs. {again}")
        if found.get("version") != VERSION:
            raise QuantkitError(
                f"{path} has version {found.get('version')!r:.20} of the format, and this quantkit "
                f"reads version {VERSION}. Upgrade quantkit, or tune again."
            )
        try:
            texts = {key: _typed(found[key], str) for key in _TEXTS}
            batch, rows = _typed(found["batch"], int), _typed(found["kernels"], list)
            if not (0 < batch < 2**31 and 0 < len(rows) <= _MOST_KERNELS):
                raise ValueError(f"it needs a batch of 1 or more, and 1 to {_MOST_KERNELS} kernels")
            return cls(**texts, batch=batch, times=dict(map(timed_kernel, rows)))
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise QuantkitError(f"{path} is damaged: {cause}. {again}") from None


def kernel_row(kernel: Kernel, ms: float) -> dict[str, Any]:
    row = kernel._asdict() | {"ms": float(f"{ms:.4g}")}
    del row["name"]
    return row


def timed_kernel(row: Any) -> Timed:
    """The reverse of `kernel_row`. Raises KeyError or ValueError for any other value."""
    row = _typed(row, dict)
    traffic, macs, depth, ms = (_amount(row[key]) for key in ("traffic", "macs", "depth", "ms"))
    kind, int8 = _typed(row["kind"], str), _typed(row["int8"], bool)
    if kind not in H100.per_gigabyte:
        raise ValueError(f"{kind!r:.40} is no kind of kernel")
    weights, activations = (_amount(row.get(key, 0)) for key in ("weights", "activations"))
    return Kernel("", kind, traffic, macs, int8, depth, weights, activations), ms


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise ValueError(f"{value!r:.40} stands where it needs the type {types[0].__name__}")
    return value


def _amount(value: Any) -> float:
    if not 0 <= _typed(value, float, int) < _LARGEST:
        raise ValueError(f"{value!r:.40} is no size or time")
    return float(value)
