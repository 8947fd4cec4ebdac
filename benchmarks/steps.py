"""What each stage contributes: KL with that stage left out.

python benchmarks/steps.py main --models DIR --photos DIR
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from common import scores
from common.models import MODELS, chosen

import quantkit as qk
from quantkit import pipeline
from quantkit.api.calibrate import open_context, summarize

# Mixed precision would make up for a missing step, so the steps are measured without it.
ALL_INT8 = pipeline.without(pipeline.DEFAULT, pipeline.select, pipeline.validate)


def forbidding(**fields):
    """`ALL_INT8` with a further stage, which takes an option away from equalization."""

    def restrict(context):
        constraints = {name: replace(x, **fields) for name, x in context.constraints.items()}
        return replace(context, constraints=constraints)

    after = ALL_INT8.index(pipeline.find_constraints) + 1
    return (*ALL_INT8[:after], restrict, *ALL_INT8[after:])


VARIANTS = {
    "Default": pipeline.DEFAULT,
    "All INT8": ALL_INT8,
    "No importance": pipeline.without(ALL_INT8, pipeline.observe_importance),
    "No factors": forbidding(group=None, extra_mul=False),
    "No offsets": forbidding(path=None, extra_add=False),
    "No shift by one number": pipeline.without(ALL_INT8, pipeline.shift_activations),
    "No refitting": pipeline.without(ALL_INT8, pipeline.refit_activations),
    "No GPTQ": pipeline.without(ALL_INT8, pipeline.round_weights),
    "No bias correction": pipeline.without(ALL_INT8, pipeline.correct_biases),
}


def row(name, args, output):
    model, path = MODELS[name], args.models / f"{name}.onnx"
    samples = model.load(args.photos / "calib", "input")
    reference = scores.outputs(path, model, args.photos / "eval")

    def kl(stages):
        context = open_context(path, samples, None, qk.CalibrationOptions())
        summarize(pipeline.run(stages, context)).save(output)
        candidate = scores.outputs(output, model, args.photos / "eval")
        return scores.classifier(reference, candidate, 0)["kl"]

    figures = map(kl, VARIANTS.values())
    return f"| {name} | {' | '.join(f'{figure:.4f}' for figure in figures)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", help="classifiers or groups of common/models.py")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--photos", type=Path, required=True, help="holds calib/ and eval/")
    args = parser.parse_args()
    print("| Model |", " | ".join(VARIANTS), "|")
    print("| --- " * (1 + len(VARIANTS)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen(args.names):
            print(row(name, args, Path(scratch, "model.onnx")), flush=True)


if __name__ == "__main__":
    main()
