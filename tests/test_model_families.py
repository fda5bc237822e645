"""Unmodified models at a tiny size: loss, every gradient and every buffer, at two batch sizes and lengths."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from ort_trainer import ORTTrainer
from tests.support import Lambda, assert_follows_pytorch

WORDS = 30
ENCODER = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {"vocab_size": WORDS, **ENCODER}
SIZES = [(3, 7), (2, 5)]


def sentences(labels, pad=0):
    for size, length in SIZES:
        mask = (torch.arange(length) < length - 2 * torch.arange(size)[:, None]).long()
        ids = torch.randint(3, WORDS, (size, length)).masked_fill(mask == 0, pad)
        targets = {
            "class": torch.randint(2, (size,)),
            "tokens": ids.masked_fill(mask == 0, -100),
            "other tokens": torch.randint(3, WORDS, (size, length - 1)),
        }
        yield {"input_ids": ids, "attention_mask": mask, "labels": targets[labels]}


def pictures(side=32):
    return [
        {"pixel_values": torch.randn(size + 2, 3, side, side), "labels": torch.randint(2, (size + 2,))}
        for size, _ in SIZES
    ]


def speech():
    return [
        {"input_features": torch.randn(n, 4, 12), "labels": torch.randint(3, WORDS, (n, length))} for n, length in SIZES
    ]


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=1))


def lora():
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def whisper():
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(vocab_size=WORDS, num_mel_bins=4, d_model=8, max_source_positions=6, **sizes, **tokens)
    return hf.WhisperForConditionalGeneration(config)


HUGGING_FACE = {
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), lambda: sentences("class")),
    "bert masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), lambda: sentences("tokens")),
    "distilbert": (
        lambda: hf.DistilBertForSequenceClassification(
            hf.DistilBertConfig(vocab_size=WORDS, dim=8, n_layers=2, n_heads=2, hidden_dim=16)
        ),
        lambda: sentences("class"),
    ),
    "roberta": (
        lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**TEXT)),
        lambda: sentences("class", pad=1),
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=2, n_head=2)),
        lambda: sentences("tokens"),
    ),
    "llama": (llama, lambda: sentences("tokens")),
    "lora": (lora, lambda: sentences("tokens")),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=WORDS, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
            )
        ),
        lambda: sentences("other tokens"),
    ),
    "whisper": (whisper, speech),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=32, patch_size=16)), pictures),
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        pictures,
    ),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(
                num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], layer_scale_init_value=0.5, drop_path_rate=0.3
            )
        ),
        pictures,
    ),
}


def without_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or name == "p"):
                setattr(module, name, 0.0)
    return model


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face(name, caplog):
    make_model, make_batches = HUGGING_FACE[name]
    with caplog.at_level("INFO", "ort_trainer"):
        assert_follows_pytorch(without_dropout(make_model()), make_batches())
    assert caplog.text.count("Building") == 1


@pytest.mark.parametrize("name", ["convnext", "gpt2"])
def test_stochastic_depth_and_dropout_pass_the_check(name, caplog):
    make_model, make_batches = HUGGING_FACE[name]
    model, (batch, _) = make_model(), make_batches()
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.0))
    with caplog.at_level("INFO", "ort_trainer"):
        losses = {trainer.train_step(**batch).loss.item() for _ in range(10)}
    assert "agrees with PyTorch" in caplog.text
    assert len(losses) > 1


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 2, 2))
        self.up = nn.Conv2d(8, 3, 3, padding=1, padding_mode="replicate")

    def forward(self, x):
        skip = self.down(x)
        deep = F.interpolate(self.middle(skip), skip.shape[2:], mode="bilinear", align_corners=True)
        return self.up(torch.cat([skip, deep], 1))


def test_unet():
    batches = [
        (torch.randn(n, 2, side, side + 4), torch.randint(3, (n, side, side + 4))) for n, side in [(2, 12), (3, 9)]
    ]
    assert_follows_pytorch(UNet(), batches, F.cross_entropy)


class InvertedResidual(nn.Sequential):
    """MobileNetV2's block."""

    def __init__(self, width, stride):
        wide = 3 * width
        super().__init__(
            *(nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x):
        return super().forward(x) + x if self[3].stride == (1, 1) else super().forward(x)


def test_mobilenet():
    blocks = [InvertedResidual(4, stride) for stride in (1, 2, 1)]
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    batches = [(torch.randn(n, 3, side, side), torch.randint(2, (n,))) for n, side in [(4, 16), (3, 21)]]
    assert_follows_pytorch(model, batches, F.cross_entropy)


def test_recommender():
    def forward(m, users, history, offsets, items):
        taste = m.users(users) + sum(bag(history, offsets) for bag in m.bags)
        return -F.logsigmoid((taste * m.items(items)).sum(1)).mean()

    bags = nn.ModuleList(nn.EmbeddingBag(20, 4, mode=mode, padding_idx=0) for mode in ("sum", "mean"))
    model = Lambda(forward, users=nn.Embedding(9000, 4), items=nn.Embedding(20, 4), bags=bags)
    batches = [
        (torch.randint(9000, (n,)), torch.randint(20, (count,)), torch.tensor([0, 2, 2][:n]), torch.randint(20, (n,)))
        for n, count in SIZES
    ]
    assert_follows_pytorch(model, batches)


def test_graph_network():
    def forward(m, nodes, edges):
        source, target = edges
        messages = m.message(torch.cat([nodes[source], nodes[target]], 1)).tanh()
        where, zeros = target[:, None].expand_as(messages), torch.zeros_like(nodes)
        gathered = [zeros.scatter_reduce(0, where, messages, how, include_self=False) for how in ("mean", "amax")]
        return m.update(torch.cat([*gathered, zeros.index_add(0, target, messages)], 1)).square().mean()

    model = Lambda(forward, message=nn.Linear(6, 3), update=nn.Linear(9, 2))
    assert_follows_pytorch(model, [(torch.randn(n + 2, 3), torch.randint(n + 2, (2, count))) for n, count in SIZES])


def test_a_variational_autoencoder_resumes_exactly(tmp_path):
    def forward(m, x):
        mean, log_variance = m.encoder(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return F.binary_cross_entropy(m.decoder(code).sigmoid(), x, reduction="sum") + divergence

    def new_trainer():
        model = Lambda(forward, encoder=nn.Linear(6, 4), decoder=nn.Linear(2, 6))
        return ORTTrainer(model, optim_config=torch.optim.Adam(model.parameters()))

    batches, first, second = [torch.rand(size, 6) for size in (5, 3, 4)], new_trainer(), new_trainer()
    first.train_step(batches[0])
    first.save_checkpoint(tmp_path / "vae.ckpt")
    second.load_checkpoint(tmp_path / "vae.ckpt")
    assert [first.train_step(x) for x in batches] == [second.train_step(x) for x in batches]


def test_the_other_losses_of_torch_nn():
    def forward(m, x, classes):
        y, other, signs = m.first(x), m.second(x), (x > 0).float() * 2 - 1
        sets = torch.stack([classes, (classes + 1) % 4, -torch.ones_like(classes), classes], 1)
        losses = []
        for reduction in ("mean", "sum", "none"):
            common = {"reduction": reduction}
            losses += [
                nn.PoissonNLLLoss(full=True, **common)(y, x.abs() * 3),
                nn.GaussianNLLLoss(eps=0.2, **common)(y, x, other.square()),
                nn.HingeEmbeddingLoss(0.5, **common)(y, signs),
                nn.SoftMarginLoss(**common)(y, signs),
                nn.MultiLabelSoftMarginLoss(torch.arange(4.0), **common)(y, signs.relu()),
                nn.MultiLabelMarginLoss(**common)(y, sets),
                nn.MultiMarginLoss(2, 0.5, torch.arange(4.0), **common)(y, classes),
                nn.CosineEmbeddingLoss(0.1, **common)(y, other, signs[:, 0]),
                nn.TripletMarginLoss(swap=True, **common)(y, other, x),
                nn.TripletMarginWithDistanceLoss(**common)(y, other, x),
            ]
        return sum(loss.mean() for loss in losses) / len(losses)

    model = Lambda(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    assert_follows_pytorch(model, [(torch.randn(size, 4), torch.randint(4, (size,))) for size in (5, 3)])
