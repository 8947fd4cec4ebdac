"""Finding the nodes that lose precision in FP16. Each trial runs the model, so they must be few."""

import numpy as np
import onnx_ir as ir

from quantkit.check.compare import compare
from quantkit.check.half_precision import precise_nodes
from quantkit.observe.session import OnnxRunner
from quantkit.stages.float_model import FloatModel
from tests.engine.tiny import model, normal, saved
from tests.quantized import weight


def shifted(offset, noise=1.0):
    """As after equalization: the bias takes back what a shift of the input added."""
    w = abs(weight(64, 16))
    return model(
        """(float[N,8,64] x) => (float[N,8,16] y) {
            squashed = Tanh(x)  shifted = Add(squashed, offset)
            product = MatMul(shifted, w)  biased = Add(product, bias)  noisy = Mul(biased, noise)
            y = Softsign(noisy)
        }""",
        w=w,
        offset=float(offset),
        noise=noise,
        bias=np.float32(-offset * w.sum(axis=0)),
    )


def kept_and_trials(folder, proto, quantized=None):
    source, trials = FloatModel.load(saved(proto, folder / "m.onnx")), []
    samples, exact = source.open(normal(4, 8, 64)), OnnxRunner(source.model, "m")

    def against_fp32(half):
        trials.append(half)
        return compare(exact, OnnxRunner(half, "half"), samples, task="tensor")

    quantized = quantized and ir.from_proto(quantized)
    return precise_nodes(source.model, ["make_shifted"], against_fp32, None, quantized), len(trials)


def test_a_matrix_product_stays_fp32_with_the_add_of_its_large_bias(tmp_path):
    expected = ["make_shifted", "make_product", "make_biased"]
    assert kept_and_trials(tmp_path, shifted(1000)) == (expected, 2)


def test_a_loss_far_below_that_of_quantizing_keeps_nothing_more_in_fp32(tmp_path):
    assert len(kept_and_trials(tmp_path, shifted(20))[0]) > 1
    assert kept_and_trials(tmp_path, shifted(20), shifted(20, noise=2.0)) == (["make_shifted"], 2)


def test_no_loss_from_quantizing_excuses_a_large_one_from_fp16(tmp_path):
    assert len(kept_and_trials(tmp_path, shifted(1000), shifted(1000, noise=-1.0))[0]) == 3
