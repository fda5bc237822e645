"""ORTModule is a node of autograd's graph like any other: in what it gives, keeps, frees and refuses."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_trainer import ExportMismatchError, InputError, ORTModule, UnsupportedModelError
from ort_trainer._compile.autodiff import RULES
from ort_trainer._runtime.split_program import Passes
from tests.module.twins import TwoHeads, assert_same_as_pytorch, sgd, update
from tests.support import Lambda, mlp


@pytest.fixture
def forward_runs(monkeypatch):
    runs = []
    run_forward = Passes.run_forward
    monkeypatch.setattr(Passes, "run_forward", lambda self, *rest: runs.append(self) or run_forward(self, *rest))
    return runs


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_weights_that_only_an_unused_output_reaches_get_no_gradient(used, native):
    def script(wrap):
        model = wrap(TwoHeads())
        norms = []
        for weight in model.parameters():
            weight.register_hook(lambda grad: grad * 2)
            weight.register_post_accumulate_grad_hook(lambda weight: norms.append(weight.grad.norm()))
        for rows in (5, 7):
            outputs = model(torch.randn(rows, 6))
            sum(outputs[index].square().mean() for index in used).backward()
        without = [name for name, weight in model.named_parameters() if weight.grad is None]
        sum(output.square().mean() for output in model(torch.randn(5, 6))).backward()
        return len(without), sorted(norms), model

    assert_same_as_pytorch(script, builds=1, options={"utils": {"native_kernels": native}})


def test_outputs_that_take_turns_end_up_with_one_forward_pass_a_call(forward_runs):
    def script(wrap):
        model = wrap(TwoHeads())
        for step in range(8):
            forward_runs.clear()
            model(torch.randn(5, 6))[step % 2].square().mean().backward()
        return model

    assert_same_as_pytorch(script, builds=1)
    assert len(forward_runs) == 1


def test_a_wrong_guess_runs_the_forward_again_on_the_buffers_and_noise_of_the_call(forward_runs):
    def forward(self, x):
        self.scale += 1
        hidden = F.dropout(x * self.scale, 0.5)
        return self.weight.sum(), (hidden * self.weight).sin(), hidden

    model = Lambda(forward, weight=nn.Parameter(torch.randn(6)))
    model.register_buffer("scale", torch.ones(()))
    _, waves, hidden = ORTModule(model)(torch.randn(5, 6))
    forward_runs.clear()
    waves.sum().backward()
    assert len(forward_runs) == 1
    assert model.scale == 2
    torch.testing.assert_close(model.weight.grad, ((hidden * model.weight).cos() * hidden).sum(0))


def test_two_backward_passes_over_one_call():
    def script(wrap):
        model = wrap(TwoHeads())
        x = torch.randn(5, 6, requires_grad=True)
        first, second = model(x)
        (of_input,) = torch.autograd.grad(first.square().sum(), x, retain_graph=True)
        first.sum().backward(retain_graph=True)
        second.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
        return of_input, x.grad, model

    assert_same_as_pytorch(script)


def test_which_outputs_require_gradients():
    def forward(self, x, other):
        scores = self.net(x)
        return scores, scores, scores.argmax(1), scores.detach(), x + 1, other, len(x), "text", None

    def script(wrap):
        model = wrap(Lambda(forward, net=mlp()))
        other = torch.randn(3, requires_grad=True)
        *tensors, count, text, nothing = model(torch.randn(5, 6), other)
        assert [x.requires_grad for x in tensors] == [True, True, False, False, False, True]
        assert (count, text, nothing) == (5, "text", None)
        (tensors[0] * tensors[1] * tensors[5]).sum().backward()
        return tensors, other.grad, model

    assert_same_as_pytorch(script)


def test_modes_and_freezing_build_once_each():
    def script(wrap):
        model = wrap(TwoHeads())
        results = []
        for rows in (5, 6, 7):
            x = torch.randn(rows, 6)
            for training, is_frozen in ((True, False), (False, False), (True, True)):
                model.train(training).trunk.requires_grad_(not is_frozen)
                model(x)[0].square().mean().backward()
            for context in (torch.no_grad, torch.inference_mode):
                with context():
                    results.append(model.eval()(x * 2)[0])
                assert not results[-1].requires_grad
        return results, model

    assert_same_as_pytorch(script, builds=4)


def test_a_frozen_module_passes_gradients_on():
    def script(wrap):
        stem, frozen = nn.Linear(6, 6), wrap(mlp().requires_grad_(False))
        assert not frozen(torch.randn(5, 6)).requires_grad
        frozen(stem(torch.randn(6, 6)).T).square().sum().backward()
        return stem, frozen

    assert_same_as_pytorch(script)


def test_tensors_from_outside_get_gradients():
    def script(wrap):
        shift, source = torch.randn(3, requires_grad=True), nn.Linear(2, 3)
        model = wrap(Lambda(lambda self, x: self.net(x) * self.gain + shift, net=mlp()))
        for _ in range(3):
            model.gain = source(torch.randn(2))
            model(torch.randn(5, 6)).square().sum().backward()
        return shift.grad, source, model

    assert_same_as_pytorch(script, builds=1)


def test_a_number_that_varies_between_open_calls():
    def script(wrap):
        model = wrap(Lambda(lambda self, x, heat: (self.net(x) * heat).sin(), net=mlp()))
        sum(model(torch.randn(5, 6), heat).sum() for heat in (0.5, 0.7, 1.1, 1.3)).backward()
        return model

    assert_same_as_pytorch(script, builds=2)


def test_outputs_may_be_edited_in_place():
    def forward(self, x, y):
        scores = self.net(x)
        return F.cross_entropy(scores, y), scores

    def script(wrap):
        model = wrap(Lambda(forward, net=mlp()))
        for _ in range(2):
            loss, scores = model(torch.randn(5, 6), torch.randint(3, (5,)))
            (loss.mul_(2) + scores.div_(3).relu_().sum()).backward()
        return model

    assert_same_as_pytorch(script)


def test_the_forward_may_edit_its_inputs():
    def forward(self, x, count):
        count += 1
        return self.net(x.relu_())

    def script(wrap):
        stem, model = nn.Linear(6, 6), wrap(Lambda(forward, net=mlp()))
        count = torch.zeros(())
        for _ in range(3):
            hidden = stem(torch.randn(5, 6))
            (model(hidden, count).sum() + hidden.square().sum()).backward()
        return count, hidden, stem, model

    assert_same_as_pytorch(script, builds=1)


def test_an_input_that_is_overwritten_loses_its_history():
    def script(wrap):
        x = torch.randn(3, requires_grad=True)
        hidden = x * 2
        output = wrap(Lambda(lambda self, h: (h + 1, h.zero_())[0]))(hidden)
        (output + hidden).sum().backward()
        return x.grad, hidden

    assert_same_as_pytorch(script)


def test_an_edited_input_may_share_no_memory():
    model = ORTModule(Lambda(lambda self, a, b: a.add_(1) * b))
    x = torch.zeros(6)
    assert model(x[:3], x[3:]).tolist() == [0, 0, 0]
    with pytest.raises(UnsupportedModelError, match="shares memory"):
        model(x[:3], x[2:5])
    assert x.tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("edit", ["weight", "step", "input"])
def test_an_edit_between_the_passes_is_refused(edit):
    model = ORTModule(mlp())
    x = torch.randn(5, 6)
    model(x).sum().backward()
    loss = model(x).sum()
    with torch.no_grad():
        if edit == "step":
            torch.optim.AdamW(model.parameters()).step()
        else:
            (x if edit == "input" else model[-1].weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_head_may_be_stepped_before_the_others_backward_pass():
    def script(wrap):
        model = wrap(TwoHeads())
        of_first, of_second = sgd(model.first), sgd(model.second, model.trunk)
        for _ in range(3):
            first, second = model(torch.randn(5, 6))
            model.zero_grad()
            first.square().mean().backward(retain_graph=True)
            of_first.step()
            second.square().mean().backward()
            of_second.step()
        return model

    assert_same_as_pytorch(script, builds=1)


def features_and_scores():
    return Lambda(lambda self, x: (self.net[2](hidden := self.net[:2](x)), hidden), net=mlp())


OBSERVERS = {
    "hook": lambda loss, hidden, weights: (hidden.register_hook(lambda grad: grad * 0), loss.backward()),
    "retain_grad": lambda loss, hidden, weights: (hidden.retain_grad(), loss.backward()),
    "backward": lambda loss, hidden, weights: loss.backward(inputs=[hidden]),
    "grad": lambda loss, hidden, weights: torch.autograd.grad(loss, hidden, allow_unused=True),
    "grad with weights": lambda loss, hidden, weights: torch.autograd.grad(loss, [*weights, hidden], allow_unused=True),
}


@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_the_gradient_of_an_output_that_feeds_another_is_refused(observe):
    model = ORTModule(features_and_scores())
    for share in (0, 1):
        scores, hidden = model(torch.randn(5, 6))
        with pytest.raises(RuntimeError, match="stays inside ONNX Runtime"):
            observe(scores.sum() + hidden.sum() if share else scores.sum(), hidden, model.parameters())


def test_gradients_of_outputs_may_be_observed_where_they_are_whole():
    def script(wrap):
        model = wrap(features_and_scores())
        scores, hidden = model(torch.randn(5, 6))
        scores.register_hook(lambda grad: grad * 2)
        found = torch.autograd.grad(scores.square().sum() + hidden.sum(), [scores, *model.parameters()])
        _, hidden = model(torch.randn(5, 6))
        hidden.retain_grad()
        hidden.square().sum().backward()
        return found, hidden.grad, model

    assert_same_as_pytorch(script)


def test_a_forward_hook_that_waits_for_a_gradient_is_refused():
    model = ORTModule(mlp())
    model[1].register_forward_hook(lambda _, args, output: output.retain_grad())
    with pytest.raises(UnsupportedModelError, match="calls register_hook or retain_grad"):
        model(torch.randn(5, 6))


def test_other_kinds_of_derivative_are_refused():
    model = ORTModule(mlp())
    x = torch.randn(5, 6, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no batched gradients"):
        torch.autograd.functional.jacobian(model, x, vectorize=True)
    with pytest.raises(UnsupportedModelError, match="forward-mode"):
        torch.func.jvp(model, (x,), (x,))


def test_a_conversion_between_the_passes_is_refused():
    model = ORTModule(mlp())
    loss = model(torch.randn(5, 6)).sum()
    model.half()
    with pytest.raises(RuntimeError, match="has become float16"):
        loss.backward()


def test_finite_differences_agree_in_float64():
    assert torch.autograd.gradcheck(ORTModule(mlp().double()), torch.randn(2, 6, dtype=torch.float64).requires_grad_())


def test_gradients_and_outputs_are_never_overwritten():
    model = ORTModule(mlp())
    kept = []
    for _ in range(4):
        model.zero_grad()
        output = model(torch.randn(5, 6))
        output.sum().backward()
        tensors = [output, *(weight.grad for weight in model.parameters())]
        kept.append((tensors, [tensor.clone() for tensor in tensors]))
    torch.testing.assert_close(*zip(*kept, strict=True), rtol=0, atol=0)


@pytest.mark.parametrize("end", ["backward", "del"])
def test_activations_go_with_the_graph(end):
    model = ORTModule(nn.Sequential(mlp(), nn.Sigmoid()))
    model(torch.randn(5, 6))
    gc.disable()
    try:
        x = torch.randn(5, 6)
        loss = model(x).sum()
        node = loss.grad_fn.next_functions[0][0]
        memories = [weakref.ref(tensor.untyped_storage()) for tensor in (x, *node.saved_tensors)]
        del x, node
        loss.backward(retain_graph=True)
        assert len(memories) > 2
        assert all(memory() is not None for memory in memories)
        if end == "backward":
            loss.backward()
        else:
            del loss
        assert all(memory() is None for memory in memories)
    finally:
        gc.enable()


def test_gradients_that_are_not_finite(native):
    def script(wrap):
        model = wrap(
            Lambda(lambda self, x: torch.where(x > 0, x.relu() * self.weight, 0), weight=nn.Parameter(torch.ones(6)))
        )
        model(torch.randn(5, 6, requires_grad=True))
        x = torch.randn(5, 6, requires_grad=True)
        model(x).backward(torch.where(x > 0.5, 1, torch.inf))
        return x.grad, model

    assert_same_as_pytorch(script, options={"utils": {"native_kernels": native}})


def test_dropout_follows_the_state_of_the_generator(native):
    model = ORTModule(nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.5)), {"utils": {"native_kernels": native}})
    x = torch.randn(5, 6)
    state = torch.get_rng_state()
    first, second = model(x), model(x)
    assert not torch.equal(first, second)
    (first.sum() + 2 * second.sum()).backward()
    torch.testing.assert_close(model[0].bias.grad, ((first != 0) * 2.0 + (second != 0) * 4).sum(0))
    twin = copy.deepcopy(model)
    twin.zero_grad()
    torch.set_rng_state(state)
    again = [checkpoint(twin, x, use_reentrant=False) for _ in range(2)]
    (again[0].sum() + 2 * again[1].sum()).backward()
    torch.testing.assert_close((again, twin[0].bias.grad), ([first, second], model[0].bias.grad), rtol=0, atol=0)


@pytest.mark.parametrize("used", [0, 1], ids=["guessed", "not guessed"])
def test_the_check_finds_a_wrong_gradient(monkeypatch, used):
    monkeypatch.setitem(RULES, "Sin", lambda op, node, grad: [grad])
    model = ORTModule(Lambda(lambda self, x: (x.sin().sum(), x.sin()) if used == 0 else (x.sum(), x.sin())))
    x = torch.randn(5, 6, requires_grad=True)
    with pytest.raises(ExportMismatchError, match="the gradient of 'input 0'"):
        for _ in range(2):
            model(x)[used].sum().backward()


def test_a_call_that_fails_changes_nothing():
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4))
    wrapped = ORTModule(model)
    wrapped(torch.arange(5))
    with pytest.raises(InputError, match="values from 5 to 9"):
        wrapped(torch.arange(5, 10))
    with pytest.raises(UnsupportedModelError, match="Python needs a value"):
        ORTModule(Lambda(lambda self, x: x * math.atan(self.net(x).sum().item()), net=model))(torch.arange(5))
    assert model[1].num_batches_tracked == 1


def test_recompute_and_mixed_precision():
    def script(wrap):
        layers = [nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True) for _ in range(2)]
        model = wrap(nn.Sequential(*layers, nn.Linear(8, 2)))
        optimizer = sgd(model)
        return [update(optimizer, model(torch.randn(2, length, 8)).square().mean()) for length in (4, 6)], model

    assert_same_as_pytorch(script, options={"graph_transformer": {"transformer_layer_recompute": True}})
    mixed = {"mixed_precision": {"enabled": True, "dtype": "bfloat16"}}
    assert_same_as_pytorch(script, options=mixed, tolerance=2e-2)
