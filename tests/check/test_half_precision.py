"""Finding the nodes that lose precision in FP16. Each trial runs the model, so they must be few."""

import numpy as np

from quantkit.check.compare import compare
from quantkit.check.half_precision import precise_nodes
from quantkit.observe.session import OnnxRunner
from quantkit.stages.float_model import FloatModel
from tests.engine.tiny import model, normal, saved
from tests.quantized import weight


def test_a_matrix_product_stays_fp32_with_the_add_of_its_large_bias(tmp_path):
    """As after equalization: the bias takes back what a shift of the input added."""
    w = abs(weight(64, 16))
    proto = model(
        """(float[N,8,64] x) => (float[N,8,16] y) {
            squashed = Tanh(x)  shifted = Add(squashed, offset)
            product = MatMul(shifted, w)  biased = Add(product, bias)  y = Softsign(biased)
        }""",
        w=w,
        offset=1000.0,
        bias=np.float32(-1000 * w.sum(axis=0)),
    )
    source, trials = FloatModel.load(saved(proto, tmp_path / "m.onnx")), []
    samples, exact = source.open(normal(4, 8, 64)), OnnxRunner(source.model, "m")

    def against_fp32(half):
        trials.append(half)
        return compare(exact, OnnxRunner(half, "half"), samples, task="tensor")

    kept = precise_nodes(source.model, ["make_shifted"], against_fp32)
    assert kept == ["make_shifted", "make_product", "make_biased"]
    assert len(trials) == 2
