"""Commands and tools."""

import re
import subprocess
import sys

import onnxruntime
from click.testing import CliRunner

from ort_trainer import checkpoint
from ort_trainer._cli import cli
from tests.support import ROOT, assert_identical


def in_a_new_process(*arguments):
    call = [sys.executable, "-m", "ort_trainer", *map(str, arguments)]
    return subprocess.run(call, capture_output=True, text=True, cwd=ROOT, timeout=300)


def in_this_process(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def test_the_demo_learns_and_resumes_exactly(tmp_path):
    whole = in_this_process("demo", "--steps", 60, "--dir", tmp_path / "whole")
    assert whole.exit_code == 0, whole.stderr
    first, last = map(float, re.findall(r"loss (\S+)", whole.stdout))
    assert last < first - 1
    assert "Sample:" in whole.stdout
    assert str(tmp_path / "whole" / "step-00000060.ckpt") in whole.stdout
    in_this_process("demo", "--steps", 25, "--dir", tmp_path / "parts")
    resumed = in_a_new_process("demo", "--steps", 60, "--dir", tmp_path / "parts")
    assert resumed.returncode == 0, resumed.stderr
    assert "Resumed from step 25" in resumed.stderr
    assert_identical(*(checkpoint.load(tmp_path / name / "step-00000060.ckpt") for name in ("whole", "parts")))


def test_the_demo_keeps_a_file_that_it_cannot_read(tmp_path):
    notes = tmp_path / "step-00000001.ckpt"
    notes.write_text("notes")
    result = in_this_process("demo", "--dir", tmp_path)
    assert result.exit_code == 1
    assert "choose another folder" in result.stderr
    assert notes.read_text() == "notes"


def test_info():
    assert f"ONNX Runtime: {onnxruntime.__version__}" in in_a_new_process("info").stdout


def test_operators_that_the_stock_export_gets_wrong():
    expected = {
        "index_fill": "right",
        "nn.functional.avg_pool3d": "right",
        "nn.functional.multilabel_margin_loss": "right",
        "scatter_reduce.mean": "right",
        # Its only samples that are not random are empty.
        "bernoulli": "refused (The loss depends on no trainable weight",
    }
    call = [sys.executable, ROOT / "tools" / "opinfo_coverage.py", f"^({'|'.join(expected)})$", "--jobs", "1"]
    result = subprocess.run(call, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result
    assert dict(re.findall(r"^(\S+): ([^.\n]+)", result.stdout, re.MULTILINE)) == expected
