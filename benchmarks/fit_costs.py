"""Fit the cost model's speeds to measured engines, and show how near it comes to each.

python benchmarks/fit_costs.py times.json --models DIR --kernels COSTS.json...

times.json has "graph" and "launched": engines timed as CUDA graphs, and with each kernel launched
from the CPU. Each maps "FILE@BATCH" to the engine's ms, where FILE is a float or Q/DQ model in DIR.
Whole engines say little about where their time goes, so also give single kernels' times, in files
from `quantkit tune --save-costs`.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from quantkit.core.plan import LayerPlan, Quantizer, QuantPlan, Site
from quantkit.core.spec import INT8
from quantkit.graph.io import load_model
from quantkit.graph.passes.canonicalize import canonicalize
from quantkit.graph.qdq.reader import quantize_node, read_weight
from quantkit.graph.qdq.strip import dequantized
from quantkit.observe.measure import measure_shapes
from quantkit.platforms.base import platform_named
from quantkit.platforms.kernels import KernelModel
from quantkit.platforms.measured import CostFile
from quantkit.stages.float_model import FloatModel

PRIOR = 0.06  # the weight of staying near the present speeds, where the data says little
LAUNCH_MS = {"graph": 0, "launched": 0.0013}  # what each kernel takes beyond the cost model's time
BLUR_MS = 0.004  # the profiler cannot tell kernels apart that are shorter than this


def shapes_of(model, path):
    """On one sample. Only the batch may be free."""
    feed = {x.name: np.zeros((1, *x.shape[1:]), x.dtype.numpy()) for x in model.graph.inputs}
    return measure_shapes(model, FloatModel(path, model, [], {}).open([feed]), str(path))


def kernels_of(path, platform):
    """The predicted kernels of a model from any tool."""
    written = canonicalize(load_model(path), str(path))
    written.metadata_props.clear()
    model, sites, layers = dequantized(written), {}, []
    for node in written.graph:
        for index, value in enumerate(node.inputs):
            if read_weight(value):
                weight = Quantizer((Site(node.name, index),), INT8)
                layers.append(LayerPlan(node.name, node.op_type, "", 0, weight, precision="int8"))
            elif quantize := quantize_node(value):
                sites.setdefault(quantize.inputs[0].name, []).append(Site(node.name, index))
    plan = QuantPlan(tuple(layers), {t: Quantizer(tuple(x), INT8) for t, x in sites.items()})
    predictor = KernelModel(model, shapes_of(model, path), plan, platform.rules)
    return [x for block in predictor.blocks for x in predictor.kernels(block, plan.quantizers)]


def scaled(costs, factors):
    """`costs` with each of its speeds multiplied by one of `factors`."""
    factors = iter(factors)

    def scale(value):
        if isinstance(value, dict):
            return {key: scale(x) for key, x in value.items()}
        return tuple(map(scale, value)) if isinstance(value, tuple) else value * next(factors)

    return replace(costs, **scale(vars(costs)))


def misses(costs, file):
    """The error for each kernel of a file. Together they count as much as one engine."""
    measured = np.array(list(file.times.values()))
    expected = np.array([costs.ms(kernel, file.batch) for kernel in file.times])
    shares = (measured + expected) / (2 * measured.sum())
    return np.log((expected + BLUR_MS) / (measured + BLUR_MS)) * np.sqrt(shares)


def fit(costs, engines, files):
    """`engines` holds each engine's kernels, batch and measured ms."""

    def errors(logs):
        trial = scaled(costs, np.exp(logs))
        ratios = [sum(trial.ms(x, batch) for x in kernels) / ms for kernels, batch, ms in engines]
        return np.concatenate([np.log(ratios), *(misses(trial, x) for x in files), PRIOR * logs])

    count = sum(len(x) if isinstance(x, dict | tuple) else 1 for x in vars(costs).values())
    return scaled(costs, np.exp(least_squares(errors, np.zeros(count), diff_step=1e-3).x).tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("times", type=Path)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--kernels", type=Path, nargs="*", default=[])
    parser.add_argument("--platform", default="tensorrt8")
    args = parser.parse_args()
    platform, engines = platform_named(args.platform), {}
    for method, times in json.loads(args.times.read_text()).items():
        for key, ms in times.items():
            name, batch = key.rsplit("@", 1)
            kernels = kernels_of(args.models / name, platform)
            engines[key] = kernels, int(batch), ms - LAUNCH_MS[method] * len(kernels)
    fitted = fit(platform.costs, list(engines.values()), list(map(CostFile.read, args.kernels)))
    print(f"{'engine':40} kernels measured  present   fitted")
    for key, (kernels, batch, ms) in engines.items():
        before, after = (sum(c.ms(x, batch) for x in kernels) for c in (platform.costs, fitted))
        print(f"{key:40} {len(kernels):7} {ms:8.3f} {before:8.3f} {after:8.3f}")
    print(fitted)


if __name__ == "__main__":
    main()
