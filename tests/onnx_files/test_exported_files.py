"""Files from PyTorch's exporters train as the modules that they were exported from."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import rnn

from ort_trainer import InputError
from tests.onnx_files.files import exported, sgd, weights_of
from tests.support import Lambda

TRAINING = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}


def with_loss(function, **members):
    """With the loss inside, no part of the training graph comes from PyTorch's newer exporter."""

    def forward(module, *inputs):
        output = function(module, *inputs)
        return (output - 0.3).square().mean(), output

    return Lambda(forward, **members)


def assert_trains_alike(module, model, batches):
    trainer, optimizer = sgd(model), torch.optim.SGD(module.parameters(), lr=0.1)
    for batch in batches:
        expected = module.train()(*batch)
        optimizer.zero_grad()
        expected[0].backward()
        optimizer.step()
        torch.testing.assert_close(trainer.train_step(*batch), list(expected), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(trainer.eval_step(*batch), list(module.eval()(*batch)), rtol=1e-4, atol=1e-4)
    ours, theirs = weights_of(trainer), module.state_dict()
    names = ours.keys() & theirs.keys()  # the exporter renames the weights that it has rearranged
    torch.testing.assert_close({n: ours[n] for n in names}, {n: theirs[n] for n in names}, rtol=1e-4, atol=1e-5)
    return trainer


def residual_network():
    def forward(m, x):
        x = F.max_pool2d(m.first(x), 3, 2, 1)
        x = F.interpolate(x + m.second(x), scale_factor=2)
        return m.head(F.adaptive_avg_pool2d(m.norm(x).relu() * x, 1).view(x.size(0), -1))

    first, second = (nn.Sequential(nn.Conv2d(c, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU6()) for c in (3, 4))
    return with_loss(forward, first=first, second=second, norm=nn.GroupNorm(2, 4), head=nn.Linear(4, 2))


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_norm_trains_on_batches_and_keeps_pytorchs_statistics(opset):
    module = residual_network()
    model = exported(module, [torch.randn(2, 3, 8, 8)], opset, [["n", "c", "h", "w"]], **TRAINING)
    batches = [[torch.randn(shape)] for shape in [(1, 3, 8, 8), (3, 3, 9, 6), (2, 3, 7, 7)]]
    trainer = assert_trains_alike(module, model, batches)
    state = trainer.state_dict()
    assert {"first.1.running_mean", "second.1.running_var"} <= set(state["resume"]["buffers"])


def test_equal_parameters_that_the_exporter_stored_once_train_apart():
    module = with_loss(
        lambda m, x: m.b(m.linear(m.a(x))), a=nn.LayerNorm(4), linear=nn.Linear(4, 4), b=nn.BatchNorm1d(4)
    )
    model = exported(module, [torch.randn(5, 4)], 17)
    assert "b.weight" not in [tensor.name for tensor in model.graph.initializer]
    assert_trains_alike(module, model, [[torch.randn(5, 4)] for _ in range(3)])


@pytest.mark.parametrize("opset", [11, 17])
def test_bert_takes_every_batch_size_and_length_in_one_build(opset, caplog):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "attn_implementation": "eager"}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, pad_token_id=0, **sizes, **steady))
    module = with_loss(
        lambda m, ids, mask: m.bert(ids, (1 - mask[:, None, None].float()) * -1e4).pooler_output * 10, bert=bert
    )
    batches = [[torch.randint(1, 20, shape), torch.ones(shape).long().tril(3)] for shape in [(1, 1), (3, 6), (2, 9)]]
    model = exported(module, batches[1], opset, [["n", "t"]] * 2)
    with caplog.at_level("INFO", "ort_trainer"):
        assert_trains_alike(module, model, batches)
    assert caplog.text.count("Building for training") == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_stacked_bidirectional_layers(kind):
    module = with_loss(lambda m, x: m.layers(x)[0], layers=kind(3, 4, 2, batch_first=True, bidirectional=True))
    model = exported(module, [torch.randn(1, 5, 3)], 12, [["n", "t"]])
    assert_trains_alike(module, model, [[torch.randn(n, t, 3)] for n, t in [(2, 5), (3, 1), (1, 7)]])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind):
    def forward(m, x, lengths):
        outputs, final = m.layer(rnn.pack_padded_sequence(x, lengths))
        return rnn.pad_packed_sequence(outputs)[0].sum(0) + torch.cat([*final], -1).sum(0).sum(-1, keepdim=True)

    module = with_loss(forward, layer=kind(3, 4, bidirectional=True, bias=kind is nn.LSTM))
    batches = [[torch.randn(max(lengths), len(lengths), 3), torch.tensor(lengths)] for lengths in [(5, 3, 1), (4, 2)]]
    assert_trains_alike(module, exported(module, batches[0], 14, [["t", "n"], ["n"]], **TRAINING), batches * 2)


def test_einsum_triangles_and_a_squeeze_that_became_an_if():
    def forward(m, x):
        scores = torch.einsum("bqd,bkd->bqk", m.query(x), x).tril().softmax(-1)
        return (scores @ x).squeeze(1).sum(-1)

    module = with_loss(forward, query=nn.Linear(4, 4))
    model = exported(module, [torch.randn(2, 3, 4)], 14, [["n", "t"]])
    assert {"If", "Einsum", "Trilu"} <= {node.op_type for node in model.graph.node}
    assert_trains_alike(module, model, [[torch.randn(2, length, 4)] for length in (3, 1, 5, 1)])


def test_a_selection_whose_size_depends_on_the_data():
    module = with_loss(lambda m, x: m.linear(x[x[:, 0] > 0]), linear=nn.Linear(3, 2))
    batches = [[torch.randn(12, 3)] for _ in range(4)]
    assert_trains_alike(module, exported(module, batches[0], 13, [["n"]]), batches)


def attention_with_class_token(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1).transpose(0, 1)
    return m.attention(x, x, x)[0][0]


FIXED = {
    "flatten": lambda: with_loss(lambda m, x: m.a(m.c(x).view(1, -1)), c=nn.Conv1d(3, 2, 2), a=nn.Linear(6, 2)),
    "attention": lambda: with_loss(
        attention_with_class_token, token=torch.randn(1, 1, 4), attention=nn.MultiheadAttention(4, 2)
    ),
    "lstm": lambda: with_loss(lambda m, x: m.layer(x)[0][:, -1], layer=nn.LSTM(4, 5, batch_first=True)),
    "resize": lambda: with_loss(lambda m, x: F.interpolate(m.c(x), 7, mode="linear"), c=nn.Conv1d(3, 2, 2)),
}


@pytest.mark.parametrize("name", FIXED)
def test_a_file_exported_for_one_sample_trains_on_batches(name):
    module = FIXED[name]()
    model = exported(module, [torch.randn(1, 3, 4)], 14)
    if name == "flatten":
        module.function = with_loss(lambda m, x: m.a(m.c(x).flatten(1))).function
    assert_trains_alike(module, model, [[torch.randn(size, 3, 4)] for size in (1, 5, 2)])


def test_a_batch_size_that_is_built_in_is_kept_to():
    module = with_loss(lambda m, x: m.linear(x[0])[None], linear=nn.Linear(4, 2))
    model = exported(module, [torch.randn(1, 4)])
    trainer = assert_trains_alike(module, model, [[torch.randn(1, 4)]])
    with pytest.raises(InputError, match=r"'input.0' has shape \[3, 4\].*\[1, 4\].*dynamic batch axis"):
        trainer.train_step(torch.randn(3, 4))


def test_a_file_from_the_newer_exporter_with_external_weights(tmp_path):
    encoder = nn.TransformerEncoderLayer(8, 2, 64, dropout=0, batch_first=True)
    module = with_loss(lambda m, x: m.encoder(x), encoder=encoder)
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    sizes = (({0: "n", 1: "t"},),)
    torch.onnx.export(module, (torch.randn(2, 3, 8),), tmp_path / "m.onnx", dynamic_shapes=sizes, verbose=False)
    assert (tmp_path / "m.onnx.data").stat().st_size
    assert_trains_alike(module, tmp_path / "m.onnx", [[torch.randn(n, t, 8)] for n, t in [(2, 3), (4, 5), (1, 2)]])
