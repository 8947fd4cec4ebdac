"""Each rewrite keeps what the float model computes, and leaves alone what it cannot keep."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from quantkit import pipeline
from quantkit.graph.passes.canonicalize import canonicalize
from quantkit.graph.rewrites.base import apply_rewrites
from quantkit.graph.rewrites.catalogue import REWRITES
from quantkit.graph.shapes import infer_shapes
from tests.engine.tiny import model, normal, run
from tests.quantized import assert_close, run_stages, weight
from tests.yolo import (
    anchor_head,
    box_head,
    decoded_boxes,
    decoding,
    detector,
    focus,
    neck,
    silu,
    stem,
)


def rewritten(proto, x, kept=()):
    """The rewrites that applied, and the ops that are left."""
    result = canonicalize(ir.from_proto(proto), "model")
    applied = apply_rewrites(result, infer_shapes(result, {"x": x.shape}), REWRITES, kept)
    assert_close(result, proto, 1e-5, x=x)
    return applied, Counter(node.op_type for node in result.graph)


@pytest.mark.parametrize("width", [8, 16, 24, 32])
def test_a_c2f_block_loses_its_split_and_its_add(width):
    applied, ops = rewritten(detector(width), normal(2, 3, 16, 16))
    assert applied == ["split_conv", "fold_residual_add", *["pad_channels"] * (width != 32)]
    assert not ops["Split"] and not ops["Add"]


def test_a_layer_that_the_user_keeps_float_stays_whole():
    applied, ops = rewritten(detector(32), normal(2, 3, 16, 16), kept={"make_both_in"})
    assert "split_conv" not in applied and ops["Split"] == 1


@pytest.mark.parametrize(
    ("ends", "splits"), [((0, 8, 8, 99), True), ((0, 8, 4, 16), False), ((0, 4, 8, 16), False)]
)
def test_slices_split_a_convolution_only_if_they_cover_each_channel_once(ends, splits):
    proto = model(
        f"""(float[N,16,4,4] x) => (float[N,A,4,4] y, float[N,B,4,4] z) {{
            {silu("a", "x", "w")}  y = Slice(a, e0, e1, one)  z = Slice(a, e2, e3, one)
        }}""",
        w=weight(16, 16, 1, 1),
        one=np.array([1]),
        **{f"e{index}": np.array([end]) for index, end in enumerate(ends)},
    )
    assert rewritten(proto, normal(2, 16, 4, 4))[0] == ["split_conv"] * splits


@pytest.mark.parametrize(("kernel", "pad"), [(6, 2), (6, 0), (4, 0), (4, 2)])
def test_a_wide_stem_becomes_a_gather_and_a_small_kernel(kernel, pad):
    applied, ops = rewritten(stem(kernel, pad), normal(2, 3, 12, 12))
    assert applied == ["gather_stem"] and ops["Conv"] == 2


@pytest.mark.parametrize(("side", "actual", "pad"), [(13, 13, 2), ("S", 13, 2), (12, 12, 1)])
def test_a_stem_whose_squares_may_not_line_up_stays(side, actual, pad):
    assert rewritten(stem(6, pad, side), normal(2, 3, actual, actual))[0] == []


def test_a_focus_layer_loses_its_slices():
    applied, ops = rewritten(focus(), normal(2, 3, 12, 12))
    assert applied == ["gather_focus"] and not ops["Slice"] and not ops["Concat"]


def test_box_decoding_becomes_arithmetic_on_the_whole_tensor():
    applied, ops = rewritten(decoding(), normal(2, 3, 4, 4, 9, scale=3))
    assert applied == ["fuse_decoding"] and not ops["Split"] and not ops["Concat"]


@pytest.mark.parametrize("change", [{"power": 3.0}, {"order": "wh, xy, scores"}])
def test_other_decodings_stay(change):
    assert rewritten(decoding(**change), normal(2, 3, 4, 4, 9))[0] == []


def test_a_sum_that_a_wider_kernel_reads_stays():
    applied, ops = rewritten(detector(32, last_kernel=3), normal(2, 3, 16, 16))
    assert "fold_residual_add" not in applied and ops["Add"] == 1


def test_a_box_head_loses_its_split_and_its_transpose():
    applied, ops = rewritten(box_head(), normal(2, 16, 4, 4))
    assert applied == ["separate_heads", "untranspose_bins"]
    assert not ops["Split"] and not ops["Transpose"] and ops["Concat"] == 2


def test_a_box_head_that_is_cut_and_turned_otherwise_stays():
    assert rewritten(box_head((6, 5), (0, 2, 3, 1)), normal(2, 16, 4, 4))[0] == []


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"halving": "Mul(two, both)"},
        {"ending": "Concat<axis=1>(first, last)"},
        {"ending": "Concat<axis=1>(size, after, centre)"},
    ],
)
def test_a_box_s_centre_and_size_come_straight_from_its_bins(change):
    applied, ops = rewritten(decoded_boxes(**change), normal(2, 4, 2, 5))
    assert applied == ["fold_box_decoding"]
    assert set(ops) == {"Reshape", "Softmax", "Conv", "Add"} and ops["Add"] == 1


@pytest.mark.parametrize(
    "change",
    [{"halving": "Div(two, last)"}, {"halving": "Mul(both, both)"}, {"cells": 2}],
)
def test_a_decoding_that_is_not_linear_or_differs_by_sample_only_loses_its_transpose(change):
    assert rewritten(decoded_boxes(**change), normal(2, 4, 2, 5))[0] == ["untranspose_bins"]


def test_a_folded_decoding_without_cells_still_takes_any_number_of_boxes():
    proto, x = decoded_boxes("Concat<axis=1>(after, before)"), normal(2, 4, 2, 7)
    result = canonicalize(ir.from_proto(proto), "model")
    shapes = infer_shapes(result, {"x": (1, 4, 2, 5)})
    assert apply_rewrites(result, shapes, REWRITES) == ["fold_box_decoding"]
    sides = np.einsum("nsbp,b->nsp", np.exp(x), [1, 3]) / np.exp(x).sum(axis=2) + 0.5
    assert run(result, x=x)["y"] == pytest.approx(sides[:, [2, 3, 0, 1]], rel=1e-5)


def test_each_anchor_is_decoded_by_itself():
    applied, ops = rewritten(anchor_head(), normal(2, 8, 4, 4))
    assert applied == ["split_anchors"] and ops["Sigmoid"] == 6


@pytest.mark.parametrize("change", [{"order": (0, 1, 4, 3, 2)}, {"cells": 2}])
def test_anchors_that_are_laid_out_otherwise_stay_together(change):
    assert rewritten(anchor_head(**change), normal(2, 8, 4, 4))[0] == []


@pytest.mark.parametrize("change", [{}, {"resize": 'Resize<mode="nearest">(deep, , , sizes)'}])
def test_convolutions_do_an_enlarged_input_s_share_before_it_is_enlarged(change):
    applied, ops = rewritten(neck(**change), normal(2, 32, 6, 8))
    assert applied == ["convolve_before_resize"]
    assert (ops["Resize"], ops["Split"], ops["Conv"]) == (1, 1, 6)


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": 3},
        {"stride": 2},
        {"outputs": 64},
        {"resize": 'Resize<mode="linear">(deep, , double)'},
    ],
)
def test_a_resize_stays_first_where_that_is_needed_or_cheaper(change):
    assert rewritten(neck(**change), normal(2, 32, 6, 8))[0] == []


def test_pieces_of_a_long_list_are_not_traced_as_boxes():
    """A matrix over its rows would take terabytes."""
    proto = model(
        """(float[N,1000000,1] x) => (float[N,1000000,1] y) {
            a, b = Split<axis=1>(x, halves)  both = Add(a, b)  y = Concat<axis=1>(both, b)
        }""",
        halves=np.array([500_000] * 2),
    )
    assert rewritten(proto, normal(1, 1_000_000, 1))[0] == []


def patch_embedding(side="32", stride=8, more="y = Relu(tokens)"):
    """As timm exports it."""
    return model(
        f"""(float[N,3,{side},24] x) => (float[N,T,16] y) {{
            map = Conv<strides=[{stride},{stride}]>(x, w, b)  shape = Shape(map)
            front = Slice(shape, zero, two)  wanted = Concat<axis=0>(front, rest)
            flat = Reshape(map, wanted)  tokens = Transpose<perm=[0,2,1]>(flat)  {more}
        }}""",
        w=weight(16, 3, 8, 8),
        b=normal(16),
        zero=np.array([0]),
        two=np.array([2]),
        rest=np.array([-1]),
    )


def test_a_patch_embedding_becomes_a_matrix_product():
    x = normal(4, 3, 32, 24)
    context = run_stages([pipeline.rewrite], patch_embedding(), x)
    assert context.rewrites == ["multiply_patches"]
    assert not {"Conv", "Shape"} & {node.op_type for node in context.model.graph}
    assert_close(context.model, patch_embedding(), 1e-5, x=x)


@pytest.mark.parametrize(
    ("change", "height"),
    [
        ({"stride": 4}, 32),
        ({"side": "35"}, 35),
        ({"side": "H"}, 32),
        ({"more": "n = ReduceSum(shape)  real = Cast<to=1>(n)  y = Div(tokens, real)"}, 32),
    ],
)
def test_a_patch_embedding_stays_unless_it_tiles_a_fixed_image_and_only_gives_tokens(
    change, height
):
    x = normal(4, 3, height, 24)
    assert not run_stages([pipeline.rewrite], patch_embedding(**change), x).rewrites
