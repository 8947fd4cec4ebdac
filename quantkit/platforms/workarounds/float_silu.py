"""In a Q/DQ model, TensorRT 8.5 keeps a plain SiLU for its INT8 kernels.

After a float convolution, that SiLU is then a second kernel. Before a Q it does fuse, but into a
slow FP32 kernel. With one more op, it is compiled like any other activation.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import Editor, attribute, constant_of, kind
from quantkit.graph.patterns import activation_after, is_silu
from quantkit.graph.qdq.reader import QUANTIZE

_NUDGE = 1e-12  # a zero could be optimised away


def add_after_float_silu(model: ir.Model) -> None:
    if not any(kind(node) == QUANTIZE for node in model.graph):
        return
    editor = Editor(model)
    for conv in [node for node in model.graph if kind(node) == "Conv"]:
        weight = constant_of(conv.inputs[1])
        activation, result = activation_after(conv.outputs[0])
        if weight is None or not is_silu(activation):
            continue
        if attribute(conv, "group", 1) == 1 or QUANTIZE in map(kind, result.consumers()):
            editor.interpose("Add", result, np.array(_NUDGE, weight.dtype))
