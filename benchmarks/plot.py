"""Accuracy against speed, from what engines.py measured. Needs matplotlib.

    python benchmarks/plot.py OUT/results.json... -o docs/frontier.png

Each model gets a panel. A Q/DQ model labelled `quantkit` is the default, and one labelled
`quantkit95` is that of `--min-agreement 0.95`.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

OTHERS = {"fp16": "FP16", "modelopt": "ModelOpt", "implicit": "TensorRT's own INT8"}
OWN = "quantkit"


def caption(label):
    if label in OTHERS:
        return OTHERS[label]
    target = label.removeprefix(OWN)
    return f"target 0.{target}" if target else "default"


def draw(axes, name, engines):
    """One model's engines, at the largest batch that they were timed at."""
    batch = max(engines["fp16"], key=int)
    timed = {label: x[batch] for label, x in engines.items() if "ms" in x.get(batch, {})}
    measure = "kl" if "kl" in timed["fp16"] else "fidelity"
    points = {label: (timed["fp16"]["ms"] / x["ms"], x[measure]) for label, x in timed.items()}
    own = sorted(point for label, point in points.items() if label.startswith(OWN))
    axes.plot(*zip(*own, strict=True), "o-", label=OWN)
    others = (point for label, point in points.items() if label in OTHERS)
    axes.plot(*zip(*others, strict=True), "s", color="grey")
    for label, point in points.items():
        axes.annotate(caption(label), point, (-6, -6), textcoords="offset points", ha="right")
    axes.set(title=f"{name}, batch {batch}", xlabel="Speed over FP16", ylabel="Fidelity")
    if measure == "kl":
        axes.set(yscale="log", ylabel="KL", yinverted=True)
    axes.margins(0.18, 0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("-o", "--out", type=Path, required=True)
    args = parser.parse_args()
    found = {name: x for path in args.results for name, x in json.loads(path.read_text()).items()}
    models = {name: x["engines"] for name, x in found.items() if "engines" in x}
    size = (5 * len(models), 3.8)
    figure, panels = plt.subplots(1, len(models), figsize=size, squeeze=False, layout="constrained")
    for axes, (name, engines) in zip(panels[0], models.items(), strict=True):
        draw(axes, name, engines)
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
