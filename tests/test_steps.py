"""What a step takes, gives and refuses."""

import gc
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ConfigError, DeviceError, InputError, ORTTrainer, UnsupportedModelError, optim
from tests.support import Lambda, assert_follows_pytorch, assert_identical, classification_batches, mlp


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, tokens, features):
        return self.head(self.norm(self.table(tokens).mean(1) + features))


GOOD = {"tokens": torch.randint(10, (5, 2)), "features": torch.randn(5, 4), "label": torch.randint(3, (5,))}
BAD = {
    "wide": ("features", torch.randn(5, 5)),
    "short": ("features", torch.randn(4, 4)),
    "flat": ("features", torch.randn(5)),
    "float64": ("features", np.zeros((5, 4))),
    "strings": ("features", np.array(["a"])),
    "missing": ("features", None),
    "float tokens": ("tokens", torch.zeros(5, 2)),
    "large token": ("tokens", torch.full((5, 2), 10)),
    "negative token": ("tokens", torch.full((5, 2), -1)),
    "large label": ("label", torch.tensor([0, 1, 2, 3, 0])),
    "negative label": ("label", torch.tensor([0, 1, 2, -1, 0])),
    "few labels": ("label", torch.tensor([0, 1])),
    "no label": ("label", None),
}


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_bad_batch_is_named_and_changes_nothing(smoothing, native):
    model = Tagger()
    loss_fn = nn.CrossEntropyLoss(label_smoothing=smoothing)
    options = {"batch": {"gradient_accumulation_steps": 2}, "utils": {"native_kernels": native}}
    trainer = ORTTrainer(model, optim_config=torch.optim.Adam(model.parameters()), loss_fn=loss_fn, options=options)
    for _ in range(3):  # as the first batch, inside a window, and after an update
        before = trainer.state_dict()
        for case, (name, value) in BAD.items():
            batch = {key: value for key, value in (GOOD | {name: value}).items() if value is not None}
            with pytest.raises(InputError, match=f"'{name}'") as caught:
                trainer.train_step(**batch)
            if "large" in case or "negative" in case:
                assert [key for key in GOOD if f"'{key}'" in str(caught.value)] == [name]
            assert_identical(trainer.state_dict(), before)
        trainer.train_step(**GOOD)


def test_a_batch_of_one_is_refused_by_batch_norm():
    trainer = ORTTrainer(Tagger(), optim_config=optim.SGDConfig(), loss_fn="cross_entropy")
    trainer.train_step(**GOOD)
    with pytest.raises(InputError, match="more than 1 value per channel"):
        trainer.train_step(**{name: tensor[:1] for name, tensor in GOOD.items()})


def test_tensors_with_strides():
    images, labels = torch.randn(8, 3, 6, 6), torch.randint(2, (8, 2))
    batches = [
        (images[::2], labels[::2, 0]),
        (images.transpose(2, 3), labels[:, 1]),
        (images.contiguous(memory_format=torch.channels_last)[3:], labels[3:, 0]),
        (images[:1].expand(4, -1, -1, -1), labels[0, :1].expand(4)),
    ]
    model = nn.Sequential(nn.Conv2d(3, 2, 6), nn.Flatten()).to(memory_format=torch.channels_last)
    assert_follows_pytorch(model, batches, F.cross_entropy)


def test_results_are_the_callers_and_inputs_stay():
    model = Lambda(lambda m, x: (m.linear(x.relu_()).sum(), x, m.linear.bias), linear=nn.Linear(3, 2))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(lr=0.1))
    x = torch.randn(4, 3)
    original = x.clone()
    first = trainer.train_step(x)
    kept = [result.clone() for result in first]
    assert torch.equal(x, original)
    trainer.train_step(x.zero_())
    del trainer
    gc.collect()
    assert_identical(first, kept)


@pytest.mark.exports
def test_the_callers_grad_mode_and_autocast_have_no_effect():
    weights = []
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        torch.manual_seed(0)
        model, batches = nn.Sequential(mlp(), nn.BatchNorm1d(3)), classification_batches(3)
        options = {"batch": {"gradient_accumulation_steps": 2}}
        trainer = ORTTrainer(model, None, torch.optim.Adam(model.parameters()), F.cross_entropy, options)
        with context():
            trainer.train_step(*batches[0])
            trainer.train_step(*batches[1])
        trainer.train_step(*batches[2])
        trainer.load_state_dict(trainer.state_dict())
        weights.append(model.state_dict())
    assert_identical(weights, weights[:1] * 4)


def test_modes():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3)).eval()
    trainer, (x, y) = ORTTrainer(model, None, optim.SGDConfig(), "cross_entropy"), classification_batches(1)[0]
    trainer.train_step(x, y)  # wholly in eval(): trains as after train()
    model.train()[2].eval()
    trainer.train_step(x, y)
    assert [norm.num_batches_tracked for norm in model[1:]] == [2, 1]
    before = trainer.state_dict()
    loss, logits = trainer.eval_step(x, y)
    assert_identical(trainer.state_dict(), before)
    assert model.training
    torch.testing.assert_close([loss, logits], [F.cross_entropy(model.eval()(x), y), model(x)])


def test_rebuild_sees_python_attributes_and_keeps_state():
    model = Lambda(lambda m, x: (m.weight * x).sum() * m.factor, weight=torch.ones(2), factor=1.0)
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.0, momentum=1.0))
    trainer.train_step(torch.ones(2))
    model.factor = 3.0
    trainer.rebuild()
    assert trainer.train_step(torch.ones(2)) == 6
    assert trainer.state_dict()["optimizer"]["weight"]["momentum_buffer"].tolist() == [4, 4]


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_wrappers_are_taken_off(wrap):
    model = mlp()
    trainer = ORTTrainer(wrap(model), optim_config=optim.SGDConfig(), loss_fn="cross_entropy")
    trainer.train_step(*classification_batches(1)[0])
    assert_identical(trainer.state_dict(pytorch_format=True), model.state_dict())
    other = mlp()
    trainer.load_state_dict(wrap(other).state_dict(), restore_optimizer=False, restore_steps=False, restore_lr=False)
    assert_identical(model.state_dict(), other.state_dict())


class Versioned(nn.Linear):
    version = 1

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        self.version = state["version"]


def test_extra_state_is_saved(tmp_path):
    models = [nn.Sequential(Versioned(2, 2)) for _ in range(3)]
    models[0][0].version = 7
    trainers = [ORTTrainer(model, optim_config=optim.SGDConfig()) for model in models]
    trainers[0].save_checkpoint(tmp_path / "run.ckpt")
    trainers[1].load_checkpoint(tmp_path / "run.ckpt")
    trainers[2].load_state_dict(models[0].state_dict())
    assert_identical([trainer.state_dict(pytorch_format=True) for trainer in trainers], [models[0].state_dict()] * 3)


def test_unusable_optimizer_state_leaves_the_window_alone():
    model, batch = mlp(), classification_batches(1)[0]
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    trainer = ORTTrainer(model, None, optimizer, "cross_entropy", {"batch": {"gradient_accumulation_steps": 2}})
    trainer.train_step(*batch)
    optimizer.state[model[0].bias]["momentum_buffer"] = torch.zeros(1)
    before = trainer.state_dict()
    with pytest.raises(ConfigError, match=r"'0\.bias'"):
        trainer.train_step(*batch)
    assert_identical(trainer.state_dict(), before)


def test_ddp_on_one_rank_is_taken_off(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        test_wrappers_are_taken_off(nn.parallel.DistributedDataParallel)
    finally:
        torch.distributed.destroy_process_group()


def test_hugging_face_outputs_keep_their_type():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=1, n_head=2))
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig())
    ids = torch.randint(20, (2, 5))
    output = trainer.train_step(input_ids=ids, labels=ids)
    assert type(output) is type(model(ids))
    assert (output.loss.shape, output.logits.shape, output.past_key_values) == ((), (2, 5, 20), None)


@pytest.mark.exports
def test_a_dropped_trainer_is_freed():
    model = mlp()
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig(), loss_fn="cross_entropy")
    trainer.train_step(*classification_batches(1)[0])
    references = [weakref.ref(trainer), weakref.ref(model), weakref.ref(model[0].weight)]
    del trainer, model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": 7}, ConfigError, "torch.nn.Module"),
        ({"model": mlp().to("meta")}, DeviceError, "meta"),
        ({"model": nn.LazyLinear(3)}, UnsupportedModelError, "Call the model once"),
        ({"model": mlp().requires_grad_(False)}, ConfigError, "no trainable weight"),
        ({"optim_config": None}, ConfigError, "optim_config"),
        ({"loss_fn": nn.CrossEntropyLoss}, ConfigError, "instance"),
        ({"loss_fn": "crossentropy"}, ConfigError, "Did you mean 'cross_entropy'"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, ConfigError, "one element"),
        ({"options": {"device": {"id": "cuda"}}}, DeviceError, "CUDA"),
    ],
)
def test_mistakes_in_the_set_up(arguments, error, message):
    arguments = {"model": mlp(), "optim_config": optim.SGDConfig(), "loss_fn": "cross_entropy"} | arguments
    with pytest.raises(error, match=message):
        ORTTrainer(**arguments).train_step(*classification_batches(1)[0])


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads thread states from Linux's /proc")
def test_our_threads_sleep_between_steps():
    model, batch = mlp(20_000), classification_batches(1, size=64, inputs=20_000)[0]
    model(batch[0]).sum().backward()  # PyTorch's own threads exist from here on
    others = set(Path("/proc/self/task").iterdir())
    trainer = ORTTrainer(model, None, optim.AdamConfig(), "cross_entropy", {"device": {"threads": 2}})
    trainer.train_step(*batch)
    ours = set(Path("/proc/self/task").iterdir()) - others
    assert ours
    asleep = []
    for _ in range(50):
        trainer.train_step(*batch)
        time.sleep(0.002)
        asleep.append(all((thread / "stat").read_text().rpartition(")")[2].split()[0] == "S" for thread in ours))
    assert any(asleep)  # spinning ones never are, so soon after a step


def test_an_input_of_a_type_that_onnx_lacks_is_refused():
    trainer = ORTTrainer(mlp(), None, optim.SGDConfig(), "cross_entropy")
    with pytest.raises(InputError, match="bits8"):
        trainer.eval_step(torch.zeros(5, 6, dtype=torch.uint8).view(torch.bits8))


def test_a_lazily_conjugated_buffer_is_saved_with_its_values():
    model = mlp()
    model.register_buffer("phase", torch.tensor([1 + 2j]).conj())
    trainer = ORTTrainer(model, None, optim.SGDConfig(), "cross_entropy")
    assert trainer.state_dict()["model"]["full_precision"]["phase"] == 1 - 2j
