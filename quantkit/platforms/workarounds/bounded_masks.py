"""Attention masks that FP16 can hold.

PyTorch masks a score with the lowest FP32 number. TensorRT 8.5 compiles a whole transformer into
one layer, and runs all of it in FP32 for the sake of that constant.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import Editor, constant_of, data_readers, kind
from quantkit.graph.fp16.fp32_nodes import FP16_MAX
from quantkit.graph.propagate import REARRANGING
from quantkit.platforms.workarounds.nan_guard import LOWEST_SCORE

_CARRYING = {*REARRANGING, "Where", "Add", "Cast", "Slice", "Concat"}


def bound_masks(model: ir.Model) -> set[ir.Node]:
    """Raise each such constant that reaches only Softmaxes, and return the nodes on its way."""
    editor, found = Editor(model), set[ir.Node]()
    for node in [node for node in model.graph if kind(node) in (*_CARRYING, "Mul")]:
        for index, array in enumerate(map(constant_of, node.inputs)):
            if _is_too_low(array) and (way := _way_to_softmax(node)):
                bounded = editor.before(node).constant(np.maximum(array, np.float32(LOWEST_SCORE)))
                node.replace_input_with(index, bounded)
                found |= way
    return found


def _is_too_low(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype == np.float32 and array.min(initial=0) < -FP16_MAX


def _way_to_softmax(start: ir.Node) -> set[ir.Node]:
    """The nodes from `start` to each Softmax; none if its result also goes anywhere else."""
    way, waiting = {start}, [start]
    while waiting:
        result = waiting.pop().outputs[0]
        readers = set(data_readers(result)) - way
        if result.is_graph_output() or any(kind(x) not in (*_CARRYING, "Softmax") for x in readers):
            return set()
        way |= readers
        waiting += [node for node in readers if kind(node) != "Softmax"]
    return way
