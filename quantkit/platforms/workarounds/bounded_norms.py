"""Normalisations rewritten so that their squares cannot overflow FP16, and may run in FP16.

TensorRT 8.5 compiles a whole transformer into one layer, and ignores precision constraints in it.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from quantkit.graph.edit import Editor, attribute, constant_of, kind, name_of, only_reader, operand
from quantkit.graph.passes.formulas import Deviation, root_mean_square
from quantkit.graph.passes.opset import axes_input
from quantkit.platforms.workarounds.spell_out import Form, layer_norm, replace_nodes

_SMALLEST_NORMAL, _SMALLEST = 2.0**-14, 2.0**-24  # in FP16
_IN_UNITS = 64  # the largest observed value; up to 255 can be squared
_LARGEST_UNIT = 32  # beyond this, the squares of ordinary values would lose digits


class _RootMeanSquare(NamedTuple):
    """`sqrt(mean(x * x) + epsilon)`, as exporters spell it in LayerNorm and RMSNorm."""

    x: ir.Value
    axes: list[int]
    epsilon: float
    before_root: list[ir.Node]  # the square, the mean and the sum

    def form(self, deviation: Deviation) -> Form:
        return lambda editor, *_: deviation(editor, self.x, self.axes, self.epsilon)


def bound_norms(model: ir.Model, fp32: set[ir.Node]) -> None:
    """Rewrite the normalisations in `fp32`. They leave it, unless their input is in it too."""
    _rewrite(model, fp32, lambda _: _deviation)


def scale_norms(
    model: ir.Model, unsafe: Collection[str], largest: Mapping[str, float]
) -> list[str]:
    """Like `bound_norms`, with the `largest` magnitude of each tensor known. Returns `unsafe` anew.

    The model is then safe whatever builds it, and needs no search for each row's largest value.
    """
    names = set(unsafe)
    fp32 = {node for node in model.graph if node.name in names}
    fp32_sources = {None, *fp32}  # None stands for the model's inputs

    def deviation_of(x: ir.Value) -> Deviation | None:
        units = largest.get(name_of(x), 0) / _IN_UNITS
        if not 1 < units <= _LARGEST_UNIT or x.producer() in fp32_sources:
            return None
        return partial(_in_units, unit=2.0 ** math.ceil(math.log2(units)))

    _rewrite(model, fp32, deviation_of)
    return [name_of(node) for node in model.graph if node in fp32]


def _rewrite(
    model: ir.Model, fp32: set[ir.Node], deviation_of: Callable[[ir.Value], Deviation | None]
) -> None:
    """Give each normalisation in `fp32` the deviation for the tensor that it reads, if any."""
    roots = _unsafe_roots(model, fp32)
    forms: dict[ir.Node, Form] = {}
    for node in model.graph:
        root = roots.get(node)
        is_norm = root or (node in fp32 and kind(node) == "LayerNormalization")
        if is_norm and (deviation := deviation_of(root.x if root else operand(node, 0))):
            forms[node] = root.form(deviation) if root else partial(layer_norm, deviation=deviation)
    for node, added in replace_nodes(model, forms).items():
        replaced = roots[node].before_root if node in roots else []
        model.graph.remove(replaced, safe=True)
        fp32.difference_update([node, *replaced])
        if (source := operand(added[0], 0).producer()) is None or source in fp32:
            fp32.update(added)


def _unsafe_roots(model: ir.Model, fp32: set[ir.Node]) -> dict[ir.Node, _RootMeanSquare]:
    """The spelled-out normalisations whose square is in `fp32`, by their Sqrt."""
    matches = {node: _match(node) for node in model.graph if kind(node) == "Sqrt"}
    return {node: x for node, x in matches.items() if x and x.before_root[0] in fp32}


def _in_units(b: Editor, x: ir.Value, axes: list[int], epsilon: float, unit: float) -> ir.Value:
    small = root_mean_square(b, b.op("Mul", x, 1 / unit), axes, max(epsilon / unit**2, _SMALLEST))
    return b.op("Mul", small, unit)


def _deviation(b: Editor, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    """The root mean square, computed in units of the largest value."""
    floor, op = math.sqrt(epsilon), b.op
    largest = b.reduce("ReduceMax", op("Abs", x), axes, keepdims=1)
    unit = op("Add", largest, max(floor, _SMALLEST_NORMAL))
    scaled, guard = op("Div", x, unit), op("Div", floor, unit)
    variance = b.reduce("ReduceMean", op("Mul", scaled, scaled), axes, keepdims=1)
    return op("Mul", op("Sqrt", op("Add", variance, op("Mul", guard, guard))), unit)


def _match(root: ir.Node) -> _RootMeanSquare | None:
    add = _only_source(root, 0)
    if add is None or kind(add) != "Add":
        return None
    index = int(_scalar(add.inputs[0]) is not None)
    mean, epsilon = _only_source(add, index), _scalar(add.inputs[1 - index])
    if mean is None or kind(mean) != "ReduceMean" or epsilon is None or epsilon < 0:
        return None
    square = _only_source(mean, 0)
    axes = axes_input(mean) or attribute(mean, "axes")
    if square is None or not axes or not attribute(mean, "keepdims", 1):
        return None
    power = kind(square) == "Pow" and _scalar(square.inputs[1]) == 2
    if power or (kind(square) == "Mul" and square.inputs[0] is square.inputs[1]):
        return _RootMeanSquare(operand(square, 0), list(axes), epsilon, [square, mean, add])
    return None


def _only_source(node: ir.Node, index: int) -> ir.Node | None:
    """The node that writes this input, if nothing else reads it."""
    value = operand(node, index)
    return value.producer() if only_reader(value) is node else None


def _scalar(value: ir.Value | None) -> float | None:
    array = constant_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None
