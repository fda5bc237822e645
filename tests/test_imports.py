"""The layers below the PyTorch frontend load without PyTorch, and without onnxscript, which only a cold build needs.

`lint-imports` reads our own import statements. This also sees what the libraries that we import bring along.
"""

import subprocess
import sys
import tomllib

from tests.support import ROOT

IMPORT_EACH = """
import importlib, sys

for name in sys.argv[1:]:
    importlib.import_module(name)
    if loaded := {"torch", "onnxscript"} & sys.modules.keys():
        sys.exit(f"{name} imports {loaded}")
"""


def packages_below_the_frontend():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract.get("containers") == ["ort_trainer"]]
    return [name.strip(" ()") for layer in layers[layers.index("_torch") + 1 :] for name in layer.split("|")]


def modules_of(package):
    folder = ROOT / "ort_trainer" / package
    files = sorted(folder.rglob("*.py")) or [folder]
    return [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files]


def test_nothing_below_the_frontend_imports_torch_or_onnxscript():
    modules = [module for package in packages_below_the_frontend() for module in modules_of(package)]
    assert {"ort_trainer._onnx", "ort_trainer._compile.step", "ort_trainer.amp"} <= set(modules)
    command = [sys.executable, "-c", IMPORT_EACH, *modules, "ort_trainer._cli", "ort_trainer._cli.curves"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
