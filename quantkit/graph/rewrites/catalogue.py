"""Every rewrite, in the order in which they apply."""

from quantkit.graph.rewrites.anchors import split_anchors
from quantkit.graph.rewrites.base import Rewrite
from quantkit.graph.rewrites.box_bins import fold_box_decoding, untranspose_bins
from quantkit.graph.rewrites.box_head import separate_heads
from quantkit.graph.rewrites.decoding import fuse_decoding
from quantkit.graph.rewrites.pad_channels import pad_channels
from quantkit.graph.rewrites.patches import multiply_patches
from quantkit.graph.rewrites.residual_add import fold_residual_add
from quantkit.graph.rewrites.resize import convolve_before_resize
from quantkit.graph.rewrites.split_conv import split_conv
from quantkit.graph.rewrites.stem import gather_focus, gather_stem

REWRITES: tuple[Rewrite, ...] = (
    gather_stem,
    gather_focus,
    multiply_patches,
    separate_heads,
    fold_box_decoding,
    untranspose_bins,
    split_conv,
    fold_residual_add,
    convolve_before_resize,
    pad_channels,
    fuse_decoding,
    split_anchors,
)
