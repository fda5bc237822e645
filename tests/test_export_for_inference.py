"""The inference file against `model.eval()`, in a plain ONNX Runtime session."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ConfigError, ORTTrainer, optim
from tests.support import Lambda, assert_identical, classification_batches, mlp


def exported(trainer, folder, **options):
    """A function from named tensors to named outputs, and the file's operators."""
    path = folder / "inference.onnx"
    trainer.export_for_inference(path, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(**feeds):
        assert [value.name for value in session.get_inputs()] == list(feeds)
        results = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})
        return {value.name: torch.from_numpy(x) for value, x in zip(session.get_outputs(), results, strict=True)}

    return run, onnx.load(path)


def test_after_training_conv_and_batch_norm_it_equals_eval(tmp_path):
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers)
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig(lr=0.1), loss_fn=F.cross_entropy)
    for _ in range(4):
        trainer.train_step(3 * torch.randn(4, 2, 6, 6) + 1, torch.randint(4, (4,)))
    before, generator = trainer.state_dict(), torch.get_rng_state()
    run, proto = exported(trainer, tmp_path)
    assert_identical([trainer.state_dict(), torch.get_rng_state()], [before, generator])
    assert model.training

    assert not {"Dropout", "SoftmaxCrossEntropyLoss"} & {node.op_type for node in proto.graph.node}
    saved = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    assert_identical(saved, {name: t for name, t in model.state_dict().items() if "num_batches" not in name})
    for x in (torch.randn(1, 2, 6, 6), torch.randn(7, 2, 9, 5)):
        torch.testing.assert_close(run(input=x), {"output": model.eval()(x)})


def test_a_hugging_face_model_loses_its_labels(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, initializer_range=0.5, **sizes))
    trainer = ORTTrainer(model, optim_config=optim.AdamConfig())
    ids = torch.randint(20, (3, 5))
    trainer.eval_step(labels=torch.tensor([0, 1, 1]), input_ids=ids, attention_mask=torch.ones_like(ids))
    run, _ = exported(trainer, tmp_path)
    batch = {
        "input_ids": torch.randint(20, (2, 9)),
        "attention_mask": (torch.arange(9) < torch.tensor([[4], [9]])).long(),
    }
    torch.testing.assert_close(run(**batch), {"logits": model.eval()(**batch).logits})


def test_the_trace_of_one_sample_serves_larger_batches(tmp_path):
    def forward(m, tokens, labels):
        scores = m.table(tokens)
        shifted = F.pad(labels, (0, 1))[:, 1:].contiguous()
        return F.cross_entropy(scores.view(-1, 3), shifted.view(-1)), scores[:, 1:].reshape(-1, 3)

    model, tokens = Lambda(forward, table=nn.Embedding(3, 3)), torch.randint(3, (4, 5))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.eval_step(tokens=tokens[:1], labels=tokens[:1])
    run, _ = exported(trainer, tmp_path)
    for x in (tokens, tokens[:1]):
        torch.testing.assert_close(run(tokens=x), {"output_1": model(x, x)[1]})


def test_an_optional_label_is_left_out_of_the_call(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, y=None):
            scores = super().forward(x)
            return (scores.softmax(1), None) if y is None else (scores, F.cross_entropy(scores, y))

    model, (x, y) = Model(6, 3), classification_batches(1)[0]
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.train_step(x, y)
    run, _ = exported(trainer, tmp_path)
    torch.testing.assert_close(run(x=x), {"output": model(x)[0]})


def test_a_required_label_goes_with_all_that_is_computed_from_it(tmp_path):
    def forward(m, target, x):
        scores = m.layers(x).reshape(target.shape[0], 3)
        hits = scores.argmax(1) == target
        return {"loss": F.cross_entropy(scores, target), "scores": scores, "hits": hits, "size": scores.norm()}

    model, (x, y) = Lambda(forward, layers=mlp()), classification_batches(1)[0]
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.train_step(target=y, x=x)
    run, _ = exported(trainer, tmp_path)
    torch.testing.assert_close(run(x=x[:2]), {"scores": model.layers(x[:2])})


def test_names_come_from_the_description(tmp_path):
    model, (x, y) = mlp(), classification_batches(1)[0]
    desc = {"inputs": [("x", ["n", 6]), ("y", ["n"])], "outputs": [("cost", [], True), ("scores", ["n", 3])]}
    trainer = ORTTrainer(model, desc, optim.SGDConfig(), F.cross_entropy)
    trainer.train_step(x, y)
    run, proto = exported(trainer, tmp_path)
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "n"
    torch.testing.assert_close(run(x=x), {"scores": model(x)})


def test_dropout_that_stays_on_in_eval_stays_on(tmp_path):
    model = Lambda(lambda m, x: F.dropout(x * m.gain, 0.25, training=True), gain=torch.ones(1))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=F.mse_loss)
    x = torch.ones(100, 100)
    trainer.eval_step(x)
    run, _ = exported(trainer, tmp_path)
    np.testing.assert_allclose((run(input_0=x)["output"] == 0).float().mean(), 0.25, atol=0.03)


def test_a_model_that_returns_only_its_loss_is_refused(tmp_path):
    model = Lambda(lambda m, x, y: F.cross_entropy(m.layers(x), y), layers=mlp())
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.eval_step(*classification_batches(1)[0])
    with pytest.raises(ConfigError, match="only its loss"):
        trainer.export_for_inference(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_sizes_for_which_an_operator_would_be_traced_otherwise_are_refused(tmp_path):
    model = Lambda(lambda m, x: sum(part.mean(1) for part in (x * m.gain).chunk(3, 1)), gain=torch.ones(1))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn="mse")
    trainer.eval_step(torch.randn(2, 6))
    run, _ = exported(trainer, tmp_path)
    x = torch.randn(1, 9)
    torch.testing.assert_close(run(input_0=x), {"output": model(x)})
    with pytest.raises(Exception, match="exported_for"):
        run(input_0=torch.randn(2, 4))  # which gives two chunks


@pytest.mark.parametrize(("rows", "use_cache", "names"), [(2, True, ["attention_mask"]), (1, False, [])])
def test_a_language_model_takes_one_token_and_no_labels(rows, use_cache, names, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, initializer_range=0.5, use_cache=use_cache, **sizes))

    def batch(*shape):
        return {"input_ids": torch.randint(20, shape)} | {name: torch.ones(shape, dtype=torch.long) for name in names}

    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.eval_step(**batch(rows, 5), labels=torch.randint(20, (rows, 5)))
    run, _ = exported(trainer, tmp_path)
    for feeds in batch(1, 1), batch(3, 1), batch(1, 2), batch(3, 9):
        torch.testing.assert_close(run(**feeds), {"logits": model.eval()(**feeds).logits})


def test_an_encoder_decoder_model_takes_its_decoders_input_for_the_labels(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig())
    trainer.eval_step(input_ids=torch.randint(20, (2, 5)), labels=torch.tensor([[3, 4, 5], [6, 7, -100]]))
    run, _ = exported(trainer, tmp_path)
    for rows, tokens in (1, 1), (3, 1), (3, 4):
        feeds = {"input_ids": torch.randint(20, (rows, 6)), "decoder_input_ids": torch.randint(20, (rows, tokens))}
        torch.testing.assert_close(run(**feeds)["logits"], model.eval()(**feeds).logits)


@pytest.mark.parametrize(
    "longer", [lambda scores, mask: scores * 2, lambda scores, mask: scores * mask[..., None]], ids=["always", "padded"]
)
def test_one_token_stays_refused_where_the_model_computes_something_else(longer, tmp_path):
    def forward(m, tokens, mask):
        scores = m.table(tokens) + mask[..., None]
        return longer(scores, mask) if tokens.shape[1] > 1 else scores

    model, tokens = Lambda(forward, table=nn.Embedding(3, 3)), torch.randint(3, (2, 4))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn="mse")
    trainer.eval_step(tokens=tokens, mask=torch.ones(2, 4))
    run, _ = exported(trainer, tmp_path)
    with pytest.raises(Exception, match="exported_for"):
        run(tokens=tokens[:, :1], mask=torch.zeros(2, 1))


def test_one_sequence_keeps_its_own_graph_where_that_of_two_differs(tmp_path):
    model = Lambda(lambda m, tokens: m.table(tokens) * (2 if tokens.shape[0] > 1 else 1), table=nn.Embedding(3, 3))
    trainer, tokens = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn="mse"), torch.randint(3, (1, 4))
    trainer.eval_step(tokens=tokens)
    run, _ = exported(trainer, tmp_path)
    torch.testing.assert_close(run(tokens=tokens), {"output": model(tokens)})
