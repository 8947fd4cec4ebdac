"""The steps that recover accuracy, in their order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.check.costs import tensor_costs
from quantkit.data.samples import SampleSet
from quantkit.graph.placement import place
from quantkit.graph.plan import Plan
from quantkit.graph.qdq import Quantized, with_qdq
from quantkit.graph.quantization import Quantization
from quantkit.graph.shapes import Shapes
from quantkit.refine.engine_time import float_penalties, kernel_penalties
from quantkit.refine.freedoms import Freedom
from quantkit.refine.kernels import Kernels
from quantkit.refine.mixed import Choices, bargains, meet_target, with_float
from quantkit.refine.rewrite import rewrite

_WEIGHING_SAMPLES = 16
_KERNEL_GAIN = 0.0005 / 0.01  # the error that a new kernel has to remove for one percent of time


@dataclass(frozen=True)
class Refinement:
    """A float model with its grids and rounded weights: any part of it can be made INT8."""

    model: ir.Model
    plan: Plan
    shapes: Shapes
    freedoms: Mapping[str, Freedom]
    quantization: Quantization
    offered: Sequence[Kernels] = ()
    kernel_inputs: Mapping[str, str] = field(default_factory=dict)  # of those taken

    def taking(self, kernels: Sequence[Kernels]) -> "Refinement":
        quantization, freedoms = self.quantization, dict(self.freedoms)
        inputs: dict[str, str] = {}
        for item in kernels:
            quantization |= item.quantization
            freedoms |= item.freedoms
            inputs |= {tensor: source for tensor, source in item.inputs.items() if source}
        return replace(
            self, freedoms=freedoms, quantization=quantization, offered=(), kernel_inputs=inputs
        )

    def build(self, kept_float: Sequence[str]) -> Quantized:
        model, plan = self.model.clone(), with_float(self.plan, kept_float)
        needed = place(model, self.shapes, plan.int8)  # a skip or a pool may now serve no layer
        plan = with_float(plan, [tensor for tensor in plan.reads if tensor not in needed])
        reads, int8 = {t: self.quantization.reads[t] for t in plan.reads}, plan.int8
        for tensor, source in self.kernel_inputs.items():
            group = self.freedoms[source].group
            if tensor in reads and group and group.writers <= int8:
                reads[source] = self.quantization.reads[source]
        plan = replace(plan, reads=reads)
        plan, ranges = rewrite(model, plan, self.quantization, self.freedoms, self.shapes)
        return with_qdq(model, plan, ranges)

    def mix(
        self, samples: SampleSet, device: str, excess: Callable[[ir.Model], float] | None
    ) -> Quantized:
        """Leave float what is worth it and, given `excess`, as much more as the target takes."""
        few = samples.select(range(min(_WEIGHING_SAMPLES * (2 if excess else 1), len(samples))))

        def weigh(quantization: Quantization) -> dict[str, float]:
            return tensor_costs(self.model, self.shapes, quantization, few, device)

        chosen, errors = self._choose_kernels(weigh)
        choices = Choices(self.plan, errors, float_penalties(self.model, self.plan, self.shapes))
        kept = bargains(choices)
        if excess:
            kept = meet_target(choices, kept, lambda kept: excess(chosen.build(kept).model))
        return chosen.build(kept)

    def _choose_kernels(
        self, weigh: Callable[[Quantization], dict[str, float]]
    ) -> tuple["Refinement", dict[str, float]]:
        """With the offered kernels that are worth their time, and each tensor's error then."""
        errors = weigh(self.quantization)
        inputs = {t: source for item in self.offered for t, source in item.inputs.items()}
        penalties = kernel_penalties(self.model, self.plan, self.shapes, inputs)

        def pays(item: Kernels, left: Mapping[str, float]) -> bool:
            gain = sum(errors.get(t, 0) - left.get(t, 0) for t in item.freedoms)
            return gain >= _KERNEL_GAIN * sum(penalties[tensor] for tensor in item.inputs)

        promising = [item for item in self.offered if pays(item, {})]
        tensors = [tensor for item in promising for tensor in item.freedoms]
        after = weigh(self.taking(promising).quantization.of(tensors))
        taken = [item for item in promising if pays(item, after)]
        chosen = self.taking(taken)
        errors |= {t: after[t] for item in taken for t in item.freedoms if t in errors}
        for tensor, source in chosen.kernel_inputs.items():
            errors[tensor] += after[source]
        return chosen, errors
