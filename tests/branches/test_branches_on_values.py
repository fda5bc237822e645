"""Forwards that ask about the values in their tensors, on batches that go each way."""

import logging
import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch import cond, nn
from torch.nn import functional as F

from ort_trainer import InputError, ORTModule, ORTTrainer, UnsupportedModelError
from tests.live.twin import PyTorchLoop, counted_builds
from tests.module import twins
from tests.support import Lambda, assert_identical

# The last column of x is the same in all rows, and decides the way.
WAYS = (0, 2, 2, 0, 3, 0, 2)


def batches(ways=WAYS):
    generator = torch.Generator().manual_seed(0)
    for step, way in enumerate(ways):
        x, y = (torch.randn(4 + step % 3, size, generator=generator) for size in (4, 4))
        x[:, -1] = way
        yield x, y


def model_of(function, **members):
    torch.manual_seed(0)
    return Lambda(lambda m, x: function(m, m.a(x), x[:, -1]), a=nn.Linear(4, 4), b=nn.Linear(4, 4), **members)


def trainer_of(model, kind=ORTTrainer):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.5)
    return kind(model, optim_config=optimizer, loss_fn=F.mse_loss)


def assert_follows_pytorch(make, builds, ways=WAYS):
    runs = []
    with counted_builds() as built:
        for kind in (PyTorchLoop, ORTTrainer):
            model = make()
            trainer = trainer_of(model, kind)
            runs.append(([trainer.train_step(*batch)[0] for batch in batches(ways)], model.state_dict()))
    torch.testing.assert_close(runs[1], runs[0], rtol=1e-4, atol=1e-5)
    assert len(built) == builds, built


def repeated(m, h, way):
    for _ in range(int(way[0])):
        h = m.b(h).tanh()
    return h


def until_small(m, h, way):
    count = way[0].clone()
    while count > 0.5:
        h, count = m.b(h), count / 4
    return h


def selected(m, h, way):
    rows = h[way > 1]
    return h if len(rows) == 0 else h + m.b(rows).amax(0)


def wrong_side_fails(m, h, way):
    if way.eq(0).all():
        return h + m.b.weight[way.long() * 100].sum()
    return h


def forgiving(m, h, way):
    try:
        return m.b(h) if way.any() else h
    except Exception:
        return h


def logs(m, h, way):
    if way.any():
        logging.getLogger(__name__).debug(f"{h.sum():.2f} and {h.max().item():.2f} in {way.sum().long().item():3d}")
    return h


BRANCHES = {
    "inside try": (forgiving, 2),
    "after a power": (lambda m, h, way: h * (v := way[0].item() - 1) ** 2 * (3 if v < 0 else 1), 2),
    "message": (logs, 2),
    "key": (lambda m, h, way: {0: m.a, 2: m.b}.get(way[0].long().item(), torch.tanh)(h), 3),
    "name": (lambda m, h, way: getattr(m, {"0": "a"}.get(str(int(way[0])), "b"))(h), 3),
    "any": (lambda m, h, way: m.b(h) if (way > 1).any() else h, 2),
    "item": (lambda m, h, way: m.b(h) / top if (top := way.max().item()) > 0.5 else h, 2),
    "nested": (lambda m, h, way: h if not way[0] else h * 2 if way.mean() < 2.5 else m.b(h), 3),
    "equal": (lambda m, h, way: h if torch.equal(way, way * 0) or 3 in way else m.b(h), 3),
    "cond": (lambda m, h, way: cond(way.sum() > 1, lambda z: z.sin(), lambda z: z * 2, (h,)), 2),
    "index of a list": (lambda m, h, way: (m.a, m.a, m.b, torch.tanh)[way[0].long()](h), 3),
    "count of a loop": (repeated, 3),
    "while": (until_small, 3),
    "size of a selection": (selected, 2),
    "wrong side fails": (wrong_side_fails, 2),
    "whole number": (lambda m, h, way: h * h[:, int(way[0].item()), None], 1),
    "math": (lambda m, h, way: h * math.sqrt(float(way[0]) + 1) + math.log(way[0] + 2) + math.exp(-way[0].item()), 1),
}


@pytest.mark.parametrize(("function", "builds"), BRANCHES.values(), ids=BRANCHES)
def test_each_way_is_built_once(function, builds):
    assert_follows_pytorch(lambda: model_of(function), builds)


def test_a_pointer_into_a_queue_needs_one_build():
    def forward(m, h, way):
        start = int(m.pointer)
        h = h + m.queue.mean(1)
        m.queue[:, start : start + 2] = h[:2].detach().T
        m.pointer[0] = (start + 2) % 8
        return h

    def make():
        model = model_of(forward)
        model.register_buffer("queue", torch.zeros(4, 8))
        model.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
        return model

    assert_follows_pytorch(make, builds=1)


def test_a_side_may_train_nothing():
    def forward(m, h, way):
        return h if way.any() else torch.zeros(h.shape, requires_grad=True)

    assert_follows_pytorch(lambda: model_of(forward), builds=2, ways=(0, 2, 0, 2))


def test_an_attribute_that_changes_while_its_side_is_not_taken():
    def forward(m, h, way):
        rows = h[way > 1]
        return h + rows.sum(0) * m.scales[0] if len(rows) else h

    losses = []
    for kind in (PyTorchLoop, ORTTrainer):
        model = model_of(forward)
        trainer = trainer_of(model, kind)
        for batch, scales in zip(batches((2, 0, 2)), ((1,), (2, 2), (2, 2)), strict=True):
            model.scales = scales
            losses.append(trainer.train_step(*batch)[0])
    torch.testing.assert_close(losses[3:], losses[:3])


def test_a_module_follows_both_ways_with_open_calls():
    def script(wrap):
        model = model_of(BRANCHES["any"][0])
        wrapped = wrap(model)
        losses = [F.mse_loss(wrapped(x), y) for x, y in batches()]
        losses[0].backward()
        assert model.b.weight.grad is None
        sum(losses[1:]).backward()
        return model, [loss.detach() for loss in losses]

    twins.assert_same_as_pytorch(script, builds=2)


class DivergedError(Exception):
    pass


def raises(m, h, way):
    if way.gt(2).any():
        raise DivergedError(f"at {way.max():.1f}")
    return h


def raises_in_python(m, h, way):
    if not math.isfinite((1 / (3 - way)).sum().item()):
        raise DivergedError("at 3.0")
    return h


def asserts(m, h, way):
    assert way.max() <= 2, "at 3.0"
    return h


@pytest.mark.parametrize(
    ("function", "error"), [(raises, DivergedError), (raises_in_python, DivergedError), (asserts, AssertionError)]
)
def test_a_raise_reaches_the_user_and_changes_nothing(function, error):
    model = model_of(function)
    trainer, wrapped = trainer_of(model), ORTModule(model)
    first, bad, last = batches((0, 3, 2))
    trainer.train_step(*first)
    wrapped(first[0])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for call in (lambda: trainer.train_step(*bad), lambda: wrapped(bad[0]), lambda: trainer.eval_step(*bad)):
        with pytest.raises(error, match=r"at 3\.0") as caught:
            call()
        assert caught.type is error
    assert_identical(model.state_dict(), before)
    with counted_builds() as built:
        trainer.train_step(*last)
    assert not built


def test_a_slice_that_was_taken_for_whole_is_checked():
    trainer = trainer_of(model_of(lambda m, h, way: h + h[:, : int(way[0])]))
    whole, broadcast, short = batches((4, 1, 2))
    trainer.train_step(*whole)
    with pytest.raises(UnsupportedModelError, match="failed on a batch that PyTorch can run"):
        trainer.train_step(*broadcast)
    with pytest.raises(InputError, match="must match"):
        trainer.train_step(*short)


def test_a_bad_batch_is_still_blamed():
    trainer = trainer_of(model_of(lambda m, h, way: h + m.b.weight[way.long()] if h.abs().sum() > 0 else h))
    good, bad = batches((0, 9))
    trainer.train_step(*good)
    with pytest.raises(InputError, match="out of bounds"):
        trainer.train_step(*bad)


def test_a_branch_that_dropout_decides():
    def forward(m, h, way):
        is_kept = F.dropout(torch.ones(1), 0.5) > 0
        return h * 0 + is_kept + (10 if is_kept else 20)

    trainer = trainer_of(model_of(forward))
    seen = {trainer.train_step(*batch)[1][0, 0].item() for batch in batches([0] * 30)}
    assert seen == {11, 20}


def test_a_fraction_in_python_is_refused():
    trainer = trainer_of(model_of(lambda m, h, way: h * np.float32(way[0].item()).item()))
    with pytest.raises(UnsupportedModelError, match=r"test_branches_on_values\.py:\d+(?s:.*)onnxrt"):
        trainer.train_step(*next(batches()))


def test_an_export_fails_on_the_other_side(tmp_path):
    model = model_of(BRANCHES["any"][0])
    trainer = trainer_of(model)
    first, alike, other = batches((2, 3, 0))
    trainer.train_step(*first)
    with pytest.warns(UserWarning, match="has the side that the example batch takes"):
        trainer.export_for_inference(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    name = session.get_inputs()[0].name
    np.testing.assert_allclose(session.run(None, {name: alike[0].numpy()})[0], model(alike[0]).detach(), atol=1e-5)
    with pytest.raises(Exception, match="exported_for_another_side"):
        session.run(None, {name: other[0].numpy()})
