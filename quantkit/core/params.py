"""Quantization parameters, in the float model's own names and units."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.core.spec import QuantSpec


@dataclass(frozen=True)
class Refit:
    """How factors pass an activation: its input, the tensor `at`, gets a line for each channel."""

    at: str
    slopes: np.ndarray
    intercepts: np.ndarray
    drift: np.ndarray | None = None  # the mean change in each channel that comes of it


@dataclass(frozen=True)
class QuantParams:
    """The values that a tensor can take: `offsets + factors * scale * code`.

    Symmetric Q/DQ has only the scale. Factors and offsets, one for each channel, come from
    equalization, and are folded into the constants around the tensor.
    """

    spec: QuantSpec
    scale: Any  # a number for an activation; for a weight, one for each channel or block
    factors: np.ndarray | None = None
    offsets: np.ndarray | None = None
    axis: int = -1  # of an activation's channels
    codes: np.ndarray | None = None  # a weight's stored values
    refit: Refit | None = None

    @property
    def steps(self) -> np.ndarray:
        """For each channel, the distance between two neighbouring integer codes."""
        factors = np.ones(1, np.float32) if self.factors is None else self.factors
        return np.asarray(self.scale, np.float32) * factors

    @property
    def centres(self) -> np.ndarray:
        """For each channel, the value of the code 0."""
        return np.zeros(1, np.float32) if self.offsets is None else self.offsets

    @property
    def is_plain(self) -> bool:
        return self.factors is None and self.offsets is None

    def simulate(self, values: np.ndarray) -> np.ndarray:
        """`values`, with their channels last, after quantizing and dequantizing."""
        codes = self.spec.quantize(values - self.centres, self.steps)
        return self.spec.dequantize(codes, self.steps) + self.centres

    def dequantized(self) -> np.ndarray:
        """The weight that the codes stand for."""
        assert self.codes is not None
        values = self.spec.dequantize(self.codes, self.spec.spread(self.scale))
        values = values if self.factors is None else values * self.factors
        return values if self.offsets is None else values + self.offsets


@dataclass(frozen=True)
class LayerParams:
    """A quantized layer: its rounded weight, and the bias that goes with it."""

    weight: QuantParams  # as [group, output in the group, input in the group, kernel position]
    bias: np.ndarray


@dataclass(frozen=True)
class ModelParams:
    """The parameters of activations, by tensor name, and of layers, by node name."""

    activations: Mapping[str, QuantParams] = field(default_factory=dict)
    layers: Mapping[str, LayerParams] = field(default_factory=dict)

    def __or__(self, other: "ModelParams") -> "ModelParams":
        activations = {**self.activations, **other.activations}
        return ModelParams(activations, {**self.layers, **other.layers})
