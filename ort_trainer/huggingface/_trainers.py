"""The two subclasses. The loop, its logs and its checkpoints stay those of `transformers`."""

import functools
from typing import Any

import transformers

from ort_trainer.huggingface import _arguments
from ort_trainer.huggingface._steps import Steps


def _with_our_steps(name: str) -> Any:
    """Returns an override of this method, during which the trainer's steps run in ONNX Runtime."""

    @functools.wraps(getattr(transformers.Trainer, name), assigned=("__name__", "__doc__"))
    def method(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        with self._ort_steps.installed(self):
            return getattr(super(Trainer, self), name)(*args, **kwargs)

    return method


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose model trains and evaluates in ONNX Runtime, with the same arguments and files.

    To port a subclass from another library, derive from both: `class SFTTrainer(Trainer, trl.SFTTrainer)`.
    """

    train = _with_our_steps("train")
    evaluate = _with_our_steps("evaluate")
    predict = _with_our_steps("predict")
    evaluation_loop = _with_our_steps("evaluation_loop")  # which a subclass's own `evaluate` calls

    def create_accelerator_and_postprocess(self) -> None:
        _arguments.check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        _arguments.check_accelerator(self.accelerator)
        _arguments.take_over_precision(self.accelerator)

    @functools.cached_property
    def _ort_steps(self) -> Steps:
        return Steps()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` whose model trains and evaluates in ONNX Runtime. `generate` runs in PyTorch."""
