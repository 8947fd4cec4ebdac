"""ONNX Runtime sessions for a model in memory, or for a part of one."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx import TensorProto

from quantkit.errors import QuantkitError
from quantkit.graph.edit import name_of, variables
from quantkit.graph.io import input_specs, spec_of
from quantkit.graph.outputs.hints import OutputHints
from quantkit.graph.subgraph import Subgraph
from quantkit.observe.device import providers, resolve
from quantkit.observe.weights import Split, weights_as_inputs
from quantkit.runner import Tensors, TensorSpec
from quantkit.scratch import release_memory

_MOST_OPTIMIZED = 30_000  # nodes; ONNX Runtime's optimizer takes time quadratic in their number
# It drops a ReLU before a Q in FP8 or INT4, although those have negative codes.
_FAULTY_OPTIMIZERS = ("ReluQuantRewrite",)
_GPU_RUNS = threading.BoundedSemaphore(4)  # more at once are no faster, and each takes memory


class Session:
    """Runs `part` with Q/DQ simulated as written.

    A run uses one thread. Callers run a sample on each core instead, which is faster and makes
    every result independent of the number of cores.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        name: str,
        device: str = "cpu",
        optimize: bool = True,
        arena: bool = True,
    ) -> None:
        """With `arena`, the memory of a run is kept for the next, which is faster."""
        self.name = name
        self._arguments = subgraph, name, device, optimize, arena
        self.output_names = [value.name for value in subgraph.proto.graph.output]
        split = Split(subgraph.proto, subgraph.weights, {})
        if subgraph.is_large and device == "cpu":
            split = weights_as_inputs(subgraph.proto, subgraph.weights, self._run_once)
            release_memory()
        self._session, self._weights = self._start(split, optimize, arena)
        self._fed = split.inputs
        self._read = [x.name for x in split.proto.graph.input if x.name not in split.inputs]

    def _start(self, split: Split, optimize: bool, arena: bool) -> tuple[Any, list[Any]]:
        """The session, and the values of its initializers, which must outlive it."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = arena
        # Frees each tensor as soon as its statistics are taken, while it is still in the cache.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimize or len(split.proto.graph.node) > _MOST_OPTIMIZED:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        weights = [ort.OrtValue.ortvalue_from_numpy(w) for w in split.initializers.values()]
        if weights:
            options.add_external_initializers(list(split.initializers), weights)
        wanted = providers(self._arguments[2])
        try:
            session = ort.InferenceSession(
                split.proto.SerializeToString(),
                options,
                providers=wanted,
                enable_fallback=0,
                disabled_optimizers=_FAULTY_OPTIMIZERS,
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise QuantkitError(f"ONNX Runtime cannot load {self.name}: {_cause(error)}") from None
        session.disable_fallback()
        if session.get_providers()[0] != wanted[0][0]:
            raise QuantkitError("ONNX Runtime could not start its CUDA provider. Use --device cpu.")
        return session, weights

    def _run_once(self, split: Split) -> np.ndarray:
        session, _weights = self._start(split, optimize=False, arena=False)
        return session.run(None, split.inputs)[0]

    def __getstate__(self) -> dict[str, Any]:
        """ONNX Runtime's objects do not pickle, so another process starts a session of its own."""
        return vars(self) | {"_session": None, "_weights": None, "_fed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        subgraph, name, device, *rest = self._arguments
        Session.__init__(self, subgraph, name, resolve(device), *rest)

    def run(self, feed: Mapping[str, np.ndarray]) -> Tensors:
        """Run one batch. Entries of `feed` that the model does not read are ignored."""
        try:
            with self._turn():
                outputs = self._session.run(None, {x: feed[x] for x in self._read} | self._fed)
        except Exception as error:
            given = [item for item in feed.items() if not item[0].startswith("quantkit/")]
            shapes = ", ".join(f"{name} {list(np.shape(x))}" for name, x in given[:4])
            raise QuantkitError(
                f"{self.name} cannot run on {shapes}: {_cause(error)} "
                "Check that the samples have a shape that the model takes."
            ) from None
        return dict(zip(self.output_names, outputs, strict=True))

    def _turn(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._arguments[2] == "cpu" else _GPU_RUNS


class OnnxRunner(Session):
    """A whole model as a `Runner`."""

    def __init__(self, model: ir.Model, name: str, device: str = "cpu") -> None:
        super().__init__(Subgraph.whole(model), name, device)
        self.inputs: Sequence[TensorSpec] = input_specs(model)
        self.outputs: Sequence[TensorSpec] = [spec_of(value) for value in model.graph.outputs]
        self.hints = OutputHints.of(model)


def elementwise(model: ir.Model, nodes: Sequence[ir.Node]) -> Callable[[np.ndarray], np.ndarray]:
    """The nodes of an activation as a function, for values of any shape."""
    subgraph, result = Subgraph(model), name_of(nodes[-1].outputs[0])
    source = subgraph.add_input(name_of(variables(nodes[0])[0]), TensorProto.FLOAT)
    for node in nodes:
        subgraph.copy(node)
    subgraph.add_outputs([result])
    session = Session(subgraph, "an activation")
    return lambda values: session.run({source: values})[result].reshape(values.shape)


def _cause(error: Exception) -> str:
    """The message without ONNX Runtime's status prefix and C++ source locations."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)? ", "", text)[:400].rstrip(".") + "."
