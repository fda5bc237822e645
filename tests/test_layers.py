"""Layers and losses from export to update, against PyTorch, while the batch's sizes change."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models.workloads import WORKLOADS
from ort_trainer import ORTTrainer
from tests.support import Lambda, assert_follows_pytorch


def wave(y):
    """A loss that weighs every element differently."""
    return (y * torch.arange(y.numel()).cos().view(y.shape)).mean() + y.square().mean()


def around(layer, before):
    return Lambda(lambda m, x: wave(m.layer(m.before(x))), before=before, layer=layer)


class Gate(nn.Module):
    """Many functions of one input, side by side, so that they share one export."""

    def __init__(self, *functions):
        super().__init__()
        self.layers = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))
        self.functions = functions

    def forward(self, x):
        return torch.cat([function(x).flatten() for function in self.functions])


def test_activations(native):
    activations = Gate(
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.PReLU(6), nn.ELU(), nn.SELU(), nn.CELU(0.5), nn.GELU()),
        *(nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Sigmoid(), nn.Tanh(), nn.Hardtanh(), nn.Hardswish(), nn.GLU()),
        *(nn.Hardsigmoid(), nn.Softplus(2), nn.Softsign(), nn.LogSigmoid(), nn.Softmax(1), nn.LogSoftmax(-1)),
        *(nn.Softshrink(), nn.Hardshrink(), nn.Tanhshrink(), nn.Threshold(0.1, 2.0), nn.Softmin(0)),
    )
    batches = [(3 * torch.randn(size, 4),) for size in (5, 1, 8)]
    assert_follows_pytorch(around(activations, nn.Linear(4, 6)), batches, options={"utils": {"native_kernels": native}})


def test_kinks_and_ties_take_pytorchs_side():
    functions = Gate(
        *(F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.hardswish, F.hardsigmoid, torch.abs, F.logsigmoid),
        *(lambda x: x.clamp(0, 2), lambda x: x.clamp(min=-1.0), lambda x: x.clamp_max(1), torch.max, torch.min),
        *(lambda x: x.max(1).values, lambda x: x.min(0).values, lambda x: x.amax(1), lambda x: x.maximum(x.flip(0))),
        *(lambda x: x.clamp(x.detach().round() * 0, None), lambda x: (x * 0).norm(dim=1), lambda x: (x * 0).std(1)),
        *(lambda x: F.max_pool1d(x, 3, 1), lambda x: F.adaptive_max_pool1d(x, 3), lambda x: F.normalize(x * 0 + x)),
    )
    model = Lambda(lambda m, x: wave(m.functions(m.weight * x)), functions=functions, weight=torch.ones(6, 8))
    assert_follows_pytorch(model, [(torch.randint(-3, 7, (6, 8)).float(),)])


IMAGE_LAYERS = {
    "convolutions": lambda: Gate(
        nn.Conv2d(4, 6, 3, 2, 1, groups=2),
        nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4, bias=False),
        nn.Conv2d(4, 2, (2, 3), padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 2, 3, padding=2, padding_mode="circular"),
        nn.Conv2d(4, 3, 4, 4),
        nn.ConvTranspose2d(4, 3, 3, 2, 1, output_padding=1),
    ),
    "pooling": lambda: Gate(
        *(nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        *(
            nn.AvgPool2d(3, 2, 1, divisor_override=5),
            nn.AvgPool2d(4000, ceil_mode=True, divisor_override=50),
            nn.AdaptiveAvgPool2d(1),
            nn.AdaptiveAvgPool2d((3, 2)),
        ),
        nn.AdaptiveMaxPool2d((2, 3)),
    ),
    "norms": lambda: Gate(
        *(nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=None, affine=False), nn.GroupNorm(2, 4)),
        *(nn.BatchNorm2d(4, track_running_stats=False), nn.BatchNorm2d(4).eval()),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    ),
    "resampling": lambda: Gate(
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.PixelShuffle(2),
        lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
    ),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_image_layers(name):
    batches = [(torch.randn(shape),) for shape in [(3, 2, 9, 11), (1, 2, 9, 11), (4, 2, 13, 8)]]
    assert_follows_pytorch(around(IMAGE_LAYERS[name](), nn.Conv2d(2, 4, 1)), batches)


def test_one_and_three_dimensions():
    lines = nn.Sequential(nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.AvgPool1d(2, 1), nn.AdaptiveMaxPool1d(1))
    assert_follows_pytorch(around(lines, nn.Conv1d(2, 4, 3)), [(torch.randn(n, 2, 5 * n),) for n in (3, 2, 4)])
    volumes = nn.Sequential(nn.BatchNorm3d(4), nn.MaxPool3d(2), nn.AvgPool3d(2, 1), nn.AdaptiveAvgPool3d(2))
    assert_follows_pytorch(around(volumes, nn.Conv3d(2, 4, 2)), [(torch.randn(n, 2, 9, 7, 8),) for n in (3, 2)])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_padding_mode(rank):
    kind = getattr(nn, f"Conv{rank}d")
    modes = ("zeros", "reflect", "replicate", "circular")
    layers = Gate(*(kind(4, 2, 2, stride=2, padding=2, dilation=2, groups=2, padding_mode=mode) for mode in modes))
    assert_follows_pytorch(around(layers, kind(2, 4, 1)), [(torch.randn(n, 2, *[n + 3] * rank),) for n in (2, 3)])


def test_pooling_over_the_whole_length_builds_once(caplog):
    model = Lambda(lambda m, x: wave(F.max_pool1d(y := m.conv(x), y.size(2))), conv=nn.Conv1d(2, 3, 2))
    with caplog.at_level("INFO", "ort_trainer"):
        assert_follows_pytorch(model, [(torch.randn(2, 2, length),) for length in (5, 9, 7)])
    assert caplog.text.count("Building") == 1


def attend(m, x, keep):
    query, key, value = m.qkv(m.norm(x)).unflatten(2, (3, 4, 2)).permute(2, 0, 3, 1, 4)
    hidden = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)[:, None, None]
    variants = [
        F.scaled_dot_product_attention(query, key, value, is_causal=True),
        F.scaled_dot_product_attention(query, key, value, keep[:, None, None], scale=0.3),
        F.scaled_dot_product_attention(query, key, value, hidden + query[..., :1]),
        F.scaled_dot_product_attention(query, key[:, :2], value[:, :2], enable_gqa=True),
        torch.einsum("bhqd,bhkd->bhqk", query, key).masked_fill(~keep[:, None, None], -1e9).softmax(-1) @ value,
    ]
    return wave(torch.stack(variants))


def test_attention_with_rows_that_see_nothing(native):
    batches = []
    for size, length in [(3, 5), (2, 9), (1, 2)]:
        keep = torch.arange(length) < torch.arange(size)[:, None] * 2
        batches.append((torch.randn(size, length, 8), keep))
    model = Lambda(attend, norm=nn.RMSNorm(8), qkv=nn.Linear(8, 24))
    assert_follows_pytorch(model, batches, options={"utils": {"native_kernels": native}})


def test_pytorchs_own_transformer():
    def forward(m, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return wave(m.transformer(source, target, tgt_mask=causal, src_key_padding_mask=padding, tgt_is_causal=True))

    model = Lambda(forward, transformer=nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True))
    batches = [
        (torch.randn(n, n + 2, 8), torch.randn(n, 7 - n, 8), torch.arange(n + 2).expand(n, -1) > 2) for n in (3, 2)
    ]
    assert_follows_pytorch(model, batches)


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 2, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_at_any_length(name, caplog):
    def forward(m, x):
        output, state = m.rnn(x)
        return wave(output) + wave(m.rnn(x.tanh(), state)[1][-1])  # the second call's sequence is unused

    batches = [(torch.randn(*sizes, 3),) for sizes in [(5, 3), (2, 9), (7, 2)]]
    with caplog.at_level("INFO", "ort_trainer"):
        assert_follows_pytorch(Lambda(forward, rnn=RECURRENT[name]()), batches)
    assert caplog.text.count("Building") == 1


def test_dropout_between_recurrent_layers_passes_the_check():
    model = Lambda(lambda m, x: wave(m.rnn(x)[0]), rnn=nn.LSTM(3, 4, 3, dropout=0.5, batch_first=True))
    trainer, x = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.0)), torch.randn(2, 5, 3)
    assert trainer.train_step(x) != trainer.train_step(x)


def all_losses(m, x, classes):
    y = m.linear(x)
    weight, soft, chance = torch.tensor([0.5, 2.0, 1.0, 0.1]), x.softmax(1), (x > 0).float()
    losses = [F.cross_entropy(y[:, :, None].expand(-1, -1, 2), classes[:, None].expand(-1, 2))]
    for reduction in ("mean", "sum", "none"):
        common = {"reduction": reduction}
        losses += [
            F.cross_entropy(y, classes, **common),
            F.cross_entropy(y, classes.clamp(min=0), weight, ignore_index=2, **common),
            F.cross_entropy(y, classes, weight, label_smoothing=0.2, **common),
            F.cross_entropy(y, soft, weight, label_smoothing=0.1, **common),
            F.nll_loss(y.log_softmax(1), classes, weight, **common),
            F.binary_cross_entropy(y.sigmoid(), chance, weight, **common),
            F.binary_cross_entropy_with_logits(y, chance, weight, pos_weight=weight + 1, **common),
            F.kl_div(y.log_softmax(1), soft, reduction=reduction.replace("mean", "batchmean")),
            *(loss(y, x, **common) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
            F.margin_ranking_loss(y, x, 2 * chance - 1, **common),
        ]
    return sum(wave(loss) for loss in [*losses, F.cosine_similarity(y, x)]) / len(losses)


def test_losses(native):
    batches = [(torch.randn(size, 4), torch.tensor([0, 3, -100, 2, 1, 1])[:size]) for size in (6, 3)]
    model = Lambda(all_losses, linear=nn.Linear(4, 4))
    assert_follows_pytorch(model, batches, options={"utils": {"native_kernels": native}})


def test_saturated_probabilities():
    model = Lambda(
        lambda m, y: F.binary_cross_entropy(m.logits.sigmoid(), y), logits=torch.tensor([-120, -17, 0.0, 30])
    )
    assert_follows_pytorch(model, [(torch.tensor([1.0, 1, 0, 0]),)] * 2)


def test_masked_infinities_do_not_turn_into_nan(native):
    def forward(m, x):
        y = m.linear(x)
        return (y.relu().sqrt() + y.clamp(min=0).sqrt()).mean()

    model = Lambda(forward, linear=nn.Linear(4, 6))
    batches = [(torch.randn(5, 4),) for _ in range(3)]
    assert_follows_pytorch(model, batches, options={"utils": {"native_kernels": native}})


def test_indexing_and_writing_in_place():
    def forward(m, x, picks):
        y = m.linear(x)
        z = y.clone()
        z[:, 1:3] = z[:, 3:5] * 2
        z[:, 0] += y[:, 5]
        chosen = y[y[:, 0] > 0]
        parts = [z, y[:, picks], chosen.sum(0), *y.chunk(4, 1), y.roll(1, 1), y.cumsum(1), y.sort(1).values, y.tril()]
        return sum(map(wave, [*parts, y.new_zeros(3, 6).index_add(0, picks[:1].abs(), y[:1])]))

    batches = [(torch.randn(size, 4), torch.tensor([-1, 0, 0])) for size in (7, 4)]
    assert_follows_pytorch(Lambda(forward, linear=nn.Linear(4, 6)), batches)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    """At its full size and with its dropout, through the trainer's own comparison with PyTorch."""
    model, batches = WORKLOADS[name]()
    trainer = ORTTrainer(model, optim_config=torch.optim.AdamW(model.parameters(), lr=1e-4))
    before = trainer.eval_step(*batches[0])
    for _ in range(3):
        trainer.train_step(*batches[0])
    shorter = [tensor[:3] for tensor in batches[1]]
    assert trainer.train_step(*shorter).isfinite()
    assert trainer.eval_step(*batches[0]) != before
    with torch.no_grad():
        torch.testing.assert_close(trainer.eval_step(*shorter), model.eval()(*shorter), rtol=1e-4, atol=1e-4)


def test_sums_over_millions_of_elements():
    model = Lambda(lambda m, x: (x * m.weight).mean() + (x.flatten() * m.weight).mean(), weight=torch.ones(()))
    assert_follows_pytorch(model, [(torch.full((16, 3, 256, 256), 1.1),)], tolerance=2e-6)
