"""Packed sequences and projecting LSTMs against PyTorch's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from ort_trainer import InputError, ORTTrainer, optim
from tests.forwards.ways_in import each_way, in_trainer
from tests.live.twin import our_log
from tests.support import Lambda

LENGTHS = [3, 6, 3], [1, 2, 5, 2], [4], [1, 1]


def batch(lengths, spare=1):
    shape = len(lengths), max(lengths) + spare
    return torch.randn(*shape, 4), torch.tensor(lengths), torch.randint(4, shape)


def weighed(*tensors):
    """A sum that tells the places of the elements apart."""
    return sum((x.flatten() * torch.arange(x.numel()).sin()).sum() for x in tensors)


def tagger(model, x, lengths, tags):
    packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    first = x[:, 0, :3].expand(4, -1, -1).contiguous()
    packed, (hidden, cell) = model.lstm(packed, (model.start * first, first.cos()))
    packed, last = model.gru(packed)
    packed, state = model.plain(packed._replace(data=packed.data.tanh()))
    packed_tags = rnn.pack_padded_sequence(tags, lengths, batch_first=True, enforce_sorted=False)
    padded, found = rnn.pad_packed_sequence(packed, padding_value=0.5)
    return F.cross_entropy(packed.data, packed_tags.data) + weighed(hidden, cell, last, state, padded / found[:, None])


@each_way
def test_layers_of_each_kind_with_one_build(train):
    layers = {
        "lstm": nn.LSTM(4, 3, 2, bidirectional=True),
        "gru": nn.GRU(6, 2, bias=False, bidirectional=True),
        "plain": nn.RNN(4, 4),
    }
    train(Lambda(tagger, start=torch.randn(3), **layers), list(map(batch, LENGTHS)))


def encoder(model, x, lengths, _):
    packed, last = model.layer(rnn.pack_padded_sequence(x.transpose(0, 1), lengths))
    padded, _ = rnn.pad_packed_sequence(packed, batch_first=True, total_length=x.shape[1])
    return F.mse_loss(padded, x) + F.mse_loss(last[0], x[:, 0])


def test_sorted_lengths_and_total_length():
    batches = [batch(sorted(lengths, reverse=True), spare) for spare, lengths in enumerate(LENGTHS[:2])]
    trainer = in_trainer(Lambda(encoder, layer=nn.RNN(4, 4, nonlinearity="relu")), batches)
    for lengths, message in ([2, 3], "sorted in decreasing order"), ([2, 0], "greater than 0"):
        with pytest.raises(InputError, match=message):
            trainer.train_step(*batch(lengths))


def test_lengths_as_lists_and_arrays():
    def forward(model, x, lengths, _):
        array = lengths.cpu().numpy()
        first = rnn.pack_padded_sequence(x, lengths.tolist(), True, False)
        second = rnn.pack_padded_sequence(x.cos(), lengths=array, batch_first=True, enforce_sorted=False)
        return weighed(model.layer(first)[1], model.layer(second)[1])

    in_trainer(Lambda(forward, layer=nn.GRU(4, 4)), list(map(batch, LENGTHS)))


@pytest.mark.slow
def test_a_list_that_has_other_uses_serves_one_number_of_sequences():
    def forward(model, x, lengths, tags):
        lengths = lengths.tolist()
        return weighed(model.layer(rnn.pack_padded_sequence(x, lengths, True))[1]) / sum(lengths + lengths)

    batches = [batch(lengths) for lengths in ([5, 2, 1], [3, 3, 3], [7, 4])]
    in_trainer(Lambda(forward, layer=nn.GRU(4, 4)), batches, builds=2)


@each_way
def test_a_packed_sequence_in_the_batch(train):
    def forward(model, packed, target):
        packed, (hidden, _) = model.lstm(packed)
        return weighed(rnn.pad_packed_sequence(packed)[0]) + F.mse_loss(hidden[-1], target)

    sequences = [[torch.randn(length, 4) for length in lengths] for lengths in LENGTHS]
    batches = [(rnn.pack_sequence(rows, enforce_sorted=False), torch.randn(len(rows), 3)) for rows in sequences]
    train(Lambda(forward, lstm=nn.LSTM(4, 3, bidirectional=True)), batches)


@pytest.mark.slow
def test_dropout_between_layers_has_the_masks_of_pytorch():
    def forward(model, x, lengths, _):
        packed = model.lstm(rnn.pack_padded_sequence(x, lengths, True, False))[0]
        return weighed(F.dropout(packed.data))

    model = Lambda(forward, lstm=nn.LSTM(4, 3, 2, dropout=0.5))
    with our_log("The exported model agrees") as agreements:
        ORTTrainer(model, optim_config=optim.SGDConfig()).train_step(*batch(LENGTHS[0]))
    assert agreements


@pytest.mark.slow
def test_a_list_of_sequences():
    def forward(model, *sequences):
        packed = rnn.pack_sequence([model.table(ids) for ids in sequences], enforce_sorted=False)
        return weighed(model.gru(packed)[1], *rnn.unpack_sequence(packed))

    batches = [[torch.randint(5, (length,)) for length in lengths] for lengths in ([2, 5, 3], [6, 2, 4], [3, 3, 7])]
    in_trainer(Lambda(forward, table=nn.Embedding(5, 4), gru=nn.GRU(4, 3)), batches)


@each_way
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_a_projection(train):
    def forward(model, x, lengths, _):
        output, state = model.lstm(x)
        packed = rnn.pack_padded_sequence(output, lengths, batch_first=True, enforce_sorted=False)
        packed, final = model.second(packed, tuple(part[:1] for part in state))
        return weighed(output, packed.data, *state, *final)

    lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3)
    train(Lambda(forward, lstm=lstm, second=nn.LSTM(6, 5, bias=False, proj_size=3)), list(map(batch, LENGTHS)))
