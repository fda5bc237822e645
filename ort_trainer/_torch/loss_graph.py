"""A PyTorch loss_fn on top of an ONNX file. It is exported alone, as a function of the file's outputs and the label."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from ort_trainer._engine.frontend import Batch, Call, Capture
from ort_trainer._engine.trial import Trial
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._onnx.batches import call_layout, label_layout
from ort_trainer._onnx.interface import Outputs
from ort_trainer._onnx.loss import LossBatch, LossCapture
from ort_trainer._runtime.device import CpuDevice, Device
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Program
from ort_trainer._torch.capture.eager_run import run_eagerly
from ort_trainer._torch.capture.export import capture
from ort_trainer._torch.capture.functional_model import FunctionalModel, plain_autograd
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.check import check_against_pytorch
from ort_trainer._torch.compat import own_parameters
from ort_trainer._torch.frontend import ModuleCapture, ModuleFrontend, cpu_tensors
from ort_trainer._torch.tensors import as_ref, as_tensor, state_ref
from ort_trainer._torch.tracing.questions import OnValues
from ort_trainer._torch.weights import ModuleWeights


class OnnxOutputs(nn.Module):
    """The model in front of the loss. It returns its arguments, or else its parameters, as the file's outputs."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.places = {name: index for index, name in enumerate(names)}

    def forward(self, *given: Tensor) -> Tensor | Outputs:
        values: Any = given or tuple(own_parameters(self).values())
        return values[0] if len(values) == 1 else Outputs(values, self.places)


class TorchLoss:
    """Implements `_onnx.loss.Loss` by the frontend for modules."""

    def __init__(
        self, loss_fn: Callable[[Any, Any], Tensor], scored: Sequence[str], weights: ModuleWeights, device: Device
    ) -> None:
        self.loss_fn = loss_fn
        self.frontend = ModuleFrontend(OnnxOutputs(scored), loss_fn, None, weights, device)
        self.frontend.on_values = OnValues.REFUSE  # the graph becomes a part of the file's, which reports no answers

    def situation(self, training: bool) -> Hashable:
        return self.frontend.situation(training)

    def captures(self, batch: LossBatch, training: bool, outdated: Capture | None) -> Iterator[LossCapture]:
        for captured in self.frontend.captures(_as_batch(batch), training, outdated, None):
            assert isinstance(captured, ModuleCapture)
            yield _TorchLossCapture(self, captured, training)

    def capture(self, batch: LossBatch, training: bool) -> LossCapture:
        run, graph = self.frontend.export(_as_batch(batch), training, OnValues.REFUSE)
        return _TorchLossCapture(self, ModuleCapture(self.frontend, run, graph), training)


class _TorchLossCapture(LossCapture):
    live: ModuleCapture

    def __init__(self, loss: TorchLoss, live: ModuleCapture, training: bool) -> None:
        self.live = live
        self.graph = live.graph
        self._loss_fn = loss.loss_fn
        self._frontend = loss.frontend
        self._training = training

    def adopt(self, batch: LossBatch) -> None:
        self.live.adopt(_as_batch(batch))
        self._frontend.usual_inputs.clear()  # messages would compare the file's outputs, which the user does not give

    def assume_less(self) -> bool:
        return self.live.assume_less()

    def diagnose(self, batch: LossBatch) -> None:
        arguments = _as_batch(batch)
        self._frontend.functional_for(arguments.call, cpu_tensors(arguments), self._training)

    def gradients(self, batch: LossBatch) -> dict[str, np.ndarray] | None:
        """Compiles the loss alone, with the file's outputs for weights, and checks that against PyTorch."""
        target = self._frontend.device.target
        cpu = CpuDevice(Target(threads=target.threads, native=target.native, contrib=target.contrib))
        with plain_autograd(), self._frontend.weights.on_host():
            labels = list(map(_copy, batch.labels))
            functional = run_eagerly(self._with_outputs_as_weights(batch), labels)
            forward = capture(functional, labels, on_values=OnValues.REFUSE)
            state = {name: state_ref(tensor.contiguous()) for name, tensor in functional.state.items()}
            program = Program(forward, state, cpu, GradientMemory(cpu))
            shapes = program.noise_shapes(forward.guards.admit([label.shape for label in labels]) or {})
            trial = Trial(program, list(map(as_ref, labels)), shapes)
            if not check_against_pytorch(functional, forward, labels, trial, cpu):
                return None
        return {name: program.gradients[name].numpy() for name in batch.outputs if name in program.gradients}

    def _with_outputs_as_weights(self, batch: LossBatch) -> FunctionalModel:
        model = OnnxOutputs(list(batch.outputs))
        for name, output in batch.outputs.items():
            own_parameters(model)[name] = nn.Parameter(_copy(output), requires_grad=output.dtype.kind == "f")
        weights = self._frontend.weights
        module_state = ModuleState(model, self._loss_fn, taken=weights.saved)
        state = weights.tensors | module_state.tensors
        outputs = {name for name, output in model.named_parameters() if output.requires_grad}
        trainable = weights.trainable.intersection(weights.tensors) | outputs
        return FunctionalModel(model, self._loss_fn, None, module_state, _call_for(batch, []), True, state, trainable)


def _call_for(batch: LossBatch, outputs: Sequence[str]) -> Call:
    """Returns the call that has these outputs of the file for arguments, and the step's label."""
    label_names = batch.call.names[len(batch.call.names) - len(batch.labels) :]
    return Call(call_layout(len(outputs), label_layout(batch.call)), (*outputs, *label_names))


@plain_autograd()
def _as_batch(batch: LossBatch) -> Batch:
    """Returns the loss's batch. The outputs carry a gradient, so that the export sees where loss_fn stops it."""
    outputs = [_copy(output).requires_grad_(output.dtype.kind == "f") for output in batch.outputs.values()]
    tensors = [*outputs, *map(_copy, batch.labels)]
    return Batch(_call_for(batch, list(batch.outputs)), list(map(as_ref, tensors)))


def _copy(array: np.ndarray) -> Tensor:
    return as_tensor(TensorRef.of_array(array.copy()))
