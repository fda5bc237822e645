"""Loops of the kinds that people write run unchanged, and match PyTorch."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cuda.stand_in import StandIn
from tests.module.twins import TwoHeads, assert_same_as_pytorch, sgd, tiny_llama, update
from tests.support import classification_batches, mlp


def dcgan(wrap):
    generator = wrap(nn.Sequential(nn.ConvTranspose2d(4, 6, 4), nn.BatchNorm2d(6), nn.ReLU(True), nn.Tanh()))
    layers = nn.Conv2d(6, 5, 3), nn.BatchNorm2d(5), nn.LeakyReLU(0.2, True), nn.Conv2d(5, 1, 2), nn.Sigmoid()
    critic = wrap(nn.Sequential(*layers))
    of_generator, of_critic = sgd(generator), sgd(critic)
    label = torch.empty(5)
    for _ in range(3):
        critic.zero_grad()
        F.binary_cross_entropy(critic(torch.randn(5, 6, 4, 4)).view(-1), label.fill_(1)).backward()
        fake = generator(torch.randn(5, 4, 1, 1))
        F.binary_cross_entropy(critic(fake.detach()).view(-1), label.fill_(0)).backward()
        of_critic.step()
        update(of_generator, F.binary_cross_entropy(critic(fake).view(-1), label.fill_(1)))
    return generator, critic


def test_dcgan(native):
    assert_same_as_pytorch(dcgan, builds=3, options={"utils": {"native_kernels": native}})


def test_reinforce_with_saved_log_probabilities():
    def script(wrap):
        policy = wrap(nn.Sequential(mlp(), nn.Softmax(1)))
        optimizer = sgd(policy)
        for length in (7, 3):
            saved = []
            for _ in range(length):
                choices = torch.distributions.Categorical(policy(torch.randn(1, 6)))
                saved.append(choices.log_prob(choices.sample()))
            update(optimizer, -(torch.cat(saved) * torch.randn(length)).sum())
        return policy

    assert_same_as_pytorch(script, builds=1)


def test_lbfgs():
    def script(wrap):
        model = wrap(nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)))
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=4)
        ((x, y),) = classification_batches(1, size=40)

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure), model

    assert_same_as_pytorch(script, builds=1)


def test_dpo_with_the_adapter_off_for_the_reference():
    def script(wrap):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = wrap(peft.get_peft_model(tiny_llama(), config))
        optimizer = sgd(model)

        def margin(ids):
            scores = model(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))
            return scores[:2] - scores[2:]

        losses = []
        for length in (5, 7, 6):
            ids = torch.randint(30, (4, length))
            ours = margin(ids)
            with torch.no_grad(), model.disable_adapter():
                reference = margin(ids)
            losses.append(update(optimizer, -F.logsigmoid(ours - reference).mean()))
        return losses, model

    assert_same_as_pytorch(script, builds=2)


def test_contrastive_loss_over_two_calls_with_clipping():
    def script(wrap):
        model = wrap(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)))
        optimizer = sgd(model)
        norms = []
        for rows in (5, 8, 5):
            first, second = (F.normalize(model(torch.randn(rows, 6))) for _ in range(2))
            optimizer.zero_grad(set_to_none=False)
            F.cross_entropy(first @ second.T / 0.5, torch.arange(rows)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        return norms, model

    assert_same_as_pytorch(script, builds=1)


def test_hooks_on_parameters_inputs_and_the_wrapper():
    def script(wrap):
        model = wrap(mlp())
        seen = []
        first, *_, last = model.parameters()
        first.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        last.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        model.register_forward_hook(lambda _, args, output: seen.append(output.detach()))
        model.register_full_backward_hook(lambda _, of_inputs, of_outputs: seen.extend(of_inputs))
        for x, y in classification_batches(2):
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            seen.append(x.grad)
        return seen, model

    assert_same_as_pytorch(script, builds=1)


def test_a_cell_that_is_unrolled_by_the_loop():
    def script(wrap):
        cell = wrap(nn.LSTMCell(3, 4))
        state = torch.zeros(2, 4), torch.zeros(2, 4)
        for x in torch.randn(5, 2, 3):
            state = cell(x, state)
        state[0].square().sum().backward()
        return cell

    assert_same_as_pytorch(script, builds=2)


def test_a_language_model_with_its_own_loss_and_then_with_the_loops():
    def script(wrap):
        model = wrap(tiny_llama())
        optimizer = sgd(model)
        outputs = []
        for step, length in enumerate((5, 7, 6, 4)):
            ids = torch.randint(30, (2, length))
            output = model(input_ids=ids, labels=ids)
            assert isinstance(output, transformers.modeling_outputs.CausalLMOutputWithPast)
            outputs.append(output.logits.detach().clone())
            output.loss *= 2
            update(optimizer, output.loss if step < 2 else output.loss + output.logits.square().mean())
        return outputs, model

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_the_module(reentrant):
    def script(wrap):
        model = wrap(TwoHeads())
        optimizer = sgd(model)
        for _ in range(3):
            inputs = torch.randn(2, 5, 6, requires_grad=True)
            update(optimizer, sum(checkpoint(model, x, use_reentrant=reentrant)[0].square().mean() for x in inputs))
        return inputs.grad, model

    assert_same_as_pytorch(script)


def test_the_graphs_for_a_gpu(monkeypatch):
    def script(wrap):
        model = wrap(tiny_llama())
        for length in (5, 7):
            ids = torch.randint(30, (2, length))
            model(input_ids=ids, labels=ids).loss.backward()
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            model(input_ids=ids + 30, labels=ids)
        return model, dcgan(wrap)

    StandIn(monkeypatch)
    assert_same_as_pytorch(script)
