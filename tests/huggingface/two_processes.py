"""Each process that torchrun starts trains every job with both trainers, and compares them."""

import sys
from pathlib import Path

import torch.distributed as dist
import transformers

from ort_trainer import huggingface
from tests.huggingface.runs import FUSED, BranchingInNumpy, accuracy, assert_same_run, bert, llama, trainer_for
from tests.live.twin import our_log
from tests.support import assert_identical


class Reader(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        assert model.classifier.weight.grad is not None


class ForOneEpoch(transformers.TrainerCallback):
    """Gives rank 0 alone a callback that reads gradients, in the second of three epochs."""

    def __init__(self):
        self.trainer = None

    def on_epoch_begin(self, args, state, control, **_):
        if dist.get_rank() == 0 and state.epoch:
            (self.trainer.add_callback if state.epoch == 1 else self.trainer.remove_callback)(Reader)


class FailingOnRank1:
    def floating_point_ops(self, inputs):
        """Is called after each micro-batch. Inside the third window, it adds a hook that the fused step refuses."""
        if dist.get_rank() == 1 and self.state.global_step == 2 and not self.accelerator.sync_gradients:
            self.model.classifier.weight.register_hook(lambda gradient: gradient)
        return 0


def compare(folder, ways, switches=False, mixins=(), **job):
    trainers = []
    for base, name in ((transformers.Trainer, "theirs"), (huggingface.Trainer, "ours")):
        kind = type("Trainer", (*mixins, base), {})
        trainer = trainer_for(kind, folder / name, gradient_accumulation_steps=2, eval_strategy="epoch", **job)
        if switches:
            trainer.add_callback(switch := ForOneEpoch())
            switch.trainer = trainer
        with our_log() as log:
            trainer.train()
        trainers.append(trainer)
    assert [message.startswith(FUSED) for message in log if message.startswith("Training with")] == ways, log
    assert trainer.args.world_size == 2
    dist.barrier()
    assert_same_run(*reversed(trainers))


def resume_with_dropout(folder, **changes):
    changes |= {"save_strategy": "steps", "save_steps": 2}
    unbroken = trainer_for(huggingface.Trainer, folder / "unbroken", lambda: bert(dropout=0.2), **changes)
    unbroken.train()
    dist.barrier()
    resumed = trainer_for(huggingface.Trainer, folder / "resumed", lambda: bert(dropout=0.2), **changes)
    resumed.train(resume_from_checkpoint=str(folder / "unbroken" / "checkpoint-2"))
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())


def main(folder):
    compare(folder / "tokens", [True], model=llama, task="tokens")
    compare(folder / "own tokens", [True], model=llama, task="tokens", average_tokens_across_devices=False)
    compare(folder / "smoothed", [False], model=llama, task="tokens", label_smoothing_factor=0.1)
    settings = {"compute_metrics": accuracy}
    compare(folder / "switching", [True, False, True], switches=True, settings=settings, num_train_epochs=3)
    compare(folder / "failing", [True, False], mixins=[FailingOnRank1])
    compare(folder / "branching", [True, False, False], model=BranchingInNumpy)
    resume_with_dropout(folder / "fused")
    resume_with_dropout(folder / "module", label_smoothing_factor=0.1)
    (folder / f"rank-{dist.get_rank()}-agrees").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
