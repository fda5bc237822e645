"""What a forward leaves in Python, and returns in objects, reaches the loop as it does in PyTorch, or is warned of."""

import warnings

import pytest
import torch
from torch import nn

from ort_trainer import ORTModule, ORTTrainer, UnsupportedModelError
from tests.module.twins import assert_same_as_pytorch, sgd, tiny_llama, update
from tests.support import Lambda, mlp


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@pytest.mark.parametrize(("at_first", "builds"), [({}, 2), ({"penalty": 0}, 2), ({"penalty": torch.zeros(())}, 1)])
def test_an_auxiliary_loss_in_an_attribute(at_first, builds):
    def forward(self, x):
        scores = self.net(x)
        self.penalty = scores.square().mean()
        self.seen = {"scores": scores.detach(), "mean": scores.mean().item()}
        return scores + self.penalty

    def script(wrap):
        model = wrap(Lambda(forward, net=mlp()))
        vars(getattr(model, "module", model)).update(at_first)
        optimizer = sgd(model)
        seen = []
        for rows in (5, 6, 7, 8):
            update(optimizer, model(torch.randn(rows, 6)).mean() + model.penalty)
            seen.append(model.seen)
        return seen, model

    assert_same_as_pytorch(script, builds=builds)


def test_hooks_that_collect_features():
    def script(wrap):
        model = wrap(mlp())
        optimizer = sgd(model)
        every, latest, gain = [], {}, 1.0
        model[0].register_forward_hook(lambda _, args, output: every.append(output * gain))
        model[1].register_forward_hook(lambda module, args, output: latest.update({module: output}))
        for step in range(5):
            gain = 2.0 if step > 2 else 1.0
            loss = model(torch.randn(5, 6)).mean()
            update(optimizer, loss + every[-1].square().mean() + latest[model[1]].abs().mean())
            if step == 1:
                latest.clear()
        return every, model

    assert_same_as_pytorch(script, builds=2)


def test_hooks_and_lists_that_are_made_anew_for_each_call():
    def features_of(model, x):
        found = []
        with model[1].register_forward_hook(lambda _, args, output: found.append(output)):
            model(x)
        return found[0]

    def script(wrap):
        model = wrap(mlp())
        optimizer = sgd(model)
        return [update(optimizer, features_of(model, torch.randn(5, 6)).square().mean()) for _ in range(3)], model

    assert_same_as_pytorch(script, builds=1)


def test_a_list_that_the_forward_empties_and_fills():
    def forward(self, x):
        self.hidden.clear()
        for layer in self.net:
            self.hidden.append(x := layer(x))
        return x

    def script(wrap):
        model = wrap(Lambda(forward, net=mlp(), hidden=[]))
        for _ in range(3):
            model(torch.randn(5, 6))
            sum(x.square().mean() for x in model.hidden).backward()
        return model.hidden, model

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_over_two_open_calls(normalize):
    def script(wrap):
        model = wrap(nn.Sequential(normalize(nn.Linear(6, 4)), nn.Tanh()))
        optimizer = sgd(model)
        for _ in range(3):
            update(optimizer, (model(torch.randn(5, 6)) - model(torch.randn(5, 6))).square().mean())
        return model

    assert_same_as_pytorch(script, builds=1)


def count(self, x, log):
    self.calls += 1
    return self.net(x)


def keep_array(self, x, log):
    self.array = x.numpy()
    return self.net(x)


def keep_sum(self, x, log):
    self.total = self.total + x.sum()
    return self.net(x)


def keep_what_has_no_graph(self, x, log):
    self.values = torch.igamma(x.abs(), x.abs())
    return self.net(x)


def fill_argument(self, x, log):
    log.append(x + 1)
    return self.net(x)


@pytest.mark.parametrize("forward", [count, keep_array, keep_sum, keep_what_has_no_graph, fill_argument])
def test_other_writes_are_warned_of(forward):
    model = Lambda(forward, net=mlp(), calls=0, total=0)
    x = torch.randn(5, 6)
    with pytest.warns(UserWarning, match="will record nothing"):
        output = ORTModule(model)(x, [])
    torch.testing.assert_close(output, model.net(x))


def test_a_buffer_that_would_carry_gradients_to_the_next_call():
    def forward(self, x):
        self.hidden = self.net(x + self.hidden)
        return self.hidden

    model = Lambda(forward, net=mlp(6, 6))
    model.register_buffer("hidden", torch.zeros(5, 6))
    with pytest.raises(UnsupportedModelError, match=r"'hidden'.*detach"):
        ORTModule(model)(torch.randn(5, 6))
    model.function = lambda self, x: setattr(self, "hidden", self.net(x)) or self.hidden
    with pytest.warns(UserWarning, match="a loss gets none from there"):
        ORTModule(model)(torch.randn(5, 6))


def test_distributions_are_returned():
    def forward(self, x):
        scores = self.net(x)
        normal = torch.distributions.Normal(scores, self.log_scale.exp())
        return torch.distributions.Categorical(logits=scores), torch.distributions.Independent(normal, 1)

    def script(wrap):
        model = wrap(Lambda(forward, net=mlp(), log_scale=torch.zeros(3)))
        for rows in (5, 7):
            sum(
                policy.log_prob(policy.sample()).mean() + policy.entropy().mean()
                for policy in model(torch.randn(rows, 6))
            ).backward()
        return model

    assert_same_as_pytorch(script, builds=1)


def test_a_cache_is_no_none_to_decode_with():
    model = ORTModule(tiny_llama().eval())
    ids = torch.randint(30, (1, 4))
    with torch.no_grad():
        cache = model(ids).past_key_values
        with pytest.raises(AttributeError, match="DynamicCache is not returned"):
            cache.get_seq_length()
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 6)


def test_python_numbers_between_tensors():
    model = Lambda(lambda self, x: (x.shape[0], self.net(x).sum(), x.mean().item(), self.net(x)), net=mlp())
    trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters(), 0))
    x = torch.randn(5, 6)
    torch.testing.assert_close([ORTModule(model)(x), trainer.train_step(x)], [model(x)] * 2)
