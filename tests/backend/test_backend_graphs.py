"""Whatever Dynamo puts into a graph has PyTorch's results and effects."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ort_trainer import ORTTrainerError
from tests.backend.compiling import assert_same, assert_trains_alike, compiled
from tests.support import Lambda


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


def views_across_a_break(x, w):
    h = x @ w
    row, turned = h[0], h.t()
    torch._dynamo.graph_break()
    row.mul_(2)
    return turned, x[1:], x


def strides_across_a_break(x, w):
    h = (x @ w).t().sin()
    torch._dynamo.graph_break()
    return h.t().view(-1) * 2, h.cos()


def edits_its_inputs(x, w):
    h = x * 2
    torch._dynamo.graph_break()
    h[:, 0] = 0
    h += (h @ w).tanh().detach()
    return F.relu(h, inplace=True)


def overwrites_an_input(x, w):
    h = x @ w
    torch._dynamo.graph_break()
    h.zero_()
    torch._dynamo.graph_break()
    return h + x


def grad_modes(x, w):
    with torch.no_grad():
        fixed = x @ w
        view = x[0]
        torch._dynamo.graph_break()
        fixed = fixed.sin()
        with torch.enable_grad():
            live = x.cos()
    with torch.autocast("cpu", enabled=False):
        return fixed * live, view.detach(), w.data * 2


def edits_a_weight(x, w):
    with torch.no_grad():
        w.clamp_(-0.5, 0.5)
    torch._dynamo.graph_break()
    return x @ w


def reshapes_in_place(x, w):
    h = x @ w
    g = h.exp()
    return g, (h + 1).unsqueeze_(0).transpose_(1, 2).sin()


def edits_what_it_has_cloned(x, w):
    queue = w.detach() * 1
    torch._dynamo.graph_break()
    scores = x @ queue.clone()
    torch._dynamo.graph_break()
    queue.zero_()
    return scores


FUNCTIONS = {
    "edits what it has cloned": edits_what_it_has_cloned,
    "tuples": lambda x, w: (*(x @ w).max(1), torch.cat((x @ w).chunk(2, 1)), x.sort().values.view(x.size())),
    "views across a break": views_across_a_break,
    "strides across a break": strides_across_a_break,
    "edits its inputs": edits_its_inputs,
    "overwrites an input": overwrites_an_input,
    "detached": lambda x, w: ((x @ w).sum(), torch.linalg.det(w).detach()),
    "edits a weight": edits_a_weight,
    "reshapes in place": reshapes_in_place,
    "grad modes": grad_modes,
    "no gradients": lambda x, w: (x.argmax(1), x.detach() @ w.detach()),
    "no inputs": lambda x, w: torch.arange(5) * 2,
    "custom function": lambda x, w: Reversal.apply(x @ w).sin(),
    "checkpoint": lambda x, w: checkpoint(lambda h: (h @ w).tanh(), x.sin(), use_reentrant=False).cos(),
    "cond": lambda x, w: torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h * 2, (x @ w,)) + 1,
    "sizes": lambda x, w: ((x @ w).flatten() / x.shape[0], x.shape[0] * 3, x.repeat(2, 1).shape[0], x.shape[0] ** 0.5),
    "samplers": lambda x, w: (x @ w + torch.randn_like(x)) * torch.rand([]) + torch.randint(9, (4,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    assert_same(FUNCTIONS[name], *[(leaf(rows, 4), leaf(4, 4)) for rows in (3, 5, 6)])


def test_side_effects_happen_in_every_step_and_branches_follow_the_values(builds):
    seen = []

    def function(x, w):
        h = (x @ w).tanh()
        seen.append(h.sum().item())
        return h.exp() if h.sum() > 0 else h * w[0]

    x, w = leaf(3, 4), leaf(4, 4)
    assert_same(function, *[((sign * x).detach(), w) for sign in (1, -1, 1, -1)])
    assert len(seen) == 8 and seen[::2] == pytest.approx(seen[1::2], abs=1e-5) and builds()


def test_python_numbers_that_change_need_few_builds(builds):
    def function(x, scale, count):
        return (
            F.dropout(x, scale / 100, training=False) * scale + count,
            x.new_ones(abs(count) + 2).cumsum(0),
            scale * 2,
        )

    calls = [(leaf(3), 0.5 + step, step - 3) for step in range(14)]
    assert_same(function, *calls[:8])
    before = builds()
    assert_same(function, *calls[8:])
    assert builds() == before


def test_an_assertion_on_values_holds_in_every_step():
    def function(x):
        torch._assert_async((x > 0).all(), "positive")  # as Dynamo writes an assert that pytest has not rewritten
        return x.log()

    ours = compiled(function)
    ours(torch.ones(2))
    with pytest.raises(RuntimeError, match="positive"):
        ours(-torch.ones(2))


def test_a_bad_label_raises_as_in_pytorch_and_changes_no_plan():
    ours = compiled(F.cross_entropy)
    logits = leaf(2, 3)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of bounds"):
            ours(logits, torch.tensor([0, 7]))
        labels = torch.tensor([0, 1])
        torch.testing.assert_close(ours(logits, labels), F.cross_entropy(logits, labels))


def test_buffers_and_memory_formats():
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 3))
    model = Lambda(lambda self, x: self.layers(x).square().mean(), layers=layers).to(memory_format=torch.channels_last)
    images = [torch.randn(size, 2, 6, 6).to(memory_format=torch.channels_last) for size in (2, 2, 3)]
    assert_trains_alike(model, [{"x": x} for x in images])


def test_layers_share_one_program_with_all_their_calls_open(builds):
    layers = [compiled(nn.Sequential(nn.Linear(4, 4), nn.Tanh())) for _ in range(5)]
    weights = [weight for layer in layers for weight in layer.parameters()]
    x = leaf(3, 4)
    ours = torch.autograd.grad(nn.Sequential(*layers)(x).sum(), weights)
    theirs = torch.autograd.grad(nn.Sequential(*[layer._orig_mod for layer in layers])(x).sum(), weights)
    torch.testing.assert_close(ours, theirs)
    assert builds() == 1


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(is_checkpointed):
    def function(x):
        return checkpoint(F.dropout, x, use_reentrant=False) if is_checkpointed else F.dropout(x)

    ours = compiled(function)
    results = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        x = torch.ones(1000, requires_grad=True)
        results.append(ours(x))
        results[-1].sum().backward()
        assert torch.equal(x.grad, results[-1])
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])
    assert 0.4 < results[0].eq(0).float().mean() < 0.6


def test_autocast_rounds_the_products_within_it_alone():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ w
            torch._dynamo.graph_break()
            low += 1
            with torch.autocast("cpu", enabled=False):
                exact = x @ w.t()
            product = low.float().softmax(1).to(low.dtype) @ w
        return product.float(), low, exact

    x, w = leaf(3, 4), leaf(4, 4)
    assert_same(function, (x, w), tolerance=5e-2)
    assert torch.allclose(compiled(function)(x, w)[2], x @ w.t(), atol=1e-6)


def test_a_whole_step_with_its_backward_pass_and_optimizer():
    results = []
    for wrap in (compiled, lambda function: function):
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, model=model, optimizer=optimizer):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(step)
        for _ in range(3):
            run(torch.randn(3, 4))
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:The backend 'onnxrt'")
def test_a_forward_that_edits_its_own_weight_does_so_once():
    def forward(self, x):
        self.layer.weight.data.mul_(0.9)
        return (self.layer(self.table(x))).square().mean()

    model = Lambda(forward, layer=nn.Linear(4, 4), table=nn.Embedding(5, 4, max_norm=0.5))
    assert_trains_alike(model, [{"x": torch.tensor([step, 4])} for step in range(3)], None)


def test_inference_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with torch.inference_mode():
        x = torch.randn(3, 4)
        torch.testing.assert_close(compiled(model)(x), model(x))


def test_a_second_derivative_is_refused():
    x = leaf(3)
    with pytest.raises(ORTTrainerError, match="create_graph"):
        torch.autograd.grad(compiled(torch.sin)(x).sum(), x, create_graph=True)
