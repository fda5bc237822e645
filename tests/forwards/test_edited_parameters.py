"""Forwards that edit their own parameters, against PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ort_trainer import InputError, ORTTrainer, UnsupportedModelError
from tests.backend.compiling import assert_trains_alike
from tests.bundle.bundles import Runner
from tests.forwards.ways_in import each_way_always
from tests.support import Lambda, assert_identical, mlp


def batches(count=4):
    return [(torch.randn(rows, 6), torch.randint(3, (rows,))) for rows in (5, 3, 6, 4, 2, 7)[:count]]


def by_data(slow, fast):
    for ours, theirs in zip(slow, fast, strict=True):
        ours.data = ours.data * 0.7 + theirs.data * 0.3


def in_place(slow, fast):
    for ours, theirs in zip(slow, fast, strict=True):
        ours.data.mul_(0.7).add_(theirs.data, alpha=0.3)
        ours.copy_(ours.lerp(theirs, 0.1))


def as_lists(slow, fast):
    torch._foreach_mul_(slow, 0.7)
    torch._foreach_add_(slow, fast, alpha=0.3)
    torch._foreach_lerp_(slow, fast, 0.1)
    torch._foreach_copy_(slow, torch._foreach_sub(slow, torch._foreach_div(fast, torch._foreach_norm(fast))))


def forward(model, x, labels):
    with torch.no_grad():
        for update, teacher in zip((by_data, in_place, as_lists), model.teachers, strict=True):
            update(list(teacher.parameters()), list(model.student.parameters()))
        targets = sum(teacher(x) for teacher in model.teachers)
        model.prototypes.weight.copy_(F.normalize(model.prototypes.weight.data.clone()))
        model.scale[1:].clamp_(max=0.5)
    model.student[0].weight.data.clamp_(-0.2, 0.2)
    model.student[0].bias.data = model.student[0].bias.data * 0.9
    features = model.student(x)
    codes = model.codebook(labels)
    model.codebook.weight.data.index_add_(0, labels, features.detach(), alpha=0.1)  # after its use
    scores = model.prototypes(features * model.scale)
    return F.cross_entropy(scores, labels) + F.mse_loss(features, targets) + F.mse_loss(features, codes)


def distilling():
    teachers = nn.ModuleList([mlp().requires_grad_(False), mlp().requires_grad_(False), mlp()])
    members = {"prototypes": nn.Linear(3, 3), "codebook": nn.Embedding(3, 3), "scale": torch.ones(3)}
    return Lambda(forward, student=mlp(), teachers=teachers, **members)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)


@each_way_always
def test_frozen_and_trained_parameters(train):
    train(distilling(), batches())


def test_the_backend_keeps_writes_to_lists():
    def average(model, x):
        with torch.no_grad():
            torch._foreach_mul_(list(model.slow.parameters()), 0.5)
        return (model.fast(x) * model.slow(x)).sum()

    model = Lambda(average, fast=nn.Linear(6, 2), slow=nn.Linear(6, 2).requires_grad_(False))
    assert_trains_alike(model, [{"x": torch.randn(4, 6)} for _ in range(2)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The backend 'onnxrt'")
def test_under_the_backend():
    assert_trains_alike(
        distilling(), [{"x": torch.randn(4, 6), "labels": torch.randint(3, (4,))} for _ in range(3)], None
    )


def test_accumulation_and_resume_without_frozen_weights(tmp_path):
    def start():
        torch.manual_seed(1)
        model = distilling()
        options = {"batch": {"gradient_accumulation_steps": 2}, "utils": {"save_frozen_weights": False}}
        return model, ORTTrainer(model, optim_config=sgd(model), options=options)

    data = batches(6)
    model, trainer = start()
    twin, addresses = copy.deepcopy(model), [weight.data_ptr() for weight in model.parameters()]
    optimizer = sgd(twin)
    for step, batch in enumerate(data):
        if step in (0, 3):
            trainer.save_checkpoint(tmp_path / f"{step}.ckpt")
        trainer.train_step(*batch)
        trainer.eval_step(*batch)
        (twin(*batch) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    expected = copy.deepcopy(model.state_dict())
    for first, (resumed, loading) in (3, start()), (0, (model, trainer)):
        loading.load_checkpoint(tmp_path / f"{first}.ckpt")
        for batch in data[first:]:
            loading.train_step(*batch)
        assert_identical(dict(resumed.state_dict()), dict(expected))


def test_a_bundle_edits_before_it_updates(tmp_path):
    model = distilling()
    trainer = ORTTrainer(model, optim_config=sgd(model), options={"batch": {"gradient_accumulation_steps": 2}})
    first, *others = batches(6)
    trainer.train_step(*first)
    trainer.export_training_bundle(tmp_path / "bundle")
    runner = Runner(tmp_path / "bundle")
    for batch in others:
        assert runner.step(*batch) == pytest.approx(trainer.train_step(*batch).item(), rel=1e-5)


def test_a_failed_step_changes_nothing():
    class Failing(torch.optim.Optimizer):
        def step(self):
            raise ArithmeticError

    model = distilling()
    before = copy.deepcopy(model.state_dict())
    trainer = ORTTrainer(model, optim_config=Failing(model.parameters(), {"lr": 0.1}))
    x, labels = batches()[0]
    with pytest.raises(ArithmeticError):
        trainer.train_step(x, labels)
    with pytest.raises(InputError):
        trainer.train_step(x, labels + 3)
    assert_identical(dict(model.state_dict()), dict(before))


def test_a_parameter_that_is_replaced_does_not_train():
    def quantize(model, x, labels):
        features = model.net(x)
        codes = F.embedding(labels, model.codebook)
        model.codebook = nn.Parameter(model.codebook * 0.9 + F.one_hot(labels, 3).T.float() @ features * 0.1)
        return F.mse_loss(features, codes)

    model = Lambda(quantize, net=mlp(), codebook=torch.randn(3, 3))
    twin = copy.deepcopy(model)
    trainer, optimizer = ORTTrainer(model, optim_config=sgd(model)), sgd(twin)
    for batch in batches():
        trainer.train_step(*batch)
        optimizer.zero_grad()
        twin(*batch).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_parameters_may_not_come_to_share_memory():
    def tie(model, x, _):
        model.slow.weight.data = model.fast.weight.data
        return (model.fast(x) * model.slow(x)).sum()

    model = Lambda(tie, fast=nn.Linear(6, 2), slow=nn.Linear(6, 2))
    with pytest.raises(UnsupportedModelError, match="share their memory"):
        ORTTrainer(model, optim_config=sgd(model)).train_step(*batches()[0])
