"""The time that a kernel takes, from its multiply-adds and the bytes that it moves."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Kernel(NamedTuple):
    """One launch on the GPU. The amounts are for one sample."""

    name: str  # of its first node, or of the tensor that it converts
    kind: str  # conv, depthwise, matmul, pointwise, copy, reformat, shuffle or other
    traffic: float  # bytes read and written
    macs: float = 0.0
    int8: bool = False  # or FP8, which tensor cores multiply as fast
    depth: float = 0.0  # terms in each output's sum, which are added one after the other
    weights: float = 0.0  # bytes that are read once for the whole batch
    activations: float = 0.0  # results that it also puts through SiLU, HardSwish or the like


class Costs(Protocol):
    def ms(self, kernel: Kernel, batch: int) -> float: ...


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """A device's speeds, in ms. `benchmarks/fit_costs.py` fits them to measured engines."""

    launch: float  # of any kernel
    per_term: float  # of `Kernel.depth`, in FP16; it is what small batches wait for
    per_gigamac: tuple[float, float]  # in FP16 and in INT8
    depthwise_per_gigamac: tuple[float, float]
    per_gigabyte: dict[str, float]  # by kind of kernel
    per_giga_activation: float = 0.0

    def ms(self, kernel: Kernel, batch: int) -> float:
        rates = self.depthwise_per_gigamac if kernel.kind == "depthwise" else self.per_gigamac
        computing = kernel.macs * rates[kernel.int8]
        moving = (kernel.traffic + kernel.weights / batch) * self.per_gigabyte[kernel.kind]
        waiting = kernel.depth * self.per_term / (1 + kernel.int8)
        activating = kernel.activations * self.per_giga_activation
        return self.launch + waiting + (math.hypot(computing, moving) + activating) * batch / 1e9


# Fitted to 29 engines of eight models and to the layer times of five, as CUDA graphs, with
# TensorRT 8.5.3 on an H100 and an H200.
H100 = CostModel(
    launch=0.0027,
    per_term=2.5e-6,
    per_gigamac=(0.0025, 0.002),
    depthwise_per_gigamac=(0.2, 0.05),
    per_gigabyte={
        "conv": 0.4,
        "depthwise": 0.48,
        "matmul": 0.72,
        "pointwise": 0.34,
        "copy": 0.57,
        "reformat": 0.65,
        "shuffle": 2.1,
        "other": 1.4,
    },
    per_giga_activation=0.76,
)

# Not measured. INT8 is from NVIDIA's figures for ResNets on one DLA of a Jetson AGX Orin. FP16 is
# taken as half as fast, the ratio of the peak rates on a Xavier.
ORIN_DLA = CostModel(
    launch=0.002,
    per_term=0,
    per_gigamac=(0.18, 0.09),
    depthwise_per_gigamac=(1.8, 0.9),
    per_gigabyte=dict.fromkeys(H100.per_gigabyte, 25.0),
)
