"""Commands, tools and the README's example, in real processes."""

import re
import subprocess
import sys

import onnxruntime

from ort_trainer import _native, checkpoint
from tests.support import ROOT, assert_identical


def command(*arguments):
    call = [sys.executable, "-m", "ort_trainer", *map(str, arguments)]
    return subprocess.run(call, capture_output=True, text=True, cwd=ROOT, timeout=300)


def test_the_demo_learns_and_resumes_exactly(tmp_path):
    whole = command("demo", "--steps", 60, "--dir", tmp_path / "whole")
    assert whole.returncode == 0, whole.stderr
    first, last = map(float, re.findall(r"loss (\S+)", whole.stdout))
    assert last < first - 1
    assert "Sample:" in whole.stdout
    assert str(tmp_path / "whole" / "step-00000060.ckpt") in whole.stdout
    command("demo", "--steps", 25, "--dir", tmp_path / "parts")
    assert "Resumed from step 25" in command("demo", "--steps", 60, "--dir", tmp_path / "parts").stderr
    assert_identical(*(checkpoint.load(tmp_path / name / "step-00000060.ckpt") for name in ("whole", "parts")))


def test_the_demo_keeps_a_file_that_it_cannot_read(tmp_path):
    (tmp_path / "demo.ckpt").write_text("notes")
    result = command("demo", "--dir", tmp_path)
    assert result.returncode == 1
    assert "--dir" in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "demo.ckpt").read_text() == "notes"


def test_info():
    assert f"ONNX Runtime: {onnxruntime.__version__}" in command("info").stdout


def test_graph_code_imports_no_torch():
    modules = "ort_trainer._compile.autodiff, ort_trainer._compile.lowering, ort_trainer._cli.curves"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["loss"] < 0.3
    assert checkpoint.load("run.ckpt")["train_step_info"] == {"step": 300, "optimization_step": 300}


def test_the_profiling_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "profiling.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert {"Gelu", "Product" if _native.library_path() else "Gemm"} <= set(names["microseconds"])


def test_operators_that_the_stock_export_gets_wrong():
    names = (
        r"^(linalg.norm|index_fill|scatter_reduce.mean|nn.functional.avg_pool3d|nn.functional.multilabel_margin_loss)$"
    )
    call = [sys.executable, ROOT / "tools" / "opinfo_coverage.py", names, "--jobs", "1"]
    result = subprocess.run(call, capture_output=True, text=True, timeout=600)
    assert re.search(r"^0 wrong, \d refused, [45] right, 0 not exported", result.stdout, re.MULTILINE), result
