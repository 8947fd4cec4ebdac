"""A model with many weights keeps them on disk, and gives what it would give in memory."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantkit import pipeline
from quantkit.graph.io import load_model, save_model
from quantkit.observe.session import OnnxRunner
from quantkit.scratch import is_mapped
from tests.engine.tiny import error, model, normal, run, saved
from tests.quantized import MEASURING, SEARCH, calibrate, ranges, run_stages, weight

IDS = np.random.default_rng(0).integers(64, size=(24, 1, 32))
WIDTH = 256  # so that a weight is large enough to go to disk
UNUSED_ROWS = 160_000  # of bytes, which make a model large, at no cost in time


def network(unused_rows=0):
    """Its first weight is also read by a branch of an If."""
    return model(
        """(int64[N,32] ids) => (float[N,32,256] y) {
            g = Gather(table, ids)  x = Cast<to=1>(g)
            h = MatMul(x, w)  r = Relu(h)  z = MatMul(r, v)
            y = If(yes) <
                then_branch = a () => (float[N,32,256] p) {
                    p = Einsum<equation="btk,kn->btn">(z, w) },
                else_branch = b () => (float[N,32,256] q) { q = Identity(z) }>
        }""",
        table=np.pad(normal(64, WIDTH, scale=3).astype(np.int8), [(0, unused_rows), (0, 0)]),
        w=weight(WIDTH, WIDTH),
        v=weight(WIDTH, WIDTH, seed=1),
        yes=np.array(True),
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return saved(network(UNUSED_ROWS), tmp_path_factory.mktemp("large") / "large.onnx")


def test_the_result_is_that_of_the_same_model_in_memory(large, tmp_path):
    small, big = (run_stages(MEASURING, x, list(IDS)) for x in (network(), onnx.load(large)))
    assert ranges(big.quantized) == pytest.approx(ranges(small.quantized), rel=1e-4)
    assert big.sensitivity == pytest.approx(small.sensitivity, rel=0.05)
    weights = [x.const_value for x in big.quantized.graph.initializers.values()]
    assert sum(x.nbytes for x in weights if not is_mapped(x.numpy())) < 4 * WIDTH**2
    losses = [1 - x.validation.comparison.agreement for x in (big, small)]
    assert 0 < losses[0] == pytest.approx(losses[1], rel=0.05)
    (written,) = save_model(big.quantized, tmp_path / "int8.onnx")
    assert error(*(run(x, ids=IDS[0])["y"] for x in (written, small.quantized))) < 0.005


def test_samples_beyond_those_that_give_patches_count_once(large):
    ids = list(np.random.default_rng(1).integers(64, size=(201, 1, 32)))
    stages = pipeline.DEFAULT[: pipeline.DEFAULT.index(pipeline.observe) + 1]
    small, big = (run_stages(stages, x, ids) for x in (network(), onnx.load(large)))
    assert len(big.observers.patch_samples) < len(big.samples) == big.statistics.samples
    for name, counted in small.statistics.histograms.items():
        assert big.statistics.histograms[name].counts.sum() == counted.counts.sum()
    for patch, (rows,) in small.statistics.patches.items():
        assert big.statistics.patches[patch][0] == pytest.approx(rows, rel=1e-3, abs=1e-3)


def test_a_streamed_file_is_the_models_protobuf(large, tmp_path):
    loaded = load_model(large)
    loaded.metadata_props["key"] = "value"
    (written,) = save_model(loaded, tmp_path / "copy.onnx")
    protos = onnx.load(written), ir.to_proto(loaded)
    for proto in protos:
        proto.graph.initializer.sort(key=lambda x: x.name)
    assert protos[0] == protos[1]
    assert written.stat().st_size == protos[1].ByteSize()


def test_a_runner_can_be_sent_to_a_worker(large):
    runner = pickle.loads(pickle.dumps(OnnxRunner(load_model(large), "the model")))
    assert error(runner.run({"ids": IDS[0]})["y"], run(network(), ids=IDS[0])["y"]) < 1e-5


def test_a_temporary_folder_without_room_is_named(large, tmp_path):
    resource = pytest.importorskip("resource", reason="only Unix limits the size of files")
    done = subprocess.run(
        [sys.executable, "-m", "quantkit", "check", large, large, "--data", "ids.npy"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
        env=os.environ | {"TMPDIR": str(tmp_path)},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and f"{tmp_path}: File too large. Set TMPDIR" in done.stderr


def wide(positions):
    text = f"(float[N,{positions},512] x) => (float[N,{positions},16] y) {{ y = MatMul(x, w) }}"
    return model(text, w=weight(512, 16))


def test_short_samples_still_give_a_layer_more_rows_than_it_has_inputs():
    stages = pipeline.DEFAULT[: pipeline.DEFAULT.index(pipeline.observe) + 1]
    ((rows,),) = run_stages(stages, wide(2), normal(400, 2, 512)).statistics.patches.values()
    assert len(rows) == 2 * 320  # a fifth of the samples are held out


def test_the_summary_says_when_the_samples_give_too_few_rows():
    few, enough = (calibrate(wide(32), normal(count, 32, 512), without=SEARCH) for count in (8, 32))
    assert "fewer rows" in str(few) and "fewer rows" not in str(enough)
