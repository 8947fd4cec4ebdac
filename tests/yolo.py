"""Small models with the blocks of YOLO detectors."""

import numpy as np

from tests.engine.tiny import model, normal
from tests.quantized import weight


def silu(result, source, kernel, attributes="group=1"):
    return f"""{result}_in = Conv<{attributes}>({source}, {kernel})
        {result}_gate = Sigmoid({result}_in)  {result} = Mul({result}_in, {result}_gate)"""


def detector(width=32, side=16, last_kernel=1):
    """A stem, YOLOv8's C2f block, and a neck that pools, upsamples and joins."""
    same, last = "pads=[1,1,1,1]", f"pads={[last_kernel // 2] * 4}"
    return model(
        f"""(float[N,3,{side},{side}] x) => (float[N,32,H,W] y) {{
            {silu("stem", "x", "w0", f"{same}, strides=[2,2]")}
            {silu("both", "stem", "w1")}
            left, right = Split<axis=1>(both, halves)
            {silu("inner", "right", "w2", same)}
            {silu("branch", "inner", "w3", same)}
            sum = Add(right, branch)
            joined = Concat<axis=1>(left, right, sum)
            {silu("block", "joined", "w4", last)}
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(block)
            {silu("deep", "pooled", "w5", same)}
            enlarged = Resize<mode="nearest">(deep, , double)
            neck = Concat<axis=1>(enlarged, block)
            {silu("mixed", "neck", "w6", same)}
            y = Conv(mixed, w7)
        }}""",
        w0=2 * weight(32, 3, 3, 3),
        w1=2 * weight(2 * width, 32, 1, 1),
        w2=2 * weight(width, width, 3, 3),
        w3=2 * weight(width, width, 3, 3, seed=1),
        w4=weight(64, 3 * width, last_kernel, last_kernel),
        w5=weight(64, 64, 3, 3),
        w6=weight(64, 128, 3, 3),
        w7=weight(32, 64, 1, 1),
        halves=np.array([width, width]),
        double=np.float32([1, 1, 2, 2]),
    )


def stem(kernel, pad, side=12):
    """YOLOv5's first layer has a kernel of 6 and pads of 2."""
    return model(
        f"""(float[N,3,{side},{side}] x) => (float[N,16,H,W] y) {{
            y = Conv<pads={[pad] * 4}, strides=[2,2]>(x, w, b)
        }}""",
        w=weight(16, 3, kernel, kernel),
        b=normal(16),
    )


def focus():
    """YOLOX's first layer."""
    slices = " ".join(
        f"rows{i} = Slice(x, {y}, end, two, two)  part{i} = Slice(rows{i}, {x}, end, three, two)"
        for i, (y, x) in enumerate(
            [("zero", "zero"), ("one", "zero"), ("zero", "one"), ("one",) * 2]
        )
    )
    numbers = {"zero": 0, "one": 1, "two": 2, "three": 3, "end": 2**63 - 1}
    return model(
        f"""(float[N,3,12,12] x) => (float[N,16,6,6] y) {{
            {slices}  all = Concat<axis=1>(part0, part1, part2, part3)
            y = Conv<pads=[1,1,1,1]>(all, w)
        }}""",
        w=weight(16, 12, 3, 3),
        **{name: np.array([number]) for name, number in numbers.items()},
    )


def decoding(power=2.0, order="xy, wh, scores"):
    """YOLOv5's, for one level."""
    return model(
        f"""(float[N,3,4,4,9] x) => (float[N,3,4,4,9] y) {{
            s = Sigmoid(x)  centre, size, scores = Split<axis=4>(s, sizes)
            wide = Mul(centre, two)  moved = Add(wide, cells)  xy = Mul(moved, stride)
            twice = Mul(size, two)  squared = Pow(twice, power)  wh = Mul(squared, anchors)
            y = Concat<axis=4>({order})
        }}""",
        sizes=np.array([2, 2, 5]),
        two=2.0,
        power=power,
        stride=8.0,
        cells=normal(1, 3, 4, 4, 2),
        anchors=normal(1, 3, 1, 1, 2),
    )


def box_head(cut=(8, 3), order=(0, 2, 1, 3)):
    """YOLOv8's, with two levels, three classes, and two bins for each side of a box."""
    levels = " ".join(
        f"""box{i} = Conv<strides=[{i},{i}]>(x, a)  score{i} = Conv<strides=[{i},{i}]>(x, b)
        both{i} = Concat<axis=1>(box{i}, score{i})  flat{i} = Reshape(both{i}, rows)"""
        for i in (1, 2)
    )
    return model(
        f"""(float[N,16,4,4] x) => (float[N,A,B,C] y, float[N,D,20] z) {{
            {levels}  all = Concat<axis=2>(flat1, flat2)  boxes, z = Split<axis=1>(all, cut)
            bins = Reshape(boxes, sides)  turned = Transpose<perm={list(order)}>(bins)
            shares = Softmax<axis=1>(turned)  y = Conv(shares, places)
        }}""",
        a=weight(8, 16, 1, 1),
        b=weight(3, 16, 1, 1, seed=1),
        rows=np.array([0, 11, -1]),
        cut=np.array(cut),
        sides=np.array([0, -1, 2, 20]),
        places=np.float32([1, 3]).reshape(1, 2, 1, 1),
    )


def decoded_boxes(ending="Concat<axis=1>(centre, size)", halving="Div(both, two)", cells=1):
    """YOLOv8's, from two bins for each side of five boxes. `cells` has this many samples."""
    return model(
        f"""(float[N,4,2,B] x) => (float[N,A,B] y) {{
            turned = Transpose<perm=[0,2,1,3]>(x)  shares = Softmax<axis=1>(turned)
            means = Conv(shares, places, bias)  sides = Reshape(means, rows)
            before, after = Split<axis=1>(sides, halves)
            first = Sub(cells, before)  last = Add(after, cells)
            both = Add(first, last)  centre = {halving}  size = Sub(last, first)
            y = {ending}
        }}""",
        places=np.float32([1, 3]).reshape(1, 2, 1, 1),
        bias=np.float32([0.5]),
        rows=np.array([0, 4, -1]),
        halves=np.array([2, 2]),
        cells=normal(cells, 2, 5),
        two=2.0,
    )


def anchor_head(order=(0, 1, 3, 4, 2), cells=1):
    """YOLOv5's, with two levels and three anchors. `cells` has this many samples."""
    levels = " ".join(
        f"""raw{i} = Conv<strides=[{i},{i}]>(x, w)  grouped{i} = Reshape(raw{i}, groups{i})
        turned{i} = Transpose<perm={list(order)}>(grouped{i})  s{i} = Sigmoid(turned{i})
        wide{i} = Mul(s{i}, anchors)  squared{i} = Mul(wide{i}, s{i})
        moved{i} = Sub(cells{i}, squared{i})  flat{i} = Reshape(moved{i}, rows)"""
        for i in (1, 2)
    )
    return model(
        f"""(float[N,8,4,4] x) => (float[N,60,6] y) {{
            {levels}  y = Concat<axis=1>(flat1, flat2)
        }}""",
        w=weight(18, 8, 1, 1),
        anchors=normal(1, 3, 1, 1, 6),
        rows=np.array([0, -1, 6]),
        **{f"groups{i}": np.array([0, 3, 6, 4 // i, 4 // i]) for i in (1, 2)},
        **{f"cells{i}": normal(cells, 1, 4 // i, 4 // i, 6) for i in (1, 2)},
    )


def neck(resize='Resize<mode="nearest">(deep, , double)', kernel=1, outputs=32, stride=1):
    """A feature map is enlarged and joined with a finer one, for two convolutions."""
    attributes = f"pads={[kernel // 2] * 4}, strides=[{stride},{stride}]"
    return model(
        f"""(float[N,32,H,W] x) => (float[N,32,A,B] y) {{
            {silu("fine", "x", "w0")}
            {silu("deep", "fine", "w1", "strides=[2,2]")}
            enlarged = {resize}
            joined = Concat<axis=1>(fine, enlarged)
            {silu("left", "joined", "w2, b", attributes)}
            {silu("right", "joined", "w3", attributes)}
            both = Concat<axis=1>(left, right)
            y = Conv(both, w4)
        }}""",
        w0=2 * weight(32, 32, 1, 1),
        w1=2 * weight(64, 32, 1, 1),
        w2=weight(outputs, 96, kernel, kernel),
        w3=weight(outputs, 96, kernel, kernel, seed=1),
        w4=weight(32, 2 * outputs, 1, 1),
        b=normal(outputs),
        double=np.float32([1, 1, 2, 2]),
        sizes=np.array([2, 64, 6, 8]),
    )
