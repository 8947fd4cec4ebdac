"""Quantized attention is not fused if an IsNaN follows its Softmax, as in PyTorch's exports."""

import onnx_ir as ir

from quantkit.graph.attention import nan_guard
from quantkit.graph.edit import Editor, kind, only_reader, operand, redirect
from quantkit.graph.qdq.reader import QUANTIZE

LOWEST_SCORE = -30000.0  # it fits in FP16


def bound_scores(model: ir.Model) -> None:
    """Keep the scores finite in place of that, so that there is no NaN.

    A query whose keys are all masked, which is padding, then gets the values' mean and not zero.
    """
    editor = Editor(model)
    for softmax in [node for node in model.graph if kind(node) == "Softmax"]:
        guard = nan_guard(softmax)
        if guard and kind(only_reader(guard[-1].outputs[0])) == QUANTIZE:
            bounded = editor.append("Max", operand(softmax, 0), LOWEST_SCORE)
            softmax.replace_input_with(0, bounded)
            redirect(list(guard[-1].outputs[0].uses()), softmax.outputs[0])
            model.graph.remove(guard, safe=True)
