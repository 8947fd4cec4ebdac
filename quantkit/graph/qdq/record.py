"""The record, in a quantized model's metadata, of how its tensors relate to the float model's."""

import base64
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.params import Refit
from quantkit.errors import QuantkitError
from quantkit.graph import metadata

_VERSION = 1


@dataclass(frozen=True)
class TensorRewrite:
    """The quantized tensor is `(original - offsets) / factors`, channel by channel."""

    original: str
    factors: np.ndarray | None
    offsets: np.ndarray | None
    axis: int
    rank: int
    ceiling: float | None  # set where Q's saturation stands in for a ReLU with this top
    # The fields of its `Refit`, if it has one. Without a line, the factors divide that tensor.
    shrunk_at: str | None = None
    slopes: np.ndarray | None = None
    intercepts: np.ndarray | None = None

    def with_refit(self, refit: Refit | None) -> "TensorRewrite":
        if refit is None:
            return self
        return replace(self, shrunk_at=refit.at, slopes=refit.slopes, intercepts=refit.intercepts)

    @property
    def refit(self) -> Refit | None:
        if self.shrunk_at is None or self.factors is None:
            return None
        if self.slopes is None or self.intercepts is None:
            return Refit(self.shrunk_at, 1 / self.factors, np.zeros_like(self.factors))
        return Refit(self.shrunk_at, self.slopes, self.intercepts)


@dataclass(frozen=True)
class LayerRewrite:
    """In the float model's units, the layer's bias is `bias * gain - added`."""

    gain: np.ndarray
    added: np.ndarray


@dataclass(frozen=True)
class Rewrites:
    tensors: dict[str, TensorRewrite] = field(default_factory=dict)
    layers: dict[str, LayerRewrite] = field(default_factory=dict)

    def record(self, model: ir.Model) -> None:
        entry = {"version": _VERSION, "tensors": self.tensors, "layers": self.layers}
        model.metadata_props[metadata.REWRITES] = json.dumps(entry, default=_encode)

    @classmethod
    def of(cls, model: ir.Model) -> "Rewrites":
        entry = metadata.read(model.metadata_props, metadata.REWRITES)
        if entry is None:
            return cls()
        try:
            if entry["version"] == _VERSION:
                return cls(
                    {name: TensorRewrite(**_decode(x)) for name, x in entry["tensors"].items()},
                    {name: LayerRewrite(**_decode(x)) for name, x in entry["layers"].items()},
                )
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise QuantkitError(
            f"The model's metadata entry {metadata.REWRITES!r} is damaged or from a newer "
            "quantkit. Upgrade quantkit, or calibrate the model again."
        )


def _encode(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return {"float32": base64.b64encode(item.astype("<f4").tobytes()).decode()}
    return vars(item)


def _decode(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: np.frombuffer(base64.b64decode(x["float32"]), "<f4") if isinstance(x, dict) else x
        for key, x in fields.items()
    }
