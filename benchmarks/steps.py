"""What each step of the refinement contributes: KL with that step left out.

python benchmarks/steps.py main --models DIR --photos DIR
"""

import argparse
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import scores
from models import MODELS, chosen

import quantkit as qk

calibrate, fit, refinement, remedies, rounding = map(
    import_module,
    [
        "quantkit.api.calibrate",
        *(f"quantkit.refine.{x}" for x in ("fit", "refinement", "remedies", "rounding")),
    ],
)
freedoms, round_layer = calibrate.freedoms, fit.round_layer


@contextmanager
def _restricted(**fields):
    def restricted(*args, **options):
        return {name: replace(x, **fields) for name, x in freedoms(*args, **options).items()}

    with (
        patch.object(calibrate, "freedoms", restricted),
        patch.object(remedies, "freedoms", restricted),
    ):
        yield


def _own_bias(layer, *args):
    return replace(round_layer(layer, *args), bias=layer.bias)


LEFT_OUT = {  # each gives a context in which the step is not taken
    "Migration": lambda: _restricted(group=None, extra_mul=False),
    "Shift": lambda: _restricted(path=None, extra_add=False),
    "Rounding": lambda: patch.object(
        rounding, "_round_in_blocks", lambda levels, _: np.rint(levels)
    ),
    "Bias correction": lambda: patch.object(fit, "round_layer", _own_bias),
    "Slow remedies": lambda: patch.object(refinement, "needed", lambda *_: ([], {})),
}


def row(name, args, output):
    model, path = MODELS[name], args.models / f"{name}.onnx"
    samples = model.load(args.photos / "calib", "input")
    reference = scores.outputs(path, model, args.photos / "eval")

    def kl():
        qk.calibrate(path, samples).save(output)
        candidate = scores.outputs(output, model, args.photos / "eval")
        return scores.classifier(reference, candidate, 0)["kl"]

    figures = [kl()]
    # Mixed precision would make up for a missing step, so the others are measured without it.
    with patch.object(refinement, "bargains", lambda *_: []):
        figures.append(kl())
        for step in LEFT_OUT.values():
            with step():
                figures.append(kl())
    return f"| {name} | {' | '.join(f'{figure:.4f}' for figure in figures)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", help="classifiers or groups of models.py")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--photos", type=Path, required=True, help="holds calib/ and eval/")
    args = parser.parse_args()
    print("| Model | Default | No mixed precision |", " | ".join(LEFT_OUT), "|")
    print("| ---" * (3 + len(LEFT_OUT)), "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen(args.names):
            print(row(name, args, Path(scratch, "model.onnx")), flush=True)


if __name__ == "__main__":
    main()
