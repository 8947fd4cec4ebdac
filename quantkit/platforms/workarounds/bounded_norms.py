"""Normalisations rewritten so that their squares cannot overflow FP16, and may run in FP16.

TensorRT 8.5 compiles a whole transformer into one layer, and ignores precision constraints in it.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from quantkit.graph.edit import Editor, attribute, constant_of, kind, name_of, only_reader, operand
from quantkit.graph.passes.formulas import Deviation, root_mean_square
from quantkit.graph.passes.opset import axes_input
from quantkit.graph.shapes import Shapes
from quantkit.platforms.workarounds.spell_out import layer_norm, replace_nodes

_SMALLEST_NORMAL, _SMALLEST = 2.0**-14, 2.0**-24  # in FP16
_IN_UNITS = 64  # the largest observed value; up to 255 can be squared
_LARGEST_UNIT = 32  # beyond this, the squares of ordinary values would lose digits


class _RootMeanSquare(NamedTuple):
    """`sqrt(mean(x * x) + epsilon)`, as exporters spell it in LayerNorm and RMSNorm."""

    x: ir.Value
    axes: list[int]
    epsilon: float
    before_root: list[ir.Node]  # the square, the mean and the sum


def bound_norms(model: ir.Model, fp32: set[ir.Node]) -> None:
    """Rewrite the normalisations in `fp32`. They leave it, unless their input is in it too."""
    _rewrite(model, fp32, {node: _deviation for node, _ in _norms(model, fp32)})


def scale_norms(
    model: ir.Model, unsafe: Collection[str], largest: Mapping[str, float]
) -> list[str]:
    """Like `bound_norms`, with the `largest` magnitude of each tensor known. Returns `unsafe` anew.

    A constant unit saves the search for each row's largest value, which is a kernel of its own.
    """
    fp32 = {node for node in model.graph if node.name in unsafe}
    deviations: dict[ir.Node, Deviation] = {}
    for node, x in _norms(model, fp32):
        units = largest.get(name_of(x), 0) / _IN_UNITS
        if 1 < units <= _LARGEST_UNIT and x.producer() not in {None, *fp32}:
            deviations[node] = partial(_in_units, unit=2.0 ** math.ceil(math.log2(units)))
    _rewrite(model, fp32, deviations)
    return [name_of(node) for node in model.graph if node in fp32]


def _norms(model: ir.Model, fp32: set[ir.Node]) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Each normalisation in `fp32` (its Sqrt, if it is spelled out) and the tensor it reads."""
    for node in model.graph:
        if kind(node) == "LayerNormalization" and node in fp32:
            yield node, operand(node, 0)
        elif kind(node) == "Sqrt" and (root := _match(node)) and root.before_root[0] in fp32:
            yield node, root.x


def _rewrite(model: ir.Model, fp32: set[ir.Node], deviations: Mapping[ir.Node, Deviation]) -> None:
    roots = {node: root for node in deviations if kind(node) == "Sqrt" and (root := _match(node))}

    def form(editor: Editor, node: ir.Node, shapes: Shapes) -> ir.Value | None:
        if root := roots.get(node):
            return deviations[node](editor, root.x, root.axes, root.epsilon)
        return layer_norm(editor, node, shapes, deviations[node])

    for node, added in replace_nodes(model, dict.fromkeys(deviations, form)).items():
        replaced = roots[node].before_root if node in roots else []
        model.graph.remove(replaced, safe=True)
        fp32.difference_update([node, *replaced])
        if (source := operand(added[0], 0).producer()) is None or source in fp32:
            fp32.update(added)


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
