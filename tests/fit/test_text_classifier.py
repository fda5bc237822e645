"""The fine-tuning example, on a tiny encoder."""

import csv
import io
import itertools
import json
import re

import onnxruntime
import pytest
from click.testing import CliRunner

from models.labelled_text import DataError, read_labelled
from tests.support import shared_file

ROWS = [("a fine, fine film", "1"), ('"dull" is the word', "0"), ("café; NA", "1"), ("=1+1 007", "0")]


def table(rows=ROWS, delimiter="\t", **dialect):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        table().encode(),
        "".join(f"{sentence}\t{label}\n" for sentence, label in ROWS).encode(),
        table(delimiter=",", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        table(delimiter=";", lineterminator="\r").encode("cp1252"),
        table([("Sentence", "Label"), *ROWS, (), ("", "")]).encode("utf-16"),
        table(delimiter="|").encode("utf-16-le"),
        table(delimiter=",").encode() + b"\x1a",
        table([("Reviews",), (), ("id", "label", "text"), *[(7, f"{y}.0", x) for x, y in ROWS]]).encode(),
    ],
)
def test_files_as_users_save_them(saved, tmp_path):
    (tmp_path / "rows").write_bytes(saved)
    assert read_labelled(tmp_path / "rows") == ROWS


@pytest.mark.parametrize(
    ("sentence", "encoding"),
    [
        ("Déçu, ça ne vaut pas 5 €", "cp1252"),
        ("it\u2019s fine", "cp1252"),
        ("only 5 €", "utf-8"),
        ("Очень скучно", "utf-8"),
        ("这部电影很好看", "utf-16"),
        ("'quoted'", "ascii"),
        ('"Hi" he said "bye"', "ascii"),
        ('say \\"hi\\"', "ascii"),
    ],
)
def test_a_sentence_of_a_short_file_comes_out_unchanged(sentence, encoding, tmp_path):
    (tmp_path / "rows").write_bytes(f"{sentence}\t1\nplain\t0\n".encode(encoding))
    assert read_labelled(tmp_path / "rows") == [(sentence, "1"), ("plain", "0")]


@pytest.mark.parametrize(
    ("sentence", "encoding"), [("Очень скучно", "cp1251"), ("Było nudno", "cp1250"), ("退屈だった", "shift_jis")]
)
def test_another_code_page_is_refused_and_not_misread(sentence, encoding, tmp_path):
    (tmp_path / "rows").write_bytes(f"{sentence}\t1\n".encode(encoding))
    with pytest.raises(DataError, match=r"its encoding seems to be .* Save it as CSV or TSV in UTF-8"):
        read_labelled(tmp_path / "rows")


@pytest.mark.parametrize(
    ("saved", "sentences"),
    [('"opens\t1\nand closes"\t0\n', ['"opens', 'and closes"']), ('"two\nlines"\t1\none\t0\n', ["two\nlines", "one"])],
)
def test_quotes_join_lines_only_where_they_must(saved, sentences, tmp_path):
    (tmp_path / "rows").write_text(saved)
    assert read_labelled(tmp_path / "rows") == list(zip(sentences, "10", strict=True))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "no rows"),
        (b"a\t1\nb\t\n", "line 2"),
        (b"a\t1\nb\t0\tc\n", "line 2"),
        (b"PK\3\4\0\0", "not a text file"),
        (b"a\t1\n" * 99 + b"\0", "not a text file"),
        ("a\t1\n".encode("utf-16")[:-1], "UTF-16, but byte 8"),
    ],
)
def test_bad_files(saved, message, tmp_path):
    (tmp_path / "rows").write_bytes(saved)
    with pytest.raises(DataError, match=message):
        read_labelled(tmp_path / "rows")


def test_sst2_is_read_whole():
    for name, count in (("train", 6920), ("dev", 872)):
        rows = read_labelled(shared_file(f"data/sst2/{name}.tsv"))
        assert (len(rows), {label for _, label in rows}) == (count, {"0", "1"})


def example(*arguments):
    from models.text_classifier import main

    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_it_learns_exports_and_scores_as_pytorch_does(tmp_path):
    from transformers import AutoTokenizer, BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "film", "plot", "very"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path / "encoder")
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "encoder")
    forms = itertools.product(["", "a", "very", "a very"], ["good", "bad"], ["", "film", "plot"])
    (data := tmp_path / "rows.tsv").write_text(table([(" ".join(form), form[1]) for form in forms]))
    arguments = [data, data, "--model", tmp_path / "encoder", "--dir", tmp_path / "run"]
    arguments += ["--epochs", 12, "--batch-size", 7, "--lr", 0.01]
    for engine in ([], ["--pytorch"]):
        assert "100.0% (24 of 24)" in example(*arguments, *engine).stdout

    tokens = AutoTokenizer.from_pretrained(tmp_path / "run")(["bad plot a", "good"], padding=True, return_tensors="np")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "run" / "model.onnx").run(None, dict(tokens))
    labels = json.loads((tmp_path / "run" / "labels.json").read_text())
    assert [labels[index] for index in logits.argmax(1)] == ["bad", "good"]


def test_a_stray_label_is_refused_before_any_download(tmp_path):
    (data := tmp_path / "rows.tsv").write_text(table([("Satz", "Klasse"), *ROWS]), encoding="utf-8")
    result = example(data, data, "--model", tmp_path / "none")
    assert (result.exit_code, "The label 'Klasse'" in result.stderr) == (1, True)


@pytest.mark.slow
def test_sst2_reaches_84_percent(tmp_path):
    result = example(shared_file("data/sst2/train.tsv"), shared_file("data/sst2/dev.tsv"), "--dir", tmp_path)
    assert int(re.search(r"\((\d+) of 872", result.stdout)[1]) >= 0.84 * 872
