"""Dropout and sampling: the right distribution, fresh at each step and site, and decided by the seed alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import InputError, ORTTrainer, optim
from ort_trainer._runtime.noise import draw, site_keys
from tests.support import Lambda


def sampler(*functions, seed=1, native=None):
    """A trainer whose step returns the loss, then each function of its input times a weight of one."""

    def forward(m, x):
        results = [function(m, x * m.weight) for function in functions]
        return sum(result.sum() for result in results), *results

    model = Lambda(forward, weight=torch.ones(()), drop=nn.Dropout(0.1), attention=nn.MultiheadAttention(4, 1, 0.5))
    options = {"utils": {"seed": seed, "native_kernels": native}}
    return ORTTrainer(model, optim_config=optim.SGDConfig(lr=0.0), options=options)


def assert_rate(events, chance):
    """Within five standard errors."""
    assert abs(events.float().mean().item() - chance) < 5 * math.sqrt(chance * (1 - chance) / events.numel())


def test_keep_rate_scale_and_gradient(native):
    ratios = (0.1, 0.5, 0.9, 0.001)
    trainer = sampler(*(lambda m, x, p=p: F.dropout(x, p) for p in ratios), native=native)
    loss, *results = trainer.train_step(torch.ones(500, 400))
    for ratio, result in zip(ratios, results, strict=True):
        assert_rate(result == 0, ratio)
        torch.testing.assert_close(result.unique(), torch.tensor([0, 1 / (1 - ratio)]))
    # The loss is linear in the weight, so its gradient equals it only if backward used the same masks.
    assert trainer.train_step_info.grad_norm == pytest.approx(loss.item(), rel=1e-4)


def test_masks_are_independent_across_sites_steps_and_neighbours():
    trainer = sampler(lambda m, x: m.drop(x), lambda m, x: m.drop(x))
    masks = torch.stack([torch.stack(trainer.train_step(torch.ones(50))[1:]) == 0 for _ in range(2000)])
    assert_rate(masks[:, 0] & masks[:, 1], 0.01)
    assert_rate(masks[1:] & masks[:-1], 0.01)
    assert_rate(masks[1:, 0] & masks[:-1, 1], 0.01)
    assert_rate(masks[..., 1:] & masks[..., :-1], 0.01)
    for position in range(50):
        assert_rate(masks[..., position], 0.1)


def test_the_seed_alone_decides(native):
    def masks(seed, native=None):
        trainer = sampler(lambda m, x: m.drop(x), seed=seed, native=native)
        first = trainer.train_step(torch.ones(200))[1]
        torch.seed()
        return torch.cat([first, trainer.train_step(torch.ones(200))[1]])

    assert torch.equal(masks(7, native), masks(7))
    assert not torch.equal(masks(7), masks(8))


def test_the_default_seed_comes_from_torch():
    seeds = []
    for torch_seed in (1, 1, 2):
        torch.manual_seed(torch_seed)
        seeds.append(sampler(seed=None).state_dict()["resume"]["seed"])
    assert seeds[0] == seeds[1] != seeds[2]


def test_channel_dropout_and_dropout_of_a_constant():
    trainer = sampler(lambda m, x: F.dropout2d(x, 0.25), lambda m, x: m.drop(torch.ones(4000)))
    (_, channels, constant), (_, _, next_constant) = (trainer.train_step(torch.ones(40, 50, 2, 3)) for _ in range(2))
    assert torch.equal(channels.amin((2, 3)), channels.amax((2, 3)))
    assert_rate(channels[:, :, 0, 0] == 0, 0.25)
    assert_rate((constant == 0) & (next_constant == 0), 0.01)


def test_dropout_inside_attention():
    trainer = sampler(
        lambda m, x: m.attention(x, x, x)[1],
        lambda m, x: F.scaled_dot_product_attention(x[None], x[None], torch.eye(100)[None], dropout_p=0.3),
    )
    _, weights, attended = trainer.train_step(torch.ones(100, 4))
    assert_rate(weights == 0, 0.5)
    assert_rate(attended == 0, 0.3)


def test_evaluation_does_not_drop_and_leaves_the_stream_alone():
    trainers = [sampler(lambda m, x: m.drop(x), lambda m, x: x + torch.randn_like(x)) for _ in range(2)]
    x = torch.ones(100)
    first, second = trainers[0].eval_step(x), trainers[0].eval_step(x)
    assert torch.equal(first[1], x)
    assert not torch.equal(first[2], second[2])
    torch.testing.assert_close(trainers[0].train_step(x), trainers[1].train_step(x), rtol=0, atol=0)


def test_other_distributions():
    trainer = sampler(
        lambda m, x: x * torch.rand_like(x),
        lambda m, x: x * torch.randn(x.shape),
        lambda m, x: x * x.new_empty(x.shape).bernoulli_(0.2),
        lambda m, x: x * torch.randint(3, 7, x.shape),
        lambda m, x: F.gumbel_softmax(x * torch.tensor([1.0, 3.0]).log(), hard=True),
        lambda m, x: torch.distributions.Normal(x, 2 * x).rsample(),
        lambda m, x: F.alpha_dropout(x, 0.2, training=True),
    )
    _, uniform, normal, coin, integers, one_hot, shifted, alpha = trainer.train_step(torch.ones(20000, 2))
    assert_rate(uniform < 0.3, 0.3)
    assert_rate(normal < 1, 0.8413)
    assert_rate(coin == 1, 0.2)
    assert integers.unique().tolist() == [3, 4, 5, 6]
    assert_rate(one_hot[:, 1] > 0.5, 0.75)
    assert_rate(shifted < 3, 0.8413)
    assert_rate(alpha < 0, 0.2)


def test_permutations_and_categories():
    trainer = sampler(
        lambda m, x: torch.randperm(x.shape[0]) + 0 * x[:, 0],
        lambda m, x: torch.multinomial(x, 2),
        lambda m, x: torch.multinomial(x[0], x.shape[0], replacement=True),
        lambda m, x: torch.distributions.Categorical(x).sample(),
    )
    weights = torch.tensor([1.0, 0.0, 2.0, 5.0]).repeat(20000, 1)
    _, order, pairs, *samples = trainer.train_step(weights)
    assert order.sort().values.tolist() == list(range(20000))
    assert_rate(order[:10000] < 5000, 0.25)
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert_rate(pairs[pairs[:, 0] == 3, 1] == 2, 2 / 3)
    for sample in (pairs[:, 0], *samples):
        assert sample.unique().tolist() == [0, 2, 3]
        assert_rate(sample == 3, 5 / 8)
    assert trainer.train_step(weights[:7])[1].shape == (7,)


def test_negative_weights_of_categories_are_an_error():
    trainer = sampler(lambda m, x: x.gather(1, x.multinomial(1)))
    trainer.train_step(torch.ones(2, 3))
    with pytest.raises(InputError):
        trainer.train_step(torch.tensor([[1.0, -1.0, 1.0], [1.0, 1.0, 1.0]]))


def test_the_stream_is_the_one_that_released_checkpoints_were_trained_on():
    keys = site_keys((5, 300, 0), [4, 4]).tolist()
    assert [draw("bits", key, 3).tolist() for key in keys] == [[62775, 2504, 41840], [43354, 15543, 17613]]


@pytest.mark.exports
def test_bounds_that_follow_the_batch_need_one_build(caplog):
    def uniform(m, x):
        bound = 1 / torch.sqrt(torch.tensor(x.size(0)))  # as in NEFTune
        return x * torch.zeros_like(x).uniform_(-bound, bound)

    trainer = sampler(uniform, lambda m, x: x * torch.zeros_like(x).normal_(x.detach().mean(), x.size(0) / 100))
    with caplog.at_level("INFO", logger="ort_trainer"):
        for rows in (100, 400):
            _, small, wide = trainer.train_step(torch.ones(rows, 200))
            assert small.abs().max() <= rows**-0.5
            assert_rate(small < -0.5 * rows**-0.5, 0.25)
            assert_rate(wide < 1 + rows / 100, 0.8413)
    assert sum(message.startswith("Building") for message in caplog.messages) == 1


def test_a_selection_draws_what_a_whole_tensor_of_its_size_would(native):
    """Only a run knows how many elements it selects, so the graph computes those draws itself."""
    functions = [lambda m, x: m.drop(x), lambda m, x: x * torch.rand_like(x), lambda m, x: x * torch.randn_like(x)]
    whole = sampler(*functions, native=native)
    selecting = sampler(*(lambda m, x, f=f: f(m, x[x > 0]) for f in functions), native=native)
    for size in (301, 1, 0, 40):
        mixed = torch.cat([-torch.ones(3), torch.ones(size)])
        torch.testing.assert_close(
            selecting.train_step(mixed), whole.train_step(torch.ones(size)), rtol=1e-5, atol=1e-4
        )
