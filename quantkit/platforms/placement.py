"""Given the INT8 layers, which reads of which tensors go through Q/DQ, as TensorRT wants it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from quantkit.core.plan import Site
from quantkit.graph.edit import data_uses, kind, name_of, only_reader, operand, variables
from quantkit.graph.layers import layer_of
from quantkit.graph.patterns import ACTIVATIONS, POOLS, activation_after, gate_of
from quantkit.graph.propagate import REARRANGING
from quantkit.graph.shapes import Shapes
from quantkit.platforms.fusion import fits_depthwise, joins_activation
from quantkit.platforms.regions import LIFTING, data_inputs, extend_regions, moves_values


def place(model: ir.Model, shapes: Shapes, int8: Collection[str]) -> dict[str, list[Site]]:
    """For each tensor to quantize, the sites that read its dequantized value."""
    reads: dict[str, list[Site]] = defaultdict(list)
    depth: dict[ir.Node | None, int] = {None: 0}
    for node in model.graph:
        depth[node] = 1 + max((depth.get(v.producer(), 0) for v in variables(node)), default=0)
        if node.name in int8:
            indices = [0]
        elif kind(node) == "Add":
            indices = _summands(node, shapes, int8, depth)
        elif kind(node) in POOLS and len(shapes.of(node.inputs[0])) > 3:
            indices = [0] if _is_pooled_in_int8(node, shapes, int8) else []
        elif _is_gated_in_int8(node, shapes, int8):
            indices = [0, 1]
        else:
            continue
        for index in indices:
            reads[name_of(node.inputs[index])].append(Site(name_of(node), index))
    extend_regions(model, shapes, int8, reads)
    return dict(reads)


def quantize_results(model: ir.Model, int8: Collection[str], sites: dict[str, list[Site]]) -> None:
    """Add to `sites` every read of an INT8 convolution's result, which a DLA stores in INT8."""
    for node in model.graph:
        if node.name not in int8 or kind(node) not in ("Conv", "ConvTranspose"):
            continue
        reader = only_reader(node.outputs[0])
        result = (reader if reader and kind(reader) in ("Relu", "Clip") else node).outputs[0]
        uses = [(x, i) for x, i in data_uses(result) if x.graph is model.graph]
        reads = [*sites.get(name_of(result), ()), *(Site(name_of(x), i) for x, i in uses)]
        sites[name_of(result)] = list(dict.fromkeys(reads))


def quantize_before_activations(
    model: ir.Model, int8: Collection[str], sites: dict[str, list[Site]]
) -> None:
    """Add to `sites` the result of each INT8 depthwise layer that cannot do its activation.

    Such a layer is INT8 only if it writes INT8. The activation then is an INT8 kernel of its own.
    """
    for layer in filter(None, map(layer_of, model.graph)):
        if layer.name in int8 and layer.is_depthwise:
            result = layer.node.outputs[0]
            activation, activated = activation_after(result)
            if name_of(activated) in sites and not fits_depthwise(activation):
                sites[name_of(result)] = [Site(name_of(x), i) for x, i in data_uses(result)]


def sharing(model: ir.Model, sites: Mapping[str, Sequence[Site]]) -> list[list[str]]:
    """Groups of quantized tensors that need one scale, since an op moves values between them.

    That op either reads INT8 itself, or TensorRT moves the Q after it up through it.
    """
    group: dict[str, list[str]] = {name: [name] for name in sites}
    readers = {site.node for found in sites.values() for site in found}
    for node in reversed(model.graph):
        lifts = kind(node) in LIFTING and name_of(node.outputs[0]) in group
        if lifts or (node.name in readers and _keeps_values(node)):
            _merge(group, [name_of(value) for value in (*node.outputs, *data_inputs(node))])
    groups = dict.fromkeys(tuple(filter(sites.__contains__, x)) for x in group.values())
    return [list(members) for members in groups if len(members) > 1]


def _keeps_values(node: ir.Node) -> bool:
    layer = layer_of(node)
    return layer.only_gathers if layer else moves_values(node)


def _merge(group: dict[str, list[str]], names: list[str]) -> None:
    """Make one list of those that `group` holds for `names`."""
    members = group.setdefault(names[0], names[:1])
    for name in names:
        if (other := group.setdefault(name, [name])) is not members:
            members += other
            group.update(dict.fromkeys(other, members))


def _summands(
    add: ir.Node, shapes: Shapes, int8: Collection[str], depth: dict[ir.Node | None, int]
) -> list[int]:
    """With only its skip input quantized, a residual Add fuses into the Conv of the other.

    Where it cannot, that Conv would write FP32 for it, unless both inputs are quantized.
    """
    if len(variables(add)) != 2 or shapes.of(add.inputs[0]) != shapes.of(add.inputs[1]):
        return []
    convs = {
        depth[producer]: index
        for index, value in enumerate(variables(add))
        if kind(producer := value.producer()) == "Conv"
        and name_of(producer) in int8
        and only_reader(value) is add
    }
    if not convs:
        return []
    skip = 1 - convs[max(convs)]
    # A stream that only normalisations read is a transformer's: it stays float.
    value = operand(add, skip)
    source = value.producer()
    while source and kind(source) in ("Resize", "Split") and moves_values(source):
        source = operand(source, 0).producer()
    if name_of(source) not in int8 and not _reaches_int8(value, int8):
        return []
    return [0, 1] if joins_activation(add) else [skip]


def _reaches_int8(value: ir.Value, int8: Collection[str]) -> bool:
    waiting, seen = [value], set()
    while waiting:
        for node, _ in waiting.pop().uses():
            if node.name in int8:
                return True
            if kind(node) in (*REARRANGING, "Pad", "Concat") and node not in seen:
                seen.add(node)
                waiting.append(node.outputs[0])
    return False


def _from_int8_conv(value: ir.Value, int8: Collection[str], steps: int = 3) -> bool:
    """Whether an INT8 Conv, with what fuses into it, writes `value`."""
    node = value.producer()
    if node is None or layer_of(node):
        return name_of(node) in int8
    fuses = steps > 0 and kind(node) in (*ACTIVATIONS, "Add", "Mul")
    return fuses and any(_from_int8_conv(v, int8, steps - 1) for v in variables(node))


def _is_gated_in_int8(node: ir.Node, shapes: Shapes, int8: Collection[str]) -> bool:
    """A float gate would make the depthwise layer before it float too."""
    inputs = gate_of(node, shapes)
    from_int8 = inputs is not None and _from_int8_conv(inputs[0], int8)
    return from_int8 and _reaches_int8(node.outputs[0], int8)


def _is_pooled_in_int8(pool: ir.Node, shapes: Shapes, int8: Collection[str]) -> bool:
    source = operand(pool, 0)
    others = [use.node for use in source.uses() if use.node is not pool]
    if any(_is_gated_in_int8(node, shapes, int8) for node in others):
        return True
    # Beside an INT8 reader, a float pool would keep the layers before it from writing INT8.
    stored = any(node.name in int8 for node in others) if others else _from_int8_conv(source, int8)
    return stored and _reaches_int8(pool.outputs[0], int8)
