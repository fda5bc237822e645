"""The guide's examples, and the script that fine-tunes an encoder."""

import itertools
import re

import pytest
import transformers
import trl
from click.testing import CliRunner

from models.huggingface_classifier import main
from tests.huggingface.runs import assert_same_folder
from tests.support import ROOT, shared_file


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, _, for_trl = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/huggingface.md").read_text(), re.DOTALL)
    names = {}
    exec(first, names)
    assert names["metrics"]["eval_loss"] < 0.1
    exec(for_trl, names)
    assert issubclass(names["SFTTrainer"], trl.SFTTrainer) and issubclass(names["SFTTrainer"], names["Trainer"])


def script(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_script_gives_the_same_with_each_import(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "film", "plot", "very"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=len(words), **no_dropout, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "encoder")
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "encoder")
    forms = itertools.product(["", "a", "very", "a very"], ["good", "bad"], ["", "film", "plot"])
    (data := tmp_path / "rows.tsv").write_text("".join(f"{' '.join(form)}\t{form[1]}\n" for form in forms))
    arguments = [data, data, "--model", tmp_path / "encoder", "--epochs", 3]
    ours = script(*arguments, "--dir", tmp_path / "ours")
    theirs = script(*arguments, "--dir", tmp_path / "theirs", "--pytorch")
    assert ours.splitlines()[-1] == theirs.splitlines()[-1]
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.slow
def test_sst2_reaches_84_percent(tmp_path):
    output = script(shared_file("data/sst2/train.tsv"), shared_file("data/sst2/dev.tsv"), "--dir", tmp_path)
    assert float(re.search(r"Accuracy on .*: (.*)%", output)[1]) >= 84
