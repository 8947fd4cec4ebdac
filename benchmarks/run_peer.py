"""One peer, or the floor, from files to a written model: the process that `peers.py` times.

Usage: python run_peer.py TOOL MODEL_NAME MODEL.onnx SAMPLE_FOLDER OUTPUT.onnx
"""

import os
import shutil
import sys
import tempfile
from functools import partial

import numpy as np
from common.models import CORES, MODELS, TRANSFORMERS

BATCH = 4
AWQ = {
    "block_size": 64,  # as quantkit's. That is more accurate than the default of 128
    "nodes_to_exclude": [".*lm_head"],  # as its INT4 recipe does
    "awqlite_fuse_nodes": False,  # the same results; without CuPy, fusing fails on SmolLM2
    "enable_fast_path_using_high_sysram": True,  # or it runs the model again for each layer
}


def batches(model, folder, input_name, size=BATCH):
    feeds = model.load(folder, input_name)
    if model.task != "classifier":  # their shapes differ, or their batch is fixed
        return feeds
    groups = (feeds[start : start + size] for start in range(0, len(feeds), size))
    return [{input_name: np.concatenate([feed[input_name] for feed in group])} for group in groups]


def first_input(path):
    import onnx

    return onnx.load(path).graph.input[0].name


def reader(feeds):
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(self.pending, None)

        def get_first(self):
            return feeds[0]

        def rewind(self):
            self.pending = iter(feeds)

    result = Reader()
    result.rewind()
    return result


def floor(model, path, folder, output):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = CORES
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for feed in batches(model, folder, session.get_inputs()[0].name):
        session.run(None, feed)


def prepare_for_onnxruntime(path):
    """Its quantizer needs opset 13, weights in initializers, and batch norms folded."""
    import onnx
    import onnxruntime as ort

    proto = onnx.load(path)
    if proto.opset_import[0].version < 13:
        proto = onnx.version_converter.convert_version(proto, 13)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path
    ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def onnxruntime(method, model, path, folder, output):
    from onnxruntime import quantization as q

    if model.task != "classifier":
        prepare_for_onnxruntime(path)
    weighted = ["Conv", "Gemm", "MatMul"]
    q.quantize_static(
        path,
        output,
        reader(batches(model, folder, first_input(path))),
        op_types_to_quantize=weighted,
        per_channel=True,
        activation_type=q.QuantType.QInt8,
        weight_type=q.QuantType.QInt8,
        calibrate_method=q.CalibrationMethod[method],
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": weighted,
        },
    )


def modelopt(model, path, folder, output, mode="int8", method="entropy", **options):
    from modelopt.onnx.quantization import quantize

    quantize(
        path,
        quantize_mode=mode,
        calibration_data_reader=reader(batches(model, folder, first_input(path))),
        calibration_method=method,
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        output_path=output,
        **options,
    )


def stop_spinning():
    """ONNX Runtime's idle threads spin, which would count as the peer's CPU time."""
    import onnxruntime as ort

    start = ort.InferenceSession.__init__

    def patched(self, model, sess_options=None, *args, **kwargs):
        options = sess_options or ort.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        start(self, model, options, *args, **kwargs)

    ort.InferenceSession.__init__ = patched


def nncf(model, path, folder, output):
    os.environ["NNCF_CI"] = "1"  # or it sends telemetry
    import nncf
    import onnx

    proto = onnx.load(path)
    feeds = batches(model, folder, proto.graph.input[0].name, size=1)
    kind = nncf.ModelType.TRANSFORMER if model.transformer else None
    quantized = nncf.quantize(proto, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind)
    onnx.save(quantized, output)


PEERS = {
    "floor": floor,
    "ort-minmax": partial(onnxruntime, "MinMax"),
    "ort-percentile": partial(onnxruntime, "Percentile"),
    "modelopt": modelopt,
    "modelopt-fp8": partial(modelopt, mode="fp8", method=None),
    "modelopt-int4": partial(modelopt, mode="int4", method="awq_lite", **AWQ),
    "nncf": nncf,
}

if __name__ == "__main__":
    tool, name, path, folder, output = sys.argv[1:]
    if name in TRANSFORMERS:
        stop_spinning()
    with tempfile.TemporaryDirectory() as scratch:
        if tool == "floor":
            floor(MODELS[name], path, folder, None)
        else:  # the peers write their intermediate models beside their input and output
            written = os.path.join(scratch, "quantized.onnx")
            PEERS[tool](MODELS[name], shutil.copy(path, scratch), folder, written)
            shutil.move(written, output)
